"""The real life cycles and the real coordinator, in a world of seeded faults and delays.

Only the machines, the processes and the network are simulated. Time is a number, so a job that
runs for minutes takes milliseconds.
"""

import heapq
import itertools
import math
import random
from functools import partial

from lifecycle_driver import IdleMachine
from trainlaunch import Command, Failure, Plan
from trainlaunch.cluster import messages as m
from trainlaunch.cluster.coordinator import Coordinator
from trainlaunch.cluster.loose import Fallback
from trainlaunch.host.attempt import Host
from trainlaunch.host.interface import OutputTimes, Planned, Purpose
from trainlaunch.inject import control
from trainlaunch.model.facts import Process
from trainlaunch.model.outcome import Sign
from trainlaunch.model.plan import Ranks, Ssh, Step
from trainlaunch.model.settings import Settings

GRACE, HANG_TIMEOUT = 20, 50
SHAPES = ("tasks", "servers", "mpirun", "torchrun", "leader", "loose")
KEY = "ecdsa-sha2-nistp256 AAAA"


class SimulatedProcess:
    def __init__(self, host, order):
        self.host, self.order, self.attempt = host, order, host.attempt
        self.pid = next(host.world.ids)
        self.status, self.stops, self.was_killed, self.watchers = None, 0, False, []
        self.is_script = order.purpose in (Purpose.TASK, Purpose.RANK)
        self.has_raised, self.has_printed_badly, self.save_seconds = False, False, None

    def exit(self, status):
        if self.status is None and not self.host.is_dead:
            self.status, self.ended_at = status, self.host.world.now
            self.host.post(self.host.lifecycle.on_disconnected, self.pid)
            self.host.post(self.host.lifecycle.on_exited, self.order.id, status)
            for watcher in self.watchers:
                watcher()

    def raise_and_stick(self):
        if self.status is None:
            self.has_raised = True
            report = control.PythonFinished(
                1, [("KeyError", [])], {"collective": "mpi"}, awaits_excepthook=True
            )
            self.host.post(self.host.lifecycle.on_control_message, self.pid, report)

    def print_bad_line(self):
        if self.status is None and not self.was_killed:
            self.has_printed_badly = True
            self.host.post(self.host.lifecycle.on_line_matched, Failure(self.host.name, "nan"))

    def stop(self):
        self.stops += 1
        if self.save_seconds is None:
            self.exit(-15)
        else:
            self.host.world.later(self.save_seconds, self.exit, 0)


class SimulatedHost(IdleMachine):
    def __init__(self, world, name):
        self.world, self.name, self.is_leader = world, name, name == world.names[0]
        is_tied = len(world.names) > 1 and not world.is_loose
        ties = {"is_tied": is_tied, "is_loosely_tied": world.is_loose}
        super().__init__(Host(name, world.settings, is_leader=self.is_leader, **ties))
        self.fallback = Fallback(name, world.settings) if world.is_loose else None
        self.processes, self.attempt, self.outcome, self.is_dead = {}, 0, None, False
        self.steps_left, self.wake_at = world.dice.randrange(3), math.inf

    def post(self, happen, *arguments, delay=None):
        self.world.in_order(("queue", self.name), self.handle, happen, *arguments, delay=delay)

    def tell(self, message):
        self.post(self.lifecycle.on_message, message)

    def handle(self, happen, *arguments):
        if self.is_dead or self.outcome:
            return
        world, lifecycle = self.world, self.lifecycle
        printing = any(p.is_script and p.status is None for p in self.processes.values())
        output = OutputTimes(world.now if printing and not world.hangs else 0)
        lifecycle.step(world.now, lifecycle.on_tick, output)
        lifecycle.step(world.now, happen, *arguments)
        if lifecycle.outcome:
            self.outcome, self.finished_at = lifecycle.outcome, world.now
            if world.is_loose:
                world.cut(self)
        # Only the watchdog needs the regular ticks.
        tick = world.now + 1.9 if world.settings.hang_timeout else math.inf
        wake_at = min(lifecycle.next_deadline, tick)
        if wake_at < self.wake_at or self.wake_at <= world.now:
            self.wake_at = wake_at
            world.later(wake_at - world.now, self.wake, wake_at)

    def wake(self, time):
        if time == self.wake_at:
            self.wake_at = math.inf
            self.handle(lambda: None)

    def send(self, message):
        world = self.world
        for answer in self.fallback.said(message, world.now) if self.fallback else ():
            self.tell(answer)
        if not self.is_alone:
            world.in_order(("up", self.name), world.receive, self.name, message)

    @property
    def is_alone(self):
        return bool(self.fallback and self.fallback.is_alone)

    def hear(self, message):
        if not self.is_alone:
            for news in self.fallback.heard(message) if self.fallback else [message]:
                self.tell(news)

    def go_alone(self, lost):
        if not self.is_alone:
            for answer in self.fallback.go_alone(lost, self.world.now):
                self.tell(answer)
            self.tick_alone()

    def tick_alone(self):
        for answer in self.fallback.tick(self.world.now):
            self.tell(answer)
        if not (self.outcome or self.is_dead):
            self.world.later(0.5, self.tick_alone)

    def signal(self, pids, number):
        for process in self.processes.values():
            if process.pid in pids:
                self.kill(process.order.id) if number == 9 else process.stop()

    def kill(self, child):
        if process := self.processes.get(child):
            process.was_killed |= process.status is None
            self.world.later(self.world.delay(), process.exit, -9)

    terminate = kill

    def answer(self, connection, status):
        self.world.release_proxy(self, status)

    def examine(self, inquiry, then):
        dice = self.world.dice
        signs = dice.choice([(), (), (Sign.LOST_PEER,), (Sign.LOST_CONNECTION,)])
        exits = [inquiry.top.replace(signs=signs)] if inquiry.top else []
        # It may also fail, or never answer.
        if dice.random() < 0.9:
            self.post(then, dice.choice([exits, exits, None]))

    def prepare(self, attempt, then):
        self.attempt = attempt
        self.post(then, self.next_step(), delay=self.world.dice.random())

    def survey(self, pythons, signal, then):
        self.post(then, [self.describe(process) for process in self.alive()])

    def clean_up(self, then, **details):
        for process in self.alive():
            process.was_killed = True
            process.exit(-9)
        self.post(then, None, delay=self.world.dice.random())

    def alive(self):
        return [process for process in self.processes.values() if process.status is None]

    def describe(self, process):
        handler = "" if process.save_seconds is None else "train.py:1"
        return Process(process.pid, 0, "python", child=process.order.id, handler=handler)

    def await_exit(self, pids, then):
        awaited = [process for process in self.alive() if process.pid in pids]
        if awaited:
            awaited[0].watchers.append(partial(self.await_exit, pids, then))
        else:
            self.post(then, {})

    def next_step(self):
        if self.steps_left:
            self.steps_left -= 1
            return Step(Command("installing", ["pip"]), "requirements")
        shape, script = self.world.shape, Command("script", ["script"])
        server = Command("server", ["server"], ready_text="up", hosts_ranks=shape == "leader")
        engine = Command("engine", ["engine"]) if self.is_leader or shape == "torchrun" else None
        ranks, ssh = Ranks(script, engine, {}, True, "RANK", "SIZE"), Ssh("/job", 22)
        plan = {
            "tasks": Plan([script] * self.world.per_host),
            "loose": Plan([script]),
            "servers": Plan([script] * self.world.per_host, [server, server]),
            "mpirun": Plan((), [] if self.is_leader else [server], ranks, ssh),
            "torchrun": Plan(ranks=ranks),
            "leader": Plan([script] if self.is_leader else [], [server], ssh=ssh),
        }[shape]
        return Planned(plan, m.Ready(self.name, KEY if plan.ssh else ""))

    def spawn(self, order):
        world, dice = self.world, self.world.dice
        if world.fault("spawn"):
            return Failure(self.name, "cannot start")
        together = [self] if world.is_loose else world.living()
        assert all(p.attempt == self.attempt for host in together for p in host.alive())
        process = self.processes[order.id] = SimulatedProcess(self, order)
        if order.purpose is Purpose.STEP:
            world.later(5 * dice.random(), process.exit, int(world.fault("step")))
        elif order.purpose is Purpose.ENGINE:
            world.run_engine(process)
        elif order.purpose is Purpose.SERVICE:
            self.post(self.lifecycle.on_service_ready, order.id, delay=dice.random())
            if world.fault("service"):
                world.later(10 * dice.random(), process.exit, dice.randrange(2))
        else:
            lineage = [{"pid": process.pid, "parent": 0, "name": "python"}]
            started = control.PythonStarted(lineage, f"{order.id}@{self.name}")
            self.post(self.lifecycle.on_control_message, process.pid, started)
            if not world.fault("no handler"):
                process.save_seconds = 1000 if world.fault("slow save") else 10 * dice.random()
            if world.settings.fail_pattern and world.fault("line"):
                world.later(10 * dice.random(), process.print_bad_line)
            if world.fault("raise"):
                world.later(10 * dice.random(), process.raise_and_stick)
            elif not world.hangs:
                world.later(20 * dice.random(), process.exit, 3 * world.fault("exit"))
        return process.pid


class World:
    def __init__(self, seed):
        dice = self.dice = random.Random(seed)
        self.now, self.ids, self._due, self._last = 1000.0, itertools.count(1), [], {}
        self.names = [f"host-{n}" for n in range(dice.randint(1, 4))]
        self.shape, self.per_host = dice.choice(SHAPES), dice.randint(1, 2)
        self.risk, self.faults = dice.choice([0, 0.02, 0.1]), []
        self.is_loose = self.shape == "loose"
        # The settings that watch the whole job would tie the hosts firmly.
        self.hangs = not self.is_loose and self.fault("hang")
        self.settings = Settings(
            stop_grace=GRACE,
            max_restarts=dice.choice([0, 0, 1, 3]),
            hang_timeout=HANG_TIMEOUT if self.hangs or dice.random() < 0.1 else 0,
            quiet_notice=0,
            restart_on_hang=dice.random() < 0.3,
            fail_pattern=dice.choice(["", "nan"]),
        )
        if self.is_loose:
            self.settings, self.per_host = self.settings.replace(hang_timeout=0, fail_pattern=""), 1
        self.coordinator = Coordinator(self.names, self.settings, is_loose=self.is_loose)
        self.is_cut = False
        self.hosts = [SimulatedHost(self, name) for name in self.names]
        self.was_stopped_running = False
        self._engines, self._is_ticking = {}, False
        for host in self.hosts:
            host.post(host.lifecycle.on_begin, delay=3 * dice.random())
            if dice.random() < 0.15:
                self.faults.append("stop")
                self.later(3 + 30 * dice.random(), host.post, host.lifecycle.on_stop, 15)
            if self.fault("lost"):
                self.later(40 * dice.random(), self.lose, host)
            if self.is_loose and dice.random() < 0.2:
                self.is_cut = True
                self.later(40 * dice.random(), self.cut, host)

    def fault(self, name):
        happens = self.dice.random() < self.risk
        if happens:
            self.faults.append(name)
        return happens

    def delay(self):
        return self.dice.choice([0, 0.001, 0.01, 0.3]) * self.dice.random()

    def later(self, seconds, call, *arguments):
        if seconds < math.inf:
            heapq.heappush(self._due, (self.now + seconds, next(self.ids), call, arguments))

    def in_order(self, channel, call, *arguments, delay=None):
        """A queue or a connection delays what it carries, but keeps the order."""
        arrival = self.now + (self.delay() if delay is None else delay)
        arrival = self._last[channel] = max(arrival, self._last.get(channel, 0))
        heapq.heappush(self._due, (arrival, next(self.ids), call, arguments))

    def living(self):
        return [host for host in self.hosts if not host.is_dead]

    def receive(self, name, message):
        if not self.hosts[0].is_dead:
            self.announce(self.coordinator.receive(name, message, self.now))

    def tick(self):
        self._is_ticking = False
        if not self.hosts[0].is_dead:
            self.announce(self.coordinator.tick(self.now))

    def announce(self, news):
        for message in news:
            if isinstance(message, m.Stop):
                self.was_stopped_running = self.coordinator.started
            for host in self.hosts:
                self.in_order(("down", host.name), host.hear, message)
        if not (self._is_ticking or self.coordinator.verdict):
            self._is_ticking = True
            self.later(0.5, self.tick)

    def cut(self, host):
        """Under a loose tie: the host has left, or its link has broken."""
        failure = Failure(host.name, "lost", phase="link")
        for other in self.hosts[1:] if host.is_leader else [host]:
            self.in_order(("down", other.name), other.go_alone, failure.replace(host=self.names[0]))
            self.in_order(("up", other.name), self.report_loss, failure.replace(host=other.name))

    def lose(self, host):
        if host.outcome:
            return
        host.is_dead = True
        if self.is_loose:
            self.cut(host)
            return
        failure = Failure(host.name, "lost", phase="link")
        if not host.is_leader:
            self.in_order(("up", host.name), self.report_loss, failure)
        elif not self.coordinator.verdict:
            for other in self.hosts:
                self.in_order(("down", other.name), other.tell, m.LinkLost(failure))

    def report_loss(self, failure):
        if not self.hosts[0].is_dead:
            self.announce(self.coordinator.lose(failure, self.now))

    def run_engine(self, engine):
        hosts = self.hosts if self.shape == "mpirun" else [engine.host]
        self._engines[engine.host] = [engine, len(hosts) * self.per_host]
        if self.fault("engine"):
            self.later(5 * self.dice.random(), engine.exit, self.dice.randrange(2))
        for host, local in itertools.product(hosts, range(self.per_host)):
            rank = self.hosts.index(host) * self.per_host + local
            variables = {"RANK": str(rank), "SIZE": str(len(self.hosts) * self.per_host)}
            self.later(self.dice.random(), self.start_proxy, engine, host, variables)

    def start_proxy(self, engine, host, variables):
        if engine.status is None and not engine.was_killed and host.attempt == engine.attempt:
            connection = next(self.ids)
            host.handle(
                host.lifecycle.on_control_message, connection, control.RankRequest(variables, [])
            )
            engine.watchers.append(partial(host.post, host.lifecycle.on_disconnected, connection))

    def release_proxy(self, host, status):
        entry = self._engines[self.hosts[0] if self.shape == "mpirun" else host]
        entry[1] -= 1
        if status or not entry[1]:
            self.later(self.dice.random(), entry[0].exit, status)

    def run(self):
        while not all(host.outcome for host in self.living()):
            assert self._due and self.now < 1600, "the job hangs"
            self.now, _, call, arguments = heapq.heappop(self._due)
            call(*arguments)
        return self

    def check(self):
        hosts = self.living()
        if not hosts:
            return
        if self.is_loose:
            self.check_loose(hosts)
            return
        outcomes = {host.outcome for host in hosts}
        if self.hosts[0].is_dead:
            # With no leader, each host may know a better cause than the others.
            assert len({outcome.succeeded for outcome in outcomes}) == 1
        else:
            assert len(outcomes) == 1, "the hosts disagree"
        assert not any(host.alive() for host in hosts), "a process is left"
        last = max(host.attempt for host in self.hosts)
        scripts = [p for host in self.hosts for p in host.processes.values() if p.is_script]
        final = [process for process in scripts if process.attempt == last]
        assert last <= self.settings.max_restarts
        assert all(process.stops <= 1 for process in scripts), "a stop came twice"
        if hosts[0].outcome.succeeded:
            expected = 1 if self.shape == "leader" else len(self.hosts) * self.per_host
            assert [process.status for process in final] == [0] * expected, "false success"
            assert not any(p.has_raised or p.has_printed_badly for p in final), "false success"
        else:
            assert self.faults, "a healthy job has failed"
        if self.was_stopped_running and not self.hosts[0].is_dead:
            for process in final:
                is_quick = process.save_seconds is not None and process.save_seconds < GRACE
                if is_quick and process.was_killed and not process.has_raised:
                    raise AssertionError("a checkpoint was cut short")
        if not {"stop", "line", "hang"}.intersection(self.faults):
            for process in final:
                if process.status and not process.was_killed:
                    slowest = max(host.finished_at for host in hosts)
                    assert slowest - process.ended_at < 20, "a failure did not end the job soon"

    def check_loose(self, hosts):
        assert not any(host.alive() for host in hosts), "a process is left"
        failed = {host.outcome for host in hosts if not host.outcome.succeeded}
        if not (self.is_cut or "lost" in self.faults or self.hosts[0].outcome.succeeded):
            assert len(failed) == 1, "the hosts disagree"
        assert not failed or set(self.faults) - {"lost"}, "a healthy job has failed"
        for host in hosts:
            assert host.attempt <= self.settings.max_restarts
            final = [
                p for p in host.processes.values() if p.is_script and p.attempt == host.attempt
            ]
            assert all(process.stops <= 1 for process in final), "a stop came twice"
            if host.outcome.succeeded:
                assert [(p.status, p.has_raised) for p in final] == [(0, False)], "false success"
