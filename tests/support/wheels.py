"""A tiny wheel, and projects that need it."""

import io
import zipfile

WHEEL = "tiny-1-py3-none-any.whl"
USES_TINY = {"t.py": "import tiny; print(tiny.ANSWER)"}
BUILD_SYSTEM = (
    '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
)
PROJECT = '[project]\nname = "mine"\nversion = "3"\ndependencies = ["tiny"]\n'


def wheel_bytes(name="tiny", metadata="", code="ANSWER = 42"):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as wheel:
        wheel.writestr(f"{name}.py", code)
        wheel.writestr(
            f"{name}-1.dist-info/METADATA",
            f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{metadata}",
        )
        wheel.writestr(
            f"{name}-1.dist-info/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        )
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")
    return data.getvalue()
