"""The setting autosave, under other launchers, and beside what a script does by itself."""

import shutil

import pytest

from harness import SCRIPTS, settings
from interruptions import OFFLINE, Bucket, files_of, reference, steps_of, weights_of

pytestmark = pytest.mark.timeout(900)

ON = settings(autosave=True)
DIRECT = {**ON, **settings(distribution="direct")}
NEVER_SAVES = {**OFFLINE, "SAVE_STEPS": "0", "OUTPUT_DIR": "/opt/ml/model"}
TORCHRUN = """
    import json, os, subprocess
    rank = 0 if os.environ["SM_CURRENT_HOST"] == "algo-2" else 1
    options = f"--nnodes 2 --node-rank {rank} --master-addr algo-2 --master-port 7777"
    subprocess.run(f"torchrun {options} with_trainer.py".split(), check=True)
    open("/opt/ml/model/exported", "w")
"""
RAY = """
    import runpy, ray, ray.train.torch
    def train():
        runpy.run_path("/opt/ml/code/with_trainer.py")
    scaling = ray.train.ScalingConfig(num_workers=2, placement_strategy="SPREAD")
    ray.train.torch.TorchTrainer(train, scaling_config=scaling, run_config=ray.train.RunConfig(storage_path="/opt/ml/output/data")).fit()
    open("/opt/ml/model/exported", "w")
"""


def stop(job, step=6):
    """Gives the last step that was done."""
    job.start().wait_for(f"did step {step}.", hosts=job.order[:1])
    job.stop(job.order[-1])
    assert job.succeeds().report(job.order[0])["outcome"]["stopped"]
    assert [path.name for host in job.names for path in job.path(host, "model").iterdir()] == []
    return max(steps_of(job))


def resumed(make_job, tmp_path):
    """Stops one job, and gives the next, which must go on from the very next step."""
    bucket, first = Bucket(tmp_path / "bucket"), make_job()
    stopped_at = stop(first)
    bucket.upload(first)
    job = bucket.download(make_job()).start().succeeds()
    assert min(steps_of(job)) == stopped_at + 1, job.logs
    return job


@pytest.mark.parametrize(
    "entry, distribution", [(TORCHRUN, "none"), (RAY, "ray")], ids=["its own torchrun", "ray"]
)
def test_a_trainer_that_never_saves_under_another_launcher(cluster, tmp_path, entry, distribution):
    files, given = (
        {"run.py": entry, **files_of("trainer")},
        {**ON, **settings(distribution=distribution)},
    )
    variables = {**NEVER_SAVES, "STEP_SECONDS": "0.3"}
    job = resumed(lambda: cluster(files, given, variables), tmp_path)
    assert weights_of(job) == reference("trainer")


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning_that_starts_its_own_ranks(cluster, tmp_path, strategy):
    variables = {**NEVER_SAVES, "STRATEGY": strategy, "DEVICES": "2"}
    job = resumed(lambda: cluster(files_of("lightning"), ON, variables, hosts=1), tmp_path)
    assert weights_of(job) == reference("lightning")


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_the_scripts_own_resume_finds_the_stops_checkpoint(cluster, tmp_path, framework):
    variables = {**OFFLINE, "RESUMES_ITSELF": "1", "SAVE_STEPS": "5"}
    job = resumed(lambda: cluster(files_of(framework), DIRECT, variables), tmp_path)
    assert "autosave resumes" not in job.logs
    assert weights_of(job) == reference(framework)


@pytest.mark.parametrize("resumes_itself", [{}, {"RESUMES_ITSELF": "1"}], ids=["ours", "its own"])
def test_ranks_that_would_resume_at_different_steps_fail(cluster, resumes_itself):
    first = cluster(files_of("lightning"), DIRECT, OFFLINE)
    stopped_at = stop(first)
    job = cluster(files_of("lightning"), DIRECT, {**OFFLINE, **resumes_itself})
    shutil.copytree(
        *(one.path("algo-2", "checkpoints") for one in (first, job)), dirs_exist_ok=True
    )
    reason = job.start().fails().splitlines()[0]
    assert f"AutosaveError: rank 0 would resume at step {stopped_at} (" in reason
    assert "but rank 1 at step 0 (with no checkpoint)" in reason
    assert "did step" not in job.logs


@pytest.mark.parametrize(
    "framework, folder, step",
    [("trainer", "results", 9), ("trainer", "/opt/ml/checkpoints", 1004), ("lightning", "", 9)],
    ids=["on the host's own disk", "stopped in the best evaluation", "lightning's default folder"],
)
def test_the_best_weights_and_the_early_end_are_kept(cluster, tmp_path, framework, folder, step):
    variables = {**OFFLINE, "FRAMEWORK": framework, "OUTPUT_DIR": folder, "STEP_SECONDS": "0.2"}
    whole, first, job = (cluster(files_of("best"), ON, variables, hosts=1) for _ in range(3))
    whole.start()
    stop(first, step)
    (bucket := Bucket(tmp_path / "bucket")).upload(first)
    bucket.download(job).start().succeeds()
    assert weights_of(job) == weights_of(whole.succeeds())
    trained = [step for one in (first, job) for step in steps_of(one) if step < 1000]
    assert trained == [step for step in steps_of(whole) if step < 1000] == list(range(1, 17))


def test_the_scripts_own_handler_wins(cluster):
    entry = "import os, signal\nsignal.signal(15, lambda *_: os._exit(print('its own') or 0))\nimport with_trainer"
    job = cluster({"run.py": entry, **files_of("trainer")}, ON, NEVER_SAVES, hosts=1)
    stop(job)
    assert "its own" in job.logs and "autosave has saved" not in job.logs


def test_a_second_training_does_not_resume_from_the_firsts_checkpoints(cluster, tmp_path):
    entry = """
        import runpy, common
        runpy.run_path("with_trainer.py")
        common.step_done = lambda step, done=common.step_done: done(100 + step)
        runpy.run_path("with_trainer.py")
    """
    files = {"run.py": entry, **files_of("trainer")}
    first, bucket = cluster(files, ON, OFFLINE, hosts=1).start(), Bucket(tmp_path / "bucket")
    first.wait_for("did step 106.")
    first.stop("algo-1")
    steps = steps_of(first.succeeds())
    assert steps[:31] == [*range(1, 31), 101]
    weights = weights_of(first)
    bucket.upload(first)
    job = bucket.download(cluster(files, ON, OFFLINE, hosts=1)).start().succeeds()
    assert [step for step in steps_of(job) if step > 100] == list(range(steps[-1] + 1, 131))
    assert weights_of(job) == weights


def test_lightning_resumes_exactly_from_any_step_in_each_of_many_set_ups(solo):
    job = solo({"t.py": SCRIPTS / "lightning_resumes.py"}, ON).run(OFFLINE)
    assert job.printed() == []
