"""PyTorch and Ray under `train run`: on a real Slurm, and on plain hosts."""

import json
import re
import shutil

import pytest

from harness import EXAMPLES, SCRIPTS, write_files
from interruptions import OFFLINE, files_of, reference
from running import DATA, SECRET, assert_model, assert_statuses

SRUN = "srun", "--nodes=2", "--ntasks-per-node=1", "train", "run"
TORCH = "--distribution", "torch_distributed"
#: With any option, torchrun itself starts the ranks.
TORCHRUN = "--set", "torchrun_options=--monitor-interval=0.1"


@pytest.mark.smoke
def test_two_jobs_at_once_train_on_every_shard_with_torchrun_and_without(slurm):
    words = *SRUN, EXAMPLES / "train_ddp.py", *TORCH, *DATA, "--output"
    jobs = {"one": slurm.start(*words, "one", *TORCHRUN), "two": slurm.start(*words, "two")}
    for name, job in jobs.items():
        assert job.wait() == 0, job.output.text
        assert ("engine torchrun" in job.output.text) == (name == "one")
        assert_model(slurm.directory / name, 2)


@pytest.mark.parametrize(
    "more", [pytest.param((), marks=pytest.mark.smoke), TORCHRUN], ids=["alone", "torchrun"]
)
@pytest.mark.parametrize("slurm", [{"kill_wait": 30}], indirect=True)
def test_a_cancelled_job_saves_and_its_data_loaders_live_until_then(slurm, more):
    script = (SCRIPTS / "torch_trainer.py").read_text().replace("/opt/ml/checkpoints", "ckpt")
    write_files(slurm.directory, {"t.py": script})
    job = slurm.sbatch(
        " ".join([*SRUN, "t.py", *TORCH, *more, "--checkpoints", "ckpt"]), "--nodes=2"
    )
    job.output.wait_for("underway", 2)
    slurm.run("scancel", job.id)
    assert job.wait() == "CANCELLED"
    job.output.wait_for("Exit status: 143", 2)
    # Each has had the signal once.
    assert [path.read_text() for path in slurm.directory.glob("ckpt/rank-*")] == ["1", "1"]


@pytest.mark.smoke
def test_the_guides_job_is_autosaved_across_a_requeue(slurm):
    files = files_of("trainer")
    write_files(slurm.directory, {**files, "train.py": files["with_trainer.py"]})
    shutil.copytree(EXAMPLES / "data", slurm.directory / "data")
    job = slurm.sbatch(EXAMPLES / "schedulers/train.sbatch", variables=OFFLINE)
    job.output.wait_for("did step 5.")
    slurm.run("scancel", "--signal=USR1", job.id)
    assert job.wait() == "COMPLETED", job.output.text
    shown = job.show()
    assert (shown["Restarts"], shown.get("Comment", "")) == ("1", "")
    steps = re.findall(r"did step (\d+)\.", job.output.text)
    assert sorted(map(int, steps)) == sorted(2 * [*range(1, 31)])
    (path,) = slurm.directory.glob(f"train-output/{job.id}-train-*/model/weights.json")
    assert json.loads(path.read_text()) == reference("trainer")


def test_lightning_does_not_take_the_tasks_for_its_ranks(slurm):
    words = EXAMPLES / "train_lightning.py", *TORCH, "--processes-per-host", 2, *DATA
    job = slurm.start(*SRUN, *words, "--output", "out")
    assert job.wait() == 0, job.output.text
    assert_model(slurm.directory / "out", 4)


def test_jax_on_plain_hosts(machines):
    words = EXAMPLES / "train_jax.py", "--distribution", "direct", *DATA, "--output", "out"
    assert_statuses(machines.train_all(*words), 0)
    assert_model(machines.directory / "out", 2)


def test_two_ray_clusters_on_the_same_nodes(slurm):
    script = """
        import os, sys, time, ray
        ray.init()
        where = ray.remote(num_cpus=1)(lambda: time.sleep(3) or os.environ["SLURMD_NODENAME"])
        print("resources", len(ray.nodes()), ray.cluster_resources()["CPU"], *sorted(ray.get([where.remote(), where.remote()])))
        open(sys.argv[1], "w").close()
        while not (os.path.exists("a") and os.path.exists("b")):
            time.sleep(0.1)
    """
    write_files(slurm.directory, {"t.py": script})
    jobs = [slurm.start(*SRUN, "t.py", "--distribution", "ray", "--", name) for name in "ab"]
    for job in jobs:
        assert job.wait() == 0, job.output.text
        assert "resources 2 2.0" in job.output.text


def test_ray_on_plain_hosts(machines):
    write_files(
        machines.directory, {"t.py": "import ray; ray.init(); print('nodes:', len(ray.nodes()))"}
    )
    hosts = machines.train_all("t.py", "--distribution", "ray", variables=SECRET)
    assert_statuses(hosts, 0)
    assert "nodes: 2" in hosts[0].text
