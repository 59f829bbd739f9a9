"""What the supervisor does about each event. Pure, so that races can be tested as lists."""

from __future__ import annotations

import enum
from typing import List, NamedTuple, Union

from trainlaunch.cluster.messages import Done, Stop
from trainlaunch.model.plan import Ranks


class Role(enum.Enum):
    STEP = "step"  # staging, before the tasks
    TASK = "task"
    RANK = "rank"
    ENGINE = "engine"
    SERVICE = "service"
    FINITE_SERVICE = "finite service"  # may exit 0 by itself


class Charge(enum.Enum):
    ENDED = "ended"  # it exited badly, or raised
    OVERDUE = "overdue"  # it outlasted the stop's grace
    ABANDONED = "abandoned"  # the engine gave it up
    NO_RANKS = "no ranks"  # an engine claimed success without starting its ranks


class Blame(NamedTuple):
    child: int
    charge: Charge


class BlameStop(NamedTuple):
    """The stop came before every task had started, so the job cannot succeed."""

    signal: int


class Signal(NamedTuple):
    child: int
    signal: int


class Kill(NamedTuple):
    child: int


class Release(NamedTuple):
    """Let a rank's proxy exit with this status, so that the engine sees it."""

    child: int
    status: int


Actions = List[Union[Blame, BlameStop, Signal, Kill, Release, Stop, Done]]

_WORK = (Role.TASK, Role.RANK)


class Decisions:
    def __init__(self) -> None:
        self.stop_signal: int | None = None
        self._running: dict[int, Role] = {}
        self._launched = False
        self._restarts = False
        self._ranks_required = False
        self._world_size = 0
        #: Each child's rank, unless the engine is to replace that child.
        self._ranks: dict[int, int] = {}
        self._failed = False
        self._said: set[bool] = set()

    def running(self, *roles: Role) -> list[int]:
        return [child for child, role in self._running.items() if role in roles]

    @property
    def ranks_missing(self) -> bool:
        """This host should get ranks, and has not had its first."""
        return self._ranks_required

    def started(self, child: int, role: Role) -> None:
        self._running[child] = role

    def ranked(self, child: int, rank: int, world_size: int) -> None:
        self._ranks[child], self._world_size, self._ranks_required = rank, world_size, False

    def launched(self, ranks: Ranks | None = None) -> Actions:
        """Every task that we start ourselves is running."""
        self._launched = True
        if ranks:
            self._ranks_required, self._restarts = ranks.required, ranks.restarts
            self._world_size = 1
        return self._done()

    def ended(self, child: int, status: int) -> Actions:
        """The child exited, or raised and cannot be relied on to exit."""
        role = self._running.pop(child, None)
        stopping = self.stop_signal is not None
        if role is None or (role is Role.ENGINE and stopping):
            return []
        actions: Actions = []
        # During a stop every proxy is held: an engine that saw one exit could kill the others.
        if role is Role.RANK and not stopping and (status == 0 or self._restarts):
            actions.append(Release(child, status))
            if status:
                del self._ranks[child]
        elif status or role is Role.SERVICE:
            actions += self._blame(child, Charge.ENDED)
        elif role is Role.ENGINE and self.ranks_missing:
            actions += self._blame(child, Charge.NO_RANKS)
        return actions + self._done()

    def retired(self, child: int, *, failed: bool) -> Actions:
        """The task has reported how its work ended, and stays only to serve the other hosts."""
        if self._running.get(child) is not Role.TASK:
            return []
        self._running[child] = Role.FINITE_SERVICE
        self._failed |= failed
        return self._done()

    def abandoned(self, child: int) -> Actions:
        """The engine has killed this rank's proxy."""
        if child not in self._running or self.stop_signal is not None:
            return []
        if self._restarts:
            del self._running[child], self._ranks[child]
            return [Kill(child), *self._done()]
        # MPICH can give ranks up and then go on waiting, or even exit 0.
        return self._blame(child, Charge.ABANDONED)

    def stop(self, signal: int) -> Actions:
        if self.stop_signal is not None:
            return []
        self.stop_signal = signal
        actions: Actions = [Stop(signal), *(Signal(c, signal) for c in self.running(*_WORK))]
        if not self._launched or self.ranks_missing:
            actions.append(BlameStop(signal))
        return actions + self._done()

    def grace_expired(self) -> Actions:
        actions: Actions = []
        for child in self.running(*_WORK):
            del self._running[child]
            actions += [*self._blame(child, Charge.OVERDUE), Kill(child)]
        return actions + self._done()

    def _blame(self, child: int, charge: Charge) -> Actions:
        self._failed = True
        return [Blame(child, charge)]

    def _done(self) -> Actions:
        stopping = self.stop_signal is not None
        if stopping:
            finished = not self.running(*_WORK)
        else:
            finished = self._launched and not self._failed and not self.running(*_WORK, Role.ENGINE)
        if not finished or stopping in self._said:
            return []
        self._said.add(stopping)
        return [
            Done(True, len({*self._ranks.values()}), self._world_size) if stopping else Done(False)
        ]
