"""The one rule: a job succeeds when every host is done, and fails as soon as one fails or is lost.

Pure: time comes in as an argument, and what every host must hear goes out as a result.
"""

from __future__ import annotations

import math
import signal
from dataclasses import dataclass, field
from typing import Sequence

from trainlaunch.cluster import messages as m
from trainlaunch.cluster.slots import odd_host
from trainlaunch.cluster.watchdog import Survivors, Watchdog
from trainlaunch.diagnosis.culprit import (
    after_early_exit,
    after_vanishing,
    is_hardware_fault,
    with_early_exit,
)
from trainlaunch.model.outcome import CERTAIN, VICTIM, Failure
from trainlaunch.model.settings import Settings

# How long a report that looks like an echo waits for its cause to come in.
DOUBT_SECONDS = 1.5
# Hosts kill their own tasks when the grace ends. This is their time to say so.
REPORT_SECONDS = 5
# A script that outlives a rank's exception by this long has dealt with it.
SUSPECT_SECONDS = 40
# How long a job that has failed for good waits for a host that is cut off.
PARTITION_SECONDS = 10


def partition_patience(settings: Settings, restarts: int) -> float:
    """How long a failure waits for a host that is cut off. A restart is worth a longer wait."""
    if restarts < settings.max_restarts:
        return settings.peer_timeout or 60
    return PARTITION_SECONDS


@dataclass
class _Attempt:
    #: The hosts that are not done.
    busy: set[str]
    watchdog: Watchdog
    survivors: Survivors
    ready: dict[str, m.Ready] = field(default_factory=dict)
    started: bool = False
    cause: Failure | None = None
    #: When the verdict is given, whatever is still unknown.
    deadline: float = math.inf
    failed_at: float = math.inf
    suspect: Failure | None = None
    suspected_at: float = -math.inf
    vanished: tuple[str, m.Vanished] | None = None
    vanished_at: float = -math.inf
    #: The first task or rank to exit 0, with its host and the time.
    first_left: tuple[str, m.Left, float] | None = None
    ranks_left: set[int | None] = field(default_factory=set)
    may_have_model: bool = False
    has_hung: bool = False
    hardware_fault: Failure | None = None
    #: What the hosts have reported after a stop.
    saved: dict[str, int] = field(default_factory=dict)
    ranks: int = 0
    world_size: int = 0


class Coordinator:
    def __init__(self, hosts: Sequence[str], settings: Settings) -> None:
        self.verdict: m.Verdict | None = None
        self._hosts = hosts
        self._settings = settings
        self._lost: set[str] = set()
        self._stop: m.Stop | None = None
        self._restart: m.Restart | None = None
        #: Hosts that are still ending the failed attempt. What they report of it is stale.
        self._clearing: set[str] = set()
        self._attempt = self._new_attempt()
        self._news: list[m.ToHosts] = []

    @property
    def ready(self) -> dict[str, m.Ready]:
        return self._attempt.ready

    @property
    def started(self) -> bool:
        return self._attempt.started

    def awaited(self) -> list[str]:
        if self.started:
            return [host for host in self._hosts if host in self._attempt.busy]
        return [host for host in self._hosts if host not in self.ready]

    def receive(self, host: str, message: m.ToCoordinator, now: float) -> list[m.ToHosts]:
        if self.verdict:
            return []
        if isinstance(message, m.StopRequested):
            self._begin_stop(message.signal, now)
        elif host not in self._clearing:
            self._hear(host, message, now)
        elif isinstance(message, m.Cleared):
            self._clearing.remove(host)
            if not self._clearing:
                self._news.append(m.AllCleared())
        return self.tick(now)

    def lose(self, failure: Failure, now: float) -> list[m.ToHosts]:
        """The host that the failure names will say nothing more."""
        self._lost.add(failure.host)
        self._attempt.busy.discard(failure.host)
        self._clearing.discard(failure.host)
        if self._stop and not self.verdict:
            self._saved(failure.host, 0)
        return self.suspect_host(failure, now)

    def suspect_host(self, failure: Failure, now: float) -> list[m.ToHosts]:
        """The link has something against a host, which may yet be heard from."""
        self._record(failure, now)
        return self.tick(now)

    def note_unreachable(self, suspicions: Sequence[Failure], now: float) -> None:
        """While a host is cut off, a doubtful failure waits: that host may know the cause."""
        attempt = self._attempt
        if not (suspicions and attempt.cause) or self._stop:
            return
        if now - attempt.failed_at < partition_patience(self._settings, self._restarts):
            attempt.deadline = now + DOUBT_SECONDS
        else:
            self._record(suspicions[0], now)

    def tick(self, now: float) -> list[m.ToHosts]:
        if not self.verdict:
            self._watch(now)
            if self._is_decided(now):
                self._decide(now)
        news, self._news = self._news, []
        return news

    @property
    def _restarts(self) -> int:
        return self._restart.number if self._restart else 0

    @property
    def _may_restart(self) -> bool:
        return self._restarts < self._settings.max_restarts and not (self._stop or self._lost)

    def _new_attempt(self) -> _Attempt:
        hosts = self._hosts
        return _Attempt(set(hosts), Watchdog(hosts, self._settings), Survivors(hosts))

    def _hear(self, host: str, message: m.ToCoordinator, now: float) -> None:
        attempt = self._attempt
        if isinstance(message, m.KeyOffered):
            if host == self._hosts[0]:
                self._news.append(m.LeaderKey(message.key))
        elif isinstance(message, m.Ready):
            attempt.ready[host] = message
            if message.is_awaited and host == self._hosts[0]:
                self._news.append(m.LeaderReady())
            everyone = len(attempt.ready) == len(self._hosts)
            if everyone and not (attempt.started or attempt.cause or self._stop):
                self._start(now)
        elif isinstance(message, m.Done):
            self._done(host, message)
        elif isinstance(message, m.Failed):
            self._record(message.failure, now)
            if attempt.started and not (self._stop or self._lost):
                self._news += attempt.survivors.failed(message.failure, now)
        elif isinstance(message, m.RuleBroken):
            self._stop_and_fail(message.failure, "A line matches fail_pattern", now)
        elif isinstance(message, m.RankDying):
            self._news += [] if self._stop else attempt.survivors.rank_is_dying(now)
        elif isinstance(message, m.Stacks) and message.after_failure:
            attempt.survivors.receive(host, message, now)
        elif isinstance(message, m.Suspected):
            if message.failure.doubt < VICTIM and not self._suspect(now):
                attempt.suspect, attempt.suspected_at = message.failure, now
        elif isinstance(message, m.Vanished):
            if now - attempt.vanished_at > SUSPECT_SECONDS:
                attempt.vanished, attempt.vanished_at = (host, message), now
        elif isinstance(message, m.Retried):
            attempt.suspect = attempt.first_left = None
            attempt.vanished_at = -math.inf
            attempt.ranks_left.clear()
        elif isinstance(message, m.Left):
            self._left(host, message, now)
        elif isinstance(message, m.Saved):
            self._saved(host, message.processes)
        elif isinstance(message, (m.Quiet, m.StacksRequested, m.Stacks)):
            self._news += attempt.watchdog.receive(host, message, now)
        else:
            raise TypeError(f"the coordinator did not expect {message!r} from {host}")

    def _start(self, now: float) -> None:
        if odd := odd_host({host: self.ready[host] for host in self._hosts}):
            self._record(odd, now)
        else:
            self._attempt.started = True
            self._news.append(m.Start())

    def _left(self, host: str, left: m.Left, now: float) -> None:
        attempt = self._attempt
        # A victim's report can overtake this one, but not by much.
        if not attempt.first_left and now < attempt.failed_at + DOUBT_SECONDS / 3:
            attempt.first_left = host, left, now
        if left.world_size:
            attempt.ranks_left.add(left.rank)
            if len(attempt.ranks_left) == left.world_size:
                self._news.append(m.AllRanksLeft())

    def _begin_stop(self, number: int, now: float) -> None:
        if self._stop:
            return
        self._stop = m.Stop(number)
        # A host with no task of its own may have said so long ago, while ranks run there.
        self._attempt.busy = set(self._hosts) - self._lost
        self._attempt.deadline = now + self._settings.stop_grace + REPORT_SECONDS
        self._news.append(self._stop)

    def _saved(self, host: str, processes: int) -> None:
        saved = self._attempt.saved
        if host not in saved:
            saved[host] = processes
            if saved.keys() | self._lost == set(self._hosts):
                self._news.append(m.AllSaved(sum(saved.values())))

    def _done(self, host: str, done: m.Done) -> None:
        attempt = self._attempt
        if host in attempt.busy and done.stopping == bool(self._stop):
            attempt.busy.remove(host)
            attempt.may_have_model |= done.may_have_model
            attempt.ranks += done.ranks
            attempt.world_size = max(attempt.world_size, done.world_size)
            if host == self._hosts[0] and attempt.busy and not self._stop:
                self._news.append(m.LeaderDone())

    def _record(self, failure: Failure, now: float) -> None:
        attempt = self._attempt
        if attempt.cause is None or failure.doubt < attempt.cause.doubt:
            attempt.cause = failure
        attempt.failed_at = min(attempt.failed_at, now)
        if is_hardware_fault(failure):
            attempt.hardware_fault = failure
        if not self._stop:
            attempt.deadline = min(attempt.deadline, now + DOUBT_SECONDS)

    def _suspect(self, now: float) -> Failure | None:
        is_recent = now - self._attempt.suspected_at < SUSPECT_SECONDS
        return self._attempt.suspect if is_recent else None

    def _likeliest_cause(self, now: float) -> Failure | None:
        attempt, suspect = self._attempt, self._suspect(now)
        cause = attempt.cause
        if not cause or cause.phase != "run":
            return cause
        if suspect and cause.doubt != CERTAIN:
            return suspect.replace(details=f"{suspect.details}\nThen {cause.reason}".lstrip("\n"))
        if attempt.vanished and now - attempt.vanished_at < SUSPECT_SECONDS and not self._stop:
            host, rank = attempt.vanished
            return after_vanishing(cause, host, rank.name, rank.rank, self._hosts)
        return cause

    def _watch(self, now: float) -> None:
        attempt = self._attempt
        finding = attempt.watchdog.tick(now)
        if isinstance(finding, m.Note):
            self._news.append(finding)
        elif finding and attempt.started and attempt.busy and not (self._stop or attempt.cause):
            attempt.has_hung = True
            if attempt.first_left:
                host, left, _ = attempt.first_left
                finding = with_early_exit(finding, host, left.name, left.rank)
            if self._settings.restart_on_hang and self._may_restart:
                self._record(finding, now)
            else:
                self._stop_and_fail(finding, "The job hangs", now)

    def _stop_and_fail(self, failure: Failure, what: str, now: float) -> None:
        if not self._attempt.cause:
            self._news.append(m.Note(f"{what}: {failure.summary}"))
        self._record(failure, now)
        self._begin_stop(int(signal.SIGTERM), now)

    def _is_decided(self, now: float) -> bool:
        attempt, cause = self._attempt, self._likeliest_cause(now)
        if attempt.survivors.holds_up(cause, now):
            return False
        # During a stop one rank's failure must not cut another's checkpoint short.
        is_saving = self._stop and attempt.started
        if cause and cause.doubt == CERTAIN and not is_saving:
            return True
        # The hosts that a victim waits on are not done, so this cannot cut the doubt short.
        return not attempt.busy or now >= attempt.deadline

    def _decide(self, now: float) -> None:
        attempt, cause = self._attempt, self._likeliest_cause(now)
        if self._restart and self._stop and not attempt.started:
            # The stop has only kept the failure from being mended.
            cause = self._restart.cause
        elif not cause and attempt.busy:
            cause = Failure(self.awaited()[0], "did not finish within stop_grace")
        elif not cause and self._stop and attempt.ranks < attempt.world_size:
            summary = "stopped before every rank had started, or restarted after a failure"
            cause = Failure(self._hosts[0], summary, exit_code=128 + self._stop.signal)
        elif not (cause or self._stop or attempt.may_have_model):
            cause = self._miss_model()
        elif cause and attempt.first_left and not self._stop:
            host, left, time = attempt.first_left
            if not left.world_size or len(attempt.ranks_left) < left.world_size:
                cause = after_early_exit(cause, host, left.name, left.rank, now - time)
        if cause and not attempt.has_hung:
            cause = attempt.survivors.add_to(cause, now, after_stop=bool(self._stop))
        if cause and self._restart and not (attempt.started or self._stop):
            before = f"Before that, {self._restart.cause.reason}"
            cause = cause.replace(details=f"{cause.details}\n{before}".lstrip("\n"))
        is_mendable = cause and cause.phase == "run" and attempt.started and self._may_restart
        if is_mendable and attempt.hardware_fault:
            is_mendable, cause = False, attempt.hardware_fault
            repair = "SageMaker repairs an instance only once the job has failed"
            self._news.append(m.Note(f"No restart after a GPU hardware fault: {repair}"))
        if cause and is_mendable:
            self._restart = m.Restart(self._restarts + 1, cause)
            self._clearing = set(self._hosts)
            self._attempt = self._new_attempt()
            self._news.append(self._restart)
        else:
            self.verdict = m.Verdict(cause is None, cause, bool(self._stop))
            self._news.append(self.verdict)

    def _miss_model(self) -> Failure | None:
        where = self._hosts[0] if len(self._hosts) == 1 else "any host"
        text = f"saved no model on {where}, so there is none to deploy"
        if self._settings.require_model:
            remedy = "Save it in the folder that SM_MODEL_DIR names."
            return Failure(
                self._hosts[0], f"the script {text} (require_model)", remedy, phase="end"
            )
        self._news.append(m.Note(f"The script {text}"))
        return None
