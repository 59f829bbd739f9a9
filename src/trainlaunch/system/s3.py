"""The S3 client. boto3 is slow and large, so only helper processes come here."""

from __future__ import annotations

import os
import sys
from typing import Any

from trainlaunch.model.errors import LaunchError

_PASSING_CODES = ("BadDigest", "ExpiredToken", "IncompleteBody", "NoSuchUpload", "RequestTimeout")


def split_uri(uri: str) -> tuple[str, str]:
    """The bucket and the key. Not urlparse: ``#`` and ``?`` are ordinary characters in a key."""
    scheme, _, rest = uri.partition("://")
    bucket, _, key = rest.partition("/")
    if scheme != "s3" or not bucket:
        raise LaunchError(f"{uri} is not an S3 address. Write it as s3://bucket/key.")
    return bucket, key.lstrip("/")


def client(region: str | None = None, endpoint: str | None = None, **config: Any) -> Any:
    import boto3
    from botocore.config import Config

    variables = os.environ
    limits = {"connect_timeout": 10, "retries": {"mode": "standard"}, **config}
    return boto3.client(
        "s3",
        region_name=variables.get("AWS_REGION")
        or region
        or variables.get("SAGEMAKER_REGION")
        or None,
        endpoint_url=endpoint or variables.get("S3_ENDPOINT_URL") or None,
        config=Config(**limits),
    )


def is_transient(error: BaseException) -> bool:
    """Whether the same request could succeed in a moment."""
    from botocore import exceptions

    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        code = error.response.get("Error", {}).get("Code")
        return status >= 500 or status in (408, 429) or code in _PASSING_CODES
    passing = (
        exceptions.ConnectionError,
        exceptions.CredentialRetrievalError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
    )
    # Older botocore lets urllib3's errors through.
    return isinstance(error, passing) or type(error).__module__.startswith("urllib3")


def _print_bucket_region(uri: str) -> None:
    answer = client().get_bucket_location(Bucket=split_uri(uri)[0])["LocationConstraint"]
    # The two oldest regions have special answers.
    print({None: "us-east-1", "": "us-east-1", "EU": "eu-west-1"}.get(answer, answer))


if __name__ == "__main__":
    _print_bucket_region(sys.argv[1])
