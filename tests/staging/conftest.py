import sysconfig
import venv

import pytest

from harness import CACHE, base_variables, write_files
from wheels import WHEEL, wheel_bytes


@pytest.fixture(params=["pip", "uv"])
def image(request, tmp_path, program):
    """Runs jobs in an environment of their own, which finds the wheel `tiny` in a folder."""
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv/bin/python"
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (tmp_path / "shared").symlink_to(sysconfig.get_path("purelib"))
    write_files(packages, {"shared.pth": str(tmp_path / "shared")})
    write_files(tmp_path, {"pip.conf": f"[global]\nfind-links = {tmp_path}/wheels /nowhere"})
    (tmp_path / "wheels").mkdir()
    (tmp_path / "wheels" / WHEEL).write_bytes(wheel_bytes())
    if request.param == "uv":
        python.with_name("uv").symlink_to(program(CACHE / "programs/uv/bin/uv"))

    def run(job, retried=False, under=(), **variables):
        own = {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf"), "HOME": str(tmp_path)}
        path = {"PATH": base_variables(python)["PATH"]}
        job.run({**own, **path, **variables}, [*under, python, "-m", "trainlaunch"])
        # Or pip's second try would hide every fault in how we call uv.
        assert job.status or retried or "pip gets a try" not in job.err.text, job.err.text
        return job

    run.installer, run.packages = request.param, packages
    return run
