"""The launcher's end of a training module's launch. ``launch_requests.py`` is the other."""

from __future__ import annotations

import collections
import contextlib
import os
import pickle
import queue
import threading
import zlib
from multiprocessing.connection import Connection
from typing import Any, Sequence

from trainlaunch.cluster.link import CoordinatorLine, Deliver, Link, join
from trainlaunch.diagnosis.masking import masker
from trainlaunch.host.attempt import Host
from trainlaunch.host.machine import RealMachine
from trainlaunch.host.variables import Variables
from trainlaunch.job.launch_requests import ADVANCE
from trainlaunch.job.preparation import AttemptPreparation
from trainlaunch.model.environment import Environment
from trainlaunch.model.events import ActivityBegan, AttemptEnded, Event
from trainlaunch.model.outcome import Doubt, Failure, Outcome
from trainlaunch.model.plan import Plan, Step
from trainlaunch.system.spawning import run_beside


class _RemotePlanner:
    """The launcher's end: stands for the caller's planner, and sends it the launch's news."""

    def __init__(self, descriptor: int, env: Environment) -> None:
        self.env = env
        self._connection: Connection[Any, Any] = Connection(descriptor)
        self.news: queue.SimpleQueue[str | Event | Outcome] = queue.SimpleQueue()
        # A thread writes, so that a busy caller never holds up the loop.
        threading.Thread(target=self._write, name="launch", daemon=True).start()

    def advance(self) -> Step | Plan | Failure:
        self.news.put(ADVANCE)
        try:
            result: Step | Plan | Failure = self._connection.recv()
        except (EOFError, OSError):
            return Failure(
                self.env.current_host, "the training module has gone", doubt=Doubt.ABANDONED
            )
        return result

    def waiting_for(self) -> str:
        return ""

    def close(self) -> None:
        """The caller closes its own planner."""

    def _write(self) -> None:
        while True:
            news = self.news.get()
            with contextlib.suppress(OSError):
                self._connection.send(news)
            if isinstance(news, Outcome):
                self._connection.close()
                return


class LaunchMaker:
    """Makes the machine for each launch that the job's training module asks for."""

    def __init__(self, job: RealMachine, link: Link) -> None:
        self._job, self._link = job, link
        #: How many launches each set of hosts has had in each attempt.
        self._counts: collections.Counter[tuple[object, ...]] = collections.Counter()

    def make(self, pickled: bytes, descriptors: list[int]) -> RealMachine:
        job, request = self._job, pickle.loads(pickled)
        # The job watches for hangs, restarts and looks for the model, over all its launches.
        settings = request.env.settings.without_watching()
        settings = settings.replace(progress_pattern=job.env.settings.progress_pattern)
        env, own_mask = request.env.replace(settings=settings), masker(request.env)
        hosts, planner = request.tied_hosts, _RemotePlanner(descriptors[0], env)
        key = self._next_key(hosts)
        host = Host(
            env.current_host,
            settings,
            env.conventions,
            is_leader=env.current_host == hosts[0],
            is_tied=len(hosts) > 1,
            is_only_host=len(env.hosts) == 1,
            is_launch=True,
            mask=lambda text: job.mask(own_mask(text)),
        )
        port = env.port_on(hosts[0], settings.link_port)
        variables = Variables(env, f"{port}-{key}" if host.is_tied else None)

        def join_launch(deliver: Deliver) -> CoordinatorLine:
            linked = self._link.tie.hosts
            if host.is_tied and hosts[0] == linked[0] and set(hosts) <= set(linked):
                return self._link.open_launch(key, hosts, deliver)
            return join(env, hosts, port, deliver)

        def on_event(event: Event) -> None:
            planner.news.put(event)
            # To the job, the end of a launch is only more running.
            is_end = isinstance(event, ActivityBegan) and event.activity == "end"
            if not (is_end or isinstance(event, AttemptEnded)):
                job.record(event.replace(attempt=job.attempt))

        def on_finished(outcome: Outcome) -> None:
            job.launches.remove(launch)
            job.post(lambda: None)

            def close() -> None:
                launch.link.close(lambda: True)
                for descriptor in descriptors[1:]:
                    os.close(descriptor)
                planner.news.put(outcome)

            run_beside("launch-end", close)

        launch = RealMachine(
            env,
            host,
            job.loop,
            join=join_launch,
            prepare=lambda _: AttemptPreparation(planner, variables, host.mask),
            on_event=on_event,
            sampler=job.sampler,
            inheritance=request.inheritance.replace(streams=descriptors[1:]),
        )
        launch.on_finished = on_finished
        return launch

    def _next_key(self, hosts: Sequence[str]) -> str:
        """Names the launch alike on all its hosts, whose functions ask in the same order."""
        attempt = self._job.attempt
        self._counts[(attempt, *hosts)] += 1
        return (
            f"{attempt}-{zlib.crc32(' '.join(hosts).encode()):x}-{self._counts[(attempt, *hosts)]}"
        )
