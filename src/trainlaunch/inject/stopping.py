"""``should_stop``: lets all ranks end at the same step after a stop, with no word between them.

Each rank counts its calls in memory that it shares with the launcher. On a stop the launcher has it
hold at its next call, reads the count, and sets the first call that no rank of the job has passed.
So a call costs two accesses to memory, in any thread and under any framework.
``host/agreement.py`` is the launcher's side.
"""

from __future__ import annotations

import array
import atexit
import contextlib
import mmap
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from typing import Any

from . import DIRECTORY, JOB_VARIABLE, control, describe

_ANSWER_SECONDS = 5
# Longer than the coordinator waits for any host's count.
_HOLD_SECONDS = 30
_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "HOROVOD_SIZE")


class CallCounter:
    """One process's calls. Making it raises ConnectionError if no launcher listens."""

    def __init__(self, purpose: str, size: int) -> None:
        """``size`` is the number of ranks that make these calls together, or 0 if it is unknown."""
        self.pid = os.getpid()
        if JOB_VARIABLE not in os.environ:
            raise ConnectionRefusedError
        connection = control.connect(os.environ[JOB_VARIABLE], _ANSWER_SECONDS)
        self._socket = socket.socket(fileno=connection.detach())
        self._socket.settimeout(_ANSWER_SECONDS)
        # Hosts may spell the leader's address differently, but not its port.
        group = f"{purpose} {size} {os.environ.get('MASTER_PORT', '')}"
        has_own_handler = _has_scripts_handler()
        with tempfile.TemporaryFile(dir="/dev/shm" if _has_shared_memory() else None) as file:
            file.write(bytes(8 * control.COUNTER_WORDS))
            file.flush()
            self._words = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
            message = control.CounterShared(
                self.pid,
                f"{group} {self.pid}" if size == 1 else group,
                size,
                has_own_handler,
                has_handler=has_own_handler or self.shield(),
            )
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [file.fileno()])
            self._socket.sendmsg([message.encode()], [rights], control.NO_SIGNAL)
        # A launcher that is only slow will get to it. One of another user's hangs up.
        with contextlib.suppress(socket.timeout):
            if not self._socket.recv(1):
                raise ConnectionRefusedError
        os.register_at_fork(after_in_child=self._socket.close)

    def is_last_call(self) -> bool:
        words = self._words
        words[control.CALLS] += 1
        if not words[control.IS_STOPPING]:
            return False
        deadline = time.monotonic() + _HOLD_SECONDS
        while not words[control.LAST_CALL]:
            if time.monotonic() > deadline:
                words[control.LAST_CALL] = words[control.CALLS]
            time.sleep(0.001)
        return words[control.CALLS] >= words[control.LAST_CALL]

    def shield(self) -> bool:
        """Lets the process survive the stop's signal, which a wrapper may pass on.

        Any other SIGTERM does what it did before. False in a thread that may set no handler.
        """
        if threading.current_thread() is not threading.main_thread():
            return False
        before = signal.getsignal(signal.SIGTERM)

        def on_signal(number: int, frame: Any) -> None:
            if self._is_stopping():
                return
            if callable(before):
                before(number, frame)
            elif before != signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)

        def on_exit() -> None:
            # Python drops its handlers as it shuts down, which takes long with a framework.
            if self._is_stopping():
                signal.signal(signal.SIGTERM, signal.SIG_IGN)

        signal.signal(signal.SIGTERM, on_signal)
        atexit.register(on_exit)
        return True

    def tell(self, message: control.Message) -> None:
        """Returns when the launcher has acted on it."""
        with contextlib.suppress(OSError):
            self._socket.sendall(message.encode(), control.NO_SIGNAL)
            self._socket.recv(1)

    def _is_stopping(self) -> bool:
        """False in a forked child, which shares the memory but is no caller."""
        return bool(self._words[control.IS_STOPPING]) and self.pid == os.getpid()


class _SignalFlag:
    """Stands in outside a job, where SIGTERM is the stop, and PyTorch's ranks vote on it."""

    def __init__(self, *, votes: bool) -> None:
        self.pid, self._is_set, self._votes = os.getpid(), False, votes
        self._before = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._on_signal)

    def is_last_call(self) -> bool:
        torch = sys.modules.get("torch")
        if not (self._votes and torch and describe.membership().get("collective") == "torch"):
            return self._is_set
        device = "cuda" if torch.distributed.get_backend() == "nccl" else "cpu"
        torch.distributed.all_reduce(votes := torch.tensor(int(self._is_set), device=device))
        return bool(votes)

    def _on_signal(self, number: int, frame: Any) -> None:
        self._is_set = True
        if callable(self._before):
            self._before(number, frame)


_counter: CallCounter | _SignalFlag | None = None


def should_stop() -> bool:
    """Whether the job is being stopped, so that the script should save a checkpoint and exit.

    Call it once in each step, on every rank. It turns true at the same call on all, and stays so.
    """
    global _counter
    if not _counter or _counter.pid != os.getpid():
        try:
            _counter = CallCounter("should_stop", _world_size())
        except OSError as error:
            # After any other error this rank may be the only one here, and its vote would hang.
            _counter = _SignalFlag(votes=isinstance(error, ConnectionError))
    return _counter.is_last_call()


def is_scripts_to_handle() -> bool:
    """Whether the script deals with a stop itself, by a handler or by calling ``should_stop``."""
    # Autosave has a copy of this module of its own.
    public = sys.modules.get("trainlaunch.inject.stopping")
    return bool(getattr(public, "_counter", None)) or _has_scripts_handler()


def _has_scripts_handler() -> bool:
    """Whether the script has a handler of its own for SIGTERM, and not a library's or ours."""
    handler = signal.getsignal(signal.SIGTERM)
    if not callable(handler):
        return False
    path = describe.definition(handler)
    if os.path.dirname(path).endswith(os.path.join("trainlaunch", os.path.basename(DIRECTORY))):
        return False
    # The script may itself have been installed as a package.
    main = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "")
    is_installed = "-packages/" in path and f"-packages/{main.partition('.')[0]}/" not in path
    return not (is_installed or path.startswith(("<built", os.path.dirname(os.__file__))))


def _world_size() -> int:
    collective = describe.membership().get("collective")
    if collective == "torch":
        return int(sys.modules["torch.distributed"].get_world_size())
    sizes = (os.environ.get(name, "") for name in _SIZE_VARIABLES)
    is_distributed = collective or "TF_CONFIG" in os.environ or "DMLC_ROLE" in os.environ
    return next((int(size) for size in sizes if size.isdecimal()), 0 if is_distributed else 1)


def _has_shared_memory() -> bool:
    """A disk may be full or read-only, and would be written to again and again."""
    return os.access("/dev/shm", os.W_OK) and os.statvfs("/dev/shm").f_bavail > 0
