"""Our own helper processes, which do what would be too slow, large or risky in the launcher."""

from __future__ import annotations

import contextlib
import logging
import subprocess
import threading
from typing import IO, Callable, Mapping, Sequence

log = logging.getLogger("trainlaunch")

# Seconds before each restart. The last stands for all later ones.
_PAUSES = (0.2, 1, 5, 60)


class HelperProcess:
    """One run of a helper. It reads ``requests``, writes ``answers``, and shares our stderr."""

    def __init__(
        self,
        argv: Sequence[str],
        variables: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            argv,
            env=variables,
            stdin=pipe,
            stdout=pipe,
            pass_fds=descriptors,
            # The user's modules must not shadow its own, and a Ctrl-C must not reach it.
            cwd="/",
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self.requests: IO[bytes] = self._process.stdin
        self.answers: IO[bytes] = self._process.stdout

    def kill(self) -> None:
        self._process.kill()

    def finish(self) -> str:
        """Closes its input, waits for it, and says how it has ended."""
        with contextlib.suppress(OSError):
            self.requests.close()
        self.answers.close()
        status = self._process.wait()
        return f"killed by signal {-status}" if status < 0 else f"exit status {status}"


class Supervisor:
    """Runs a helper from a thread, and starts it again when it dies."""

    def __init__(
        self,
        name: str,
        start: Callable[[], HelperProcess],
        talk: Callable[[HelperProcess], str | None],
        should_restart: Callable[[], bool],
    ) -> None:
        """``talk`` returns None when the work is done, or else what has gone wrong.

        If it finds the helper gone, it may simply raise.
        """
        self._name, self._start, self._talk = name, start, talk
        self._should_restart = should_restart
        #: Why the latest process has ended before its work did.
        self.death: str | None = None
        #: Set it to cut the pauses before restarts short.
        self.hurry = threading.Event()
        self._lock = threading.Lock()
        self._process: HelperProcess | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._keep_alive, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wait(self, seconds: float) -> bool:
        """Whether the helper has ended for good within that time."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._process:
                self._process.kill()
        self.hurry.set()
        # A process stuck on a dead disk cannot be killed, and must not hold the job open.
        self.wait(1)

    def _keep_alive(self) -> None:
        pauses = iter(_PAUSES)
        while True:
            try:
                self.death = self._run()
            except OSError as error:
                self.death = str(error)
            if not self.death or self._is_closed or not self._should_restart():
                return
            log.warning("Restarting %s: %s", self._name, self.death)
            self.hurry.wait(next(pauses, _PAUSES[-1]))

    def _run(self) -> str | None:
        with self._lock:
            if self._is_closed:
                return None
            process = self._process = self._start()
        try:
            problem = self._talk(process)
        except (EOFError, OSError, ValueError):
            return process.finish()
        process.finish()
        return problem
