"""A MinIO server for the tests and benchmarks that need S3."""

import contextlib
import os
import socket
import subprocess
import tempfile

import boto3

from harness import CACHE, Output

MINIO = CACHE / "programs/minio/bin/minio"
REGION, KEY = "eu-north-1", "only-for-tests"


def _drop_expect_header(request, **_):
    """With it, Python 3.8's botocore stalls for 30 s after sending an empty object."""
    del request.headers["Expect"]


@contextlib.contextmanager
def minio():
    """A client for a new server. Its `variables` point a job at the same one."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as home:
        server = subprocess.Popen(
            [MINIO, "server", f"{home}/data", "--address", address],
            env={
                "HOME": home,
                "MINIO_BROWSER": "off",
                "MINIO_ROOT_PASSWORD": KEY,
                "MINIO_ROOT_USER": KEY,
                "MINIO_SITE_REGION": REGION,
                "MINIO_UPDATE": "off",
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        output = Output(server.stdout)
        try:
            output.wait_for("API:")
            keys = {"aws_access_key_id": KEY, "aws_secret_access_key": KEY}
            client = boto3.client("s3", REGION, endpoint_url=f"http://{address}", **keys)
            client.meta.events.register("before-sign.s3.PutObject", _drop_expect_header)
            client.variables = {name.upper(): KEY for name in keys}
            client.variables.update(AWS_REGION=REGION, S3_ENDPOINT_URL=f"http://{address}")
            with contextlib.closing(client):
                yield client
        finally:
            server.kill()
            server.wait()
            output.join()
