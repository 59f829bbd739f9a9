"""A machine on the test's own bridge that is no part of the job, and talks to its ports anyway."""

import contextlib
import json
import random
import socket
import subprocess
import tempfile

from trainlaunch import Failure
from trainlaunch.cluster import wire
from trainlaunch.cluster.link import Tie
from trainlaunch.model.record import to_json
from trainlaunch.model.settings import Settings

LEADER, FOLLOWER = ("10.77.0.2", 7700), ("10.77.0.3", 7722)


def babble(address):
    noise = random.Random(1).getrandbits(800_000).to_bytes(100_000, "big")
    for garbage in (b"", b"GET / HTTP/1.1\r\n\r\n", b"[" * 60000 + b"\n", b'{"v":1}\n', noise):
        with socket.create_connection(address, 30) as connection, contextlib.suppress(OSError):
            connection.sendall(garbage)
    return [socket.create_connection(address, 30) for _ in range(30)]


def pose_as(host):
    job = Tie(["algo-2", "algo-1", "algo-3"], host, 0, Settings(), "test-job").job
    hello = {
        "type": "hello",
        "job": job,
        "host": host,
        "session": "x",
        "nonce": "x",
        "signed": False,
    }
    failure = to_json(Failure(host, ""))
    with socket.create_connection(LEADER, 30) as connection, connection.makefile("rb") as lines:
        for frame in (hello, {"type": "proof"}):
            connection.sendall(json.dumps({"v": wire.VERSION, **frame}).encode() + b"\n")
            answer = json.loads(lines.readline())["type"]
            if answer == "refused":
                return answer
        connection.sendall(
            json.dumps({"v": wire.VERSION, "type": "Failed", "n": 0, "facts": [failure]}).encode()
            + b"\n"
        )
        return answer


idle = babble(LEADER)
print("posed", pose_as("algo-3"), flush=True)
input()
idle += babble(FOLLOWER)
with tempfile.TemporaryDirectory() as directory:
    key = f"{directory}/key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", key], check=True)
    options = ["-oBatchMode=yes", "-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null"]
    argv = ["ssh", "-F/dev/null", *options, "-i", key, "-p", str(FOLLOWER[1]), FOLLOWER[0], "true"]
    refusal = subprocess.run(argv, capture_output=True, text=True).stderr
print("ssh", "denied" if "Permission denied (publickey)" in refusal else refusal)
