import contextlib

import pytest

from harness import write_files
from syncing import Proxy, SyncJob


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


@pytest.fixture
def no_inotify(tmp_path):
    """As on macOS, whose C library lacks the calls."""
    module = "raise AttributeError('symbol not found: inotify_init1')"
    write_files(tmp_path / "hooks", {"inotify_simple.py": module})
    return {"PYTHONPATH": str(tmp_path / "hooks")}
