"""Proof that hosts trained together: the weights that NumPy gets from all the shards."""

import json
import os
import re

import numpy as np

from harness import EXAMPLES, SCRIPTS, base_variables, write_files
from local_run import LocalRun
from manual import rehearse

_TABLE = np.concatenate([np.loadtxt(p, delimiter=",") for p in sorted(EXAMPLES.glob("data/*.csv"))])
X, Y = _TABLE[:, :-1], _TABLE[:, -1]

EXACT = np.linalg.lstsq(X, Y, rcond=None)[0]
#: For a loss that is linear in the weights, where the order of updates does not matter.
LINEAR = 20 * 0.3 * X.T @ Y / len(X)


def descent(steps, learning_rate):
    weights = np.zeros(3)
    for _ in range(steps):
        weights = weights - learning_rate * X.T @ (X @ weights - Y) / len(X)
    return weights


DESCENT = descent(20, 0.3)

COLLECTIVE = {"collective.py": SCRIPTS / "collective.py"}

#: The files and variables with which a container's own function runs t.py under MPI.
IN_A_CONTAINER = (
    {
        "container.py": """
            from sagemaker_training import entry_point, environment, runner
            def main():
                env = environment.Environment()
                print("The container starts with", env.to_env_vars())
                entry_point.run(env.module_dir, "t.py", [], env.to_env_vars(), runner_type=runner.MPIRunnerType)
        """
    },
    {"SAGEMAKER_TRAINING_MODULE": "container:main", "PYTHONPATH": "/opt/ml/code"},
)


def gpus(*rows):
    """Files and variables for a stand-in nvidia-smi. A row is "percent, MiB, ECC errors"."""
    program = """
        #!/bin/sh
        cd /opt/ml/code
        echo "$@" >> asked
        if [ "$1" = --list-gpus ]; then sed "s/.*/GPU 0: T4/" gpus; else cat gpus; fi
    """
    files = {"bin/nvidia-smi": program, "gpus": "".join(f"{row}\n" for row in rows)}
    return files, {"PATH": f"/opt/ml/code/bin:{base_variables()['PATH']}"}


def example(name, directory=EXAMPLES):
    return {name: directory / name, "shards.py": EXAMPLES / "shards.py"}


def assert_trained(job, workers, weights=DESCENT):
    job.succeeds()
    (model,) = (
        json.loads(p.read_text()) for h in job.names for p in job.path(h).glob("model/model.json")
    )
    assert model["workers"] == workers
    np.testing.assert_allclose(model["weights"], weights, rtol=1e-4)
    logs = "".join(output.text for output in job.outputs.values())
    reported = re.findall(r"worker (\d+) of (\d+) has", logs)
    assert sorted(set(reported)) == [(str(rank), str(workers)) for rank in range(workers)]


def assert_all_saved(job, ranks):
    job.succeeds()
    saved = [path.name for host in job.names for path in job.path(host, "checkpoints").iterdir()]
    assert sorted(saved) == [f"rank-{rank}" for rank in range(ranks)]


def assert_large_input_runs(cluster, hyperparameters, tasks, variables=None, letter="x"):
    """100 values of 2,500 characters, to a module with a relative import."""
    large = {f"key-{n}": letter * 2500 for n in range(100)}
    files = {"pkg/t.py": SCRIPTS / "large_input.py", "pkg/__init__.py": ""}
    job = cluster(files, {**large, **hyperparameters}, variables).start().succeeds()
    assert job.records() == [["pkg", 100, [2500]]] * tasks
    assert "Too large for a variable" in job.outputs["algo-2"].text


def assert_trains_locally(tmp_path, name, distribution, *more, workers=2, weights=DESCENT, **how):
    """An example under `train local`, as an ordinary user who may or may not make namespaces."""
    shape = "--hosts", 2, "--distribution", distribution, "--channel", f"train={EXAMPLES}/data"
    run = LocalRun(tmp_path, EXAMPLES / name, *shape, *more, **how).wait()
    assert run.status == 0, run.text
    assert ("processes on loopback" in run.text) == (how["user"] == "confined")
    model = json.loads((run.output / "model/model.json").read_text())
    assert model["workers"] == workers
    np.testing.assert_allclose(model["weights"], weights, rtol=1e-4)
    return run


def assert_hang_is_found(cluster, hyperparameters, variables=None):
    """The culprit's last rank sleeps while the others are in a collective."""
    # To us, a container's own start-up is silence too.
    seconds = 20 if "SAGEMAKER_TRAINING_MODULE" in (variables or {}) else 8
    settings = {"sagemaker_launcher_hang_timeout": seconds, "sagemaker_launcher_stop_grace": 2}
    job = cluster(
        COLLECTIVE, {**hyperparameters, **settings, "then": "hang", "culprit": "algo-1"}, variables
    )
    reason = job.start().fails()
    assert reason.startswith(f"algo-2: no output for {seconds} s (hang_timeout): "), reason
    assert "algo-1 in download_dataset (collective.py:" in reason.splitlines()[0], job.logs
    return reason


def assert_restarts(cluster, hyperparameters, tasks, variables=None):
    """The culprit raises in the first attempt, while the others are in a collective."""
    once = {"sagemaker_launcher_max_restarts": 1, "then": "raise-once", "culprit": "algo-1"}
    job = cluster(COLLECTIVE, {**hyperparameters, **once}, variables).start().succeeds()
    for output in job.outputs.values():
        assert re.search(r"Restart 1 of 1, after: algo-1.*: ValueError: the loss", output.text), (
            job.logs
        )
    assert sum(output.text.count("finished") for output in job.outputs.values()) == tasks


def assert_stops_and_resumes(tmp_path, framework):
    """The first job could never finish, and the second has too few steps left to converge."""
    slowly = "--learning-rate", 0.0001
    run = rehearse(framework, tmp_path, "--stop-on", "step=10 ", "--", *slowly, "--steps", 10**9)
    (saved,) = set(map(int, re.findall(r"(?:stopping at|has saved) step (\d+)", run.text)))
    assert not list(run.output.glob("model/*"))
    run = rehearse(framework, tmp_path, "--", *slowly, "--steps", saved + 5)
    assert "step=0 " not in run.text, "it has started from the beginning"
    model = json.loads((run.output / "model/model.json").read_text())
    assert model["workers"] == 2
    np.testing.assert_allclose(model["weights"], descent(saved + 5, 0.0001), rtol=1e-3)


def start_with_bad_data(job, directory, *, is_stuck=False):
    """The follower's copy of the data is corrupt, or else cannot be opened, as on a dead NFS."""
    data = directory / "bad-data"
    if is_stuck:
        data.mkdir()
        os.mkfifo(data / "shard-0.csv")
    else:
        rows = {path.name: path.read_text() for path in EXAMPLES.glob("data/*.csv")}
        write_files(data, {name: re.sub(r"(?m)^(?=.)", "é", rows[name]) for name in rows})
    return job.start("algo-2").start("algo-1", mounts={"/opt/ml/input/data/train": str(data)})
