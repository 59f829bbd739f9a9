"""Runs a program that has Windows line ends, a byte order mark or no run bit.

Usage: run.py mend ./PROGRAM [ARGUMENT ...]

The program's text is never changed, because the code may be the user's own folder, mounted.
"""

import os
import signal
from codecs import BOM_UTF8


def _runnable(path: str) -> "tuple[str, bytes]":
    """A file to run, and its content."""
    with open(path, "rb") as file:
        original = content = file.read()
    if not content.startswith(b"\x7fELF") and b"\0" not in content:
        content = content[len(BOM_UTF8) * content.startswith(BOM_UTF8) :].replace(b"\r\n", b"\n")
    if content == original:
        try:
            os.chmod(path, os.stat(path).st_mode | 0o111)
        except OSError:
            if not content.startswith(b"\x7fELF"):
                return path, content
        else:
            return path, content
    # Beside the original, so that the script finds its folder from $0.
    copy = os.path.join(os.path.dirname(path), f".{os.path.basename(path)}.unix")
    try:
        # Every rank does this at once.
        partial = f"{copy}.{os.getpid()}"
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o755), "wb") as file:
            file.write(content)
        os.replace(partial, copy)
    except OSError:
        copy = _nameless_copy(content)
    return copy, content


def _nameless_copy(content: bytes) -> str:
    """Gives a path to a copy that has no name.

    Nobody has to remove it. Not memfd_create, which some builds of Python lack.
    """
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "program")
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o700), "wb") as file:
            file.write(content)
        descriptor = os.open(path, os.O_RDONLY)
    os.set_inheritable(descriptor, True)
    return f"/dev/fd/{descriptor}"


def main(program: str, *arguments: str) -> None:
    path, content = _runnable(program)
    first_line = os.fsdecode(content[:256].partition(b"\n")[0])
    if content.startswith(b"\x7fELF"):
        argv = [path]
    else:
        shebang = first_line[2:].strip().split(None, 1) if first_line.startswith("#!") else []
        argv = [*(shebang or ["/bin/sh"]), path]
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(argv[0], [*argv, *arguments])
