"""The one rule: a job succeeds when every host is done, and fails as soon as one fails or is lost.

Pure: time comes in as an argument, and what every host must hear goes out as a result.
"""

from __future__ import annotations

import collections
import math
import signal
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Mapping, Sequence

from trainlaunch.cluster import messages as m
from trainlaunch.cluster.gatherings import LastCall, Writers
from trainlaunch.cluster.watchdog import Survivors, Watchdog
from trainlaunch.diagnosis.cause import LAUNCHER_SECONDS, doubt_about
from trainlaunch.diagnosis.main_work import with_verdicts
from trainlaunch.diagnosis.places import Place
from trainlaunch.diagnosis.wording import explain, who_had_left, without_restart
from trainlaunch.model.facts import ChildReport, Exit, Fact, Role, Task
from trainlaunch.model.outcome import Doubt, Failure, Kind, Sign
from trainlaunch.model.platform import Conventions
from trainlaunch.model.settings import Settings

if TYPE_CHECKING:
    from trainlaunch.cluster.timekeeper import Timekeeper

# How long a report that looks like an echo waits for its cause to come in.
DOUBT_SECONDS = 1.5
# Hosts kill their own tasks when the grace ends. This is their time to say so.
REPORT_SECONDS = 5
# How long a job that has failed for good waits for a host that is cut off.
PARTITION_SECONDS = 10
# Of the ranks that have failed below their tasks, the likeliest causes are kept.
_MOST_SUSPECTS = 64
# The phases of the failures that keep hosts from sharing their checkpoints.
_NO_SHARING = ("share", "link")


def partition_patience(settings: Settings, restarts: int) -> float:
    """How long a failure waits for a host that is cut off. A restart is worth a longer wait."""
    if restarts < settings.max_restarts:
        return settings.peer_timeout or 60
    return PARTITION_SECONDS


def no_model(where: str) -> str:
    return f"saved no model on {where}, so there is none to deploy"


@dataclass
class _AttemptState:
    """What the coordinator knows of one run of the plan."""

    #: The hosts that are not done.
    busy: set[str]
    watchdog: Watchdog
    survivors: Survivors
    writers: Writers
    last_call: LastCall = field(default_factory=LastCall)
    timekeeper: Timekeeper | None = None
    #: Where the ranks were, if the job was silent when it was stopped.
    stuck_at: Mapping[str, Sequence[Place]] = field(default_factory=dict)
    ready: dict[str, m.Ready] = field(default_factory=dict)
    started_at: float | None = None
    #: The likeliest cause so far, and the facts that it rests on.
    cause: Failure | None = None
    facts: tuple[Fact, ...] = ()
    #: Some host has failed before its script could start, which no restart mends.
    has_failed_to_start: bool = False
    #: When the verdict is given, whatever is still unknown.
    deadline: float = math.inf
    failed_at: float = math.inf
    #: Ranks that have failed below their tasks, and those of them that were started over SSH.
    suspects: list[Exit] = field(default_factory=list)
    hosted: list[Exit] = field(default_factory=list)
    #: The first task or rank to exit 0.
    first_left: Exit | None = None
    ranks_left: set[int | None] = field(default_factory=set)
    have_all_left: bool = False
    may_have_model: bool = False
    hardware_fault: Failure | None = None
    #: What the hosts have reported after a stop.
    saved: dict[str, m.Saved] = field(default_factory=dict)
    has_saved: bool = False
    ranks: int = 0
    world_size: int = 0


class Coordinator:
    """Hears from every tied host, and decides for them all.

    Loosely tied hosts come and go: each counts from ``admit`` until it succeeds or is lost.
    """

    def __init__(
        self,
        hosts: Sequence[str],
        settings: Settings,
        conventions: Conventions | None = None,
        *,
        is_loose: bool = False,
    ) -> None:
        self._conventions = conventions or Conventions()
        self.verdict: m.Verdict | None = None
        #: Nothing is decided before this time, because more hosts may yet be admitted.
        self.open_until = -math.inf
        self._hosts, self._leader = list(hosts), hosts[0]
        self._settings, self._is_loose = settings, is_loose
        self._lost: dict[str, Failure] = {}
        #: Under a loose tie: some host has gone, and the last to be lost, with the time.
        self._is_incomplete = False
        self._last_lost: tuple[Failure, float] | None = None
        self._stop: m.Stop | None = None
        self._restart: m.Restart | None = None
        #: The failure that led to the first restart, be that ours or a launcher's.
        self._first_failure: Failure | None = None
        #: Hosts that are still ending the failed attempt. What they report of it is stale.
        self._clearing: set[str] = set()
        #: Of a restart whose script has yet to start anywhere: the hosts that take part in it.
        self._restarting: list[str] = []
        self._invitation: m.Invitation | None = None
        self._attempt = self._new_attempt()
        self._news: list[m.ToHosts] = []

    @property
    def ready(self) -> dict[str, m.Ready]:
        return self._attempt.ready

    @property
    def started(self) -> bool:
        return self._attempt.started_at is not None

    @property
    def is_waiting(self) -> bool:
        """Whether a silent host would now hold the others up."""
        return self.is_ending or bool(self._clearing)

    @property
    def is_ending(self) -> bool:
        return bool(self._attempt.cause or self._stop)

    def awaited(self) -> list[str]:
        if self.started:
            return [host for host in self._hosts if host in self._attempt.busy]
        return [host for host in self._hosts if host not in self.ready]

    def begin_with_sharing(self) -> None:
        """Has the first attempt begin as a restart does: each host says ``Cleared``."""
        self._clearing, self._restarting = set(self._hosts), list(self._hosts)

    def admit(self, host: str) -> None:
        self._hosts.append(host)
        self._attempt.busy.add(host)

    def take_over(self, restart: m.Restart | None, *, is_cleared: bool) -> None:
        """Goes on from where another coordinator was, whose host has been admitted."""
        self._restart, self._first_failure = restart, restart.cause if restart else None
        self._clearing = set() if is_cleared else {self._leader}
        self._restarting = list(self._hosts) if restart and not is_cleared else []

    def receive(self, host: str, message: m.ToCoordinator, now: float) -> list[m.ToHosts]:
        if self.verdict or (self._is_loose and host not in self._hosts):
            return []
        if isinstance(message, m.StopRequested):
            self._begin_stop(m.Stop(message.signal, terms=message.terms), now)
        elif self._is_loose and isinstance(message, m.Done) and not message.stopping:
            self._news += [m.LeaderDone()] if host == self._leader else []
            self._dismiss(host)
        elif host not in self._clearing:
            self._hear(host, message, now)
        elif isinstance(message, m.Cleared):
            self._invitation = message.invitation if host == self._leader else self._invitation
            self._cleared(host)
        return self.tick(now)

    def lose(self, failure: Failure, now: float) -> list[m.ToHosts]:
        """The host that the failure names will say nothing more."""
        host = failure.host
        if self._is_loose:
            # That fails nothing, but may explain what fails next.
            if host in self._hosts:
                self._last_lost = failure.replace(doubt=Doubt.VANISHED), now
            if host in self._restarting:
                # Its checkpoints are gone with it.
                self._record([failure], now)
            self._dismiss(host)
            return self.tick(now)
        self._lost[host] = failure
        self._attempt.busy.discard(host)
        self._clearing.discard(host)
        if self._stop and not self.verdict:
            self._saved(host, m.Saved(0))
        return self.suspect_host(failure, now)

    def suspect_host(self, failure: Failure, now: float) -> list[m.ToHosts]:
        """Takes the link's complaint about a host, which may yet be heard from."""
        self._record([failure], now)
        return self.tick(now)

    def note_unreachable(self, suspicions: Sequence[Failure], now: float) -> None:
        """Hears which hosts seem to be cut off.

        While a host is cut off, a doubtful failure waits: that host may know the cause.
        """
        attempt = self._attempt
        if not (suspicions and attempt.cause) or self._stop or self._is_loose:
            return
        if now - attempt.failed_at < partition_patience(self._settings, self._restarts):
            attempt.deadline = now + DOUBT_SECONDS
        else:
            self._record(suspicions[:1], now)

    def tick(self, now: float) -> list[m.ToHosts]:
        if not self.verdict and self._hosts:
            self._watch(now)
            attempt = self._attempt
            living = [host for host in self._hosts if host not in self._lost]
            self._news += attempt.last_call.choose(set(living) - attempt.saved.keys(), now)
            if self._is_decided(now) and self._have_writes_ended(living, now):
                self._decide(now if self._stop else min(now, attempt.writers.asked_at))
        news, self._news = self._news, []
        return news

    @property
    def _restarts(self) -> int:
        return self._restart.number if self._restart else 0

    @property
    def _may_restart(self) -> bool:
        attempt, cause = self._attempt, self._attempt.cause
        is_spent = self._restarts >= self._settings.max_restarts
        # Ranks would wait in vain for those of a host that has gone.
        needs_all = cause and (cause.rank is not None or cause.doubt > Doubt.POSSIBLE_ECHO)
        is_short = self._lost or (self._is_incomplete and needs_all)
        return not (is_spent or is_short or self._stop or attempt.has_failed_to_start)

    def _new_attempt(self) -> _AttemptState:
        hosts, settings = self._hosts, self._settings
        writers = Writers(settings.write_grace)
        return _AttemptState(set(hosts), Watchdog(hosts, settings), Survivors(hosts), writers)

    def _dismiss(self, host: str) -> None:
        self._is_incomplete = True
        if host in self._hosts:
            self._hosts.remove(host)
            self._attempt.busy.discard(host)
            self._restarting = [other for other in self._restarting if other != host]
            self._cleared(host)
            if self._stop and not self.verdict:
                self._saved(host, m.Saved(0))

    def _cleared(self, host: str) -> None:
        if host in self._clearing:
            self._clearing.remove(host)
            if not (self._clearing or self._attempt.cause):
                hosts, invitation = tuple(self._restarting), self._invitation
                if invitation and len(hosts) > 1 and hosts[0] == self._leader:
                    self._news.append(m.AllCleared(invitation.replace(hosts=hosts)))
                else:
                    self._news.append(m.AllCleared())

    def _hear(self, host: str, message: m.ToCoordinator, now: float) -> None:
        attempt = self._attempt
        if isinstance(message, m.KeyOffered):
            if host == self._leader:
                self._news.append(m.LeaderKey(message.key))
        elif isinstance(message, m.Ready):
            self._ready(host, message, now)
        elif isinstance(message, m.Done):
            self._done(host, message)
        elif isinstance(message, m.Failed):
            facts = [
                fact.shifted(now) if isinstance(fact, Exit) else fact for fact in message.facts
            ]
            attempt.has_failed_to_start |= host not in attempt.ready
            failure = self._record(facts, now)
            if self.started and not (self._stop or self._lost):
                self._news += attempt.survivors.failed(failure, now)
        elif isinstance(message, m.RuleBroken):
            self._stop_and_fail(message.failure, "A line matches fail_pattern", now, may_save=False)
        elif isinstance(message, m.RankDying):
            self._news += [] if self._stop else attempt.survivors.rank_is_dying(now)
        elif isinstance(message, m.Stacks) and message.after_failure:
            attempt.survivors.receive(host, message, now)
        elif isinstance(message, m.Suspected):
            self._suspect(message.ended.shifted(now), now, is_hosted=message.is_hosted)
        elif isinstance(message, m.Retried):
            self._first_failure = self._first_failure or message.first
            attempt.suspects, attempt.hosted, attempt.first_left = [], [], None
            attempt.ranks_left.clear()
        elif isinstance(message, m.EndedWell):
            self._left(host, message, now)
        elif isinstance(message, m.Saved):
            self._saved(host, message)
        elif isinstance(message, m.CallsCounted):
            attempt.last_call.hear(host, message, now)
        elif isinstance(message, m.Writing):
            attempt.writers.hear(host, message)
        elif isinstance(message, m.Profile):
            self._compare(host, message)
        elif isinstance(message, (m.Quiet, m.StacksRequested, m.Stacks)):
            self._news += attempt.watchdog.receive(host, message, now)
        else:
            raise TypeError(f"the coordinator did not expect {message!r} from {host}")

    def _ready(self, host: str, ready: m.Ready, now: float) -> None:
        attempt = self._attempt
        attempt.ready[host] = ready
        if self._is_loose:
            # Each host starts by itself.
            attempt.started_at, self._restarting = now, []
            return
        if ready.is_awaited and host == self._leader:
            self._news.append(m.LeaderReady(ready.token))
        if len(attempt.ready) < len(self._hosts) or self.started or attempt.cause or self._stop:
            return
        if odd := _odd_host({host: self.ready[host] for host in self._hosts}):
            self._record([odd], now)
        else:
            attempt.started_at, self._restarting = now, []
            self._news.append(m.Start())

    def _compare(self, host: str, profile: m.Profile) -> None:
        # A short job never needs this.
        from trainlaunch.cluster.timekeeper import Timekeeper

        attempt = self._attempt
        attempt.timekeeper = attempt.timekeeper or Timekeeper()
        try:
            found = [] if self.is_ending else attempt.timekeeper.hear(host, profile)
        except Exception:
            # A fault of ours must only cost a finding.
            found, attempt.timekeeper = [], None
        self._news += [m.Remark(one.topic, one.sentence, self._hosts[0]) for one in found]

    def _left(self, host: str, left: m.EndedWell, now: float) -> None:
        attempt = self._attempt
        if left.world_size:
            attempt.ranks_left.add(left.rank)
            if len(attempt.ranks_left) == left.world_size:
                attempt.have_all_left = True
                self._news.append(m.AllRanksEndedWell())
        # A victim's report can overtake this one, but not by much.
        if not attempt.first_left and now < attempt.failed_at + DOUBT_SECONDS / 3:
            attempt.first_left = Exit(host, left.name, 0, 0, Role.RANK, left.rank, time=now)

    def _suspect(self, ended: Exit, now: float, *, is_hosted: bool) -> None:
        attempt = self._attempt
        if is_hosted and len(attempt.hosted) < _MOST_SUSPECTS:
            attempt.hosted.append(ended)
        recent = [one for one in attempt.suspects if now - one.time < LAUNCHER_SECONDS]
        attempt.suspects = sorted([*recent, ended], key=doubt_about)[:_MOST_SUSPECTS]
        if attempt.cause:
            self._record([], now)

    def _begin_stop(self, stop: m.Stop, now: float) -> None:
        if self._stop:
            return
        self._stop = stop
        self._attempt.stuck_at = self._attempt.watchdog.silent_at
        # A host with no task of its own may have said so long ago, while ranks run there.
        self._attempt.busy = set(self._hosts) - self._lost.keys()
        self._attempt.deadline = (
            now + stop.terms.grace_or(self._settings.stop_grace) + REPORT_SECONDS
        )
        self._news.append(self._stop)

    def _saved(self, host: str, saved: m.Saved) -> None:
        attempt = self._attempt
        attempt.saved.setdefault(host, saved)
        if not attempt.has_saved and {*attempt.saved, *self._lost} >= set(self._hosts):
            attempt.has_saved = True
            processes = sum(one.processes for one in attempt.saved.values())
            has_autosaved = any(one.has_autosaved for one in attempt.saved.values())
            self._news.append(m.AllSaved(processes, has_autosaved))

    def _done(self, host: str, done: m.Done) -> None:
        attempt = self._attempt
        if host in attempt.busy and done.stopping == bool(self._stop):
            attempt.busy.remove(host)
            attempt.may_have_model |= done.may_have_model
            attempt.ranks += done.ranks
            attempt.world_size = max(attempt.world_size, done.world_size)
            if host == self._leader and attempt.busy and not self._stop:
                self._news.append(m.LeaderDone())

    def _record(self, facts: Sequence[Fact], now: float) -> Failure:
        """Weighs new facts against those so far. Returns the likeliest cause."""
        attempt = self._attempt
        if any(Sign.HARDWARE in fact.signs for fact in facts):
            attempt.hardware_fault = self._explain(facts)[0]
        # What a host says with a task's end replaces what it has said of the same process before.
        known = {_identity(fact): fact for fact in (*attempt.suspects, *attempt.facts, *facts)}
        attempt.cause, attempt.facts = self._explain(list(known.values()))
        attempt.failed_at = min(attempt.failed_at, now)
        if not self._stop:
            attempt.deadline = min(attempt.deadline, now + DOUBT_SECONDS)
        return attempt.cause

    def _explain(
        self,
        facts: Sequence[Fact],
        places: Mapping[str, Sequence[Place]] | None = None,
        earlier: Failure | None = None,
    ) -> tuple[Failure, tuple[Fact, ...]]:
        limit = self._conventions.longest_reason
        return explain(facts, places=places, earlier=earlier, limit=limit)

    def _watch(self, now: float) -> None:
        attempt = self._attempt
        finding = attempt.watchdog.tick(now)
        if isinstance(finding, m.Note):
            self._news.append(finding)
        elif isinstance(finding, m.Remark):
            self._news += [finding] if attempt.busy and not self.is_ending else []
        elif finding and self.started and attempt.busy and not (self._stop or attempt.cause):
            if attempt.first_left:
                note = who_had_left(attempt.first_left)
                finding = finding.replace(details=f"{note}\n{finding.details}")
            if self._settings.restart_on_hang and self._may_restart:
                self._record([finding], now)
            else:
                self._stop_and_fail(finding, "The job hangs", now)

    def _stop_and_fail(
        self, failure: Failure, what: str, now: float, *, may_save: bool = True
    ) -> None:
        if not self._attempt.cause:
            self._news.append(m.Note(f"{what}: {failure.summary}"))
        self._record([failure], now)
        self._begin_stop(m.Stop(int(signal.SIGTERM), may_save), now)

    def _is_decided(self, now: float) -> bool:
        attempt, cause = self._attempt, self._attempt.cause
        if attempt.survivors.holds_up(cause, now) or now < self.open_until:
            return False
        if cause and self.started and self._may_restart and set(self._hosts) - set(self.ready):
            # A restart must not cut the install of a loosely tied host short.
            return False
        # During a stop one rank's failure must not cut another's checkpoint short.
        is_saving = self._stop and self.started
        is_alone = any(
            isinstance(f, Exit) and f.task and not f.task.has_peers for f in attempt.facts
        )
        if cause and not is_saving and (is_alone or not cause.doubt):
            return True
        # The hosts that a victim waits on are not done, so this cannot cut the doubt short.
        return not attempt.busy or now >= attempt.deadline

    def _have_writes_ended(self, living: Sequence[str], now: float) -> bool:
        attempt = self._attempt
        # After a stop, every script has had its time.
        if not (attempt.cause and self.started) or self._stop:
            return True
        self._news += attempt.writers.ask(now)
        return attempt.writers.are_done(living, now)

    def _decide(self, now: float) -> None:
        attempt, obstacle = self._attempt, self._attempt.cause
        if self._restart and self._stop and not self.started:
            # The stop has only kept the failure from being mended.
            cause: Failure | None = self._restart.cause
        elif self._restart and not self.started and obstacle and obstacle.phase in _NO_SHARING:
            cause = without_restart(self._restart.cause, obstacle)
        else:
            cause = self._final_cause(now)
        lost = next(iter(self._lost.values()), None)
        has_restarts = self.started and self._restarts < self._settings.max_restarts
        if cause and lost and has_restarts and cause.kind is not Kind.LOST_HOST and not self._stop:
            cause = without_restart(cause, lost)
        is_mendable = cause and cause.phase == "run" and self.started and self._may_restart
        if is_mendable and attempt.hardware_fault:
            is_mendable, cause = False, attempt.hardware_fault
            repair = self._conventions.hardware_repair
            self._news.append(m.Note(f"No restart after a GPU hardware fault: {repair}"))
        if cause and is_mendable:
            self._first_failure = self._first_failure or cause
            self._restart = m.Restart(self._restarts + 1, cause)
            self._clearing, self._restarting = set(self._hosts), list(self._hosts)
            self._invitation = None
            self._attempt = self._new_attempt()
            self._news.append(self._restart)
        else:
            self.verdict = m.Verdict(cause is None, cause, bool(self._stop))
            self._news.append(self.verdict)

    def _final_cause(self, now: float) -> Failure | None:
        attempt = self._attempt
        facts = list(attempt.facts or self._unreported(now))
        if not facts:
            return None
        if attempt.first_left and not (self._stop or attempt.have_all_left):
            facts.append(attempt.first_left)
        if self._last_lost and now - self._last_lost[1] < LAUNCHER_SECONDS:
            facts.append(self._last_lost[0])
        attempt.cause = self._explain(facts)[0]
        places: Mapping[str, Sequence[Place]]
        places = attempt.survivors.places(attempt.cause, now, after_stop=bool(self._stop))
        if attempt.cause.kind is not Kind.HANG and not any(places.values()):
            places = attempt.stuck_at
        # A restart that cannot begin has failed because of the last failure, and not the first.
        earlier = self._first_failure if self.started or not self._restart else self._restart.cause
        return self._explain(facts, places=places, earlier=earlier)[0]

    def _unreported(self, now: float) -> Sequence[Fact]:
        """The failure of a job in which no host has reported one, if there is any."""
        attempt = self._attempt
        if attempt.busy:
            summary = "did not finish within stop_grace"
            return [Failure(self.awaited()[0], summary, kind=Kind.STOP_OVERDUE)]
        if self._stop and attempt.ranks < attempt.world_size:
            summary = "stopped before every rank had started, or restarted after a failure"
            return [
                Failure(self._leader, summary, exit_code=128 + self._stop.signal, kind=Kind.STOP)
            ]
        exits = with_verdicts(attempt.hosted, attempt.started_at or now, now)
        if not self._settings.trust_exit_status and any(one.is_main_work for one in exits):
            reports = tuple(ChildReport(rank=one.rank) for one in exits if one.is_main_work)
            script = Exit(self._leader, "The script", 0, 0, time=exits[0].time, children=reports)
            return [script.replace(task=Task(has_remote_ranks=True)), *exits]
        if self._stop or attempt.may_have_model:
            return []
        text = no_model(self._leader if len(self._hosts) == 1 else "any host")
        if self._settings.require_model:
            summary = f"the script {text} (require_model)"
            remedy = f"Save it in {self._conventions.model_folder}."
            return [Failure(self._leader, summary, remedy, phase="end", kind=Kind.NO_MODEL)]
        self._news.append(m.Note(f"The script {text}"))
        return []


def _identity(fact: Fact) -> object:
    return (fact.host, fact.pid, fact.rank) if isinstance(fact, Exit) else fact


def _odd_host(hosts: Mapping[str, m.Ready]) -> Failure | None:
    """Finds a host whose plan has another number of processes than the others'.

    Where no count is commoner, the lower is the odd one: a probe that fails counts nothing.
    """
    counts = collections.Counter(r.slots for r in hosts.values() if r.slots is not None)
    if len(counts) < 2:
        return None
    usual = max(counts, key=lambda slots: (counts[slots], slots))
    other = next(host for host in hosts if hosts[host].slots == usual)
    odd = next(host for host in hosts if hosts[host].slots not in (None, usual))
    return Failure(
        odd,
        f"this host has found {hosts[odd].gpus} GPUs and would run {hosts[odd].slots} processes, "
        f"but {other} has found {hosts[other].gpus} and would run {usual}",
        "If nvidia-smi failed here, this host's log says so. If the hosts really differ, set the "
        "number of processes per host.",
    )
