"""Keeps this host's report current while the job runs, and writes the last one at its end.

The running report lies beside the output data and not in it, because scripts refuse an output
folder that is not empty. Nothing here may change the outcome.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from typing import Callable

from trainlaunch.job.job import Job
from trainlaunch.model import events as ev
from trainlaunch.model.environment import EARLIER_FOLDER, LONGEST_REPORT_PAUSE, REPORT_FOLDER
from trainlaunch.model.outcome import Outcome

log = logging.getLogger("trainlaunch")

_SHORTEST_PAUSE, _USUAL_PAUSE = 1, 30
# A large report is written less often.
_SHARE_OF_A_CORE = 0.0003
_MOST_WARNINGS, _MOST_CHECKPOINTS = 200, 1000
# At the end, a network file system that does not answer is not waited for.
_PATIENCE = 1
_NEWS = (ev.ActivityBegan, ev.CheckpointResumed, ev.FailureFound, ev.Remarked, ev.StacksTaken)


class Warnings(logging.Handler):
    """Keeps the launcher's first and latest warnings, each with its time."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.kept: list[tuple[float, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        # The report has its own places for the reason and for stacks.
        if record.levelno == logging.WARNING and not record.getMessage().startswith("Stack of "):
            if len(self.kept) == _MOST_WARNINGS:
                del self.kept[_MOST_WARNINGS // 2]
            self.kept.append((record.created, record.getMessage()))


class Reporter:
    """Writes the reports of one run, the running ones in a thread."""

    def __init__(
        self, job: Job, distribution: str, timeline: list[ev.Event], warnings: Warnings
    ) -> None:
        self._job, self._env, self._distribution = job, job.env, distribution
        self._timeline, self._warnings = timeline, warnings
        self._began = time.time()
        self._folder = os.path.join(job.env.output_dir, REPORT_FOLDER)
        self._name = f"{job.env.current_host}.json"
        #: The path and the time of each checkpoint that has been seen.
        self._checkpoints: dict[tuple[str, float], None] = {}
        self._has_news, self._is_over = threading.Event(), threading.Event()
        self._writing = threading.Lock()

    def start(self) -> None:
        self._keep_earlier_run()
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=self._keep_current, name="report", daemon=True).start()

    def observe(self, event: ev.Event) -> None:
        if isinstance(event, _NEWS):
            self._has_news.set()
        elif isinstance(event, ev.TasksStarted):
            # While the script runs, so that neither it nor the end waits for this.
            with contextlib.suppress(Exception):
                import trainlaunch.diagnosis.report  # noqa: F401

    def finish(self, outcome: Outcome) -> None:
        self._is_over.set()
        self._has_news.set()
        _within(_PATIENCE, self._look_for_checkpoints)
        try:
            self._write(self._env.report_dir, outcome)
        except Exception as error:
            log.warning("The report could not be written to %s: %s", self._env.report_dir, error)
            return
        if self._writing.acquire(timeout=_PATIENCE):
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self._folder, self._name))
                os.rmdir(self._folder)

    def _keep_earlier_run(self) -> None:
        """Moves aside what a run that was interrupted has left in the same output folder."""
        for folder in (self._folder, self._env.report_dir):
            with contextlib.suppress(OSError):
                written = os.stat(path := os.path.join(folder, self._name)).st_mtime
                os.makedirs(earlier := os.path.join(self._folder, EARLIER_FOLDER), exist_ok=True)
                os.replace(path, os.path.join(earlier, f"{written:.3f}-{self._name}"))

    def _keep_current(self) -> None:
        while not self._is_over.wait(_SHORTEST_PAUSE):
            self._has_news.clear()
            cost = -time.thread_time()
            age = time.time() - self._began
            pause = min(age, _USUAL_PAUSE)
            with self._writing:
                if self._is_over.is_set():
                    return
                try:
                    self._look_for_checkpoints()
                    self._write(self._folder, None)
                except Exception:
                    log.debug("The running report could not be written", exc_info=True)
            cost += time.thread_time()
            self._has_news.wait(max(pause, min(age, cost / _SHARE_OF_A_CORE, LONGEST_REPORT_PAUSE)))

    def _look_for_checkpoints(self) -> None:
        from trainlaunch.checkpoints import is_in_use

        if is_in_use(self._env.checkpoint_dir):
            from trainlaunch.checkpoints.listing import list_checkpoints

            found = list_checkpoints(
                self._env.checkpoint_dir, self._env.conventions.checkpoint_markers
            )
            seen = sorted({*self._checkpoints, *found.items()}, key=lambda one: one[1])
            self._checkpoints = dict.fromkeys(seen[-_MOST_CHECKPOINTS:])

    def _write(self, folder: str, outcome: Outcome | None) -> None:
        from trainlaunch.diagnosis.report import Knowledge, write_report

        known = Knowledge(
            tuple(self._timeline),
            outcome,
            self._job.samples,
            self._distribution,
            self._job.courses,
            tuple(self._warnings.kept),
            tuple(self._checkpoints),
        )
        write_report(os.path.join(folder, self._name), self._env, known, self._job.mask)


def _within(seconds: float, work: Callable[[], None]) -> None:
    thread = threading.Thread(target=work, name="checkpoints", daemon=True)
    with contextlib.suppress(RuntimeError):
        thread.start()
        thread.join(seconds)
