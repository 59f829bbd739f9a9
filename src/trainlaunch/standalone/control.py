"""The messages of the control socket, and the caller's end of it.

A message is one line, a Python literal. The launcher answers with single bytes. These are plain
classes because ``dataclasses`` would be imported by every Python that the script starts.
"""

import socket

#: The launcher asks a watched Python for a ``PythonState``.
DESCRIBE = b"?"


class Message:
    def encode(self) -> bytes:
        return ascii((type(self).__name__, vars(self))).encode() + b"\n"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(vars(self))})"


class RankRequest(Message):
    """From a rank's proxy. The answer is the status with which the proxy must exit."""

    def __init__(self, variables: "dict[str, str]", cpus: "list[int]") -> None:
        self.variables = variables
        self.cpus = cpus


class PythonStarted(Message):
    def __init__(
        self,
        pid: int,
        child: str = "",
        rank: "int | None" = None,
        directory: str = "",
        program: str = "",
        is_fork: bool = False,
        is_nested: bool = False,
        dump_target: "tuple[int, int]" = (-1, 0),
    ) -> None:
        self.pid = pid
        #: The value of CHILD_VARIABLE.
        self.child = child
        #: As its launcher gave it.
        self.rank = rank
        self.directory = directory
        self.program = program
        self.is_fork = is_fork
        #: It belongs to a job inside the one that gets this message.
        self.is_nested = is_nested
        #: The descriptor to which faulthandler writes on SIGURG, and the inode that it must have.
        self.dump_target = dump_target


class PythonFinished(Message):
    """The program's main code has ended. The process may still take long to exit, or never."""

    def __init__(
        self,
        status: int,
        errors: "list[tuple[str, list[tuple[str, int, str]]]]",
        waits_for_peers: bool = False,
        has_threads: bool = False,
        is_uncaught: bool = False,
        sibling_errors: "list[str] | None" = None,
    ) -> None:
        self.status = status
        #: The text and frames of the exception and then of its causes. ``exit(3)`` has no text.
        self.errors = errors
        #: It has joined MPI or the like, which at exit waits for all the other ranks.
        self.waits_for_peers = waits_for_peers
        self.has_threads = has_threads
        #: Not ``SystemExit``, so ``sys.excepthook`` is about to run.
        self.is_uncaught = is_uncaught
        #: The printed tracebacks of all the ranks, where the exception quotes only one.
        self.sibling_errors = sibling_errors or []


class TracebackPrinted(Message):
    """``sys.excepthook`` has returned."""


class PythonExiting(Message):
    """Its threads have ended and its exit handlers have run. It answers no more questions."""


class PythonState(Message):
    def __init__(
        self,
        stacks: str,
        rank: "int | None" = None,
        handlers: "dict[int, str] | None" = None,
        is_worker: bool = False,
    ) -> None:
        #: In faulthandler's format, with the main thread last.
        self.stacks = stacks
        #: Now, which may be more than its launcher gave it.
        self.rank = rank
        #: For each stop signal with a handler in Python, where that is defined. None if unknown.
        self.handlers = handlers
        #: A daemonic process of ``multiprocessing``, such as a data loader's.
        self.is_worker = is_worker


class LoginFailed(Message):
    def __init__(self, host: str, summary: str, is_explained: bool) -> None:
        self.host = host
        self.summary = summary
        self.is_explained = is_explained


class ModuleReturned(Message):
    """A training module's function is over. Its process exits when it gets an answer."""

    def __init__(self, pid: int, failure: "dict[str, object] | None") -> None:
        self.pid = pid
        self.failure = failure


class StopDeclined(Message):
    """A training module has no job to pass the stop to, and has removed its handler."""

    def __init__(self, pid: int) -> None:
        self.pid = pid


class EventForwarded(Message):
    """From a job inside a training module, for the timeline of the job around it."""

    def __init__(self, event: "dict[str, object]") -> None:
        self.event = event


class Alive(Message):
    """From a job inside a training module, which may keep its script's lines out of the log."""

    def __init__(self, has_progressed: bool) -> None:
        self.has_progressed = has_progressed


def socket_name(address: str) -> str:
    return address if address.startswith("/") else "\0" + address


def connect(address: str) -> socket.socket:
    launcher = socket.socket(socket.AF_UNIX)
    try:
        launcher.connect(socket_name(address))
    except OSError:
        launcher.close()
        raise
    return launcher


def tell(address: str, message: Message) -> None:
    with connect(address) as launcher:
        launcher.sendall(message.encode())
