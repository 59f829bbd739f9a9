"""Jobs with intermediate output, and a proxy that stands between them and a real S3 server."""

import contextlib
import itertools
import os
import select
import socket
import subprocess
import sys
import textwrap
import threading
import time
from urllib.parse import urlsplit

import psutil
import pytest

from harness import PATIENCE, TRAIN

PART = 8 << 20
PRELUDE = """
import mmap, os, shutil, signal, sys, time
from pathlib import Path
base = Path(os.environ["SAGEMAKER_BASE_DIR"])
folder = base / "output/intermediate"
os.chdir(folder)

def write(name, text="x"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)

def pause(steps=open(base / "steps", "rb+", buffering=0)):
    print("paused", flush=True)
    steps.read(1)
"""
_numbers = itertools.count()


def until(condition):
    """S3 and /proc announce nothing, so ask again. Returns the first true answer."""
    deadline = time.monotonic() + PATIENCE
    while not (answer := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return answer


class SyncJob:
    """A job whose script runs in the synced folder, and waits at each pause() for resume()."""

    def __init__(self, solo, s3, script, bucket="bucket"):
        self.s3, self._pauses = s3, 0
        place = f"sync-{next(_numbers)}"
        self.prefix = f"{place}/test-job/output/intermediate/"
        self.destination = f"s3://{bucket}/{place}"
        files = {"t.py": PRELUDE + textwrap.dedent(script)}
        self.job = solo(files, {"sagemaker_s3_output": self.destination})
        self.folder = self.job.base / "output/intermediate"
        os.mkfifo(self.job.base / "steps")

    def start(self, variables=None, argv=(TRAIN,)):
        self.job.start({**self.s3.variables, **(variables or {})}, argv)
        return self

    def paused(self):
        self.job.out.wait_for("paused", self._pauses + 1)
        return self

    def resume(self):
        self.paused()
        self._pauses += 1
        (self.job.base / "steps").write_text(".")
        return self

    def ends(self, status=0):
        assert self.job.wait().status == status, self.log
        return self

    def loses_nothing(self, expected, status=0):
        assert self.ends(status).stored() == expected, self.log
        assert "NOT UPLOADED" not in self.log

    @property
    def log(self):
        return self.job.err.text

    def lost(self):
        """The files in the log's last list, with their reasons."""
        lines = self.log.partition("error: Intermediate output was NOT UPLOADED")[2].splitlines()
        return dict(line[2:].split(": ", 1) for line in lines if line.startswith("  "))

    def uploader(self):
        def find():
            for process in psutil.Process(self.job.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if "trainlaunch.sync.uploader" in process.cmdline():
                        return process

        return until(find)

    def names(self):
        pages = self.s3.get_paginator("list_objects_v2").paginate(
            Bucket="bucket", Prefix=self.prefix
        )
        keys = [item["Key"] for page in pages for item in page.get("Contents", ())]
        return {key[len(self.prefix) :] for key in keys}

    def read(self, name):
        return self.s3.get_object(Bucket="bucket", Key=self.prefix + name)["Body"].read()

    def stored(self):
        return {name: self.read(name).decode() for name in self.names()}

    def arrives(self, expected):
        until(lambda: expected.items() <= self.stored().items())
        return self

    def unfinished_uploads(self, name):
        answer = self.s3.list_multipart_uploads(Bucket="bucket", Prefix=self.prefix + name)
        return answer.get("Uploads", [])


class Proxy:
    """Stands before MinIO. `admit` sees the start of each request: it may block, or refuse it."""

    def __init__(self, s3, tls=None):
        self._tls = tls
        self._target = "127.0.0.1", urlsplit(s3.variables["S3_ENDPOINT_URL"]).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._listener.getsockname()[1]}"
        self.variables = {"S3_ENDPOINT_URL": self.url}
        self.admit = lambda request: True
        self.requests = []
        self.released = threading.Event()
        self._sockets = [self._listener]
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def hold(self, matching=b""):
        """Until `released` is set."""
        self.admit = lambda request: matching not in request or self.released.wait(PATIENCE)

    def count(self, matching):
        return sum(matching in request for request in list(self.requests))

    def close(self):
        self.released.set()
        self._hang_up(self._listener)
        self._acceptor.join()
        self._hang_up(*self._sockets)
        for connection in self._sockets:
            connection.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(self._target)
                self._sockets += client, server
                threading.Thread(target=self._pass_on, args=(client, server), daemon=True).start()

    def _pass_on(self, client, server):
        with contextlib.suppress(OSError, ValueError):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                client = self._tls.wrap_socket(client, server_side=True)
                self._sockets.append(client)
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    break
                if data.startswith((b"PUT /", b"PUT http:", b"POST /", b"DELETE /")):
                    request = data.partition(b"\r\n\r\n")[0]
                    self.requests.append(request)
                    if not self.admit(request):
                        break
                (server if source is client else client).sendall(data)
        self._hang_up(client, server)

    @staticmethod
    def _hang_up(*connections):
        for connection in connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def under_limit(name, value):
    """`train` in a user namespace, whose limits are its own."""
    limit = f"echo {value} > /proc/sys/user/{name}"
    argv = ["unshare", "--user", "--map-root-user", "sh", "-c"]
    if subprocess.run([*argv, limit], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("user namespaces are not available")
    return [*argv, f'{limit} && exec "$0"', TRAIN]


def library_call(job, code, variables=None):
    program = f"""
        import os, signal, sys
        from pathlib import Path
        from trainlaunch.sync.handle import start_sync
        output = Path({str(job.folder.parent)!r})
        sync = start_sync(str(output), {job.destination!r}, "test-job", None)
        (output / "intermediate/a").write_text("x")
    """
    source = textwrap.dedent(program) + textwrap.dedent(code)
    return job.start(variables, [sys.executable, "-c", source])
