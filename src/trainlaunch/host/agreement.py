"""On a stop: has the processes that call ``should_stop``, or autosave, end at one call. Pure.

``inject/stopping.py`` is their side, and says how. Such a process is a saver, with no signal.
"""

from __future__ import annotations

import logging
from typing import Iterable, Sequence

from trainlaunch.cluster.messages import Calls, CallsCounted
from trainlaunch.host.attempt import Attempt
from trainlaunch.inject.control import CounterShared
from trainlaunch.model.facts import COUNTING, COUNTING_UNSHIELDED, UNSEEN, Process


def _as_saver(caller: Process) -> Process:
    return caller.replace(handler=COUNTING if caller.handler else COUNTING_UNSHIELDED)


class Agreement:
    """The processes of one attempt that count their calls."""

    def __init__(self, attempt: Attempt) -> None:
        self._machine = attempt.machine
        #: By their connections.
        self._callers: dict[int, CounterShared] = {}
        #: False if the job has broken a rule, so that its state may be worse than the last saved.
        self.may_save = True
        self._is_holding = self._has_heard = False
        self._last_calls: dict[str, int] = {}
        #: The groups that wait for the coordinator.
        self._open: list[Calls] = []

    @property
    def callers(self) -> frozenset[int]:
        return frozenset(caller.pid for caller in self._callers.values() if self.may_save)

    def join(self, connection: int, caller: CounterShared) -> None:
        self._callers[connection] = caller
        if self._is_holding:
            self._count([connection])
        self._machine.answer(connection, 0)

    def leave(self, connection: int) -> None:
        self._callers.pop(connection, None)

    def as_savers(self, processes: Sequence[Process]) -> tuple[list[Process], frozenset[int]]:
        """Gives the processes with each caller as a saver, and the callers that need no signal.

        A library's handler would only do harm: Ray's exits, and Lightning's starts a broadcast.
        """
        callers = {one.pid: one for one in self._callers.values() if self.may_save}
        spared = frozenset(
            p.pid
            for p in processes
            if (caller := callers.get(p.pid))
            and not (p.has_users_handler or caller.has_own_handler)
            and not (p.handler == UNSEEN and caller.has_handler)
        )
        return [_as_saver(p) if p.pid in callers else p for p in processes], spared

    def hold(self) -> None:
        """Has every caller wait at its next call, until it is known which is the last."""
        if self.may_save and not self._is_holding:
            self._is_holding = True
            self._count(list(self._callers))

    def stop_at(self, last_calls: Iterable[Calls]) -> None:
        """Takes the coordinator's choice."""
        self._has_heard = True
        for last in last_calls:
            is_here = any(own.group == last.group for own in self._open)
            if is_here and last.members < last.size:
                self._machine.log(
                    logging.WARNING,
                    f"Only {last.members} of {last.size} ranks have been heard to call should_stop "
                    "or to autosave, so they may not stop at the same step",
                )
            self._last_calls.setdefault(last.group, last.calls)
        self._release()

    def go_alone(self) -> None:
        """No coordinator will answer."""
        self._has_heard = True
        self._release()

    def _count(self, connections: Sequence[int]) -> None:
        if not connections:
            return
        counts = self._machine.hold_counters(connections)
        for group, size in {self._callers[c].group: self._callers[c].size for c in counts}.items():
            own = [counts[c] for c in counts if self._callers[c].group == group]
            if len(own) >= size > 0:
                # They may be one of several alike, each on a host of its own.
                self._last_calls.setdefault(group, max(own) + 1)
            else:
                self._open.append(Calls(group, max(own), len(own), size))
        if self._open and not self._has_heard:
            self._machine.send(CallsCounted(tuple(self._open)))
        self._release()

    def _release(self) -> None:
        for own in self._open if self._has_heard else ():
            self._last_calls.setdefault(own.group, own.calls + 1)
        for connection, caller in self._callers.items():
            if self._is_holding and caller.group in self._last_calls:
                self._machine.set_last_call(connection, self._last_calls[caller.group])
