"""One Trainer job on two hosts through five interruptions: the steps done twice, and the time.

The original's script saves every 20 steps and resumes by itself. It gets no stop and has no
restarts, so each interruption needs a new job. The service's own time to start one is left out, and
so are the 120 s for which it waits after a stop.
"""

import contextlib
import re
import signal
import tempfile
import time
from pathlib import Path

from timing import LEADER, gated, original_train
from frameworks import SORTED
from harness import TRAIN, ClusterJob, settings
from interruptions import OFFLINE, Bucket, files_of, weights_of

STEPS = 120
FAULTS = [("stop", 17), ("crash", 33), ("stop", 54), ("lost host", 71), ("stop", 109)]
VARIABLES = {**OFFLINE, "STEPS": str(STEPS), "SAVE_STEPS": "20", "STEP_SECONDS": "0.5"}
TORCHRUN = {"sagemaker_torch_distributed_enabled": "true"}
FOR_ORIGINAL = {
    "SAGEMAKER_TRAINING_MODULE": "sagemaker_pytorch_container.training:main",
    "GLOO_SOCKET_IFNAME": "eth0",
    "SM_CHECKPOINT_DIR": "/opt/ml/checkpoints",
    "RESUMES_ITSELF": "1",
    "PYTHONUNBUFFERED": "1",
}


def measure(is_ours, faults):
    """Gives the steps that were done, the seconds and the weights."""
    given = {**TORCHRUN, **(settings(autosave=True, max_restarts=2) if is_ours else {})}
    own = {} if is_ours else FOR_ORIGINAL
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        needed, gate = gated(Path(directory))
        bucket, jobs, job, seconds = Bucket(Path(directory, "bucket")), [], None, 0
        for fault, step in [*faults, (None, STEPS)]:
            if not job:
                folder, variables = tempfile.mkdtemp(dir=directory), {**VARIABLES, **own, **needed}
                job = ClusterJob(folder, files_of("trainer"), given, variables, groups=SORTED)
                jobs.append(stack.enter_context(contextlib.closing(bucket.download(job))))
                for host in job.names:
                    job.path(host, "go").write_text("\n")
                began = time.monotonic()
                job.start(argv=[*gate, *([TRAIN] if is_ours else original_train())], pid_1=True)
            job.wait_for(f"did step {step}.", hosts=[LEADER])
            if fault == "crash" and is_ours:
                (rank,) = job.find("algo-1", lambda p: "with_trainer.py" in p.cmdline())
                rank.send_signal(signal.SIGKILL)
                continue
            if fault == "stop" and is_ours:
                job.stop(LEADER)
            elif fault:
                for host in job.names:
                    job.kill(host)
            job.wait()
            seconds += time.monotonic() - began
            bucket.upload(job)
            job = None
        done = sum(len(re.findall(r"did step \d+", job.outputs[LEADER].text)) for job in jobs)
        return done, seconds, weights_of(jobs[-1])


if __name__ == "__main__":
    only_stops = [("stop", step) for _, step in FAULTS]
    results = {
        "no interruption": measure(True, []),
        "five stops, trainlaunch": measure(True, only_stops),
        "five stops, original": measure(False, only_stops),
        "three stops, a crash and a lost host, trainlaunch": measure(True, FAULTS),
        "three stops, a crash and a lost host, original": measure(False, FAULTS),
    }
    for name, (done, seconds, weights) in results.items():
        assert weights == results["no interruption"][2], name
        print(f"{name}: {done - STEPS} steps done twice, {seconds:.0f} s")
