"""Code from this machine and from a real S3 server, in every packing."""

import contextlib
import hashlib
import http.client
import http.server
import io
import os
import random
import shutil
import tarfile
import threading
import time

import pytest

from harness import write_files

pytestmark = pytest.mark.oldest_python

PART = 8 << 20
SCRIPT = "import json, lib.part; print(json.dumps(lib.part.ANSWER))"
FILES = {"t.py": SCRIPT, "lib/part.py": "ANSWER = 42", "lib/empty": ""}


@pytest.fixture
def source(tmp_path):
    write_files(tmp_path / "source", FILES)
    return tmp_path / "source"


@pytest.fixture
def archive(source):
    return shutil.make_archive(source.parent / "code", "gztar", source)


@pytest.fixture
def submit(solo):
    def submit(where, files=None):
        return solo(files, {"sagemaker_program": "t.py", "sagemaker_submit_directory": str(where)})

    return submit


def assert_refused(job, where, cause):
    first, *_ = job.failure.splitlines()
    assert first.startswith(f"algo-1: fetching the code failed: Cannot fetch {where}: "), first
    assert cause in first
    assert "Traceback" not in job.err.text
    assert os.listdir(job.base / "code") == []


@pytest.mark.parametrize("packing", ["gztar", "tar", "bztar", "xztar", "zip"])
def test_the_content_says_what_an_archive_is(submit, source, s3, packing):
    """The tar files' members begin with ./"""
    packed = shutil.make_archive(source.parent / "code", packing, source)
    assert submit(packed).run().printed() == 42
    s3.upload_file(packed, "bucket", f"{packing} #1/sourcedir.tar.gz")
    job = submit(f"s3://bucket/{packing} #1/sourcedir.tar.gz").run(s3.variables)
    assert job.printed() == 42
    assert sorted(os.listdir(job.base / "code")) == ["lib", "t.py"]


def test_a_directory_and_a_lone_file(submit, source, s3):
    assert submit(source).run().printed() == 42
    write_files(source, {"t.py": "print(7)"})
    assert submit(source / "t.py").run().printed() == 7
    s3.upload_file(str(source / "t.py"), "bucket", "lone/t.py")
    assert submit("s3://bucket/lone/t.py").run(s3.variables).printed() == 7


@pytest.mark.parametrize("slash", ["", "/"])
def test_an_s3_prefix(submit, s3, slash):
    for name, text in {**FILES, "folder/": ""}.items():
        s3.put_object(Bucket="bucket", Key=f"prefix/{name}", Body=text.encode() or b"")
    s3.put_object(Bucket="bucket", Key="prefix-of-another/x", Body=b"x")
    job = submit(f"s3://bucket/prefix{slash}").run(s3.variables)
    assert job.printed() == 42
    assert sorted(os.listdir(job.base / "code")) == ["folder", "lib", "t.py"]


def test_a_stray_file_does_not_keep_the_code_out(submit, archive):
    job = submit(archive, {"stray.txt": "mine", "lib/other.py": ""}).run()
    assert job.printed() == 42
    assert (job.base / "code/stray.txt").read_text() == "mine"
    assert (job.base / "code/lib/other.py").exists()


def test_baked_code_wins_and_the_log_says_so(submit, archive):
    job = submit(archive, {"t.py": "print(1)"}).run()
    assert job.printed() == 1
    assert f"already, so {archive} is not fetched" in job.err.text


def truncated(data):
    return data[: len(data) * 2 // 3]


def wrong_checksum(data):
    return data[:-8] + bytes(4) + data[-4:]


@pytest.mark.parametrize(
    "packing, damage",
    [
        ("gztar", truncated),
        ("gztar", wrong_checksum),
        ("gztar", lambda data: b""),
        ("gztar", lambda data: b"<html>Access denied</html>"),
        ("tar", lambda data: data[:1024]),
        ("tar", lambda data: data[:1024] + bytes(512) + data[1536:]),
        ("zip", truncated),
        ("zip", lambda data: data.replace(b"t.py", b"u.py", 1)),
    ],
)
def test_a_damaged_archive(submit, source, s3, packing, damage):
    with open(shutil.make_archive(source.parent / "code", packing, source), "rb") as file:
        s3.put_object(Bucket="bucket", Key="damaged.tar.gz", Body=damage(file.read()))
    uri = "s3://bucket/damaged.tar.gz"
    assert_refused(submit(uri).run(s3.variables), uri, "cut short or damaged")


@pytest.mark.parametrize(
    "uri, variables, cause",
    [
        ("s3://bucket/missing", {}, "no such key"),
        ("s3://no-such-bucket/key", {}, "NoSuchBucket"),
        ("s3://bucket/key", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "SignatureDoesNotMatch"),
        ("s3://bucket/key", {"AWS_PROFILE": "absent"}, "absent"),
        ("https://bucket/key", {}, "s3://bucket/key"),
        ("/no/such/folder", {}, "does not exist"),
    ],
)
def test_code_that_cannot_be_had(submit, s3, uri, variables, cause):
    assert_refused(submit(uri).run({**s3.variables, **variables}), uri, cause)


@contextlib.contextmanager
def faulty_route(s3, fault):
    """Passes requests to the S3 server, unless fault(handler, status, headers, body) answers."""

    class Route(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            address = s3.variables["S3_ENDPOINT_URL"].partition("://")[2]
            with contextlib.closing(http.client.HTTPConnection(address)) as server:
                server.request(self.command, self.path, headers=dict(self.headers))
                answer = server.getresponse()
                status, headers, body = fault(
                    self, answer.status, answer.getheaders(), answer.read()
                )
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.send_header("Connection", "close")
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(body)

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Route) as route:
        threading.Thread(target=route.serve_forever, daemon=True).start()
        try:
            yield {**s3.variables, "S3_ENDPOINT_URL": f"http://127.0.0.1:{route.server_port}"}
        finally:
            route.shutdown()


def is_late_part(request):
    return not request.headers.get("Range", "bytes=0-").startswith("bytes=0-")


@pytest.fixture(scope="module")
def large(s3):
    """The URI of an archive of three parts, and the digest that its script prints."""
    size = 2 * PART + 99
    blob, data = random.Random(1).getrandbits(8 * size).to_bytes(size, "big"), io.BytesIO()
    script = b"import hashlib; print('\"%s\"' % hashlib.md5(open('blob', 'rb').read()).hexdigest())"
    with tarfile.open(fileobj=data, mode="w") as tar:
        for name, content in (("t.py", script), ("blob", blob)):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    s3.put_object(Bucket="bucket", Key="large.tar", Body=data.getvalue())
    return "s3://bucket/large.tar", hashlib.md5(blob).hexdigest()


def test_passing_faults_are_retried_and_a_long_download_shows_progress(submit, s3, large):
    seen = []

    def fault(request, status, headers, body):
        """Each part is refused. The first then breaks off more often than boto3 would try."""
        part = request.headers["Range"]
        seen.append(part)
        if part and seen.count(part) == 1:
            return 503, [("Content-Length", "0")], b""
        if part and not is_late_part(request) and seen.count(part) <= 6:
            # Together, these last until the progress line is due.
            time.sleep(1)
            return status, headers, body[:1000]
        return status, headers, body

    with faulty_route(s3, fault) as variables:
        job = submit(large[0]).run(variables)
    assert job.printed() == large[1]
    assert "Trying S3 again" in job.err.text
    assert f"of 16 MB of {large[0]}" in job.err.text


def test_denied_access(submit, s3, large):
    denial = b"<Error><Code>AccessDenied</Code><Message>Access Denied.</Message></Error>"

    def fault(request, status, headers, body):
        return (403, [], denial) if is_late_part(request) else (status, headers, body)

    with faulty_route(s3, fault) as variables:
        assert_refused(submit(large[0]).run(variables), large[0], "Let the job's role read it")


def test_a_stop_leaves_nothing_half_unpacked(submit, s3, large):
    def fault(request, status, headers, body):
        return (503, [], b"") if is_late_part(request) else (status, headers, body)

    with faulty_route(s3, fault) as variables:
        job = submit(large[0]).start(variables)
        job.err.wait_for("Trying S3 again")
        job.process.terminate()
        assert job.wait().status == 143
    assert os.listdir(job.base / "code") == []


def test_an_archive_past_the_limit_is_refused_from_its_header(submit, tmp_path):
    member = tarfile.TarInfo("huge")
    member.size = 51 * 10**9
    (tmp_path / "a.tar").write_bytes(member.tobuf())
    assert_refused(submit(tmp_path / "a.tar").run(), tmp_path / "a.tar", "more than 50 GB")


def test_a_directorys_relative_links_are_followed(submit, source):
    (source / "lib").rename(source / "real")
    (source / "lib").symlink_to("real")
    (source / "broken").symlink_to("nothing")
    job = submit(source).run()
    assert (job.printed(), "it is a link to nothing" in job.err.text) == (42, True)


def test_the_code_directory_is_not_copied_into_itself(solo):
    job = solo({"train.py": ""}, {"sagemaker_program": "trian.py"})
    assert (
        "Did you mean train.py?"
        in job.run({"SAGEMAKER_SUBMIT_DIRECTORY": f"file://{job.base}/code"}).failure
    )
