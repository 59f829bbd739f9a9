"""The leader's coordinators for a training module's launches that span hosts. Pure.

A launch has a start, a stop and a verdict of its own, because the function that asked for it may
catch its failure and go on. Its messages travel on the job's link, under the launch's key.
"""

from __future__ import annotations

from typing import Iterable, Mapping, Sequence

from trainlaunch.cluster import messages as m
from trainlaunch.cluster.coordinator import Coordinator
from trainlaunch.cluster.names import listed
from trainlaunch.model.outcome import Failure, Kind
from trainlaunch.model.platform import Conventions
from trainlaunch.model.settings import Settings


class _Launch:
    """One launch's coordinator, and what the hosts that come later have missed."""

    def __init__(self, hosts: Sequence[str], coordinator: Coordinator, join_by: float) -> None:
        self.hosts, self.coordinator, self.join_by = hosts, coordinator, join_by
        self.absent = list(hosts)
        self.said: list[m.ToHosts] = []


class LaunchCoordinators:
    """Gives each launch a coordinator when its first host joins."""

    def __init__(self, settings: Settings, conventions: Conventions) -> None:
        self._settings, self._conventions = settings.without_watching(), conventions
        self._launches: dict[str, _Launch] = {}
        self._lost: list[Failure] = []
        #: The hosts whose functions have returned in this attempt, and so will join nothing.
        self._done: set[str] = set()

    def ready(self, key: str) -> Mapping[str, m.Ready]:
        return self._launches[key].coordinator.ready

    def receive(self, host: str, wrapped: m.ForLaunch, now: float) -> list[m.FromLaunch]:
        key = wrapped.key
        if wrapped.message is None:
            return self._join(host, key, wrapped.hosts, now)
        if key not in self._launches or host not in self._launches[key].hosts:
            return []
        return self._told(key, self._launches[key].coordinator.receive(host, wrapped.message, now))

    def overhear(self, host: str, message: m.ToCoordinator) -> None:
        """Takes a message that is meant for the job's own coordinator."""
        if isinstance(message, m.Done):
            self._done.add(host)
        elif isinstance(message, m.Cleared):
            self._done.discard(host)

    def lose(self, failure: Failure, now: float) -> list[m.FromLaunch]:
        self._lost.append(failure)
        return [news for key in self._launches for news in self._lose(key, failure, now)]

    def note_unreachable(self, suspicions: Sequence[Failure], now: float) -> None:
        for launch in self._launches.values():
            own = [failure for failure in suspicions if failure.host in launch.hosts]
            launch.coordinator.note_unreachable(own, now)

    def tick(self, now: float) -> list[m.FromLaunch]:
        news = []
        for key, launch in list(self._launches.items()):
            if not launch.coordinator.verdict and (failure := self._never_joined(launch, now)):
                news += self._told(key, launch.coordinator.suspect_host(failure, now))
            elif launch.coordinator.verdict and not launch.absent:
                del self._launches[key]
            else:
                news += self._told(key, launch.coordinator.tick(now))
        return news

    def _never_joined(self, launch: _Launch, now: float) -> Failure | None:
        if done := [host for host in launch.absent if host in self._done]:
            hosts, why = done, "that the other hosts' did: it has returned"
        elif launch.absent and now >= launch.join_by:
            hosts, why = launch.absent, f"within {self._settings.join_timeout:g} s (join_timeout)"
        else:
            return None
        summary = f"the training module on {listed(hosts)} did not start the script {why}"
        return Failure(launch.hosts[0], summary, kind=Kind.LOST_HOST)

    def _join(self, host: str, key: str, hosts: Sequence[str], now: float) -> list[m.FromLaunch]:
        if key not in self._launches:
            coordinator = Coordinator(hosts or [host], self._settings, self._conventions)
            self._launches[key] = _Launch(hosts, coordinator, now + self._settings.join_timeout)
            for failure in self._lost:
                self._lose(key, failure, now)
        launch = self._launches[key]
        launch.absent = [other for other in launch.absent if other != host]
        return [m.FromLaunch(key, message, only_to=host) for message in launch.said]

    def _lose(self, key: str, failure: Failure, now: float) -> list[m.FromLaunch]:
        launch = self._launches[key]
        if failure.host not in launch.hosts:
            return []
        return self._told(key, launch.coordinator.lose(failure, now))

    def _told(self, key: str, news: Iterable[m.ToHosts]) -> list[m.FromLaunch]:
        wrapped = [m.FromLaunch(key, message) for message in news]
        self._launches[key].said += [one.message for one in wrapped]
        return wrapped
