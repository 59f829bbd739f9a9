"""The watcher's active part: tells the launcher how a program ends, and answers its questions.

``site/sitecustomize.py`` calls the four public functions here. The launcher must hear
of a program's end before its process exits, because MPI and MXNet then wait for all other ranks,
and a rank that has raised may never exit. There are two ways to see that end:

- From the start, by a ``try`` around the whole program. A profile function waits until the
  interpreter enters the program, removes itself, and runs that same code. The command line,
  ``__main__`` and ``sys.path`` stay the interpreter's own. The stack has three more outer frames.
- In a program that is already running, by what Python calls on its way out. That misses only a
  ``SystemExit`` that does not come from ``sys.exit``.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import faulthandler
import os
import sys
from _weakref import ref

from . import CHILD_VARIABLE, JOB_VARIABLE, LAUNCHER_VARIABLE, control, describe, procfs
from .sampling import StackSampler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import Any, Callable

# The program may change its variables.
_VARIABLES = dict(os.environ)
_LAUNCHER, _, _LAUNCHERS_SANDBOX = _VARIABLES.get(LAUNCHER_VARIABLE, "0").partition(" ")
# A launcher that has stalled must not hold the program up.
_SEND_SECONDS = 2
# Our descriptors stay clear of those that the program expects to get.
_HIGH_DESCRIPTORS = range(250, 200, -1)
# A thread takes about 80 MB of address space, which must not count against a tight limit.
_ROOM_FOR_A_THREAD = 8 << 30
# What these fork is a data loader's worker or a rank.
_FORKS_WORTH_WATCHING = (
    "multiprocessing.forkserver",
    "mxnet.gluon.data.dataloader",
    "torch.multiprocessing.spawn",
    "torch.utils.data.dataloader",
)


class _ControlConnection(_socket.socket):
    """A socket to a launcher, which stays open until the process has gone.

    The program may close our descriptor and get its number for a file, so each use checks it.
    """

    def __init__(self, address: str) -> None:
        descriptor = control.connect(address, _SEND_SECONDS).detach()
        try:
            high = next(n for n in _HIGH_DESCRIPTORS if not os.path.exists(f"/dev/fd/{n}"))
            os.dup2(descriptor, high, inheritable=False)
            os.close(descriptor)
            descriptor = high
        except (OSError, StopIteration):
            pass
        super().__init__(fileno=descriptor)
        self.settimeout(None)
        timeout = _SEND_SECONDS.to_bytes(8, sys.byteorder) + bytes(8)
        self.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDTIMEO, timeout)
        self.inode = os.fstat(descriptor).st_ino
        self._lock = _thread.RLock()

    def __del__(self) -> None:
        """Reports that the Python is exiting.

        MPI waits for its peers after the interpreter has freed its objects.
        """

    def is_open(self) -> bool:
        try:
            return os.fstat(self.fileno()).st_ino == self.inode
        except OSError:
            return False

    def tell(self, message: control.Message) -> None:
        data = message.encode()
        with self._lock:
            try:
                if self.is_open():
                    self.sendall(data, control.NO_SIGNAL)
            except OSError:
                pass  # The launcher has gone, or does not listen to this user.


class _CrashFile:
    """Where faulthandler writes. It lets go of this if the program gives it a file of its own."""

    def __init__(self, descriptor: int) -> None:
        self.fileno, self.flush = (lambda: descriptor), (lambda: None)


class _Watch:
    """The watcher's state in one process."""

    def __init__(self, *, inherited_group: bool = False) -> None:
        self.pid = os.getpid()
        threading = sys.modules.get("threading")
        self.main_thread = threading.main_thread().ident if threading else _thread.get_ident()
        #: It is a fork of a rank, and so only seems to be a member of that rank's collective.
        self.inherited_group = inherited_group
        self.connection: _ControlConnection | None = None
        self.has_finished = False
        self.sampler = StackSampler(self.main_thread or 0)
        self.crash_file: Callable[[], object] = lambda: None

    def connect(
        self, process: object = None, *, is_from_start: bool = False, is_active: bool = True
    ) -> None:
        # A filter that we do not know may kill the process for opening a socket.
        if procfs.sandbox() != _LAUNCHERS_SANDBOX:
            raise PermissionError
        connection = self.connection = _ControlConnection(_VARIABLES[JOB_VARIABLE])
        answers = is_active and self._start_thread(connection)
        lineage = procfs.lineage(int(_LAUNCHER))
        lineage[0].update(describe.identity(self.inherited_group, process), is_watched=True)
        if is_active:
            # For when the thread cannot answer. By default SIGURG is ignored, so it never kills.
            faulthandler.register(_signal.SIGURG, connection.fileno())
        if is_active and not faulthandler.is_enabled():
            file = _CrashFile(connection.fileno())
            faulthandler.enable(file)
            self.crash_file = ref(file)
        child = _VARIABLES.get(CHILD_VARIABLE, "")
        dump_target = connection.fileno() if is_active else -1, connection.inode
        connection.tell(
            control.PythonStarted(lineage, child, procfs.age(), is_from_start, answers, dump_target)
        )

    def disconnect(self) -> None:
        """Leaves a fork as it would be without the watcher."""
        self.sampler.stop()
        if self.connection:
            faulthandler.unregister(_signal.SIGURG)
        if self.crash_file():
            faulthandler.disable()
        if self.connection and self.connection.is_open():
            self.connection.close()
        self.connection = None

    def tell(self, message: control.Message) -> None:
        # A fork that C code has made still has our connection.
        if self.connection and self.pid == os.getpid():
            self.connection.tell(message)

    def finish(self, report: control.PythonFinished) -> None:
        if not self.has_finished:
            self.has_finished = True
            self.sampler.stop()
            self.tell(report)

    def ending(self, error: BaseException) -> control.PythonFinished:
        return describe.ending(error, self.inherited_group)

    def _start_thread(self, connection: _ControlConnection) -> bool:
        # gevent and eventlet put a greenlet in a thread's place, which would block the program.
        is_real = not hasattr(_thread.start_new_thread, "__code__")
        if not is_real or procfs.address_space_limit() < _ROOM_FOR_A_THREAD:
            return False
        starting = _thread.allocate_lock()
        starting.acquire()
        # The thread takes none of the program's signals, and `threading` does not list it.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            _thread.start_new_thread(self._answer, (connection, starting))
        except RuntimeError:
            return False
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        # Python 3.15 prints no frames for a crash while any thread has yet to begin.
        return starting.acquire(timeout=5)

    def _answer(self, connection: _ControlConnection, starting: _thread.LockType) -> None:
        """Answers the launcher's questions, and takes samples in between.

        Holding the GIL, a thread can read every stack without a race, and interrupts no call.
        """
        starting.release()
        try:
            while True:
                self.sampler.sample_until_readable(connection.fileno())
                if not (connection.is_open() and (asked := connection.recv(4096))):
                    return
                if control.DESCRIBE in asked:
                    connection.tell(describe.state(self.main_thread, self.inherited_group))
                if control.SAMPLE in asked and not self.has_finished:
                    connection.tell(self.sampler.hand_over(self.inherited_group))
        except Exception:
            pass


_watch = _Watch()


def start() -> None:
    """Watches a program that has not begun yet."""
    _watch.connect(is_from_start=True)
    if sys.getprofile() is None:
        sys.setprofile(_await_program)
    else:
        _watch_the_way_out()


def on_framework() -> None:
    """Watches a program that has begun, and has turned out to be one that trains."""
    global _watch
    if not _watch.connection:
        _watch = _Watch()
        _watch.connect()
        _watch_the_way_out()
        if describe.is_multiprocessing_child():
            _watch_caught_exceptions()
    _watch.tell(control.FrameworkLoaded())


def on_uncaught() -> None:
    """Reports the exception that has ended the program, unless that has been done."""
    global _watch
    if not (error := _uncaught()):
        return
    report = _watch.ending(error)
    if not _watch.connection:
        _watch = _Watch(inherited_group=_watch.inherited_group)
        _watch.connect(is_active=False)
    _watch.finish(report)


def at_exit() -> None:
    """Runs after all other exit handlers."""
    on_uncaught()
    if sys.getprofile() is _await_program and not os.path.exists(sys.argv[0]):
        _watch.finish(control.PythonFinished(2, [(f"Python cannot open {sys.argv[0]}", [])]))
    _watch.tell(control.PythonExiting())


def _uncaught() -> "BaseException | None":
    """The exception that has ended the program. pytest and C code set ``last_value`` too."""
    trace = getattr(sys, "last_traceback", None)
    return None if trace and trace.tb_frame.f_back else getattr(sys, "last_value", None)


def _quietly(work: "Callable[[], object]") -> None:
    try:  # noqa: SIM105
        work()
    except Exception:
        pass  # The program matters more than our report of it.


# Forks


def _after_fork() -> None:
    global _watch
    if not _watch.connection:
        return
    _quietly(_watch.disconnect)
    _watch = _Watch(inherited_group="collective" in describe.identity())
    frame: FrameType | None = sys._getframe()
    process = None
    while frame and (module := frame.f_globals.get("__name__")) not in _FORKS_WORTH_WATCHING:
        if module == "multiprocessing.popen_fork":
            process = process or frame.f_locals.get("process_obj")
        frame = frame.f_back
    _quietly((lambda: _watch_fork(process)) if frame else _watch_fork_if_it_joins)


def _watch_fork(process: object = None) -> None:
    _watch.connect(process)
    _watch.tell(control.FrameworkLoaded())
    _watch_the_way_out()
    _watch_caught_exceptions()


def _watch_fork_if_it_joins() -> None:
    """Watches a fork once it joins a collective.

    Any other fork may need to stay a single thread, unless it makes a process group.
    """
    c10d: Any = sys.modules["torch.distributed.distributed_c10d"]
    update = c10d._update_default_pg

    def joined(group: object) -> None:
        c10d._update_default_pg = update
        update(group)
        if not _watch.connection:
            _quietly(_watch_fork)

    c10d._update_default_pg = joined


# The end of a program that is watched from its start


def _await_program(frame: "FrameType", event: str, argument: object) -> None:
    if event != "call" or frame.f_back:
        return
    # Before the program, the interpreter calls only the import system and codecs.
    if frame.f_globals.get("__name__") in ("__main__", "runpy"):
        sys.setprofile(None)
        sys.call_tracing(_run, (frame,))


def _run(frame: "FrameType") -> None:
    """Runs the program. It always raises, or the interpreter would run the program again."""
    watch = _watch
    try:
        if frame.f_globals["__name__"] == "runpy":
            type(_run)(frame.f_code, frame.f_globals)(**frame.f_locals)  # type: ignore[misc]
        else:
            exec(frame.f_code, frame.f_globals)
        raise SystemExit
    except BaseException as error:
        try:
            report = _watch.ending(error)
            report.awaits_excepthook = not isinstance(error, SystemExit)
            _watch.finish(report)
        except Exception:
            pass  # The program's own error matters more than our report of it.
        if not isinstance(error, SystemExit):
            _wrap_excepthook()
        elif watch is _watch and isinstance(error.code, int) and not error.code % 256:
            # The system keeps only the low byte, which would turn 256 into success.
            error.code = int(bool(error.code))
        raise


def _wrap_excepthook() -> None:
    """Keeps our frames out of the traceback, and says when that has been printed."""
    hook = getattr(sys, "excepthook", sys.__excepthook__)

    def show(
        kind: "type[BaseException]", error: BaseException, trace: "TracebackType | None"
    ) -> None:
        sys.excepthook = hook
        trace = describe.without_watcher(trace)
        try:
            hook(kind, error.with_traceback(trace), trace)
        finally:
            _watch.tell(control.TracebackPrinted())

    sys.excepthook = show


# The end of a program that was already running


class _ExitWitness:
    """Travels with a ``SystemExit``, and learns when it is freed whether the program caught it."""

    def __init__(self, report: control.PythonFinished) -> None:
        self._report = report

    def __del__(self) -> None:
        is_main = _thread.get_ident() == _watch.main_thread
        if is_main and _is_the_end(sys._getframe().f_back) and not sys.is_finalizing():
            _watch.finish(self._report)

    def __reduce__(self) -> "tuple[object, ...]":
        return int, ()


def _is_the_end(caller: "FrameType | None") -> bool:
    """Whether the caller is the interpreter, or what stands for it in ``multiprocessing``."""
    module = caller and caller.f_globals.get("__name__")
    return not caller or (module, caller.f_code.co_name) == (
        "multiprocessing.process",
        "_bootstrap",
    )


def _watch_the_way_out() -> None:
    threading: Any = __import__("threading")
    exit_, join_threads = sys.exit, threading._shutdown
    if getattr(exit_, "__globals__", None) is globals():
        return

    def exit(status: "Any" = None, /) -> None:
        try:
            exit_(status)
        except SystemExit as error:
            if _watch.connection:
                try:
                    report = _watch.ending(error)
                    if report.errors:
                        report.errors[0] = report.errors[0][0], describe.stack(sys._getframe())
                    vars(error)["_witness"] = _ExitWitness(report)
                except Exception:
                    pass
            raise

    def shutdown() -> None:
        if _watch.connection:
            _quietly(lambda: _watch.finish(_watch.ending(_uncaught() or SystemExit())))
        join_threads()

    vars(sys)["exit"], threading._shutdown = exit, shutdown


def _watch_caught_exceptions() -> None:
    """A process of ``multiprocessing`` catches its own exception, and only prints it.

    Before Python 3.12.4 it first runs its finalizers, which may never end.
    """

    def watched(function: "Callable[..., None]") -> "Callable[..., None]":
        def call(*arguments: "Any", **options: "Any") -> None:
            error = sys.exc_info()[1]
            if error and _is_the_end(sys._getframe().f_back):
                _quietly(lambda: _watch.finish(_watch.ending(error)))
            function(*arguments, **options)

        return call

    traceback, util = __import__("traceback"), sys.modules.get("multiprocessing.util")
    for module, name in ((traceback, "print_exc"), (util, "_exit_function")):
        if module:
            setattr(module, name, watched(getattr(module, name)))


os.register_at_fork(after_in_child=_after_fork)
