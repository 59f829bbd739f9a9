"""Chooses a job's cause from the facts. Pure.

The evidence is structural: who started whom, who waited for whom, and who ended first. A script's
own exception gives way only to the error of a child that it is about, or if it is a known echo.
"""

from __future__ import annotations

import signal
from dataclasses import dataclass
from typing import Sequence

from trainlaunch.diagnosis.signatures import doubt_of
from trainlaunch.model.facts import ChildReport, Exit, Fact, Fault, Handling, Role, Task
from trainlaunch.model.outcome import Doubt, Failure, Sign, crash_signal, exit_code
from trainlaunch.model.record import Record

#: A parent that ends this soon after its child may have ended because of it.
AT_ONCE_SECONDS = 3
#: The same for a launcher. torchrun gives the other ranks 30 s before it reports a failure.
LAUNCHER_SECONDS = 40
# Reports of different processes may overtake each other by this much.
_DISORDER_SECONDS = 1


@dataclass(frozen=True)
class Cause(Record):
    """The fact that explains a job's failure, and the others that the reason should mention."""

    fact: Fact
    doubt: Doubt
    #: The processes that have passed it on, from the launcher's child inwards.
    trail: tuple[Exit, ...] = ()
    #: The cause by a task's own account, if that has turned out to be an echo of this one.
    displaced: Cause | None = None
    #: A crash in the same task that does not seem to have caused it.
    earlier: Exit | None = None
    #: A rank that had exited 0 before.
    left: Exit | None = None

    @property
    def facts(self) -> tuple[Fact, ...]:
        """The few facts that alone lead to the same choice."""
        trail = map(_naming_only, self.trail, (*self.trail[1:], self.fact))
        displaced = self.displaced.facts if self.displaced else ()
        mentioned = (*trail, self.fact, *displaced, self.earlier, self.left)
        return tuple(_as_observed(fact) for fact in mentioned if fact)

    @property
    def echo(self) -> Fact | None:
        return self.displaced.fact if self.displaced else None

    @property
    def top(self) -> Fact:
        """The fact about the launcher's own child, if the trail begins with one."""
        return self.trail[0] if self.trail else self.fact


def choose_cause(facts: Sequence[Fact]) -> Cause:
    """Picks the fact that best explains why the job has failed.

    At least one fact must end the job: a ``Failure``, or the ``Exit`` of a task.

    Of equally certain causes, the first in ``facts`` wins.
    """
    exits = [fact for fact in facts if isinstance(fact, Exit)]
    causes = [
        Cause(fact, fact.doubt) if isinstance(fact, Failure) else _follow(fact, exits)
        for fact in facts
        if isinstance(fact, Failure) or fact.task
    ]
    cause = min(causes, key=lambda cause: cause.doubt)
    if phase_of(cause.top) != "run":
        return cause
    if cause.doubt is Doubt.NONE:
        return cause.replace(doubt=Doubt.UNEXPLAINED) if _may_be_overtaken(cause) else cause
    return _with_early_exit(_among_ranks(cause, exits), exits)


def phase_of(fact: Fact) -> str:
    return fact.phase if isinstance(fact, Failure) else (fact.task or Task()).phase


def doubt_about(ended: Exit) -> Doubt:
    """How likely this end, taken by itself, is to be only a consequence."""
    death = exit_code(ended.status or 0) - 128
    # Libraries abort when they lose a peer.
    if ended.out_of_memory or crash_signal(ended.status) not in (None, signal.SIGABRT):
        return Doubt.NONE
    if Sign.MPI_ABORT in ended.signs:
        return Doubt.NONE
    if echo := doubt_of(ended.signs):
        return echo
    if death == signal.SIGPIPE:
        return Doubt.POSSIBLE_ECHO
    if ended.status is None:
        return Doubt.VANISHED
    if ended.children or (ended.task and death == ended.task.stop_signal):
        return Doubt.UNEXPLAINED
    has_chosen_status = bool(ended.errors) and ended.role in (Role.PROGRAM, Role.RANK)
    is_no_script = ended.task and not ended.task.is_script
    return Doubt.NONE if ended.has_words or has_chosen_status or is_no_script else Doubt.UNEXPLAINED


def _follow(top: Exit, exits: Sequence[Exit]) -> Cause:
    """Goes inwards from a task, for as long as each process only passes another's failure on."""
    task = top.task or Task()
    failures = [one for one in exits if one.has_failed and not one.task and not one.is_overcome]
    remote = [
        one
        for one in failures
        if task.has_remote_ranks and one.speaks_for_a_rank and not _is_below(one, top)
    ]
    trail = [top]
    while task.fault is Fault.ENDED and (inner := _inner(trail[-1], failures, remote)):
        trail.append(inner)
        remote = [] if inner.speaks_for_a_rank else remote
    fact = trail.pop()
    doubt = doubt_about(fact)
    if task.is_engine or (task.is_abandoned and Sign.MPI_ABORT not in fact.signs):
        doubt = Doubt.ENGINE if task.is_engine else Doubt.ABANDONED
    crashes = [one for one in exits if one.has_words and _is_below(one, top) and one not in trail]
    if fact.has_crashed or task.stop_signal:
        # A script may raise because the work whose failure it has ignored has left no files.
        is_own = fact is top and not task.stop_signal
        crashes = [one for one in crashes if one.is_main_work and is_own]
    return Cause(fact, doubt, tuple(trail), earlier=crashes[-1] if crashes else None)


def _inner(outer: Exit, failures: Sequence[Exit], remote: Sequence[Exit]) -> Exit | None:
    """The process whose failure this one has passed on, if any."""
    latest = outer.time + _DISORDER_SECONDS
    below = [one for one in failures if _is_below(one, outer) and one.time <= latest]
    if outer.children:
        return _among_reported(outer, below, remote)
    if outer.has_words or (outer.speaks_for_a_rank and not below):
        return None
    if (outer.status or 0) < 0:
        # Lightning's rank 0 kills itself when a rank that it has started fails.
        is_suicide = outer.status == -signal.SIGKILL and not outer.out_of_memory
        raised = [one for one in below if one.role is Role.RANK and one.has_crashed]
        return _first_rank([one for one in raised if is_suicide and _is_recent(one, outer)])
    pids = {one.pid for one in below}
    nearest = [one for one in below if pids.isdisjoint(one.ancestors)]
    passed = [one for one in nearest if _passes_on(outer, one)]
    others = [one for one in passed if one.role is not Role.RANK]
    ranks = [one for one in passed if one.speaks_for_a_rank]
    ranks += [one for one in remote if _passes_on(outer, one)]
    if len({one.rank for one in ranks}) > 1 or not others:
        inner = _first_rank(ranks)
    else:
        inner = max(others, key=lambda one: (one.is_main_work, one.time))
    return inner and _with_status(inner, outer.status)


def _passes_on(outer: Exit, inner: Exit) -> bool:
    """Whether a process that has ended without an exception has done so because of the other."""
    depth = inner.ancestors.index(outer.pid) + 1 if _is_below(inner, outer) else None
    handlings = set(inner.handlings[:depth]) or {Handling.UNKNOWN}
    if handlings & {Handling.DETACHED, Handling.EXCUSED}:
        return False
    if inner.status is None and not inner.out_of_memory:
        return bool(crash_signal(outer.status)) and _is_recent(inner, outer)
    if inner.is_main_work or (handlings == {Handling.PASSED_ON} and inner.role is not Role.RANK):
        return True
    if inner.role is Role.RANK or inner.was_stuck or inner.out_of_memory:
        return _is_recent(inner, outer)
    if Handling.IGNORED in handlings:
        return False
    is_at_once = outer.time - inner.time < AT_ONCE_SECONDS
    has_same_status = exit_code(inner.status or 0) == exit_code(outer.status or 0)
    if inner.role in (Role.HELPER, Role.WORKER):
        return (
            is_at_once and has_same_status and handlings <= {Handling.UNKNOWN, Handling.PASSED_ON}
        )
    return is_at_once and (has_same_status or Handling.EXAMINED not in handlings)


def _among_reported(outer: Exit, below: Sequence[Exit], remote: Sequence[Exit]) -> Exit | None:
    """The culprit among the children that a parent names, and the other ranks of its launcher."""
    known = [*below, *remote]
    # A launcher ends the other ranks with SIGTERM.
    reports = [report for report in outer.children if report.status != -signal.SIGTERM]
    named = list(filter(None, (_named(outer, r, known) for r in reports or outer.children[:1])))
    is_launcher = any(one.role is Role.RANK for one in named) or not named
    ranks = [
        one
        for one in known
        if one.speaks_for_a_rank and one.status is not None and _is_recent(one, outer)
    ]
    if not is_launcher:
        return named[0]
    return _first_rank([*named, *(ranks if named else [one for one in ranks if one in remote])])


def _named(parent: Exit, report: ChildReport, known: Sequence[Exit]) -> Exit | None:
    # If the process that it names is a wrapper, the failure may be known only of one behind that.
    itself = [one for one in known if one.pid == report.pid]
    for one in reversed([*known, *itself]):
        if report.pid:
            is_it = one.host == parent.host and report.pid in (one.pid, *one.ancestors)
        else:
            is_it = report.rank is not None and one.rank == report.rank and one.speaks_for_a_rank
        if is_it and (one.pid == report.pid or one.role not in (Role.HELPER, Role.WORKER)):
            one = one if one.rank is not None else one.replace(rank=report.rank)
            is_rank = report.rank is not None and one.pid == report.pid
            return _with_status(one.replace(role=Role.RANK) if is_rank else one, report.status)
    if report.status is None or (report.status > 0 and report.rank is None):
        return None
    # No watcher has heard of it.
    is_rank = report.rank is not None
    return Exit(
        report.host or parent.host,
        "a rank" if is_rank else f"a child process of {parent.name}",
        report.pid,
        report.status,
        Role.RANK if is_rank else Role.HELPER,
        report.rank if is_rank else parent.rank,
        time=min((one.time for one in known if one.speaks_for_a_rank), default=parent.time),
        out_of_memory=parent.out_of_memory and report.status == -signal.SIGKILL,
    )


def _naming_only(parent: Exit, culprit: Fact) -> Exit:
    """Turns the parent's reports of its children into one, of the child that was chosen."""
    if not (isinstance(culprit, Exit) and parent.children):
        return parent
    pid = culprit.pid if culprit.host == parent.host else 0
    has_rank = not pid or parent.children[0].rank is not None
    report = ChildReport(culprit.status, pid, culprit.rank if has_rank else None, culprit.host)
    return parent.replace(children=(report,))


def _with_status(ended: Exit, parents_status: int | None) -> Exit:
    """Gives one that has gone without a word the status that its parent has seen."""
    if ended.status is not None:
        return ended
    number = signal.SIGKILL if ended.out_of_memory else crash_signal(parents_status)
    return ended.replace(status=-number if number else parents_status, is_status_inferred=True)


def _as_observed(fact: Fact) -> Fact:
    """Takes an inferred status back, because news from another host may show whose it was."""
    if isinstance(fact, Exit) and fact.is_status_inferred:
        return fact.replace(status=None, is_status_inferred=False)
    return fact


def _first_rank(ranks: Sequence[Exit]) -> Exit | None:
    """The least doubtful of the first to fail. What came much later, the launcher has done."""
    first = min((one.time for one in ranks if one.status is not None), default=float("inf"))
    early = [one for one in ranks if one.time <= first + AT_ONCE_SECONDS]
    return min(early, key=lambda one: (doubt_about(one), one.time), default=None)


def _may_be_overtaken(cause: Cause) -> bool:
    """Whether a better cause may yet come in.

    A rank on another host may have gone first, and that news be on its way.
    """
    fact, top = cause.fact, cause.top
    if not (isinstance(fact, Exit) and isinstance(top, Exit) and top.task and cause.trail):
        return False
    is_fresh = top.time - fact.time < _DISORDER_SECONDS
    return top.task.has_remote_ranks and is_fresh and not (fact.has_words or fact.crash_frames)


def _among_ranks(cause: Cause, exits: Sequence[Exit]) -> Cause:
    """Looks for the rank of which a doubtful failure is the echo, on any host."""
    top, is_echo = cause.top, cause.doubt >= Doubt.POSSIBLE_ECHO

    def may_be_cause(one: Exit) -> bool:
        if not (one.has_failed and one.speaks_for_a_rank) or one.task or one.is_overcome:
            return False
        if one == cause.fact or (isinstance(top, Exit) and not _is_recent(one, top)):
            return False
        if one.status is None and not one.out_of_memory:
            return cause.doubt is Doubt.ECHO
        # The task has had its say on its own ranks.
        is_judged = Handling.EXCUSED in one.handlings or (
            isinstance(top, Exit) and _is_below(one, top)
        )
        return doubt_about(one) < cause.doubt and (is_echo or not is_judged)

    rank = _first_rank(list(filter(may_be_cause, exits)))
    return Cause(rank, doubt_about(rank), displaced=cause) if rank else cause


def _with_early_exit(cause: Cause, exits: Sequence[Exit]) -> Cause:
    """Says who had exited 0, and blames that rank if a collective has missed it."""
    left = next((one for one in exits if not one.has_failed and not one.task), None)
    if not left or cause.doubt < Doubt.POSSIBLE_ECHO or cause.doubt is Doubt.VANISHED:
        return cause
    if cause.doubt > Doubt.ECHO and isinstance(cause.top, Exit) and not _is_recent(left, cause.top):
        return cause
    if cause.doubt >= Doubt.ECHO or Sign.COLLECTIVE_TIMEOUT in cause.fact.signs:
        return Cause(left, cause.doubt, displaced=cause)
    return cause.replace(left=left)


def _is_below(inner: Exit, outer: Exit) -> bool:
    return inner.host == outer.host and outer.pid in inner.ancestors


def _is_recent(earlier: Exit, later: Exit) -> bool:
    return later.time - earlier.time < LAUNCHER_SECONDS
