"""--dry-run, doctor, and the last line of the log."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from harness import TRAIN, base_variables, write_files

pytestmark = pytest.mark.every_python


def doctor(*names, **variables):
    env = {**base_variables(), **variables}
    return subprocess.run([TRAIN, "doctor", *names], env=env, capture_output=True, text=True)


def test_a_dry_run_masks_secrets_and_changes_nothing(solo, tmp_path):
    write_files(tmp_path / "source", {"run.sh": "touch ran", "requirements.txt": "absent"})
    given = {
        "sagemaker_program": "run.sh",
        "sagemaker_submit_directory": shutil.make_archive(
            tmp_path / "code", "zip", tmp_path / "source"
        ),
        "sagemaker_mpi_enabled": True,
        "db_password": "p w",
        "url": "https://me:hunter2@host/",
        "max_tokens": 5,
    }
    job = solo(None, given, {"current_host": "algo-2", "hosts": ["algo-1", "algo-2"]})
    before = sorted(job.base.rglob("*"))
    text = job.run(argv=[TRAIN, "--dry-run"]).out.text
    plan = json.loads(job.run(argv=[TRAIN, "--dry-run", "--json"]).out.text)
    assert sorted(job.base.rglob("*")) == before
    assert text.startswith("algo-2: follower of algo-1, algo-2\nPorts: 7722 (sshd)\n")
    programs = [(c["role"], os.path.basename(c["argv"][0])) for c in plan["commands"]]
    assert [role for role, _ in programs] == ["step", "step", "step", "service", "each rank"]
    assert programs[2:4] == [("step", "ssh-keygen"), ("service", "sshd")]
    rank = plan["commands"][-1]
    assert rank["argv"][-6:] == [
        "--db_password",
        "******",
        "--max_tokens",
        "5",
        "--url",
        "https://******@host/",
    ]
    assert (rank["directory"], rank["variables"]["SM_HP_MAX_TOKENS"]) == (
        str(job.base / "code"),
        "5",
    )
    assert not re.search("hunter2|p w| w\\b", text + json.dumps(plan))


def test_doctor_fails_only_for_the_distributions_that_it_is_given():
    bare = {"PATH": "/nowhere"}
    assert re.search(r"(?m)^mpi +yes +Open MPI 4", doctor("mpi", "leader", "direct").stdout)
    assert doctor("mpi", "leader", "direct").returncode == doctor(**bare).returncode == 0
    refused = doctor("direct", "mpi", **bare)
    assert (refused.returncode, "cannot run mpi." in refused.stderr) == (1, True)
    assert re.search(r"(?m)^mpi +no .*install -y openmpi-bin.*openssh-server", refused.stdout)
    assert re.search(r"(?m)^torch_distributed +no .*pip install torch", refused.stdout)
    assert "Did you mean mpi?" in doctor("mip").stderr


def test_the_log_ends_with_where_the_time_went(solo):
    for ending in ("", "exit(1)"):
        job = solo({"t.py": f"data = b'x' * 150_000_000; {ending}"}).run(
            argv=[sys.executable, "-m", "trainlaunch"]
        )
        parts = "waiting for hosts", "fetching", "installing", "running"
        line = "trainlaunch: Time: " + ", ".join(rf"\d+\.\d s {part}" for part in parts)
        assert re.fullmatch(
            rf"{line}. Peak memory: 1[5-9]\d MB in the largest process",
            job.err.text.splitlines()[-1],
        )


def test_a_dry_run_whose_engine_is_still_to_be_installed(solo):
    job = solo(
        {"t.py": "", "requirements.txt": "torch"}, {"sagemaker_torch_distributed_enabled": True}
    )
    job.run(argv=[TRAIN, "--dry-run"])
    assert (job.status, "step: installing" in job.out.text) == (0, True)
    assert "unless the installs mend this: torchrun" in job.err.text


def test_the_dry_run_shows_a_variable_in_which_a_service_differs_from_the_script(solo):
    given = {"sagemaker_parameter_server_enabled": True, "sagemaker_launcher_framework": "mxnet"}
    text = solo({"t.py": ""}, given).run(argv=[TRAIN, "--dry-run"]).out.text
    assert re.findall(r"DMLC_ROLE=(\w+)", text) == ["scheduler", "server", "worker"]
