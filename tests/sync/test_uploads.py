"""How intermediate files travel: over TLS, through proxies, side by side and whole."""

import contextlib
import hashlib
import os
import ssl
import subprocess
from pathlib import Path

import boto3
import pytest

from syncing import PART, until

pytestmark = pytest.mark.every_python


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
