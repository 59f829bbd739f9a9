"""The watcher: tells the launcher how a Python program ends, and answers its questions.

MXNet and MPI wait for all other ranks when a process exits, so a rank that raises may never exit.
Nothing but a ``try`` around the program sees every way in which it can end, ``SystemExit``
included. So a profile function waits until the interpreter enters the program, removes itself,
and runs that same code. The command line, ``__main__`` and ``sys.path`` stay the interpreter's own.
"""

import _thread
import atexit
import faulthandler
import os
import select
import signal
import sys
from types import FrameType, FunctionType, TracebackType

from . import (
    CHILD_VARIABLE,
    JOB_VARIABLE,
    RANK_VARIABLES,
    ROOT_VARIABLE,
    TAG_VARIABLE,
    control,
    describe,
)


class _Connection:
    """The program may close our descriptor and get its number for a file. So each use checks."""

    def __init__(self, address: str) -> None:
        self.descriptor = control.connect(address).detach()
        self.inode = os.fstat(self.descriptor).st_ino
        self._lock = _thread.allocate_lock()

    def is_open(self) -> bool:
        try:
            return os.fstat(self.descriptor).st_ino == self.inode
        except OSError:
            return False

    def send(self, message: control.Message) -> None:
        data = message.encode()
        with self._lock:
            try:
                while data and self.is_open():
                    data = data[os.write(self.descriptor, data) :]
            except OSError:
                pass  # The launcher has gone.

    def close(self) -> None:
        if self.is_open():
            os.close(self.descriptor)
        self.descriptor = -1


#: To this job's launcher, and under a training module also to the one around it.
_connections: "list[_Connection]" = []


def start() -> None:
    # An embedded or interactive Python has no program to run.
    program = getattr(sys, "argv", [""])[0]
    if not program or sys.flags.inspect or (program == "-" and os.isatty(0)):
        return
    _connect(is_fork=False)
    # A crash in C then prints the Python frames.
    faulthandler.enable(2)
    os.register_at_fork(after_in_child=_after_fork)
    # The first to be registered is the last to run.
    atexit.register(_tell, control.PythonExiting())
    if sys.getprofile() is None:
        # A program with a syntax error is never entered.
        _wrap_excepthook(report=True)
        sys.setprofile(_await_program)
    rank = describe.given_rank()
    if rank is not None and os.environ.get(TAG_VARIABLE, str(rank)) != str(rank):
        from . import tag

        os.environ[TAG_VARIABLE] = str(rank)
        tag.start(rank, RANK_VARIABLES, f"{JOB_VARIABLE}={os.environ[JOB_VARIABLE]}")


def _connect(*, is_fork: bool) -> None:
    job = os.environ[JOB_VARIABLE]
    addresses = dict.fromkeys((job, os.environ.get(ROOT_VARIABLE, job)))
    _connections[:] = map(_Connection, addresses)
    # For when the thread cannot answer. By default SIGURG is ignored, so it never kills.
    outermost = _connections[-1]
    faulthandler.register(signal.SIGURG, outermost.descriptor)
    for connection in _connections:
        started = control.PythonStarted(
            os.getpid(),
            os.environ.get(CHILD_VARIABLE, "") if connection is _connections[0] else "",
            describe.given_rank(),
            os.getcwd(),
            sys.argv[0],
            is_fork,
            connection is not _connections[0],
            (connection.descriptor if connection is outermost else -1, connection.inode),
        )
        connection.send(started)
    starting = _thread.allocate_lock()
    starting.acquire()
    # The thread takes none of the program's signals, and `threading` does not list it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _thread.start_new_thread(_answer, (_thread.get_ident(), starting))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    # Python 3.15 prints no frames for a crash while any thread has yet to begin.
    starting.acquire(timeout=5)


def _after_fork() -> None:
    try:
        faulthandler.unregister(signal.SIGURG)
        while _connections:
            _connections.pop().close()
        # Any other fork may need to stay a single thread, as for unshare().
        if sys._getframe(1).f_globals["__name__"].startswith("multiprocessing."):
            _connect(is_fork=True)
    except Exception:
        pass


def _answer(main_thread: int, starting: _thread.LockType) -> None:
    """Holding the GIL, a thread can read every stack without a race, and interrupts no call."""
    starting.release()
    connections = {connection.descriptor: connection for connection in _connections}
    poller = select.poll()
    for descriptor in connections:
        poller.register(descriptor, select.POLLIN)
    try:
        while True:
            for descriptor, _ in poller.poll():
                connection = connections[descriptor]
                if not (connection.is_open() and os.read(descriptor, 4096)):
                    return
                connection.send(describe.state(main_thread))
    except Exception:
        pass


def _tell(message: control.Message) -> None:
    is_about_an_error = isinstance(message, control.PythonFinished) and message.status
    for connection in _connections[:1] if is_about_an_error else _connections:
        connection.send(message)


def _await_program(frame: FrameType, event: str, argument: object) -> None:
    if event != "call" or frame.f_back:
        return
    # Before the program, the interpreter calls only the import system and codecs.
    if frame.f_globals.get("__name__") in ("__main__", "runpy"):
        sys.setprofile(None)
        sys.excepthook = getattr(sys.excepthook, "wrapped", sys.excepthook)
        sys.call_tracing(_run, (frame,))


def _run(frame: FrameType) -> None:
    """Always raises, or the interpreter would go on to run the program again."""
    try:
        if frame.f_globals["__name__"] == "runpy":
            FunctionType(frame.f_code, frame.f_globals)(**frame.f_locals)
        else:
            exec(frame.f_code, frame.f_globals)
        raise SystemExit
    except BaseException as error:
        try:  # noqa: SIM105
            _tell(describe.ending(error))
        except Exception:
            pass  # The program's own error matters more than our report of it.
        if not isinstance(error, SystemExit):
            _wrap_excepthook(report=False)
        elif isinstance(error.code, int) and error.code and not error.code % 256:
            # The system keeps only the low byte, which would turn this failure into success.
            error.code = 1
        raise


def _wrap_excepthook(*, report: bool) -> None:
    hook = sys.excepthook

    def show(
        kind: "type[BaseException]", error: BaseException, trace: "TracebackType | None"
    ) -> None:
        sys.excepthook = hook
        trace = describe.without_watcher(trace)
        if report:
            _tell(describe.ending(error))
        try:
            hook(kind, error.with_traceback(trace), trace)
        finally:
            _tell(control.TracebackPrinted())

    vars(show)["wrapped"] = hook
    sys.excepthook = show
