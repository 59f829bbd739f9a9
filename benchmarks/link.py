"""The leader's time and memory for a whole job with simulated followers, on loopback.

The followers speak the real protocol, with a secret, from a second process.
"""

import os
import queue
import resource
import socket
import subprocess
import sys
import time

import psutil

from trainlaunch.cluster import wire
from trainlaunch.cluster.leader import Leader
from trainlaunch.cluster.link import Tie
from trainlaunch.cluster.messages import Done, Ready, Start, Verdict
from trainlaunch.model.settings import Settings

KEY = "ecdsa-sha2-nistp256 " + "A" * 140


def tie(followers, port):
    return Tie(
        [f"algo-{n}" for n in range(followers + 1)], "algo-0", port, Settings(), "job", "secret"
    )


def follower(job, host, port):
    """A generator that pauses wherever it must wait for all the others."""
    with socket.create_connection(("127.0.0.1", port), 60) as connection:
        codec = wire.Codec()
        frames = (
            f for data in iter(lambda: connection.recv(4096), b"") for f in codec.decode(data)
        )

        def exchange(frame, expected):
            connection.sendall(codec.encode(frame))
            return expected and next(f for f in frames if f["type"] == expected)

        hello = {
            "type": "hello",
            "job": job,
            "host": host,
            "session": "s",
            "nonce": "n",
            "signed": True,
        }
        nonce = exchange(hello, "challenge")["nonce"]
        codec.protect("secret", ascii([job, host, "s", "n", nonce]), leader=False)
        exchange({"type": "proof"}, "welcome")
        exchange({**wire.to_frame(Ready(host, KEY)), "n": 0}, None)
        yield
        exchange({"type": "ping"}, "Start")
        exchange({**wire.to_frame(Done(False)), "n": 1}, None)
        yield
        assert exchange({"type": "ping"}, "Verdict")["succeeded"]


def follow(count, port):
    shared = tie(count, port)
    job = shared.job
    followers = [follower(job, host, port) for host in shared.hosts[1:]]
    input()
    for _ in range(3):
        for each in followers:
            next(each, None)


def lead(count, port):
    heard = queue.SimpleQueue()
    leader = Leader(tie(count, port), heard.put)
    with subprocess.Popen(
        [sys.executable, __file__, "follow", str(count), str(port)], stdin=subprocess.PIPE
    ) as others:
        memory, cpu = psutil.Process().memory_info().rss, time.process_time()
        leader.start()
        leader.send(Ready())
        others.stdin.write(b"\n")
        others.stdin.close()
        assert isinstance(heard.get(timeout=60), Start)
        grown = psutil.Process().memory_info().rss - memory
        leader.send(Done(False))
        news = iter(lambda: heard.get(timeout=60), None)
        assert next(message for message in news if isinstance(message, Verdict)).succeeded
        leader.close()
    cpu = time.process_time() - cpu
    print(
        f"{count:5} followers: {cpu:.2f} s of CPU ({1e3 * cpu / count:.2f} ms each), "
        f"{grown / 1e6:.1f} MB ({grown / 1e3 / count:.1f} kB each)"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        {"follow": follow, "lead": lead}[sys.argv[1]](*map(int, sys.argv[2:]))
    else:
        for size in (250, 500, 1000, 2000):
            subprocess.run(
                [sys.executable, __file__, "lead", str(size), str(20000 + os.getpid() % 9999)],
                check=True,
            )
