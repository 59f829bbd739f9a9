"""A job's whole life, through its restarts and interruptions, and where its time went. No I/O."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Sequence

from trainlaunch.model.errors import duration
from trainlaunch.model.profile import StepCount
from trainlaunch.model.record import Record
from trainlaunch.model.report import Report, ReportedAttempt
from trainlaunch.tools.report.runs import Run

PARTS = ("waiting", "installing", "starting", "training", "saving", "work done twice")
_STOPPED = "was stopped"


@dataclass(frozen=True)
class Stint(Record):
    """One attempt of one run."""

    start: float
    end: float
    #: Such as "was stopped", or "" for the last.
    ending: str
    #: As the host that has seen most of the training tells it.
    attempt: ReportedAttempt
    #: When checkpoints were written, on any host.
    saves: Sequence[float]

    @property
    def steps(self) -> list[StepCount]:
        """A progress bar shows 0 before it jumps to the step at which the training resumes."""
        return [step for step in self.attempt.steps if step.number]

    @property
    def words(self) -> str:
        steps = self.steps
        counts = f", about steps {steps[0].number} to {steps[-1].number}" if steps else ""
        return f"ran for {duration(self.end - self.start)}{counts}" + (
            f", and {self.ending}" if self.ending else ""
        )

    def seconds(self, *activities: str) -> float:
        return sum(s.end - s.start for s in self.attempt.timeline if s.activity in activities)


def stints_of(runs: Sequence[Run]) -> list[Stint]:
    """``runs`` has the earliest first."""
    stints = []
    for run in runs:
        saves = [c.time for report in run for c in report.checkpoints if c.event == "written"]
        attempts = [attempt for report in run for attempt in report.attempts if attempt.timeline]
        numbers = sorted({attempt.number for attempt in attempts})
        for number in numbers:
            own = [attempt for attempt in attempts if attempt.number == number]
            witness = max(own, key=lambda one: (len(one.steps), one.timeline[-1].end))
            start, end = witness.timeline[0].start, witness.timeline[-1].end
            ending = _ending(run if number == numbers[-1] else (), own)
            stints.append(Stint(start, end, ending, witness, [t for t in saves if t <= end]))
    return [*stints[:-1], *(last.replace(ending="") for last in stints[-1:])]


def _ending(run: Sequence[Report], attempts: Sequence[ReportedAttempt]) -> str:
    if cause := next(filter(None, (one.cause for one in attempts)), None):
        return f"failed: {cause.place}: {cause.summary}"
    return _STOPPED if all(report.outcome for report in run) else "was killed"


def time_spent(stints: Sequence[Stint]) -> dict[str, float]:
    """The seconds of each of PARTS that can be told. They add up to the whole life."""
    spent = dict.fromkeys(PARTS, 0.0)
    knows_training = any(stint.attempt.training_began for stint in stints)
    knows_repeats = False
    for index, stint in enumerate(stints):
        spent["installing"] += stint.seconds("fetch", "install")
        runs = [span for span in stint.attempt.timeline if span.activity == "run"]
        if not runs:
            continue
        running, end = stint.seconds("run"), runs[-1].end
        began = stint.attempt.training_began or (end if knows_training else runs[0].start)
        training = min(running, max(0, end - began))
        saving = min(training, stint.attempt.saving_seconds)
        spent["starting" if knows_training else "training"] += running - training
        spent["saving"] += saving + stint.seconds("stop")
        kept_until = _kept_until(stint, stints[index + 1 :])
        knows_repeats |= kept_until is not None
        lost = min(training, max(0, end - (kept_until or end)))
        twice = lost * (1 - saving / training) if lost else 0
        spent["work done twice"] += twice
        spent["training"] += training - saving - twice
    if stints:
        spent["waiting"] = max(0, stints[-1].end - stints[0].start - sum(spent.values()))
    is_known = {"starting": knows_training, "work done twice": knows_repeats}
    return {part: seconds for part, seconds in spent.items() if is_known.get(part, True)}


def _kept_until(stint: Stint, later: Sequence[Stint]) -> float | None:
    """The time until which its work has lasted, if there is anything to tell that by."""
    steps = stint.steps
    resumed = next((other.steps[0] for other in later if other.steps), None)
    goes_up = all(a.number <= b.number for a, b in zip(steps, steps[1:]))
    if steps and resumed and goes_up and resumed.counter == steps[0].counter:
        # A script that prints every 100th step has resumed somewhere in the 100 before its first.
        interval = functools.reduce(math.gcd, (step.number for step in steps), resumed.number)
        is_beyond = resumed.number > steps[-1].number
        if resumed.number - interval > steps[-1].number or (
            is_beyond and (interval == 1 or stint.ending == _STOPPED)
        ):
            return stint.end
        earliest = _time_of(resumed.number - interval, steps)
        latest = stint.end if is_beyond else _time_of(resumed.number, steps)
        return max((time for time in stint.saves if earliest < time < latest), default=earliest)
    return max(stint.saves) if later and stint.saves else None


def _time_of(number: int, steps: Sequence[StepCount]) -> float:
    for before, after in zip(steps, steps[1:]):
        if before.number <= number < after.number:
            share = (number - before.number) / (after.number - before.number)
            return before.time + share * (after.time - before.time)
    return steps[0 if number < steps[0].number else -1].time
