"""The launcher of trees.py. Like the deepspeed command, it exits as its first rank to fail."""

import os
import signal
import subprocess
import sys

import mpi4py.run  # noqa: F401  A framework, which brings the watcher.

# Each rank reads its own pipe, which ends when the culprit has gone.
reader, writer = os.pipe()
ranks = []
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
signal.getsignal(signal.SIGTERM).__code__ = signal.getsignal(signal.SIGTERM).__code__.replace(
    co_filename="/site-packages/launcher.py"
)
for rank in range(int(os.environ["RANKS"])):
    is_culprit = str(rank) == os.environ["CULPRIT"]
    variables = {**os.environ, "RANK": str(rank), "TORCHELASTIC_RUN_ID": "tree"}
    end = {"stdin": reader} if not is_culprit else {"pass_fds": [writer]}
    ranks.append(subprocess.Popen([sys.executable, "t.py"], env=variables, **end))
os.close(writer)
running = {rank.pid: rank for rank in ranks}
for _ in ranks:
    ended, ending = os.wait()
    running.pop(ended)
    status = -os.WTERMSIG(ending) if os.WIFSIGNALED(ending) else os.WEXITSTATUS(ending)
    if status:
        for other in running.values():
            other.kill()
        sys.exit(status)
