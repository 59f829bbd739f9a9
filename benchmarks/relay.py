"""1 GB of output: relayed twice under a container, and once with the rules and tags on."""

import subprocess
import sys
import tempfile
import time
from functools import partial

from timing import medians, report
from harness import TRAIN, SoloJob, settings

LINE = b"epoch 3 step 1200 loss=0.1234 lr=0.0001 ".ljust(99, b"x") + b"\n"
FILES = {
    "t.py": f"import os\nblock = {LINE!r} * 1000\nfor _ in range(10_000): os.write(1, block)",
    "container.py": """
        from sagemaker_training import entry_point, environment
        def main(): entry_point.run(environment.code_dir, "t.py", [])
    """,
}
RULES = settings(
    distribution="direct",
    rank_tags=True,
    progress_bar_interval=10,
    hang_timeout=600,
    progress_pattern=r"step \d+",
    fail_pattern=r"(?i)loss=(nan|inf)",
)


def run(argv, given=None, container=False):
    """The log is a pipe, as in a container, and `wc` reads it."""
    with tempfile.TemporaryDirectory() as base:
        host = {"current_host": "localhost", "hosts": ["localhost"]}
        job = SoloJob(base, FILES, given, resources=host)
        module = {"SAGEMAKER_TRAINING_MODULE": "container:main", "PYTHONPATH": f"{base}/code"}
        began = time.monotonic()
        done = subprocess.run(
            ["bash", "-c", 'set -o pipefail; "$@" | wc -c', "bash", *argv],
            env=job.variables(module if container else {}),
            cwd=job.base / "code",
            capture_output=True,
            check=True,
        )
        seconds = time.monotonic() - began
    assert int(done.stdout) >= 1e9 and b"too slow" not in done.stderr, done.stderr
    return seconds


if __name__ == "__main__":
    seconds = medians(
        {
            "trainlaunch": partial(run, [TRAIN], container=True),
            "with no container": partial(run, [TRAIN]),
            "cat": partial(run, ["sh", "-c", '"$0" t.py | cat', sys.executable]),
            "rules": partial(run, [TRAIN], RULES),
        },
        rounds=7,
    )
    rules = seconds.pop("rules")
    report("1 GB of output under a framework container", seconds)
    print(f"With the rules and tags on: {1000 / rules:.0f} MB/s")
