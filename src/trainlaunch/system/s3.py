"""The S3 client. boto3 is slow to load and large, so only helper processes import this.

As a program, it prints a bucket's region. Usage: s3 URI OWN_REGION
"""

from __future__ import annotations

import os
import sys
from typing import Any

import boto3
from boto3.exceptions import RetriesExceededError
from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from botocore.config import Config

from trainlaunch.model.errors import LaunchError

_TRANSIENT_CODES = ("BadDigest", "ExpiredToken", "IncompleteBody", "NoSuchUpload", "RequestTimeout")
_TRANSIENT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.CredentialRetrievalError,
    exceptions.HTTPClientError,
    RetriesExceededError,
)


def split_uri(uri: str) -> tuple[str, str]:
    """The bucket and the key. Not urlparse: ``#`` and ``?`` are ordinary characters in a key."""
    scheme, _, rest = uri.partition("://")
    bucket, _, key = rest.partition("/")
    if scheme != "s3" or not bucket:
        raise LaunchError(f"{uri} is not an S3 address. Write it as s3://bucket/key.")
    return bucket, key.lstrip("/")


def client(region: str | None, endpoint: str | None = None, *, attempts: int = 3) -> Any:
    """A client that tries each request ``attempts`` times."""
    retries = {"mode": "standard", "total_max_attempts": attempts}
    return boto3.client(
        "s3",
        region_name=os.environ.get("AWS_REGION") or region or None,
        endpoint_url=endpoint or os.environ.get("S3_ENDPOINT_URL") or None,
        config=Config(connect_timeout=10, read_timeout=30, retries=retries),
    )


def transfer_config() -> Any:
    config = TransferConfig(io_chunksize=1 << 20, max_io_queue=32)
    # On large instances boto3 would choose its C library, which ignores our limits and hooks.
    # Older versions have no such argument.
    config.preferred_transfer_client = "classic"
    return config


def is_transient(error: BaseException) -> bool:
    """Whether the same request could succeed in a moment."""
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        return status >= 500 or status in (408, 429) or error_code(error) in _TRANSIENT_CODES
    # Older botocore lets urllib3's errors through.
    return isinstance(error, _TRANSIENT_ERRORS) or type(error).__module__.startswith("urllib3")


def error_code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def _bucket_region(uri: str, own_region: str) -> str:
    answer = client(own_region).get_bucket_location(Bucket=split_uri(uri)[0])["LocationConstraint"]
    # The two oldest regions have special answers.
    return "eu-west-1" if answer == "EU" else answer or "us-east-1"


if __name__ == "__main__":
    print(_bucket_region(*sys.argv[1:]))
