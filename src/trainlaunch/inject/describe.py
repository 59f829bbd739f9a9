"""Puts this Python's state, and the way in which its program ended, into messages.

It looks only at modules that the program has imported itself, and changes nothing.
"""

import os
import sys
from _signal import SIGINT, SIGTERM, SIGUSR1, SIGUSR2, default_int_handler, getsignal  # type: ignore[import-not-found]
from _thread import get_ident

from . import DIRECTORY, control, procfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import Any, Callable

    from .control import Frames

_LONGEST_TEXT = 16384
_MOST_FRAMES, _MOST_CAUSES, _MOST_WRAPPERS, _MOST_CHILDREN = 200, 5, 5, 64
_MOST_PATHS, _LONGEST_PATH = 50, 1000
_WATCHER = os.path.join(DIRECTORY, "watcher.py")


def state(main_thread: int, inherited_group: bool) -> control.PythonState:
    frames = sys._current_frames()
    del frames[get_ident()]
    idents = sorted(frames, key=lambda ident: ident == main_thread)
    threads = [stack(frames[ident]) for ident in idents]
    known = _ask("threading", lambda module: dict(module._active)) or {}
    ids = [getattr(known.get(ident), "native_id", None) or 0 for ident in idents[:-1]]
    handlers = {}
    for number in (SIGINT, SIGTERM, SIGUSR1, SIGUSR2):
        handler = getsignal(number)
        if callable(handler) and handler is not default_int_handler:
            handlers[number] = definition(handler)
    children = _ask("multiprocessing.process", lambda module: list(module._children)) or ()
    workers = [child._popen.pid for child in children if child.daemon and child._popen]
    own = identity(inherited_group)
    return control.PythonState(threads, own, handlers, workers, [*ids, os.getpid()])


def ending(error: BaseException, inherited_group: bool) -> control.PythonFinished:
    """Describes the exception that ends the program, which may be a ``SystemExit``."""
    status = 130 if isinstance(error, KeyboardInterrupt) else 1
    if isinstance(error, SystemExit) and (error.code is None or isinstance(error.code, int)):
        status = (int(error.code) % 256 or 1) if error.code else 0
    chain = _chain(error) if status else []
    own = identity(inherited_group)
    if status and not inherited_group and _has_kvstore():
        own["collective"] = "kvstore"
    threads = _ask("threading", lambda module: module.enumerate()) or ()
    return control.PythonFinished(
        status,
        [(_text(link), _frames(link)) for link in chain],
        own,
        has_threads=sum(not thread.daemon for thread in threads) > 1,
        children=next(filter(None, map(_failed_children, chain)), []),
        worker_errors=_worker_errors(error),
        loaded_paths=[path for link in chain[::-1] for path in _loaded_paths(link)][:_MOST_PATHS],
    )


def identity(inherited_group: bool = False, process: "Any" = None) -> "dict[str, Any]":
    """Says which rank this Python is now. A fork is no member of the group that its parent had.

    ``process`` is what a new fork of ``multiprocessing`` is about to become.
    """
    found: dict[str, Any] = {"numbers_now": procfs.rank_numbers(os.environ)}
    process = process or _ask("multiprocessing.process", lambda module: module.current_process())
    if process:
        found["is_daemon"] = bool(process.daemon)
        target = getattr(process, "_target", None)
        if getattr(target, "__module__", "") == "torch.multiprocessing.spawn":
            found["spawn_index"] = process._args[1]
            found["rank"] = procfs.given_rank(os.environ)
    if not inherited_group:
        found.update(membership())
    return found


def is_multiprocessing_child() -> bool:
    def is_child(module: "Any") -> object:
        # A spawned one has no parent yet while it imports the script.
        return module.parent_process() or hasattr(module.current_process(), "_inheriting")

    return bool(_ask("multiprocessing.process", is_child))


def membership() -> "dict[str, Any]":
    """The collective of several ranks that this Python has joined, and its rank there."""
    size = os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("PMI_SIZE") or "1"
    found = {}
    if _ask("jax._src.distributed", lambda module: module.global_state.num_processes > 1):
        found["collective"] = "jax"
        found["rank"] = _ask("jax._src.distributed", lambda m: int(m.global_state.process_id))
    if _ask("torch.distributed", lambda dist: dist.is_initialized() and dist.get_world_size() > 1):
        found["collective"] = "torch"
        found["rank"] = _ask("torch.distributed", lambda dist: int(dist.get_rank()))
    if size != "1" and _ask("mpi4py.MPI", lambda m: m.Is_initialized() and not m.Is_finalized()):
        found["collective"] = "mpi"
    for name in ("horovod.mxnet", "horovod.tensorflow", "horovod.torch"):
        if _ask(name, lambda horovod: horovod.is_initialized() and horovod.size() > 1):
            found["collective"] = "mpi"
    return found


def _has_kvstore() -> bool:
    """Whether this Python has joined a distributed kvstore.

    MXNet keeps no list of its stores, so this looks through the heap.
    """
    kind = _ask("mxnet.kvstore", lambda module: module.KVStore)
    if not kind or os.environ.get("DMLC_ROLE") != "worker":
        return False
    import gc

    return any(type(one) is kind and one.type.startswith("dist") for one in gc.get_objects())


def _ask(name: str, question: "Callable[[Any], Any]") -> "Any":
    """Gives None if the module is not imported, or is of a version that cannot answer."""
    try:
        return question(sys.modules[name])
    except Exception:
        return None


def definition(handler: object) -> str:
    """The file and line that define a signal's handler."""
    handler = getattr(handler, "func", handler)
    # A library's decorator, such as Ray puts on an actor's methods, does not make it the library's.
    for _ in range(_MOST_WRAPPERS):
        handler = getattr(handler, "__wrapped__", handler)
    code = getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "<built in>"


def _failed_children(error: "Any") -> "list[dict[str, Any]]":
    """The processes that an exception of subprocess, torchrun or ``mp.spawn`` is about."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    try:
        if "CalledProcessError" in kinds:
            command = error.cmd if isinstance(error.cmd, (list, tuple)) else [error.cmd]
            text = " ".join(map(os.fsdecode, command))[:_LONGEST_TEXT]
            return [{"status": int(error.returncode), "command": text}]
        if "ChildFailedError" in kinds:
            return [
                {"status": int(failure.exitcode), "pid": int(failure.pid), "rank": int(rank)}
                for rank, failure in list(error.failures.items())[:_MOST_CHILDREN]
            ]
        if kinds & {"ProcessRaisedException", "ProcessExitedException"}:
            pid = getattr(error, "error_pid", None) or error.pid
            status = int(getattr(error, "exit_code", 1))
            return [{"status": status, "pid": int(pid), "spawn_index": int(error.error_index)}]
    except Exception:
        pass  # Some other library has a class of that name.
    return []


def _worker_errors(error: BaseException) -> "dict[int, str]":
    """Finds the whole message of each of Ray Train's ranks.

    Ray Train cuts the middle out of what it quotes, and with that often the error's name.
    """
    if type(error).__name__ != "WorkerGroupError":
        return {}
    quoted = str(error)
    return {
        int(rank): _text(failure)
        for rank, failure in getattr(error, "worker_failures", {}).items()
        # Ranks with like errors are quoted together, under the first.
        if f"[Rank {rank} " in quoted or f"[Rank {rank}," in quoted
    }


def _loaded_paths(error: BaseException) -> "list[str]":
    """What may be the paths that the failed functions were loading, innermost first.

    The error for a damaged checkpoint seldom names the file.
    """
    paths: list[str] = []
    trace = error.__traceback__
    while trace:
        frame, trace = trace.tb_frame, trace.tb_next
        if any(word in frame.f_code.co_name for word in ("load", "restore", "resume")):
            # By their types alone: any call could run the program's code.
            values = [
                v for v in frame.f_locals.values() if type(v).__name__ in ("str", "PosixPath")
            ]
            texts = [text for text in map(str, values) if 0 < len(text) < _LONGEST_PATH]
            paths[:0] = sorted(texts, key=len, reverse=True)
    return paths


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
    if kind.__module__ not in ("builtins", "__main__", "__mp_main__"):
        name = f"{kind.__module__}.{name}"
    try:
        text = str(error)
    except Exception:
        text = ""
    return _shortened(f"{name}: {text}") if text else name


def _shortened(text: str) -> str:
    """Cuts the middle out, because a message that quotes a traceback has the error at its end."""
    half = _LONGEST_TEXT // 2
    return text[:] if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n...\n{text[-half:]}"


def stack(frame: "FrameType | None") -> "Frames":
    """The program's frames from the outermost to this one, without the watcher's."""
    frames = []
    while frame and not (frame.f_code.co_filename == _WATCHER and frame.f_code.co_name == "_run"):
        if frame.f_code.co_filename != _WATCHER:
            frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames[:_MOST_FRAMES][::-1]


def _frames(error: BaseException) -> "Frames":
    frames = []
    trace = without_watcher(error.__traceback__)
    while trace:
        code = trace.tb_frame.f_code
        frames.append((code.co_filename, trace.tb_lineno or 0, code.co_name))
        trace = trace.tb_next
    return frames[-_MOST_FRAMES:]


def without_watcher(trace: "TracebackType | None") -> "TracebackType | None":
    """The part of a traceback that is inside the watcher's ``try``."""
    programs = trace
    while trace:
        code = trace.tb_frame.f_code
        if code.co_filename == _WATCHER and code.co_name == "_run":
            programs = trace.tb_next
        trace = trace.tb_next
    return programs
