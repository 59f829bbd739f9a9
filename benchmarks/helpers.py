"""What a script's helper Pythons cost, and whether their failures or its output slow an end."""

import contextlib
import subprocess
import sys
import tempfile
import time
from functools import partial

import psutil

from timing import medians, report
from harness import TRAIN, SoloJob

ROUNDS = 9
# Each prints the CPU time of its 200 children.
STARTERS = {
    "t.py": """
        import os, subprocess, sys
        for _ in range(200): subprocess.run([sys.executable, "-c", "pass"])
        print(sum(os.times()[2:4]))
    """,
    "run.sh": """
        for _ in $(seq 200); do python -c pass; done
        awk '{print ($16 + $17) / 100}' /proc/$$/stat
    """,
}
SAVER = """
    import os, signal, subprocess, sys
    signal.signal(15, lambda *_: os._exit(0))
    failures, folders = {failures}, {folders}
    for n in range(folders): os.mkdir(str(n))
    for n in range(failures): subprocess.run([sys.executable, "-c", f"import absent_{{n}}"])
    print("underway")
    signal.pause()
"""
FAILING = "import sys; sys.stderr.write({!r}); print('underway'); sys.exit(1)"


@contextlib.contextmanager
def job_of(files):
    with tempfile.TemporaryDirectory() as base, contextlib.closing(SoloJob(base, files)) as job:
        yield job


def cpu_seconds(name, is_launched):
    with job_of({name: STARTERS[name]}) as job:
        bare = [sys.executable if name.endswith(".py") else "sh", name]
        options = {"env": job.variables(), "cwd": job.base / "code", "stderr": subprocess.DEVNULL}
        return float(subprocess.check_output([TRAIN] if is_launched else bare, **options))


def seconds_to_end(script, memory=None):
    """From the script's last line. With a list for the launcher's memory, the job is stopped."""
    with job_of({"run.sh": "RANK=0 python t.py", "t.py": script}) as job:
        job.start().out.wait_for("underway")
        if memory is not None:
            memory.append(psutil.Process(job.process.pid).children()[0].memory_info().rss / 1e6)
            job.process.terminate()
        began = time.monotonic()
        job.wait()
        return time.monotonic() - began


if __name__ == "__main__":
    for name in STARTERS:
        ways = {
            "alone": partial(cpu_seconds, name, False),
            "trainlaunch": partial(cpu_seconds, name, True),
        }
        report(f"CPU of 200 empty Pythons from {name}", medians(ways, ROUNDS))
    sizes = {"trainlaunch": (800, 30_000), "the same with neither": (0, 0)}
    memory = {name: [] for name in sizes}
    stops = {
        name: partial(
            seconds_to_end, SAVER.format(failures=failures, folders=folders), memory[name]
        )
        for name, (failures, folders) in sizes.items()
    }
    report("A stop after 800 failed children, with 30,000 folders", medians(stops, 3))
    for name, peaks in memory.items():
        print(f"The launcher's memory then, {name}: {max(peaks):.1f} MB")
    outputs = {"trainlaunch": "50%|" * 8000, "the same with no output": ""}
    ends = {name: partial(seconds_to_end, FAILING.format(text)) for name, text in outputs.items()}
    report("A failure after 32 kB of half progress bars", medians(ends, ROUNDS))
