"""Where the children's output goes, and in what form: tags, ``log_ranks`` and progress bars."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import threading
from functools import partial
from typing import Iterable, Sequence

from trainlaunch.host.attempt import Child
from trainlaunch.host.interface import SCRIPTS
from trainlaunch.inject.lines import RANK_TAG, Lines
from trainlaunch.model.environment import Environment
from trainlaunch.system.relay import STDERR, STDOUT, Bytes, Cursor, Outlet, Sink, WholeLines, tagged

log = logging.getLogger("trainlaunch")

#: A rank's file is moved aside at this size, in place of the one before.
FILE_LIMIT = 10 << 20
_LAST_LINES, _LAST_BYTES = 50, 1 << 14
# All proxies have the same pipe, in which large writes would interleave.
_ENGINE_PIPE = Cursor()


class Output:
    """Gives each stream of each child its way into the log."""

    def __init__(self, env: Environment, streams: Sequence[int] = ()) -> None:
        """``streams`` holds other descriptors than our own stdout and stderr."""
        self._env = env
        self._sinks = [Sink(one) for one in streams] or [STDOUT, STDERR]
        self._files: dict[int, _RankFile] = {}

    def outlet(self, child: Child, stream: str) -> Outlet:
        settings, sink, rank = (
            self._env.settings,
            self._sinks[stream == "stderr"],
            child.command.rank,
        )
        if child.command.quiet and not log.isEnabledFor(logging.DEBUG):
            return Bytes(lambda _: None)
        is_script = child.purpose in SCRIPTS
        tag = (child.tag or "").replace("{stream}", stream).encode()
        if is_script and settings.rank_tags and not tag:
            tag = (f"[{self._env.current_host}] " if rank is None else f"[rank {rank}] ").encode()
        if not (is_script and (settings.rank_tags or settings.log_ranks)):
            write = partial(_write_tagged, sink, tag)
        elif rank is None:
            write = partial(self._write_by_tags, sink, tag)
        else:
            write = partial(self._write, sink, tag, rank)
        if is_script and settings.progress_bar_interval:
            from trainlaunch.system.bars import Bars

            return WholeLines(Bars(settings.progress_bar_interval), write)
        # Whole lines matter only where several processes share the log.
        if child.tag is None and not tag and not (is_script and settings.log_ranks):
            return Bytes(sink.write)
        return WholeLines(Lines(), write)

    def log_last_lines(self, ranks: Iterable[int]) -> None:
        for rank in sorted(self._files.keys() & set(ranks)):
            file = self._files[rank]
            if lines := file.last.decode(errors="replace").splitlines()[-_LAST_LINES:]:
                log.warning(
                    "The last lines of rank %d, from %s:\n%s", rank, file.path, "\n".join(lines)
                )

    def _write_by_tags(self, sink: Sink, tag: bytes, lines: bytes) -> None:
        """Sorts lines by their ranks' tags.

        The script's own launcher has mixed its ranks' lines, and they have tags already.
        """
        if b"[rank " not in lines:
            _write_tagged(sink, tag, lines)
            return
        for rank, group in itertools.groupby(lines.splitlines(keepends=True), _rank_of):
            if rank is None:
                _write_tagged(sink, tag, b"".join(group))
            else:
                self._write(
                    sink, b"", rank, b"".join(line.rstrip(b"\r\n") + b"\n" for line in group)
                )

    def _write(self, sink: Sink, tag: bytes, rank: int, lines: bytes) -> None:
        logged = self._env.settings.log_ranks
        if not logged or any(rank in span for span in logged):
            _write_tagged(sink, tag, lines)
        else:
            path = os.path.join(self._env.report_dir, f"rank-{rank}.log")
            self._files.setdefault(rank, _RankFile(path)).write(lines)


class ToEngine(WholeLines):
    """An outlet to a stream of a rank's proxy. It closes that when the rank's own has ended."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(Lines(), Sink(descriptor, _ENGINE_PIPE).write)
        self._descriptor = descriptor

    def write(self, data: bytes, more: bool) -> None:
        super().write(data, more)
        if not more:
            os.close(self._descriptor)


def _write_tagged(sink: Sink, tag: bytes, lines: bytes) -> None:
    sink.write(tagged(lines, tag))


def _rank_of(line: bytes) -> int | None:
    found = RANK_TAG.match(line)
    return int(found[1]) if found else None


class _RankFile:
    """Both streams of a rank. A full disk loses its lines, and does no other harm."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.last = b""
        self._lock = threading.Lock()

    def write(self, lines: bytes) -> None:
        with self._lock, contextlib.suppress(OSError):
            recent = self.last + lines
            # Half of a secret would escape masking.
            is_long = len(recent) > _LAST_BYTES
            self.last = recent[-_LAST_BYTES:].partition(b"\n")[2] if is_long else recent
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            if os.path.exists(self.path) and os.path.getsize(self.path) + len(lines) > FILE_LIMIT:
                os.replace(self.path, f"{self.path}.1")
            with open(self.path, "ab") as file:
                file.write(lines)
