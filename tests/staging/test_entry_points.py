"""Starting each kind of entry point, however it was named and saved."""

import os
import shutil

import pytest

from harness import TRAIN

pytestmark = pytest.mark.every_python

REPORT = "import json, sys; print(json.dumps(sys.argv[1:]))"
ARGUMENT = "a 'b' $(touch pwned); \"c\""
RELATIVE = {"pkg/t.py": "from . import report", "pkg/report.py": REPORT}
TOOLS_ONLY = {"pyproject.toml": "[tool.ruff]\nline-length = 99\n[build-system]\nrequires = []"}


@pytest.mark.parametrize(
    "program, files",
    [
        ("./t.py", {"t.py": REPORT}),
        ("my train.py", {"my train.py": REPORT}),
        ("entraîner.py", {"entraîner.py": REPORT}),
        ("entraîner.py", {"entrai\u0302ner.py": REPORT}),
        (
            "sub/t.py",
            {
                "sub/t.py": "try:\n from . import a\nexcept ImportError:\n import a\nimport b",
                "sub/a.py": "",
                "sub/b.py": REPORT,
            },
        ),
        ("-t.py", {"-t.py": REPORT}),
        ("CODE/sub/../t.py", {"t.py": REPORT}),
        ("sub/t.py", {"sub/t.py": "import beside", "sub/beside.py": REPORT, **TOOLS_ONLY}),
        ("pkg/t.py", RELATIVE),
        ("pkg.t", RELATIVE),
        ("pkg", {"pkg/__main__.py": REPORT}),
        ("my $run.sh", {"my $run.sh": 'python t.py "$@"', "t.py": REPORT}),
        ("tool", {"tool": f"#!/usr/bin/env python\n{REPORT}"}),
    ],
)
def test_each_kind_gets_its_arguments_as_text(solo, program, files):
    job = solo(files, {"text": ARGUMENT, "version": "3.10"})
    for name in files:
        (job.base / "code" / name).chmod(0o644)
    job.run({"SAGEMAKER_PROGRAM": program.replace("CODE", str(job.base / "code"))})
    assert job.printed() == ["--text", ARGUMENT, "--version", "3.10"]
    assert "Installing" not in job.err.text


READ_ONLY = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$1"'


@pytest.mark.parametrize("writable", [True, False], ids=["writable", "read-only"])
@pytest.mark.parametrize("mode", [0o644, 0o755])
@pytest.mark.parametrize(
    "text",
    [
        b'#!/bin/bash -e\r\nif [[ $2 ]]; then\r\n echo "$2"\r\nfi\r\n',
        b'echo "$2"\r\n',
        b'\xef\xbb\xbf#!/usr/bin/env bash\n[[ $2 ]] && echo "$2"\n',
        b'#!/bin/sh\nyes | head -0; echo "$2"\n',
        None,
    ],
    ids=["CRLF", "no shebang", "BOM", "plain", "compiled"],
)
def test_a_program_as_people_save_it(solo, text, mode, writable):
    job = solo({"run.sh": ""}, {"key": ARGUMENT})
    path = job.base / "code/run.sh"
    path.write_bytes(text) if text else shutil.copyfile("/bin/echo", path)
    path.chmod(mode)
    before = path.read_bytes()
    job.run(
        argv=[TRAIN] if writable else ["unshare", "-Urm", "sh", "-c", READ_ONLY, path.parent, TRAIN]
    )
    assert (job.status, job.out.text) == (0, f"{'' if text else '--key '}{ARGUMENT}\n"), (
        job.err.text
    )
    assert "Broken pipe" not in job.err.text
    assert path.read_bytes() == before


def test_a_script_with_windows_line_ends_finds_its_folder(solo):
    job = solo({"bin/run.sh": "", "bin/data": "42"})
    (job.base / "code/bin/run.sh").write_bytes(b'#!/bin/sh\r\ncat "$(dirname "$0")/data"\r\n')
    assert job.run().printed() == 42


def test_a_script_that_another_user_owns(solo, root):
    job = solo({"run.sh": "#!/bin/sh\necho 42"})
    os.chmod(job.base / "code/run.sh", 0o644)
    for path in (job.base / "code/run.sh", job.base / "code"):
        os.chown(path, 4242, 4242)
    # Root has no power over the files of a user that its namespace does not map.
    assert job.run(argv=["unshare", "-Ur", TRAIN]).printed() == 42
    assert (job.base / "code/run.sh").stat().st_mode & 0o111 == 0


@pytest.mark.parametrize(
    "program, content, cause",
    [
        ("trian.py", None, "Did you mean train.py? It holds: train.py, src/fit.py."),
        ("fit.py", None, "Did you mean src/fit.py?"),
        ("../train.py", None, "is not allowed"),
        ("/bin/true", None, "is not allowed"),
        ("null", None, "The job names no program"),
        ("run.sh", b"#!/no/bash\r\n", "asks for /no/bash, which"),
    ],
)
def test_an_entry_point_that_cannot_run(solo, program, content, cause):
    job = solo({"train.py": "", "src/fit.py": ""}, {"sagemaker_program": program})
    if content:
        (job.base / "code" / program).write_bytes(content)
    assert cause in job.run().failure


def test_a_job_with_no_code(solo):
    job = solo(None, {"sagemaker_program": "t.py"}).run()
    assert "That is empty: set sagemaker_submit_directory" in job.failure


def test_a_folder_that_another_package_would_shadow(solo):
    assert "Add json/__init__.py" in solo({"json/tool.py": "from . import mine"}).run().failure
