"""Puts this Python's state, and the way in which its program ended, into messages."""

import _thread
import os
import signal
import sys
from types import FrameType, TracebackType

from . import DIRECTORY, RANK_VARIABLES, control

_LONGEST_TEXT = 16384
_MOST_FRAMES = 200
_MOST_CAUSES = 5
_MOST_WRAPPERS = 5


def given_rank() -> "int | None":
    rank = next(filter(None, map(os.environ.get, RANK_VARIABLES)), "")
    return int(rank) if rank.isdecimal() else None


def _rank() -> "int | None":
    """Lightning and ``mp.spawn`` tell a rank its number in ways of their own."""
    try:
        return int(sys.modules["torch.distributed"].get_rank())
    except Exception:
        return given_rank()


def state(main_thread: int) -> control.PythonState:
    frames = sys._current_frames()
    del frames[_thread.get_ident()]
    threads = sorted(frames, key=lambda ident: ident == main_thread)
    stacks = "".join(f"Thread {ident:#x}:\n{_stack(frames[ident])}" for ident in threads)
    handlers = {}
    for number in (signal.SIGINT, signal.SIGTERM):
        handler = signal.getsignal(number)
        if callable(handler) and handler is not signal.default_int_handler:
            handlers[int(number)] = _definition(handler)
    try:
        is_worker = bool(sys.modules["multiprocessing"].current_process().daemon)
    except (AttributeError, KeyError):
        is_worker = False
    return control.PythonState(stacks, _rank(), handlers, is_worker)


def _stack(frame: "FrameType | None") -> str:
    lines = []
    while frame:
        code = frame.f_code
        lines.append(f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}\n')
        frame = frame.f_back
    return "".join(lines[:_MOST_FRAMES])


def _definition(handler: object) -> str:
    handler = getattr(handler, "func", handler)
    # A library's decorator, such as Ray puts on an actor's methods, does not make it the library's.
    for _ in range(_MOST_WRAPPERS):
        handler = getattr(handler, "__wrapped__", handler)
    code = getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "<built in>"


def ending(error: BaseException) -> control.PythonFinished:
    status = 130 if isinstance(error, KeyboardInterrupt) else 1
    if isinstance(error, SystemExit) and (error.code is None or isinstance(error.code, int)):
        status = (int(error.code) % 256 or 1) if error.code else 0
    threading = sys.modules.get("threading")
    return control.PythonFinished(
        status,
        [(_text(link), _frames(link)) for link in _chain(error)] if status else [],
        sibling_errors=_other_spawned_errors(error) if status else [],
        waits_for_peers=any(name in sys.modules for name in ("mxnet", "mpi4py.MPI", "horovod")),
        has_threads=bool(threading and sum(not t.daemon for t in threading.enumerate()) > 1),
        is_uncaught=not isinstance(error, SystemExit),
    )


def _other_spawned_errors(error: BaseException) -> "list[str]":
    """``mp.spawn`` raises the error of the first rank to exit, and leaves the others' in files."""
    trace, found = error.__traceback__, []
    while trace and trace.tb_next:
        trace = trace.tb_next
    if not trace or type(error).__name__ != "ProcessRaisedException":
        return []
    for path in getattr(trace.tb_frame.f_locals.get("self"), "error_files", ()):
        try:
            with open(path, "rb") as file:
                found.append(_shortened(sys.modules["pickle"].load(file)))
        except Exception:
            pass  # That rank has not raised.
    return found


def _chain(error: "BaseException | None") -> "list[BaseException]":
    chain: list[BaseException] = []
    while error is not None and all(error is not link for link in chain):
        chain.append(error)
        members = error.exceptions if type(error).__name__.endswith("ExceptionGroup") else ()  # type: ignore[attr-defined]
        context = None if error.__suppress_context__ else error.__context__
        error = next((e for e in (*members, error.__cause__, context) if e is not None), None)
    return chain if len(chain) <= _MOST_CAUSES else [*chain[: _MOST_CAUSES - 1], chain[-1]]


def _text(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return "" if isinstance(error.code, int) else _shortened(f"{error.code}")
    kind = type(error)
    name = kind.__qualname__
    if kind.__module__ not in ("builtins", "__main__"):
        name = f"{kind.__module__}.{name}"
    try:
        text = str(error)
        if name == "ray.train.WorkerGroupError":
            text += _workers_errors(error, text)
    except Exception:
        text = ""
    return _shortened(f"{name}: {text}") if text else name


def _workers_errors(error: BaseException, quoted: str) -> str:
    """Ray Train cuts the middle out of what it quotes, and with that often the error's name."""
    return "".join(
        f"\n[Rank {rank} Error]:\n{_text(failure)}"
        for rank, failure in getattr(error, "worker_failures", {}).items()
        # Ranks with like errors are quoted together, under the first.
        if f"[Rank {rank} " in quoted or f"[Rank {rank}," in quoted
    )


def _shortened(text: str) -> str:
    """A message that quotes another process's traceback has the error at its end."""
    half = _LONGEST_TEXT // 2
    return text[:] if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n...\n{text[-half:]}"


def _frames(error: BaseException) -> "list[tuple[str, int, str]]":
    frames = []
    trace = without_watcher(error.__traceback__)
    while trace:
        code = trace.tb_frame.f_code
        frames.append((code.co_filename, trace.tb_lineno or 0, code.co_name))
        trace = trace.tb_next
    return frames[-_MOST_FRAMES:]


def without_watcher(trace: "TracebackType | None") -> "TracebackType | None":
    programs = trace
    while trace:
        if trace.tb_frame.f_code.co_filename == os.path.join(DIRECTORY, "watch.py"):
            programs = trace.tb_next
        trace = trace.tb_next
    return programs
