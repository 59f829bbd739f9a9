"""The bundle's ``__main__``: unpacks trainlaunch into a folder of its own, and is ``train``.

With the argument --check, it only answers hook.sh. See ``platforms/sagemaker/takeover.py``.
"""

import importlib.util
import os
import re
import signal
import sys
import zlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainlaunch.platforms.sagemaker import takeover
else:
    import _trainlaunch_takeover as takeover

_BUNDLE = os.path.dirname(os.path.abspath(__file__))
_BASE_DIR = os.environ.get("SAGEMAKER_BASE_DIR") or "/opt/ml"


def _fail(problem: str) -> None:
    reason = f"trainlaunch cannot start in this image: {problem}"
    try:
        os.makedirs(os.path.join(_BASE_DIR, "output"), exist_ok=True)
        with open(os.path.join(_BASE_DIR, "output", "failure"), "w") as file:
            file.write(reason)
    finally:
        sys.exit(reason)


def _is_installed() -> bool:
    """Whether the image has a trainlaunch that can run this job. Ours would shadow it."""
    spec = importlib.util.find_spec("trainlaunch")
    package = os.path.dirname(spec.origin) if spec and spec.origin else None
    return bool(package and os.path.exists(os.path.join(package, "platforms", "hook.sh")))


def _unpack() -> str:
    """Unpacks the package, never into a channel. Returns a folder for sys.path."""
    import tempfile
    import zipfile

    with open(_BUNDLE, "rb") as file:
        # The same on every host, because mpirun starts our programs by their paths.
        name = f"trainlaunch-bundle-{zlib.crc32(file.read()):08x}"
    for parent in (os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp", "/dev/shm", _BASE_DIR):
        # PYTHONPATH and LD_PRELOAD split a path at odd characters.
        if not re.fullmatch(r"/[\w./-]*", parent):
            continue
        target = os.path.join(parent, name)
        try:
            with tempfile.TemporaryDirectory(dir=parent) as scratch:
                with zipfile.ZipFile(_BUNDLE) as archive:
                    archive.extractall(scratch)
                os.rename(os.path.join(scratch, "lib"), target)
        except OSError:
            # Hosts on one machine share the folder, so another may have been first.
            if not os.path.isdir(target) or os.lstat(target).st_uid != os.geteuid():
                continue
        return target
    _fail("there is no writable folder to unpack it in. Set TMPDIR to one.")
    return ""


def _check() -> int:
    if takeover.what_is_lacking():
        # The job is taken over, and then fails with the reason.
        return 0
    sys.path.insert(0, os.path.join(_BUNDLE, "lib"))
    return takeover.main()


def _train() -> None:
    # PID 1 would lose a stop. Blocked, it waits for the launcher.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    lacking = takeover.what_is_lacking()
    if lacking:
        _fail(lacking)
    own = takeover.without_bundle(os.environ)
    os.environ.clear()
    os.environ.update(own)
    if not _is_installed():
        folder = _unpack()
        sys.path.insert(0, folder)
        # For our helper processes. It comes last and holds only us, so it hides no other package.
        paths = filter(None, (os.environ.get("PYTHONPATH"), folder))
        os.environ["PYTHONPATH"] = ":".join(paths)
    from trainlaunch.cli import main

    main()


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        sys.exit(_check())
    _train()
