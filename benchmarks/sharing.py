"""Sharing checkpoints among 4 hosts before a restart, against copying them by hand."""

import contextlib
import os
import re
import sys
import time
from functools import partial
from pathlib import Path

import psutil

from timing import LEADER, medians, report, started_job
from harness import TRAIN, settings

HOSTS = 4
# Each host writes its share, and the clock starts when all have.
WRITE = """
    import os, socket, sys, time
    folder, host = "/opt/ml/checkpoints", os.environ["HOST"]
    count, size = (int(os.environ[name]) for name in ("COUNT", "SIZE"))
    if not os.path.exists("/opt/ml/began"):
        open("/opt/ml/began", "w")
        piece = os.urandom(min(size, 10**6))
        for number in range(count):
            os.makedirs(inner := f"{folder}/{host}/{number // 1000}", exist_ok=True)
            with open(f"{inner}/{number}", "wb") as file:
                file.writelines([piece] * (size // len(piece)))
        os.sync()
        print("written", flush=True)
        open("/opt/ml/go").read()
        sys.exit(os.environ.get("STATUS"))
    print(f"shared at {time.time()}", flush=True)
    time.sleep(600)
"""
# The floor knows what to copy and checks nothing. One tar stream for each pair, all at once.
BY_HAND = """
    import os, socket, subprocess, sys, threading, time
    host, server = os.environ["HOST"], socket.create_server(("", 9000))
    def send():
        while True:
            connection = server.accept()[0]
            with connection:
                if sys.argv[1] == "tar":
                    subprocess.Popen(["tar", "-b", "2048", "-c", host], stdout=connection)
                else:
                    threading.Thread(target=send_file, args=(connection.dup(),)).start()
    def send_file(connection):
        with connection, open(f"{host}/0/0", "rb") as file:
            connection.sendfile(file)
    def receive(other):
        with socket.create_connection((other, 9000)) as connection:
            if sys.argv[1] == "tar":
                subprocess.run(["tar", "-b", "2048", "-Bx"], stdin=connection, check=True)
            else:
                os.makedirs(f"{other}/0")
                with open(f"{other}/0/0", "wb") as file:
                    subprocess.run(["cat"], stdin=connection, stdout=file, check=True)
    os.chdir("/opt/ml/checkpoints")
    threading.Thread(target=send, daemon=True).start()
    subprocess.run([sys.executable, "/opt/ml/code/t.py"], check=True)
    others = [f"algo-{n}" for n in range(1, 5) if f"algo-{n}" != host]
    threads = [threading.Thread(target=receive, args=(other,)) for other in others]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    print(f"shared at {time.time()}", flush=True)
    time.sleep(600)
"""
IN_MEMORY = "sh", "-c", 'mount -t tmpfs tmpfs /opt/ml/checkpoints && exec "$@"', "sh"
peaks = {}


def measure(count, size, way):
    """Seconds from the crash until every host's script runs again, or until all have copied."""

    def command(host):
        own = ["STATUS=fault", TRAIN] if way == "train" else [sys.executable, "hand.py", way]
        # A disk would take minutes to delete so many files again.
        return [*(IN_MEMORY if count > 1 else ()), "env", f"HOST={host}", *own]

    files, given = (
        {"t.py": WRITE, "hand.py": BY_HAND},
        settings(distribution="direct", max_restarts=1),
    )
    with started_job(files, given, HOSTS, command, {"COUNT": str(count), "SIZE": str(size)}) as job:
        job.wait_for("written")
        # Long enough that no save seems to be under way.
        time.sleep(1)
        began = time.time()
        for host in job.names:
            with contextlib.suppress(OSError):
                os.close(os.open(job.path(host, "go"), os.O_WRONLY | os.O_NONBLOCK))
        job.wait_for("shared at")
        for host in job.names:
            folder = Path(f"/proc/{job.hosts[host].processes()[0].pid}/root/opt/ml/checkpoints")
            sizes = [path.stat().st_size for path in folder.glob("*/*/*")]
            assert sizes == [size] * count * HOSTS
        if way == "train":
            peaks[count] = max(map(peak_memory, job.hosts[LEADER].processes()))
        logs = "".join(output.text for output in job.outputs.values())
    return max(map(float, re.findall(r"shared at ([\d.]+)", logs))) - began


def peak_memory(process):
    with contextlib.suppress(OSError, psutil.Error), open(f"/proc/{process.pid}/status") as file:
        return int(re.search(r"VmHWM:\s*(\d+)", file.read())[1]) / 1000
    return 0


if __name__ == "__main__":
    for title, count, size, floors in [
        ("2 GB", 1, 500 * 10**6, ("sendfile", "tar")),
        ("10,000 files", 2_500, 1000, ("tar",)),
        ("100,000 files", 25_000, 1000, ("tar",)),
    ]:
        ways = {"trainlaunch": "train", **{floor: floor for floor in floors}}
        contenders = {name: partial(measure, count, size, way) for name, way in ways.items()}
        report(f"{title} among {HOSTS} hosts", medians(contenders, 5 if count == 1 else 3))
        print(f"{title}: the leader's launcher has peaked at {peaks[count]:.0f} MB")
