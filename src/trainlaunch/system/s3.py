"""S3: the client, the one reader of objects, and its errors.

boto3 is slow to load and large, so it is imported only by a function that needs it, and inside a
job only in helper processes. As a program, this prints a bucket's region. Usage: s3 URI OWN_REGION
"""

from __future__ import annotations

import collections
import contextlib
import os
import sys
from dataclasses import dataclass
from typing import IO, Any, Callable, Iterable, Iterator, Mapping

from trainlaunch.model.errors import LaunchError
from trainlaunch.model.record import Record

_TRANSIENT_CODES = ("BadDigest", "ExpiredToken", "IncompleteBody", "NoSuchUpload", "RequestTimeout")
_DOWNLOADS_AHEAD = 20


@dataclass(frozen=True)
class Object(Record):
    """One object in a bucket."""

    uri: str
    size: int
    etag: str
    #: When it was uploaded, in seconds since the epoch.
    modified: int


class Reader:
    """Lists, finds and reads objects. It raises boto3's errors, which ``explained`` can word."""

    def __init__(self, region: str | None) -> None:
        self._client = client(region)

    def list(self, uri: str, *, only_here: bool = False) -> Iterator[Object]:
        """The objects whose addresses begin so, in S3's order. ``only_here`` skips subfolders."""
        bucket, prefix = split_uri(uri)
        pages = self._client.get_paginator("list_objects_v2")
        options = {"Delimiter": "/"} if only_here else {}
        for page in pages.paginate(Bucket=bucket, Prefix=prefix, **options):
            for entry in page.get("Contents", ()):
                yield _object(f"s3://{bucket}/{entry['Key']}", entry["Size"], entry)

    def find(self, uri: str) -> Object | None:
        """The object at exactly this address, if there is one."""
        bucket, key = split_uri(uri)
        if not key or key.endswith("/"):
            return None
        try:
            answer = self._client.head_object(Bucket=bucket, Key=key)
        except self._client.exceptions.ClientError as error:
            if error_code(error) == "404":
                return None
            if is_transient(error):
                raise
            # Only the refusal of a GET gives its reason.
            answer = self._client.get_object(Bucket=bucket, Key=key)
            answer["Body"].close()
        return _object(f"s3://{bucket}/{key}", answer["ContentLength"], answer)

    def open(self, uri: str) -> contextlib.closing[IO[bytes]]:
        bucket, key = split_uri(uri)
        return contextlib.closing(self._client.get_object(Bucket=bucket, Key=key)["Body"])

    def download(
        self, targets: Iterable[tuple[str, Any]], on_progress: Callable[[int], None]
    ) -> Iterator[str]:
        """Saves each address to its path or file, several at a time. Yields each once it is whole.

        A file with a path is renamed into place. After an error or Ctrl-C, the rest are cancelled.
        """
        from boto3.s3.transfer import ProgressCallbackInvoker, create_transfer_manager

        started: collections.deque[tuple[str, Any]] = collections.deque()
        subscribers = [ProgressCallbackInvoker(on_progress)]

        def oldest() -> str:
            uri, future = started.popleft()
            future.result()
            return uri

        with create_transfer_manager(self._client, transfer_config()) as manager:
            for uri, target in targets:
                bucket, _, key = uri[len("s3://") :].partition("/")
                started.append((uri, manager.download(bucket, key, target, None, subscribers)))
                if len(started) > _DOWNLOADS_AHEAD:
                    yield oldest()
            while started:
                yield oldest()


def _object(uri: str, size: int, answer: Mapping[str, Any]) -> Object:
    return Object(uri, size, answer["ETag"], int(answer["LastModified"].timestamp()))


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Words S3's errors for a user who runs a command with credentials of their own."""
    from botocore.exceptions import BotoCoreError, ClientError
    from s3transfer.exceptions import RetriesExceededError

    try:
        yield
    except (BotoCoreError, ClientError, RetriesExceededError) as error:
        raise LaunchError(
            f"Cannot read {what}: {str(error).rstrip('.')}. Check the address and your AWS "
            "credentials."
        ) from error


def split_uri(uri: str) -> tuple[str, str]:
    """The bucket and the key. Not urlparse: ``#`` and ``?`` are ordinary characters in a key."""
    scheme, _, rest = uri.partition("://")
    bucket, _, key = rest.partition("/")
    if scheme != "s3" or not bucket:
        raise LaunchError(f"{uri} is not an S3 address. Write it as s3://bucket/key.")
    return bucket, key.lstrip("/")


def client(region: str | None, endpoint: str | None = None, *, attempts: int = 3) -> Any:
    """A client that tries each request ``attempts`` times."""
    import boto3
    from botocore.config import Config

    retries = {"mode": "standard", "total_max_attempts": attempts}
    return boto3.client(
        "s3",
        region_name=os.environ.get("AWS_REGION") or region or None,
        endpoint_url=endpoint or os.environ.get("S3_ENDPOINT_URL") or None,
        config=Config(connect_timeout=10, read_timeout=30, retries=retries),
    )


def transfer_config() -> Any:
    from boto3.s3.transfer import TransferConfig

    config = TransferConfig(io_chunksize=1 << 20, max_io_queue=32)
    # On large instances boto3 would choose its C library, which ignores our limits and hooks.
    # Older versions have no such argument.
    config.preferred_transfer_client = "classic"
    return config


def is_transient(error: BaseException) -> bool:
    """Whether the same request could succeed in a moment."""
    from botocore import exceptions
    from s3transfer.exceptions import RetriesExceededError

    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        return status >= 500 or status in (408, 429) or error_code(error) in _TRANSIENT_CODES
    transient = (
        exceptions.ConnectionError,
        exceptions.CredentialRetrievalError,
        exceptions.HTTPClientError,
        RetriesExceededError,
    )
    # Older botocore lets urllib3's errors through.
    return isinstance(error, transient) or type(error).__module__.startswith("urllib3")


def error_code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def _bucket_region(uri: str, own_region: str) -> str:
    answer = client(own_region).get_bucket_location(Bucket=split_uri(uri)[0])["LocationConstraint"]
    # The two oldest regions have special answers.
    return "eu-west-1" if answer == "EU" else answer or "us-east-1"


if __name__ == "__main__":
    print(_bucket_region(*sys.argv[1:]))
