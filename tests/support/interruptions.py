"""Real training scripts on two hosts with separate folders, through stops, crashes and lost hosts.

Usage: python tests/support/interruptions.py RUNS [FIRST_SEED]

Each fault comes at a seeded random moment, and half of them as a file of a checkpoint appears. A
run passes if its final weights equal an uninterrupted one's bit for bit, and no stop repeats a step.
"""

import contextlib
import functools
import json
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from harness import SCRIPTS, ClusterJob, settings

FRAMEWORKS = ("trainer", "trl", "lightning", "deepspeed", "fsdp")
FAULTS = ("stop", "crash", "lost host")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
GIVEN = settings(distribution="direct", autosave=True, max_restarts=5)


def files_of(framework):
    paths = sorted(
        (SCRIPTS / "interrupted").glob("*.py"), key=lambda p: p.stem != f"with_{framework}"
    )
    return {path.name: path for path in paths}


def steps_of(job):
    """The steps that one host's ranks have done."""
    return list(map(int, re.findall(r"did step (\d+)\.", job.outputs[job.order[0]].text)))


def weights_of(job):
    (path,) = (path for host in job.names for path in job.path(host).glob("model/weights.json"))
    return json.loads(path.read_text())


def files_in(folder):
    walk = os.walk(folder)
    return {os.path.relpath(os.path.join(top, n), folder) for top, _, names in walk for n in names}


class Bucket:
    """Plays the checkpoints' prefix in S3, between one job and the next."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True)

    def download(self, job):
        for host in job.names:
            # Like the service, it keeps no times.
            target = job.path(host, "checkpoints")
            shutil.copytree(self.folder, target, copy_function=shutil.copyfile, dirs_exist_ok=True)
        return job

    def upload(self, job, lost=()):
        """`lost` are paths that had not been uploaded when their host went."""
        before, found = files_in(self.folder), []
        for host in job.names:
            folder = job.path(host, "checkpoints")
            for name in before - files_in(folder):
                (self.folder / name).unlink(missing_ok=True)
            found += [(folder / name, name) for name in files_in(folder)]
        for path, name in sorted(found, key=lambda one: one[0].stat().st_mtime):
            is_deleted = name in before and not (self.folder / name).exists()
            if not (is_deleted or path in lost or name.endswith(".sagemaker-ignore")):
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, self.folder / name)
        for top, _, _ in os.walk(self.folder, topdown=False):
            if Path(top) != self.folder and not os.listdir(top):
                os.rmdir(top)


@functools.lru_cache(maxsize=None)
def reference(framework):
    with tempfile.TemporaryDirectory() as directory, contextlib.closing(
        ClusterJob(directory, files_of(framework), settings(distribution="direct"), OFFLINE)
    ) as job:
        return weights_of(job.start().succeeds())


def _await_moment(job, dice, host, step, is_in_save):
    job.wait_for(f"did step {step}.")
    folder, deadline = job.path(host, "checkpoints"), time.monotonic() + 1
    before = files_in(folder)
    # Under Lightning, only rank 0 ever writes.
    while is_in_save and files_in(folder) <= before and time.monotonic() < deadline:
        time.sleep(0.0005)
    time.sleep(dice.uniform(0, 0.01 if is_in_save else 0.1))
    return {folder / name for name in files_in(folder) - before}


def _crash(job, host):
    restarts = job.count("Restart ")
    for rank in job.find(host, lambda p: "with_" in " ".join(p.cmdline()[1:3])):
        rank.send_signal(signal.SIGKILL)
    job.wait_for("Restart ", restarts // 2 + 1)
    # What the failed attempt has printed is no sign of the next one's progress.
    for output in job.outputs.values():
        output.data = re.sub(rb"did step", b"had done step", output.data)


def _end_if_it_stays(job):
    if "TRAINING_JOB_ARN" not in job.variables:
        job.succeeds()
        return
    job.wait_for("stays until the container is ended")
    for host in job.names:
        assert job.path(host, "output/success").exists(), job.logs
        job.kill(host)
    job.wait()


def survive(make_job, directory, faults, dice):
    """Runs jobs until one finishes, and gives that. `faults` has (kind, is in a save) pairs."""
    bucket, job, step, stopped_at = Bucket(Path(directory, "bucket")), None, 4, 0
    for fault, is_in_save in [*faults, (None, False)]:
        if not job:
            job = bucket.download(make_job()).start()
        job.wait_for("did step")
        first = steps_of(job)[0]
        assert not stopped_at or first == stopped_at + 1, f"a stop has cost steps\n{job.logs}"
        if not fault:
            return job.succeeds()
        # The first checkpoint is whole by then. Without one, there is nothing to fall back on.
        step, stopped_at = max(step, first) + dice.randint(1, 3), 0
        host = dice.choice(job.names)
        recent = _await_moment(job, dice, host, step, is_in_save)
        if fault == "crash":
            _crash(job, host)
            continue
        if fault == "stop":
            job.stop(host)
            _end_if_it_stays(job)
            stopped_at, recent = steps_of(job)[-1], ()
            assert not any(files_in(job.path(h, "model")) for h in job.names), (
                "it has written a model"
            )
        else:
            job.kill(host)
            job.wait()
        bucket.upload(job, lost={path for path in sorted(recent) if dice.random() < 0.5})
        job.close()
        job = None


def run(framework, faults, seed):
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:

        def make_job():
            folder = tempfile.mkdtemp(dir=directory)
            job = ClusterJob(folder, files_of(framework), GIVEN, OFFLINE)
            return stack.enter_context(contextlib.closing(job))

        job = survive(make_job, directory, faults, random.Random(seed))
        assert weights_of(job) == reference(framework), f"the weights differ\n{job.logs}"


def main(runs, first_seed=0):
    wrong = 0
    for seed in range(first_seed, first_seed + runs):
        dice, framework = random.Random(seed), FRAMEWORKS[seed % len(FRAMEWORKS)]
        faults = [(dice.choice(FAULTS), dice.random() < 0.5) for _ in range(3)]
        story = ", ".join(f"{fault}{' in a save' * is_in_save}" for fault, is_in_save in faults)
        try:
            run(framework, faults, seed)
            print(f"seed {seed}: {framework}: {story}: passed", flush=True)
        except AssertionError as error:
            wrong += 1
            print(f"seed {seed}: {framework}: {story}: FAILED: {error}", flush=True)
    print(f"{runs - wrong} passed, {wrong} failed")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
