"""The library API."""

import json
import re
import shlex
import subprocess
import sys

import pytest

import trainlaunch
from harness import EXAMPLES, TRAIN, base_variables, write_files
from manual import blocks


def test_the_example_container(cluster):
    script = """
        import os, urllib.request
        print("RECORD", len(urllib.request.urlopen(os.environ["DATA_URL"] + "/shard-0.csv").readlines()))
    """
    job = cluster({"t.py": script}).start(
        argv=[sys.executable, str(EXAMPLES / "custom_container.py"), "train"], pid_1=True
    )
    assert job.succeeds().records() == [16, 16]


def test_a_job_as_a_library_call(solo):
    code = """
import json, trainlaunch
job = trainlaunch.Job(trainlaunch.Environment.load())
outcome = job.run()
print(json.dumps([job.plan().tasks[0].argv[-2:], outcome.succeeded, outcome.exit_code, outcome.cause.summary]))
"""
    script = (
        "import trainlaunch; raise KeyError(trainlaunch.Environment.load().hyperparameters['lr'])"
    )
    job = solo({"t.py": script}, {"lr": 0.5}).run(argv=[sys.executable, "-c", code])
    assert job.printed() == [["--lr", "0.5"], False, 1, "KeyError: 0.5"]
    assert not (job.base / "output").exists()


def test_an_outcome_has_every_attempts_failures_and_events(solo):
    code = """
import json, pickle, trainlaunch
outcome = pickle.loads(pickle.dumps(trainlaunch.Job(trainlaunch.Environment.load()).run()))
ends = [[e.attempt, e.status] for e in outcome.events if type(e).__name__ == "ProcessEnded"]
print(json.dumps([outcome.succeeded, [failure.summary for failure in outcome.failures], ends]))
"""
    script = "import os; 1 / int(os.environ['SM_RESTART_COUNT'])"
    job = solo({"t.py": script}, {"sagemaker_launcher_max_restarts": 1})
    assert job.run(argv=[sys.executable, "-c", code]).printed() == [
        True,
        ["ZeroDivisionError: division by zero"],
        [[0, 1], [1, 0]],
    ]


def test_a_runner_that_is_passed_in_ties_the_hosts_that_it_needs(cluster):
    """No switch is on, so AWS's description of the job has no distribution hosts."""
    script = """
        import json, os
        from mpi4py import MPI
        job = json.loads(os.environ["SM_TRAINING_ENV"])
        print("RECORD", json.dumps([MPI.COMM_WORLD.size, job["distribution_hosts"], job["master_hostname"]]))
    """
    main = "import trainlaunch; trainlaunch.main(trainlaunch.MPIRunner())"
    job = cluster({"t.py": script}).start(argv=[sys.executable, "-c", main])
    assert job.succeeds().records() == [[2, [], job.names[0]]] * 2


@pytest.mark.parametrize("program", [["container.py"], ["-m", "container"]])
def test_the_manuals_runner_under_train_local(tmp_path, program):
    recipe = blocks("architecture", "python")[0]
    assert set(re.findall(r"trainlaunch\.(\w+)", recipe)) <= set(trainlaunch.__all__)
    script = "import os; print('copy', os.environ['COPY'], 'of', os.environ['COPIES'])"
    write_files(tmp_path, {"container.py": recipe, "code/t.py": script})
    argv = [sys.executable, *program, "local", "code/t.py", "--hosts", "2", "--output", "out"]
    done = subprocess.run(argv, cwd=tmp_path, env=base_variables(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert sorted(re.findall(r"copy (\d) of 4", done.stdout)) == list("0123")


def test_a_script_can_pass_its_environment_to_a_spawned_worker(solo):
    script = """
        import multiprocessing, operator, trainlaunch
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(operator.attrgetter("hyperparameters"), [trainlaunch.Environment.load()])["lr"])
    """
    assert solo({"t.py": script}, {"lr": 0.5}).run().printed() == 0.5


def test_the_dry_run_prints_every_command_that_the_real_run_starts(cluster):
    def normal(argv):
        return re.sub(r"trainlaunch-[0-9a-f]{12}", "PRIVATE", shlex.join(argv))

    spy = """
import json, sys, trainlaunch
from trainlaunch.system import spawning
def tell(event, arguments):
    if event == "subprocess.Popen" and sys._getframe(3).f_globals is vars(spawning):
        print("RECORD", json.dumps(list(arguments[1])), flush=True)
sys.addaudithook(tell)
trainlaunch.main()
"""
    files, given = {"t.py": "", "requirements.txt": "pip"}, {"sagemaker_mpi_enabled": True}
    real = cluster(files, given).start(argv=[sys.executable, "-c", spy]).succeeds()
    dry = cluster(files, given).start(argv=[TRAIN, "--dry-run", "--json"])
    assert set(dry.wait().values()) == {0}
    shown = [c["argv"] for out in dry.outputs.values() for c in json.loads(out.text)["commands"]]
    assert sorted(map(normal, real.records())) == sorted(map(normal, shown))
    assert any(argv[0].endswith("/sshd") for argv in shown)
