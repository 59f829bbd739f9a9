"""Seeded process trees with a known culprit, or with none.

A `Tree` has wrappers above a launcher above ranks, with data loaders, and with helpers that fail
all the time. `check_pure` plays one to the real policy and coordinator, and `check_real` runs its
files under `train`. Both check who is stopped, who is blamed, and that no healthy job dies.

Usage: python tests/support/trees.py RUNS [FIRST_SEED], for real processes
"""

import contextlib
import itertools
import random
import sys
import tempfile
from dataclasses import dataclass, field
from signal import SIGKILL

from harness import SCRIPTS, SoloJob
from lifecycle_driver import IdleMachine
from trainlaunch import Command, Plan
from trainlaunch.cluster import messages as m
from trainlaunch.cluster.coordinator import Coordinator
from trainlaunch.diagnosis.signatures import signs_of
from trainlaunch.host.attempt import Host
from trainlaunch.host.exits import appraised, with_children
from trainlaunch.host.interface import OutputTimes, Planned
from trainlaunch.host.savers import choose
from trainlaunch.host.table import ProcessTable
from trainlaunch.inject import control
from trainlaunch.model.facts import NATIVE, UNSEEN, Process
from trainlaunch.model.settings import Settings

# In each, {} is the command below. The flag says whether its status comes through.
SHELLS = {
    "{}": True,
    "set -e\n{}\necho done": True,
    "{} || exit 1\necho done": True,
    "timeout 500 {}": True,
    "{}\nstatus=$?\necho cleaning up\nexit $status": True,
    "{} 2>&1 | tee log": False,
    "{}\necho done": False,
}
STUBS = {
    "import subprocess\nsubprocess.run('{}'.split(), check=True)": True,
    "import subprocess, sys\nsys.exit(subprocess.call('{}'.split()))": True,
    "import os\nif os.system('{}'): raise RuntimeError('it has failed')": True,
    "import os\nos.system('{}')": False,
}
# These come before a shell's command, and always fail.
HELPERS = {
    "python -c 'import absent' || echo without it": ("python", "-c", "import absent"),
    "python probe.py || true": ("python", "probe.py"),
    "if python probe.py; then echo with it; fi": ("python", "probe.py"),
    "python monitor.py &": ("python", "monitor.py"),
}
FILES = {
    "probe.py": "import absent",
    "monitor.py": "import threading, time\nthreading.Thread(target=time.sleep, args=[200]).start()\n1/0",
    "t.py": (SCRIPTS / "tree_trainer.py").read_text(),
    "launch.py": (SCRIPTS / "tree_launcher.py").read_text(),
}
EVENTS = ("nothing", "stop", "raise", "raise and stick", "segfault")
ERROR, ECHO = "KeyError: 'the culprit'", "RuntimeError: Connection closed by peer"


@dataclass
class Wrapper:
    name: str
    form: str
    helper: str = ""

    @property
    def is_shell(self):
        return self.name.endswith(".sh")

    @property
    def command(self):
        return f"sh {self.name}" if self.is_shell else f"python {self.name}"

    @property
    def passes_on(self):
        return {**SHELLS, **STUBS}[self.form]


class Tree:
    def __init__(self, seed):
        dice = self.dice = random.Random(seed)
        self.seed, self.wrappers = seed, []
        for depth in range(dice.randrange(4)):
            if dice.random() < 0.6:
                helper = dice.choice(["", *HELPERS])
                self.wrappers.append(Wrapper(f"w{depth}.sh", dice.choice(list(SHELLS)), helper))
            else:
                self.wrappers.append(Wrapper(f"w{depth}.py", dice.choice(list(STUBS))))
        #: 0 for a lone program with no launcher.
        self.ranks = dice.choice([0, 2, 3])
        self.loaders, self.probes = dice.randrange(3), dice.randrange(3)
        self.saves = dice.random() < 0.7
        self.event = dice.choice(EVENTS if self.ranks else EVENTS[:3] + EVENTS[4:])
        self.culprit = dice.randrange(self.ranks) if self.ranks else None
        self.files = {}
        commands = [wrapper.command for wrapper in self.wrappers] + [f"python {self.innermost}"]
        for wrapper, command in zip(self.wrappers, commands[1:]):
            self.files[wrapper.name] = f"{wrapper.helper}\n{wrapper.form.format(command)}".lstrip()
        self.files = {**self.files, self.innermost: FILES[self.innermost], **FILES}

    @property
    def innermost(self):
        return "launch.py" if self.ranks else "t.py"

    def __str__(self):
        texts = [self.files[wrapper.name] for wrapper in self.wrappers]
        return f"seed {self.seed}: {self.event} in {self.culprit} of {self.ranks} below {texts}"

    def check_reason(self, reason):
        """`reason` is None after a success."""
        if self.event == "nothing":
            assert reason is None, f"a healthy job has failed: {reason}"
            return
        assert reason, "false success"
        place = "algo-1" if self.culprit is None else f"algo-1 rank {self.culprit}"
        cause = "t.py was killed by SIGSEGV" if self.event == "segfault" else ERROR
        assert reason.startswith(f"{place}: {cause}"), f"wrong cause: {reason}"


def check_real(tree):
    given = {"RANKS": tree.ranks, "LOADERS": tree.loaders, "PROBES": tree.probes}
    given.update(SAVES=int(tree.saves), EVENT=tree.event, CULPRIT=tree.culprit or 0)
    with tempfile.TemporaryDirectory() as base, contextlib.closing(
        SoloJob(base, tree.files)
    ) as job:
        job.start({name: str(value) for name, value in given.items()})
        if tree.event == "stop":
            job.out.wait_for("underway", tree.ranks or 1)
            job.process.terminate()
        job.wait()
        try:
            if tree.event != "stop":
                tree.check_reason(job.failure if job.status else None)
                return
            saved = [path.read_text() for path in (job.base / "model").iterdir()]
            # Each says how many stops it has had, and how many of its loaders were alive.
            assert saved == [f"1 {tree.loaders}"] * (tree.ranks or 1) * tree.saves, saved
            assert job.status == (0 if tree.saves else 143), job.status
        except AssertionError as error:
            raise AssertionError(f"{error}\n{job.out.text[-3000:]}{job.err.text[-3000:]}") from None


@dataclass(eq=False)
class Node:
    """A simulated process."""

    process: Process
    parent: "Node | None"
    wrapper: "Wrapper | None" = None
    is_connected: bool = False
    began: float = 0
    pipes: dict = field(default_factory=dict)

    @property
    def lineage(self):
        return [self, *(self.parent.lineage if self.parent else [])]


class Simulated(IdleMachine):
    """Tells one host's life cycle what the watchers of a tree would say."""

    def __init__(self, tree):
        super().__init__(Host("algo-1", Settings()))
        self.tree, self.now = tree, 1000.0
        self.alive, self.killed, self.trainers = [], [], []
        self._pids = itertools.count(100)
        self._coordinator = Coordinator(["algo-1"], Settings())
        self._root = None
        self.step(self.lifecycle.on_begin)
        self._build()

    @property
    def outcome(self):
        return self.lifecycle.outcome

    def wait(self, seconds):
        end = self.now + seconds
        while self.now < end and not self.outcome:
            self.now = max(self.now + 0.001, min(end, self.lifecycle.next_deadline))
            self.step(self.lifecycle.on_tick, OutputTimes())

    def table(self):
        parents = {node.parent for node in self.alive}
        return [
            node.process.replace(
                waits_for_child=node in parents and bool(node.wrapper), **node.pipes
            )
            for node in self.alive
        ]

    def send(self, message):
        for answer in self._coordinator.receive("algo-1", message, self.now):
            self.post(self.lifecycle.on_message, answer)

    def signal(self, pids, number):
        if number == SIGKILL:
            self.killed += [node for node in self.alive if node.process.pid in pids]

    def prepare(self, attempt, then):
        name = next(iter(self.tree.files))
        self.post(then, Planned(Plan([Command(name, [name])]), m.Ready()))

    def spawn(self, child):
        return 100

    def survey(self, pythons, signal, then):
        self.post(then, self.table())

    def examine(self, inquiry, then):
        below = appraised(inquiry, self._read, model_is_here=True)
        exits = [
            with_children(one, below, self._read) for one in filter(None, (inquiry.top, *below))
        ]
        signed = [
            one.replace(signs=signs_of(one.errors[0].text)) if one.errors else one for one in exits
        ]
        self.post(then, signed)

    def _read(self, process):
        form, text = process.program
        return text if form == "code" else self.tree.files[text]

    def start(self, parent, argv, wrapper=None, *, is_active=None, **fields):
        """By default, it is watched from its start if it is the first Python, and runs a file."""
        pid, above = next(self._pids), parent.lineage if parent else []
        inherited = (
            {"numbers": parent.process.numbers, "rank": parent.process.rank} if parent else {}
        )
        fields = {"child": 1, **inherited, **fields}
        process = Process(
            pid, parent.process.pid if parent else 1, argv[0], argv[0], tuple(argv), **fields
        )
        node = Node(process, parent, wrapper, began=self.now)
        self.alive.append(node)
        is_first = argv[0] == "python" and not any(one.process.is_python for one in above)
        if is_first and argv[1] != "-c" if is_active is None else is_active:
            self._connect(node, is_from_start=is_first or bool(process.numbers))
        self.wait(0.02)
        return node

    def _connect(self, node, is_from_start=False):
        lineage = [
            {**vars(one.process), "waits_for_child": one is not node and bool(one.wrapper)}
            for one in node.lineage
        ]
        lineage[0]["is_watched"], node.is_connected = True, True
        self.say(
            node, control.PythonStarted(lineage, "1@algo-1", self.now - node.began, is_from_start)
        )

    def say(self, node, message):
        self.step(self.lifecycle.on_control_message, node.process.pid, message)

    def finish(self, node, status, text="", line=1, **more):
        """Its program ends. A passive watcher speaks only of an uncaught exception."""
        if text and not node.is_connected:
            self._connect(node)
        if node.is_connected:
            errors = [(text, [(node.process.title, line, "<module>")])] if status else []
            self.say(node, control.PythonFinished(status, errors, **more))

    def exit(self, node, status, crash=""):
        self.alive.remove(node)
        if node.is_connected:
            self.step(self.lifecycle.on_disconnected, node.process.pid, crash)
        if node is self._root:
            self.step(self.lifecycle.on_exited, 1, status)
        self.wait(0.01)

    def _fail_helper(self, parent, argv, in_background=False):
        helper = self.start(parent, argv, in_background=in_background)
        text = "ZeroDivisionError" if in_background else "ModuleNotFoundError: absent"
        self.finish(helper, 1, text, has_threads=in_background)
        if not in_background:
            self.exit(helper, 1)

    def _build(self):
        tree, parent = self.tree, None
        for wrapper in tree.wrappers:
            parent = self._start_below(parent, wrapper.command.split(), wrapper)
            if wrapper.helper:
                self._fail_helper(parent, HELPERS[wrapper.helper], wrapper.helper.endswith("&"))
        # The launcher and the trainer both load a framework.
        top = self.top = self._start_below(parent, ["python", tree.innermost], is_active=True)
        for rank in range(tree.ranks):
            numbers = f"RANK={rank} TORCHELASTIC_RUN_ID=tree"
            self.trainers.append(
                self.start(top, ["python", "t.py"], is_active=True, numbers=numbers, rank=rank)
            )
        self.trainers = self.trainers or [top]
        for node in dict.fromkeys([top, *self.trainers]):
            self.say(node, control.FrameworkLoaded())
            node.process = node.process.replace(handler="/site-packages/launcher.py:1")
        for node in self.trainers:
            node.process = node.process.replace(handler="t.py:9" if tree.saves else "")
            for _ in range(tree.probes):
                self._fail_helper(node, ["python", "-c", "import absent"])
            for _ in range(tree.loaders):
                handler = tree.dice.choice([NATIVE, UNSEEN])
                self.start(
                    node, ["python", "t.py"], is_active=False, is_daemon=True, handler=handler
                )

    def _start_below(self, parent, argv, wrapper=None, **more):
        form = parent.wrapper.form if parent else ""
        shell, command = parent, " ".join(argv)
        if "timeout" in form:
            parent = self.start(parent, ["timeout", "500", *argv], handler=NATIVE)
        elif "os.system" in form:
            parent = self.start(parent, ["sh", "-c", command])
        node = self.start(parent, argv, wrapper, **more)
        self._root = self._root or node
        node.pipes = {"writes": parent.pipes.get("writes", frozenset())} if parent else {}
        if "| tee" in form:
            pipe = frozenset([str(node.process.pid)])
            self.start(shell, ["tee", "log"]).pipes = {**node.pipes, "reads": pipe}
            node.pipes = {"writes": pipe}
        return node

    def train(self):
        """Plays the tree's event, and lets the status make its way up."""
        tree = self.tree
        self.wait(tree.dice.choice([0.1, 5, 300]))
        culprit, status = self.trainers[tree.culprit or 0], 0
        if tree.event == "segfault":
            status = -11
            self._end(
                culprit,
                status,
                'Fatal Python error: Segmentation fault\nStack (most recent call first):\n  File "t.py", line 3 in f\n',
            )
        elif tree.event != "nothing":
            status, is_stuck = 1, tree.event == "raise and stick"
            self.finish(culprit, 1, ERROR, has_threads=is_stuck)
            if is_stuck:
                self.wait(3)
                assert culprit in self.killed, "a rank that cannot exit holds the job"
                status = -9
            self._end(culprit, status)
        for other in (node for node in self.trainers if node in self.alive):
            # A victim may notice, or be ended by the launcher first.
            if not status or tree.dice.random() < 0.5:
                self.finish(other, int(bool(status)), ECHO if status else "")
            self._end(other, 0)
        if tree.ranks:
            self.finish(self.top, status % 256)
            self._end(self.top, status := status % 256)
        for below, node in zip(self.top.lineage, self.top.lineage[1:]):
            status = self._pass_up(node, below, status)
        self.wait(10)

    def _end(self, node, status, crash=""):
        for below in [
            one for one in self.alive if one.parent is node and not one.process.in_background
        ]:
            self.alive.remove(below)
        self.exit(node, status, crash)

    def _pass_up(self, node, below, status):
        form = node.wrapper.form if node.wrapper else "{}"
        own = (
            (128 - status if status < 0 else status)
            if not node.wrapper or node.wrapper.passes_on
            else 0
        )
        if own and "check=True" in form:
            report = {"status": status, "command": " ".join(below.process.argv)}
            self.finish(
                node, own := 1, "subprocess.CalledProcessError: it returned", 2, children=[report]
            )
        elif own and "raise" in form:
            self.finish(node, own := 1, "RuntimeError: it has failed", 2)
        elif node.process.is_python:
            self.finish(node, own := status % 256 if own else 0, line=2)
        self._end(node, own := 1 if own and "exit 1" in form else own)
        return own


def check_pure(tree):
    host = Simulated(tree)
    if tree.event == "stop":
        table = ProcessTable(host.table(), 100)
        choice, trainers = (
            choose(table, Command("t", ["t"])),
            {n.process.pid for n in host.trainers},
        )
        spared = {p.pid for p in table if p.is_daemon or p.name == "tee"}
        # timeout passes the signal on to its process group.
        timeouts = [p for p in table if p.name == "timeout" and p.pid in choice.signalled]
        passed_on = {below.pid for p in timeouts for below in table.descendants(p)}
        assert trainers <= choice.signalled | passed_on, "a trainer is not stopped"
        assert not spared & choice.signalled, "a loader or a filter is stopped"
        assert not tree.saves or choice.signalled == choice.awaited == trainers, (
            "a save may be cut short"
        )
        return
    host.train()
    assert host.outcome, "the job hangs"
    stuck = [host.trainers[tree.culprit]] if tree.event == "raise and stick" else []
    assert [node for node in host.killed if not node.process.is_daemon] == stuck, (
        "a healthy process is killed"
    )
    tree.check_reason(host.outcome.cause and host.outcome.cause.reason)


def check(seed, how):
    tree = Tree(seed)
    try:
        how(tree)
    except AssertionError as error:
        raise AssertionError(f"{tree}: {error}") from error
    return tree


def main(runs, first_seed=0):
    wrong = 0
    for seed in range(first_seed, first_seed + runs):
        try:
            check(seed, check_real)
        except AssertionError as error:
            wrong += 1
            print(error, flush=True)
    print(f"{runs - wrong} trees passed, {wrong} failed")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
