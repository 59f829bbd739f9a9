"""The process that puts a rank's tag before each of its lines. ``tags.py`` starts it.

Usage: run.py tag_filter RANK, with the rank's stdout on descriptor 0 and its stderr on 4
"""

import os
import select
import signal

from .lines import Lines


def main(rank: str) -> None:
    tag = f"[rank {rank}] ".encode()
    # It must outlast the rank's checkpoint, and ends when the rank does.
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    targets, cutters = {0: 1, 4: 2}, {0: Lines(), 4: Lines()}
    while targets:
        for source in select.select(list(targets), [], [])[0]:
            data, target = os.read(source, 1 << 16), targets[source]
            lines = cutters[source].feed(data, more=bool(data)).splitlines(keepends=True)
            _write(target, [tag + line for line in lines if line != b"\r"])
            if not data:
                del targets[source]


def _write(target: int, lines: "list[bytes]") -> None:
    """Writes lines in pieces that a pipe keeps apart from those of the other ranks."""
    pieces = [b""]
    for line in lines:
        if len(pieces[-1]) + len(line) > select.PIPE_BUF:
            pieces.append(b"")
        pieces[-1] += line
    for piece in pieces:
        while piece:
            select.select([], [target], [])
            piece = piece[os.write(target, piece) :]
