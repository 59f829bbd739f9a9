"""Makes a host's report from its log, for a job whose own reports are out of reach. No I/O."""

from __future__ import annotations

import re
from typing import Sequence

from trainlaunch.diagnosis.steps import step_in
from trainlaunch.model.course import Course
from trainlaunch.model.events import FINDING, Remarked, Topic
from trainlaunch.model.report import (
    Report,
    ReportedAttempt,
    ReportedCause,
    ReportedCheckpoint,
    ReportedOutcome,
    ReportedWarning,
    Span,
)

_OURS = re.compile(r"(?:\[[^]]*\](?:<std\w+>:)? ?)?trainlaunch: (.*)")
_OPENING = re.compile(r"Version \S+ on \S+, one of \d+(?:.*: it \w+ (?:\S+ )?under ([\w-]+))?")
_CAUSE = r"(\S+?)(?: rank (\d{1,9}))?: (.*)"
_ACTIVITIES = {
    "fetch": r"Fetching ",
    "install": r"Installing ",
    "wait": r"Waiting for ",
    "run": r"(task|rank|engine|service) ",
    "stop": r"Stopping on ",
}
_MOST_REMARKS = 200


class Transcript:
    """Follows one host's log. Each opening line of the launcher's begins another run."""

    def __init__(self, job_name: str, host: str, hosts: Sequence[str], instance_type: str) -> None:
        self._blank = Report(
            *(job_name, host, tuple(hosts), "none", instance_type),
            cpus=0,
            gpus=0,
            memory_limit=0,
            start=0,
            end=0,
            outcome=None,
            failures=(),
            attempts=(),
            samples=(),
            shortened=False,
        )
        self._runs: list[_LoggedRun] = []

    @property
    def reports(self) -> list[Report]:
        return [run.finish() for run in self._runs]

    def add(self, line: str, time: float) -> None:
        ours = _OURS.match(line)
        opening = ours and _OPENING.match(ours[1])
        if opening and self._runs and not self._runs[-1].is_opened:
            # What an image prints before it starts the launcher.
            self._runs.pop()
        if opening or not self._runs:
            name = (opening and opening[1]) or "none"
            self._runs.append(
                _LoggedRun(self._blank.replace(start=time, distribution=name), bool(opening))
            )
        self._runs[-1].add(line, ours[1] if ours else "", time)


class _LoggedRun:
    """What the log has told of one run so far."""

    def __init__(self, blank: Report, is_opened: bool) -> None:
        self.is_opened = is_opened
        self._report, self._time = blank, blank.start
        self._course = Course()
        self._began = [("wait" if is_opened else "run", blank.start)]

    def add(self, line: str, ours: str, time: float) -> None:
        self._time = max(self._time, time)
        if ours:
            self._hear(ours)
        # SageMaker's log spells a carriage return as #015.
        elif step := step_in(re.split("\r|#015", line.rstrip())[-1], self._time):
            self._course.note_step(step)

    def finish(self) -> Report:
        attempts = (*self._report.attempts, self._attempt(self._report.cause))
        return self._report.replace(end=self._time, attempts=attempts)

    def _hear(self, text: str) -> None:
        report, time = self._report, self._time
        if found := re.match(rf"warning: Restart \d+ of \d+, after: {_CAUSE}", text):
            report = report.replace(attempts=(*report.attempts, self._attempt(_cause(found))))
            self._began, self._course = [("run", time)], Course()
        elif found := re.match(f"error: {_CAUSE}", text):
            report = report.replace(outcome=ReportedOutcome(False, False, _cause(found)))
        elif re.match("The job (succeeded|was stopped)", text):
            report = report.replace(outcome=ReportedOutcome(True, "stop" in text, None))
        elif found := re.match(r"autosave resumes at step \d+, from (.*)", text):
            resumed = ReportedCheckpoint(time, "resumed", found[1])
            report = report.replace(checkpoints=(*report.checkpoints, resumed))
        elif text.startswith((FINDING, "No output for ")):
            topic = "" if text.startswith(FINDING) else Topic.SILENCE.value
            words = text.replace(FINDING, "", 1)
            remark = Remarked(time, len(report.attempts), topic, words, report.host)
            report = report.replace(findings=(*report.findings, remark)[-_MOST_REMARKS:])
        elif found := re.match("warning: (?!Stack of )(.*)", text):
            warning = ReportedWarning(time, found[1])
            report = report.replace(warnings=(*report.warnings, warning)[-_MOST_REMARKS:])
        else:
            begun = (name for name, sign in _ACTIVITIES.items() if re.match(sign, text))
            # Once the script runs, the launcher says nothing when a wait is over.
            if (name := next(begun, "")) and (name == "stop" or self._began[-1][0] != "run"):
                self._began.append((name, time))
        self._report = report

    def _attempt(self, cause: ReportedCause | None) -> ReportedAttempt:
        began, course = self._began, self._course
        if course.training_began and all(name != "run" for name, _ in began):
            began = sorted([*began, ("run", course.training_began)], key=lambda one: one[1])
        ends = [*(time for _, time in began[1:]), self._time]
        return ReportedAttempt(
            len(self._report.attempts),
            cause,
            tuple(Span(name, start, end) for (name, start), end in zip(began, ends)),
            processes=(),
            stacks=(),
            training_began=course.training_began,
            steps=tuple(course.steps),
        )


def _cause(found: re.Match[str]) -> ReportedCause:
    return ReportedCause(found[1], int(found[2]) if found[2] else None, found[3], "", exit_code=0)
