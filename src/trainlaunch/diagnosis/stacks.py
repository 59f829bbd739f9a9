"""Asks this host's Pythons for their stacks, and reads the answers. See ``standalone.stacks``."""

from __future__ import annotations

import contextlib
import linecache
import logging
import os
import re
import signal
import time
import zlib
from typing import Callable, NamedTuple, Sequence

from trainlaunch import standalone
from trainlaunch.diagnosis.places import Place
from trainlaunch.host.control_socket import Call

log = logging.getLogger("trainlaunch")

_ANSWER_SECONDS = 2
_NOT_THE_USERS = r"^<|-packages/|/lib(64)?/python\d"


class Frame(NamedTuple):
    path: str
    line: int
    function: str


def inspect(pythons: Sequence[Call], mask: Callable[[str], str]) -> list[Place]:
    """Logs every stack, and returns the place of each rank."""
    found: list[tuple[Place, bool]] = []
    alike: dict[str, list[str]] = {}
    for python, dump in zip(pythons, _dumps(pythons)):
        request = python.request
        rank = int(request["rank"]) if request["rank"].isdecimal() else None
        threads = parse(dump, request["thread"])
        if threads and threads[0]:
            name = f"process {request['pid']}" if rank is None else f"rank {rank}"
            alike.setdefault(_format(threads), []).append(name)
            found.append(locate(rank, threads[0], request["directory"], mask))
    for text, names in alike.items():
        log.warning("Stack of %s, innermost call last:\n%s", ", ".join(names), text)
    return _ranks_only(found)


def parse(dump: str, main_thread: int) -> list[list[Frame]]:
    """Each thread's frames, innermost first. The main thread comes first."""
    threads = []
    for ident, body in re.findall(r"hread 0x([0-9a-f]+).*\n((?:  .*\n)*)", dump):
        frames = [
            Frame(_unescape(path), int(line), _unescape(function))
            for path, line, function in re.findall(r'File "(.*)", line (\d+) in (.*)', body)
            if not path.startswith(standalone.DIRECTORY)
        ]
        threads.append((int(ident, 16) != main_thread, frames))
    if threads and all(other for other, _ in threads):
        # faulthandler stops after the 100 newest.
        threads.append((False, [Frame("<over 100 threads>", 0, "an unknown place")]))
    return [frames for _, frames in sorted(threads, key=lambda thread: thread[0])]


def locate(
    rank: int | None, frames: Sequence[Frame], directory: str, mask: Callable[[str], str]
) -> tuple[Place, bool]:
    """The place, and whether it is in the user's own code."""
    own = [frame for frame in frames if not re.search(_NOT_THE_USERS, frame.path)]
    frame = (own or frames)[0]
    source = linecache.getline(os.path.join(directory, frame.path), frame.line).strip()
    called = re.findall(r"(\w+)\(", source)
    # A call into C has no frame, and a decorator's frame has the wrong name.
    inner = [f.function for f in frames[: frames.index(frame)]]
    callee = next((name for name in called if name in inner), inner[-1] if inner else "")
    # A library that polls is on another line each time, and each local host has its own folder.
    outline = [(os.path.basename(f.path), f.line, f.function) for f in own or frames]
    place = Place(
        rank,
        zlib.crc32(ascii(outline).encode()),
        frame.function[:40],
        (callee or "".join(called[:1]))[:40],
        f"{os.path.basename(frame.path)[:40]}:{frame.line}",
        mask(source)[:80],
    )
    return place, bool(own)


def _ranks_only(found: Sequence[tuple[Place, bool]]) -> list[Place]:
    """Leaves out launchers and helpers. A rank's helpers have its number, but start after it."""
    places = [place for place, own in found if own] or [place for place, _ in found]
    ranks = {place.rank: place for place in reversed(places) if place.rank is not None}
    return [ranks[rank] for rank in sorted(ranks)] or places


def _dumps(pythons: Sequence[Call]) -> list[str]:
    asked = []
    for python in pythons:
        python.received.clear()
        with contextlib.suppress(OSError):
            os.kill(python.request["pid"], signal.SIGURG)
            asked.append(python)
    # A dump has no end mark, so wait until nothing more comes.
    deadline, sizes = time.monotonic() + _ANSWER_SECONDS, None
    while time.monotonic() < deadline:
        before, sizes = sizes, [len(python.received) for python in asked]
        if sizes == before and all(sizes):
            break
        time.sleep(0.2)
    return [python.received.decode(errors="replace") for python in pythons]


def _format(threads: Sequence[Sequence[Frame]]) -> str:
    lines = []
    for number, frames in enumerate(filter(None, threads)):
        lines += ["  Another thread:"] * bool(number)
        lines += [f"    {f.path}:{f.line} in {f.function}" for f in reversed(frames)]
    return "\n".join(lines)


def _unescape(text: str) -> str:
    escape = r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})"
    return re.sub(escape, lambda match: chr(int(match[1][1:], 16)), text)
