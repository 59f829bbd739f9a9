"""Samples the stack of this Python's working thread, for as long as the launcher keeps asking.

It runs in the watcher's thread, holds the GIL for some tens of microseconds at a time, and keeps
only text: a frame that was kept would keep the program's tensors alive.
"""

import gc
import sys
from _thread import get_ident
from time import monotonic

from . import control, describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_MEAN_SECONDS = 1 / control.SAMPLES_A_SECOND
# Steps of this size through the pauses fall in with no loop's rhythm.
_GOLDEN_RATIO = 0.6180339887
# It stops by itself if the launcher does not ask again. That bounds its memory.
_LEASE_SECONDS = 12
_MOST_FRAMES = 120
# Without a GIL, another thread's frames may be freed while they are read.
_HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)


def _load_select() -> "Any":
    """Python's own ``select``, or None. The program may have a module of that name."""
    importlib, files = sys.modules["_frozen_importlib"], sys.modules["_frozen_importlib_external"]
    folders = [folder for folder in map(str, sys.path) if folder.endswith("lib-dynload")]
    spec = importlib.BuiltinImporter.find_spec("select") or files.PathFinder.find_spec(
        "select", folders
    )
    if not spec:
        return None
    before = sys.modules.get("select")
    spec.loader.exec_module(module := importlib.module_from_spec(spec))
    # Older Pythons enter it there themselves.
    if before:
        sys.modules["select"] = before
    else:
        sys.modules.pop("select", None)
    return module


_select = _load_select()


class StackSampler:
    """The samples since the launcher last asked."""

    def __init__(self, main_thread: int) -> None:
        self._main_thread = self._thread = main_thread
        self._stacks: dict[str, int] = {}
        self._order: list[int] = []
        self._last = self._until = self._phase = 0.0
        self._has_paused_collector = False

    def sample_until_readable(self, descriptor: int) -> None:
        """Returns at once if no samples are wanted. Each takes the GIL only once."""
        if not (_select and self._until):
            return
        questions = _select.poll()
        questions.register(descriptor, _select.POLLIN)
        while monotonic() < self._until:
            self._phase = (self._phase + _GOLDEN_RATIO) % 1
            if questions.poll(1000 * _MEAN_SECONDS * (0.5 + self._phase)):
                return
            self._sample()

    def stop(self) -> None:
        """Takes no more samples. A fork that was made in the midst of one gets its collector."""
        self._until = 0
        if self._has_paused_collector:
            gc.enable()

    def _sample(self) -> None:
        if not self._until:
            return
        # A collection would run the program's finalizers in our thread. Inside _current_frames,
        # it can deadlock Python 3.11.
        self._has_paused_collector = gc.isenabled()
        gc.disable()
        try:
            self._add(_text(sys._current_frames().get(self._thread)))
        finally:
            if self._has_paused_collector:
                gc.enable()
            self._has_paused_collector = False

    def hand_over(self, inherited_group: bool) -> control.StacksSampled:
        """Gives the samples so far, and goes on."""
        stacks, order, now = list(self._stacks), self._order, monotonic()
        self._stacks, self._order = {}, []
        if now > self._until:
            self._last = now
        elif order:
            # With no weight, so that the launcher sees whether the next sample has moved on.
            self._stacks[stacks[order[-2]]] = 0
            self._order += 0, 0
        self._until = now + _LEASE_SECONDS if _HAS_GIL() else 0
        rank = None if inherited_group else describe.membership().get("rank")
        return control.StacksSampled(stacks, " ".join(map(str, order)), rank)

    def _add(self, stack: str) -> None:
        # A call that holds the GIL keeps us waiting, so a sample stands for all the time before it.
        now = monotonic()
        self._order.append(self._stacks.setdefault(stack, len(self._stacks)))
        self._order.append(int(1000 * min(now - self._last, _LEASE_SECONDS)))
        self._last = now
        if len(self._order) <= 4 and _HAS_GIL():
            self._thread = _working_thread(self._main_thread)


def _text(frame: "FrameType | None") -> str:
    lines: list[str] = []
    while frame and len(lines) < _MOST_FRAMES:
        code = frame.f_code
        lines.append(f"{frame.f_lineno or 0}\0{code.co_name}\0{code.co_filename}")
        frame = frame.f_back
    return "\0".join(lines)


def _working_thread(main_thread: int) -> int:
    """The main thread, unless only another is in the user's code, as in Ray Train's workers."""
    frames = sys._current_frames()
    del frames[get_ident()]
    for thread in (main_thread, *frames):
        for path, _, _ in describe.stack(frames.get(thread)):
            if not (path.startswith("<") or "-packages/" in path or "/lib/python" in path):
                return thread
    return main_thread
