"""The process that puts a rank's tag before each of its lines. ``tags.py`` starts it.

Usage: tag_filter.py RANK, with the rank's stdout on descriptor 0 and its stderr on 4
"""

import os
import select
import signal
import sys

_LONGEST_LINE = 1 << 20


def _copy(tag: bytes) -> None:
    # It must outlast the rank's checkpoint, and ends when the rank does.
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    targets, partial = {0: 1, 4: 2}, {0: b"", 4: b""}
    while targets:
        for source in select.select(list(targets), [], [])[0]:
            data, target = os.read(source, 1 << 16), targets[source]
            lines = (partial[source] + data).splitlines(keepends=True)
            partial[source] = b""
            if lines and not lines[-1].endswith((b"\n", b"\r")):
                if data and len(lines[-1]) < _LONGEST_LINE:
                    partial[source] = lines.pop()
                else:
                    lines[-1] += b"\n"
            _write(target, [tag + line for line in lines if line != b"\r"])
            if not data:
                del targets[source]


def _write(target: int, lines: "list[bytes]") -> None:
    """In pieces that a pipe keeps apart from those of the other ranks."""
    pieces = [b""]
    for line in lines:
        if len(pieces[-1]) + len(line) > select.PIPE_BUF:
            pieces.append(b"")
        pieces[-1] += line
    for piece in pieces:
        while piece:
            select.select([], [target], [])
            piece = piece[os.write(target, piece) :]


if __name__ == "__main__":
    _copy(f"[rank {sys.argv[1]}] ".encode())
