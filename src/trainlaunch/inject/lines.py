"""Cuts a stream into whole lines. The launcher and its programs in this folder all use this."""

import re

LONGEST_LINE = 1 << 20
#: What ``tags.py`` puts before the lines of a rank that we did not start.
RANK_TAG = re.compile(rb"^\[rank (\d{1,9})\] ")
#: A terminal's escape code for a colour, or for a move of the cursor.
COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class Lines:
    """Holds the unfinished end of a stream back until its line is whole."""

    #: It never has anything to give without new data.
    deadline = float("inf")

    def __init__(self, *, end_at_returns: bool = True) -> None:
        """By default, each redraw of a progress bar counts as a line."""
        self._ends = (b"\n", b"\r") if end_at_returns else (b"\n",)
        self._partial = b""

    def feed(self, data: bytes, more: bool, now: float = 0) -> bytes:
        """Gives the lines that are now whole. Without ``more``, the last one is ended too."""
        data = self._partial + data
        end = max(map(data.rfind, self._ends)) + 1
        if len(data) > end and (not more or len(data) - end > LONGEST_LINE):
            data += b"\n"
            end = len(data)
        self._partial = data[end:]
        return data[:end]
