"""The messages of the control socket, and the caller's end of it.

A message is one line, a Python literal. The launcher answers with single bytes. These are plain
classes, and ``_socket`` is used in place of ``socket``, so that a watched Python imports nothing
that it would notice.
"""

import _socket
import os
from time import time as _now

from . import JOB_VARIABLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    #: The path, line and function of each frame, innermost last.
    Frames = list[tuple[str, int, str]]

#: The launcher asks a watched Python for a ``PythonState``.
DESCRIBE = b"?"
#: It asks for ``StacksSampled``. The Python then samples its stack for some more seconds.
SAMPLE = b"s"
#: The program may have given SIGPIPE its default action, which is to kill.
NO_SIGNAL = getattr(_socket, "MSG_NOSIGNAL", 0)
#: The 64-bit words of the memory that comes with ``CounterShared``. The Python writes the first.
CALLS, IS_STOPPING, LAST_CALL, COUNTER_WORDS = range(4)

#: How often a watcher samples its Python's stack, on average.
SAMPLES_A_SECOND = 6


class Message:
    """The base of all messages."""

    def encode(self) -> bytes:
        return ascii((type(self).__name__, vars(self))).encode() + b"\n"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(vars(self))})"


class RankRequest(Message):
    """A proxy asks for its rank. The answer is the status with which the proxy must exit.

    Its stdout, its stderr and any socket of MPICH's come with this.
    """

    def __init__(self, variables: "dict[str, str]", cpus: "list[int]") -> None:
        self.variables = variables
        self.cpus = cpus


class PythonStarted(Message):
    """A watcher introduces its Python. A passive one does so only after an uncaught exception."""

    def __init__(
        self,
        lineage: "list[dict[str, Any]]",
        child: str = "",
        age: float = 0,
        is_from_start: bool = True,
        answers: bool = True,
        dump_target: "tuple[int, int]" = (-1, 0),
        time: float = 0,
    ) -> None:
        #: The fields of a ``Process``, for it and then for each of its ancestors.
        self.lineage = lineage
        #: The value of CHILD_VARIABLE.
        self.child = child
        #: How long it had been running at that time of day.
        self.age, self.time = age, time or _now()
        #: It has been watched from its start, as a program or as the rank of a launcher.
        self.is_from_start = is_from_start
        #: It has a thread that gives its ``PythonState``.
        self.answers = answers
        #: The descriptor to which faulthandler writes on SIGURG, and the inode that it must have.
        self.dump_target = dump_target


class FrameworkLoaded(Message):
    """The Python has imported a training framework."""


class PythonFinished(Message):
    """The program's main code has ended. The process may still take long to exit, or never."""

    def __init__(
        self,
        status: int,
        errors: "list[tuple[str, Frames]]",
        identity: "dict[str, Any] | None" = None,
        has_threads: bool = False,
        awaits_excepthook: bool = False,
        children: "list[dict[str, Any]] | None" = None,
        worker_errors: "dict[int, str] | None" = None,
        loaded_paths: "list[str] | None" = None,
        time: float = 0,
    ) -> None:
        self.status, self.time = status, time or _now()
        #: The text and frames of the exception and then of its causes. ``exit(3)`` has no text.
        self.errors = errors
        #: The fields of its ``Process`` that only the Python itself knows.
        self.identity = identity or {}
        #: A thread that is no daemon is still running, and Python waits for it.
        self.has_threads = has_threads
        self.awaits_excepthook = awaits_excepthook
        #: The fields of a ``ChildReport``, for each process that the exception says has failed.
        self.children = children or []
        #: The whole message of each rank's error, where Ray Train has quoted only a part.
        self.worker_errors = worker_errors or {}
        #: Texts that may name the file which it has failed to load.
        self.loaded_paths = loaded_paths or []


class TracebackPrinted(Message):
    """``sys.excepthook`` has returned."""


class PythonExiting(Message):
    """The Python's threads have ended and its exit handlers have run. It answers no more."""


class PythonState(Message):
    """The answer to DESCRIBE."""

    def __init__(
        self,
        threads: "list[Frames]",
        identity: "dict[str, Any] | None" = None,
        handlers: "dict[int, str] | None" = None,
        workers: "list[int] | None" = None,
        thread_ids: "list[int] | None" = None,
    ) -> None:
        #: The main thread is last.
        self.threads = threads
        #: The kernel's id for each of them, or 0 if it is not known.
        self.thread_ids = thread_ids or []
        self.identity = identity or {}
        #: For each stop signal with a handler in Python, the file and line that define it.
        self.handlers = handlers or {}
        #: The process ids of the daemonic children that ``multiprocessing`` has started for it.
        self.workers = workers or []


class StacksSampled(Message):
    """The answer to SAMPLE: where the Python has been since it was last asked."""

    def __init__(self, stacks: "list[str]", order: str, rank: "int | None") -> None:
        #: Each has the line, function and path of its frames, innermost first, between zero bytes.
        self.stacks = stacks
        #: For each sample, the index of its stack and the milliseconds that it stands for.
        self.order = order
        #: Its rank in the collective that it has joined.
        self.rank = rank


class CounterShared(Message):
    """A Python will count its calls of ``should_stop``. Its counter's descriptor comes too."""

    def __init__(
        self, pid: int, group: str, size: int, has_own_handler: bool, has_handler: bool
    ) -> None:
        self.pid = pid
        #: Names the ranks that make their calls together. Their number is 0 if it is unknown.
        self.group, self.size = group, size
        #: For SIGTERM: the script has a handler, or at least we have.
        self.has_own_handler, self.has_handler = has_own_handler, has_handler


class Autosaved(Message):
    """Autosave has saved on a stop, on every rank. The Python will exit once it has an answer."""

    def __init__(self, pid: int, can_exit: bool) -> None:
        self.pid = pid
        #: False in a thread of another program's, such as Ray's. It then waits to be ended.
        self.can_exit = can_exit


class Resumed(Message):
    """Autosave says from which checkpoint a training goes on."""

    def __init__(self, path: str) -> None:
        self.path = path


class StepFailed(Message):
    """One of our helpers, such as the installer, says why it is about to exit with an error."""

    def __init__(self, cause: str, hint: str = "") -> None:
        self.cause = cause
        self.hint = hint


class LoginFailed(Message):
    """mpirun's SSH login to a host has failed."""

    def __init__(self, host: str, summary: str, is_explained: bool) -> None:
        self.host = host
        self.summary = summary
        self.is_explained = is_explained


class ModuleReturned(Message):
    """A training module's function is over. Its process exits when it gets an answer."""

    def __init__(self, pid: int, failure: "dict[str, object] | None") -> None:
        self.pid = pid
        self.failure = failure


class LaunchRequested(Message):
    """A training module asks for a launch. The descriptor for the answers comes with this."""

    def __init__(self, pickled: bytes) -> None:
        self.pickled = pickled


class LaunchStopped(Message):
    """A training module stops the launch that it has asked for on this connection."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


def socket_name(address: str) -> str:
    return address if address.startswith("/") else "\0" + address


def connect(address: str, seconds: "float | None" = None) -> _socket.socket:
    launcher = _socket.socket(_socket.AF_UNIX)
    try:
        launcher.settimeout(seconds)
        launcher.connect(socket_name(address))
    except OSError:
        launcher.close()
        raise
    return launcher


def tell(address: str, message: Message) -> None:
    launcher = connect(address)
    try:
        launcher.sendall(message.encode(), NO_SIGNAL)
    finally:
        launcher.close()


def tell_launcher(message: Message) -> None:
    """Tells the launcher that has started this process, if there is one."""
    try:  # noqa: SIM105
        tell(os.environ[JOB_VARIABLE], message)
    except (KeyError, OSError):
        pass


def explain_step(cause: str, hint: str = "") -> None:
    """Gives the launcher the cause of a step's failure."""
    tell_launcher(StepFailed(cause, hint))
