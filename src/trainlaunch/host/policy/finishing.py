"""The last checks before a host says that it is done."""

from __future__ import annotations

from trainlaunch.cluster.messages import Done
from trainlaunch.host.policy.actions import CatchUp, HasModel
from trainlaunch.host.policy.agenda import Agenda
from trainlaunch.host.policy.attempt import Attempt


class Finishing:
    def __init__(self, attempt: Attempt, agenda: Agenda) -> None:
        self._host, self._agenda = attempt.host, agenda
        self._said: set[bool] = set()

    def say(self, done: Done) -> None:
        """Once, and once more after a stop."""
        if done.stopping in self._said:
            return
        self._said.add(done.stopping)
        if self._host.settings.fail_pattern:
            # The script's very last line may be the one that fails it.
            self._agenda.ask(CatchUp(), lambda _: self._look_for_model(done))
        else:
            self._look_for_model(done)

    def _look_for_model(self, done: Done) -> None:
        send = self._agenda.send
        if self._host.expects_model and not done.stopping:
            self._agenda.ask(HasModel(), lambda found: send(done.replace(may_have_model=found)))
        else:
            send(done)
