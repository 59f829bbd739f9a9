"""The CPU time that the launcher adds to a training, with sampling and autosave on.

Two equal jobs are alive at once, one of them with no launcher. They take turns of a second, so that
the machine's changing speed touches both alike. Pairs are started anew, because each process has a
speed of its own. Usage: cost.py [PAIRS [TURNS]]
"""

import contextlib
import statistics
import sys
import time

from timing import LEADER, cpu_seconds, started_job
from harness import TRAIN, settings

PAIRS, TURNS, WARM_UP = 10, 24, 4
SCRIPT = """
    import json, sys, time, torch, transformers
    def watcher_seconds():
        for thread, frame in sys._current_frames().items():
            if "/inject/" in frame.f_code.co_filename:
                return time.clock_gettime(time.pthread_getcpuclockid(thread))
        return 0
    class Turns(transformers.TrainerCallback):
        gate, before = open("/opt/ml/turn", "r+b", 0), 0
        def on_step_end(self, args, state, control, **_):
            if state.global_step % 10 == 0:
                print("\\nRECORD", json.dumps(watcher_seconds() - self.before), flush=True)
                self.gate.read(1)
                self.before = watcher_seconds()
    class Model(torch.nn.Linear):
        def forward(self, x):
            for _ in range(40):
                x = super().forward(x).tanh()
            return {"loss": x.square().mean()}
    torch.set_num_threads(1)
    given = {"save_strategy": "no", "logging_steps": 10, "use_cpu": True, "ddp_backend": "gloo"}
    arguments = transformers.TrainingArguments("/opt/ml/checkpoints", per_device_train_batch_size=256, **given)
    rows = [{"x": torch.ones(256)}] * 10**6
    transformers.Trainer(Model(256, 256), arguments, train_dataset=rows, callbacks=[Turns()]).train()
"""  # noqa: E501
VARIABLES = {"GLOO_SOCKET_IFNAME": "eth0", "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
_GATE = ["sh", "-c", 'mkfifo /opt/ml/turn; exec "$@"', "gate"]


def by_hand(host):
    rank = f"RANK={int(host != LEADER)} WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1"
    leader = f"MASTER_ADDR={LEADER} MASTER_PORT=7777"
    return [*_GATE, "env", *rank.split(), *leader.split(), sys.executable, "t.py"]


class Contender:
    """One job, and the sums over its turns."""

    def __init__(self, job):
        self.job, self.turns = job, 1
        job.wait_for("RECORD")
        processes = [process for host in job.hosts.values() for process in host.processes()]
        self.ranks = [process for process in processes if "t.py" in process.cmdline()]
        self.launchers = [process for process in processes if process not in self.ranks]
        self.spent = dict.fromkeys(("wall", "ranks", "launchers"), 0)

    def clocks(self):
        return time.monotonic(), cpu_seconds(self.ranks), cpu_seconds(self.launchers)

    def take_turn(self):
        before, self.turns = self.clocks(), self.turns + 1
        for host in self.job.names:
            self.job.path(host, "turn").write_text("x")
        self.job.wait_for("RECORD", self.turns)
        for name, began, ended in zip(self.spent, before, self.clocks()):
            self.spent[name] += (ended - began) * (self.turns > WARM_UP + 1)


def pair(number, turns):
    """Gives percentages."""
    commands = [lambda _: [*_GATE, TRAIN], by_hand]
    given = settings(distribution="direct", autosave=True)
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(started_job({"t.py": SCRIPT}, given, 2, command, VARIABLES))
            for command in commands
        ]
        ours, floor = map(Contender, jobs)
        for turn in range(WARM_UP + turns):
            for contender in (ours, floor)[:: (-1) ** (number + turn)]:
                contender.take_turn()
        records = ours.job.records()
    half = len(records) // 2
    sampling = sum(records[WARM_UP + 1 : half] + records[half + WARM_UP + 1 :])
    ours, floor = ours.spent, floor.spent
    assert sampling and ours["launchers"]
    return {
        "Sampling, of a core for each rank": 100 * sampling / ours["wall"] / 2,
        "The launcher's process, of a core for each host": 50 * ours["launchers"] / ours["wall"],
        "Both, of the CPU time with no launcher": 100
        * (sampling + ours["launchers"])
        / floor["ranks"],
        "The whole job's CPU time, against no launcher": (
            100 * ((ours["ranks"] + ours["launchers"]) / floor["ranks"] - 1)
        ),
    }


if __name__ == "__main__":
    pairs, turns = [*map(int, sys.argv[1:]), *(PAIRS, TURNS)[len(sys.argv) - 1 :]]
    results = [pair(number, turns) for number in range(pairs)]
    for name in results[0]:
        values = [result[name] for result in results]
        error = 2 * statistics.stdev(values) / len(values) ** 0.5
        print(f"{name}: {statistics.mean(values):.3f}% ± {error:.3f} (two standard errors)")
