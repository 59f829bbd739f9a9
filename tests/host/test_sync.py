"""Intermediate output, from real jobs to a real S3 server."""

import contextlib
import hashlib
import itertools
import os
import select
import signal
import socket
import ssl
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

import boto3
import psutil
import pytest

from harness import PATIENCE, TRAIN, is_gone, write_files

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


@pytest.fixture
def sync(solo, s3):
    return lambda *args, **options: SyncJob(solo, s3, *args, **options)


@pytest.fixture
def proxies(s3):
    with contextlib.ExitStack() as stack:
        yield lambda tls=None: stack.enter_context(contextlib.closing(Proxy(s3, tls)))


@pytest.fixture
def proxy(proxies):
    return proxies()


def under_limit(name, value):
    """`train` in a user namespace, whose limits are its own."""
    limit = f"echo {value} > /proc/sys/user/{name}"
    argv = ["unshare", "--user", "--map-root-user", "sh", "-c"]
    if subprocess.run([*argv, limit], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("user namespaces are not available")
    return [*argv, f'{limit} && exec "$0"', TRAIN]


@pytest.fixture
def no_inotify(tmp_path):
    """As on macOS, whose C library lacks the calls."""
    module = "raise AttributeError('symbol not found: inotify_init1')"
    write_files(tmp_path / "hooks", {"inotify_simple.py": module})
    return {"PYTHONPATH": str(tmp_path / "hooks")}


@pytest.mark.parametrize("means", ["inotify", "none", "too few watches"])
def test_files_arrive_while_the_job_runs_however_they_are_made(sync, no_inotify, means):
    job = sync("""
        write("first")
        pause()
        write("a/b/c/deep", "deep")
        write("empty", "")
        write("renamed.tmp", "renamed"); os.rename("renamed.tmp", "renamed")
        write(base / "outside", "moved in"); os.rename(base / "outside", "moved")
        write(base / "tree/sub/leaf", "leaf"); os.rename(base / "tree", "tree")
        write(base / "target", "linked"); os.symlink(base / "target", "soft"); os.link(base / "target", "hard")
        os.symlink(".", "circle"); os.symlink("nowhere", "dangling"); os.mkfifo("pipe")
        pause()
        os.rename("tree", "new")
        write("tree/sub/again", "again")
        pause()
        write("new/sub/later", "later")
        write("first", "y")
        pause()
    """)
    if means == "too few watches":
        job.start(argv=under_limit("max_inotify_watches", 2))
    else:
        job.start(no_inotify if means == "none" else None)
    made = {"a/b/c/deep": "deep", "empty": "", "renamed": "renamed", "moved": "moved in"}
    made.update({"tree/sub/leaf": "leaf", "soft": "linked", "hard": "linked"})
    renamed = {"new/sub/leaf": "leaf", "tree/sub/again": "again"}
    later = {"new/sub/later": "later", "first": "y"}
    for step in ({"first": "x"}, made, renamed, later):
        job.arrives(step).resume()
    stored = job.ends().stored()
    stored.pop("renamed.tmp", None)
    assert stored == {**made, **renamed, **later}
    assert ("Polling for intermediate output" in job.log) == (means != "inotify")
    assert "NOT UPLOADED" not in job.log


def test_with_no_inotify_instance_left_it_polls(sync):
    job = sync("write('a'); pause()").start(argv=under_limit("max_inotify_instances", 0))
    job.arrives({"a": "x"}).resume().loses_nothing({"a": "x"})
    assert "Polling for intermediate output, because inotify is not available" in job.log


@pytest.mark.parametrize("ending", ["success", "failure", "stop"])
def test_the_sweep_takes_the_last_versions_and_files_never_closed(sync, ending):
    job = sync(f"""
        def end(*_):
            for n in range(30):
                write(str(n), "x" * (n % 2))
                write("a/b/live", str(n))
            os.write(log, b" last")
            os._exit({3 if ending == "failure" else 0})
        signal.signal(signal.SIGTERM, end)
        log = os.open("log", os.O_WRONLY | os.O_CREAT)
        os.write(log, b"first")
        write("a/b/live", "first")
        pause()
        end()
    """).start()
    job.arrives({"a/b/live": "first"})
    # Open beyond the script's life, so that no close can announce it.
    with open(f"{job.folder}/held", "w") as held:
        print("held", end="", file=held, flush=True)
        if ending == "stop":
            job.paused().job.process.terminate()
        else:
            job.resume()
        expected = {str(n): "x" * (n % 2) for n in range(30)}
        expected.update({"a/b/live": "29", "log": "first last", "held": "held"})
        job.loses_nothing(expected, 3 if ending == "failure" else 0)


@pytest.mark.parametrize("polling", [False, True])
def test_a_rewrite_that_changes_neither_size_nor_times_wins(sync, no_inotify, polling):
    job = sync("""
        write("stamped", "old"); os.utime("stamped", (1, 1))
        write(base / "mapped", "...")
        with open(base / "mapped", "r+b") as file:
            # Only the first store into a clean page moves the file's times.
            memory = mmap.mmap(file.fileno(), 3)
        memory[:] = b"old"
        os.rename(base / "mapped", "mapped")
        pause()
        write("stamped", "new"); os.utime("stamped", (1, 1))
        memory[:] = b"new"
    """).start(no_inotify if polling else None)
    job.arrives({"stamped": "old", "mapped": "old"}).resume()
    job.loses_nothing({"stamped": "new", "mapped": "new"})


def test_odd_names_arrive_and_an_impossible_one_is_listed(sync):
    names = ["a b", "a+b", "a%20b", "?#&=", "é/名前", "line\nbreak", "-rf", ".hidden", "q\"'", "~"]
    too_long = "/".join(["n" * 250] * 5)
    job = sync(f"""
        for name in {names!a}:
            write(name, ascii(name))
        write(os.fsdecode(b"latin-\\xe9"))
        pause()
        write({too_long!r})
    """).start()
    expected = {"latin-%E9": "x", **{name: ascii(name) for name in names}}
    job.arrives(expected)
    assert job.resume().ends().stored() == expected
    assert list(job.lost()) == [too_long]


ONE_BY_ONE = "for name in 'abc': write(base / name); os.rename(base / name, name); pause()"


def upload_one_by_one(job):
    for name in "abc":
        job.arrives({name: "x"}).resume()
    job.loses_nothing(dict.fromkeys("abc", "x"))


def test_uploads_work_over_tls_with_a_roles_credentials(sync, s3, proxies, tmp_path):
    certificate, key = tmp_path / "certificate", tmp_path / "key"
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    proxy = proxies(tls)
    sts = boto3.client(
        "sts",
        s3.variables["AWS_REGION"],
        endpoint_url=s3.variables["S3_ENDPOINT_URL"],
        aws_access_key_id=s3.variables["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=s3.variables["AWS_SECRET_ACCESS_KEY"],
    )
    with contextlib.closing(sts):
        role = sts.assume_role(RoleArn="arn:xxx:xxx:xxx:xxxx", RoleSessionName="job")["Credentials"]
    variables = {
        **proxy.variables,
        "AWS_ACCESS_KEY_ID": role["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": role["SecretAccessKey"],
        "AWS_SESSION_TOKEN": role["SessionToken"],
        "AWS_CA_BUNDLE": str(certificate),
    }
    upload_one_by_one(sync(ONE_BY_ONE).start(variables))


def test_a_configured_proxy_is_never_bypassed(sync, proxy):
    upload_one_by_one(sync(ONE_BY_ONE).start({"http_proxy": proxy.url}))
    assert proxy.count(b"PUT http://") == 3


def test_an_overflow_of_the_event_queue_loses_nothing(sync):
    events = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    job = sync(f"""
        write("same", "old"); write("kept"); write("a"); write("b")
        pause()
        # The kernel merges equal neighbours, hence two names.
        for _ in range({events} // 2 + 1):
            os.close(os.open("a", os.O_WRONLY)); os.close(os.open("b", os.O_WRONLY))
        write("same", "new"); write("unseen/file")
        pause()
        write("unseen/later")
        pause()
    """).start()
    expected = {"same": "old", "kept": "x", "a": "x", "b": "x"}
    uploader = job.arrives(expected).uploader()
    uploader.suspend()
    job.resume().paused()
    uploader.resume()
    job.arrives({"same": "new", "unseen/file": "x"}).resume().arrives({"unseen/later": "x"})
    job.resume().loses_nothing({**expected, "same": "new", "unseen/file": "x", "unseen/later": "x"})


def test_the_folder_may_be_replaced_and_the_script_may_write_its_own_failure_file(sync):
    job = sync("""
        write("before")
        pause()
        write(base / "output/failure", "my reason")
        os.chdir(base); shutil.rmtree(folder)
        write(folder / "after")
        pause()
        write(folder / "last")
        sys.exit(1)
    """).start()
    job.arrives({"before": "x"}).resume().arrives({"after": "x"}).resume()
    job.loses_nothing({"before": "x", "after": "x", "last": "x"}, 1)


def test_uploads_overlap_and_training_does_not_wait_for_them(sync, proxy):
    proxy.hold()
    job = sync("""
        for n in range(8):
            write(str(n), "old")
        pause()
        write("0", "new")
        write("brief")
        pause()
        os.unlink("brief")
        write("deleted", "x" * 2_000_000); os.unlink("deleted")
        write("left", "x" * 2_000_000); os.rename("left", base / "left")
        write("draft/final.tmp"); os.rename("draft/final.tmp", "draft/final"); os.rename("draft", "done")
        print("trained", flush=True)
    """).start(proxy.variables)
    until(lambda: proxy.count(b"PUT") == 8)
    uploader = job.resume().uploader()
    until(lambda: any(file.path.endswith("/brief") for file in uploader.open_files()))
    job.resume().job.out.wait_for("trained")
    proxy.released.set()
    job.loses_nothing(
        {"0": "new", "brief": "x", "done/final": "x", **{str(n): "old" for n in range(1, 8)}}
    )
    assert {"  deleted", "  left"} <= set(job.log.partition("deleted or moved")[2].splitlines())


def test_a_large_file_takes_bounded_memory_and_no_copy(sync, tmp_path):
    size = 32 * PART + 1
    job = sync(f"""
        with open("large", "wb") as file:
            for offset in range(0, {size}, {PART}):
                file.seek(offset); file.write(b"%d" % (offset // {PART} % 10))
        pause()
    """).start()
    uploader, opened = job.uploader(), set()

    def has_arrived():
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{uploader.pid}/fd").iterdir():
                if link.is_file() and link.stat().st_size > PART:
                    opened.add(os.readlink(link))
        return job.names()

    until(has_arrived)
    status = Path(f"/proc/{uploader.pid}/status").read_text()
    assert int(status.partition("VmHWM:")[2].split()[0]) * 1024 < size * 0.75
    assert opened == {f"{job.folder}/large"}
    job.resume().ends()
    body = job.s3.get_object(Bucket="bucket", Key=f"{job.prefix}large")["Body"]
    with open(job.folder / "large", "rb") as file:
        assert all(chunk == file.read(len(chunk)) for chunk in body.iter_chunks(PART))
        assert file.tell() == size
    job.s3.delete_object(Bucket="bucket", Key=f"{job.prefix}large")


def test_a_large_file_rewritten_on_its_way_is_never_stored_mixed(sync, proxy):
    proxy.hold(b"partNumber")
    job = sync(f"""
        write(base / "large", "a" * {PART + 1}); os.rename(base / "large", "large")
        pause()
        with open("large", "r+") as file:
            file.write("b" * {PART + 1})
    """).start(proxy.variables)
    until(lambda: proxy.count(b"partNumber") == 2)
    job.resume().job.err.wait_for("The job succeeded")
    proxy.released.set()
    stored = job.ends().read("large")
    assert hashlib.sha256(stored).digest() == hashlib.sha256(b"b" * (PART + 1)).digest()
    completions = [r for r in proxy.requests if r.startswith(b"POST") and b"uploadId" in r]
    assert len(completions) == 1
    assert not job.unfinished_uploads("large")


def test_a_dead_uploader_is_replaced_and_repeats_nothing(sync, proxy):
    job = sync("""
        write("early")
        pause()
        write("second")
        pause()
        write("meanwhile")
        pause()
        write("last")
    """).start(proxy.variables)
    job.arrives({"early": "x"}).resume().arrives({"second": "x"})
    first = job.uploader()
    first.suspend()
    job.resume().paused()
    first.kill()
    job.arrives({"meanwhile": "x"}).resume()
    job.loses_nothing(dict.fromkeys(["early", "second", "meanwhile", "last"], "x"))
    assert "Restarting the uploader of intermediate output: killed by signal 9" in job.log
    assert proxy.count(b"/early ") == 1


def test_an_uploader_that_cannot_start_leaves_a_list(sync):
    job = sync("write('a'); write('b/c')").start({"S3_ENDPOINT_URL": "not an address"}).ends()
    assert list(job.lost()) == ["a", "b/c"]
    assert job.lost()["a"].startswith("the uploader died: ValueError: Invalid endpoint")


def test_a_refusal_is_listed_without_waiting_for_a_deadline(sync):
    job = sync("write('a'); write('b\\nc')", bucket="missing").start().ends()
    assert list(job.lost()) == ["a", r"'b\nc'"]
    assert all("NoSuchBucket" in reason for reason in job.lost().values())
    assert "Giving up" not in job.log


def test_slow_endings(sync, proxies):
    """Each of these has to outlast a real time limit, so they run side by side."""
    # The pauses between ten attempts add up to more than 10 s.
    outage = proxies()
    outage.admit = lambda request: outage.count(b"/0 ") > 10
    patient = sync("for n in range(3): write(str(n))").start(outage.variables)

    broken_part = proxies()
    broken_part.admit = lambda request: (
        b"partNumber=2" not in request or broken_part.count(b"partNumber=2") > 3
    )
    large = sync(f"write(base / 'large', 'a' * {PART + 1}); os.rename(base / 'large', 'large')")
    large.start(broken_part.variables)

    down = proxies()
    down.admit = lambda request: b"/lost " not in request
    failed = sync("write('lost'); write('kept'); sys.exit(3)").start(down.variables)

    back = proxies()
    back.admit = lambda request: back.count(b"/0 ") > 10
    failed_in_outage = sync("write('0'); sys.exit(3)").start(back.variables)

    # The launcher is told that its stop came long ago.
    late = library_call(
        sync(""),
        "os.rename(output / 'intermediate/a', output / 'intermediate/lost')\nimport time; sync.finish(succeeded=True, stopped_at=lambda: time.monotonic() - 200)",
        down.variables,
    )

    hung = sync("write('kept'); pause(); write('lost'); pause()").start()
    uploader = hung.arrives({"kept": "x"}).uploader()
    uploader.suspend()
    hung.resume().paused().job.process.terminate()

    failed_in_outage.loses_nothing({"0": "x"}, 3)
    assert "the stop's time ran out" in late.ends().log

    assert failed.ends(3).stored() == {"kept": "x"}
    assert list(failed.lost()) == ["lost"]
    assert "Giving up on intermediate output: no upload succeeded for 20 s" in failed.log

    hung.job.wait()
    assert hung.lost()["lost"] == "no upload succeeded for 20 s"
    assert is_gone(uploader.pid)

    large.loses_nothing({"large": "a" * (PART + 1)})
    assert broken_part.count(b"partNumber=1") == 1

    patient.loses_nothing({"0": "x", "1": "x", "2": "x"})
    assert "warning: Cannot upload the intermediate file" in patient.log


def library_call(job, code, variables=None):
    program = f"""
        import os, signal, sys
        from pathlib import Path
        from trainlaunch.sync import start_sync
        output = Path({str(job.folder.parent)!r})
        sync = start_sync(str(output), {job.destination!r}, "test-job", None)
        (output / "intermediate/a").write_text("x")
    """
    source = textwrap.dedent(program) + textwrap.dedent(code)
    return job.start(variables, [sys.executable, "-c", source])


def test_join_waits_for_a_result_file_and_boto3_stays_out_of_the_launcher(sync):
    code = """
        sync.join(0)
        (output / "intermediate/b").write_text("x")
        (output / "success").touch()
        sync.join()
        sync.join()
        sync.finish(succeeded=True)
        assert not {"boto3", "botocore"} & set(sys.modules)
        os._exit(0)
    """
    library_call(sync(""), code).loses_nothing({"a": "x", "b": "x"})


def test_a_caller_that_never_joins_still_gets_the_sweep(sync):
    library_call(sync(""), "").loses_nothing({"a": "x"})


def test_the_uploader_dies_with_a_killed_launcher_even_in_mid_request(sync, proxy):
    proxy.hold()
    job = library_call(sync(""), "signal.pause()", proxy.variables)
    until(lambda: proxy.requests)
    uploader = job.uploader()
    job.job.process.kill()
    until(lambda: is_gone(uploader.pid))
    job.ends(-signal.SIGKILL)


def test_a_folder_that_exists_is_left_to_the_platform(sync):
    job = sync("write('a')")
    job.folder.mkdir(parents=True)
    job.start().loses_nothing({})


def test_a_destination_outside_s3_is_a_warning(solo):
    script = "import os; open(os.environ['SM_OUTPUT_INTERMEDIATE_DIR'] + '/a', 'w').close()"
    job = solo({"t.py": script}, {"sagemaker_s3_output": "file:///out"}).run()
    assert job.status == 0, job.err.text
    assert "file:///out is not an S3 address" in job.err.text


def test_a_link_to_a_folder_elsewhere_is_listed(sync):
    job = sync(
        "write(base / 'logs/a'); os.symlink(base / 'logs', 'out'); write('d/a'); os.symlink('d', 'in')"
    )
    assert job.start().ends().lost() == {"out": "it is a link to a folder elsewhere"}
