"""The CPU time that the launcher adds to a training, with sampling and autosave on.

Two equal jobs are alive at once, one of them with no launcher. They take turns of four steps, so
that the machine's changing speed touches both alike. Each pair is started anew, because each
process has a speed of its own. The job's two ranks are on HOSTS hosts, one or two.
Usage: cost.py HOSTS [PAIRS [TURNS]]
"""

import contextlib
import functools
import statistics
import sys
import time

from timing import LEADER, cpu_seconds, started_job
from harness import TRAIN, settings

PAIRS, TURNS, WARM_UP = 10, 80, 16
SCRIPT = """
    import os, sys, time, torch, transformers
    class Turns(transformers.TrainerCallback):
        done, go = open("/opt/ml/done" + os.environ["LOCAL_RANK"], "wb", 0), open("/opt/ml/turn" + os.environ["LOCAL_RANK"], "rb", 0)
        clocks = [time.pthread_getcpuclockid(thread) for thread, frame in sys._current_frames().items() if "/inject/" in frame.f_code.co_filename]
        before = 0
        def on_step_end(self, args, state, control, **_):
            if state.global_step % 4 == 0:
                self.done.write(b"%.9f\\n" % (sum(map(time.clock_gettime, self.clocks)) - self.before))
                self.go.read(1)
                self.before = sum(map(time.clock_gettime, self.clocks))
    class Model(torch.nn.Linear):
        def forward(self, x):
            for _ in range(40):
                x = super().forward(x).tanh()
            return {"loss": x.square().mean()}
    torch.set_num_threads(1)
    given = {"save_strategy": "no", "logging_steps": 50, "use_cpu": True, "ddp_backend": "gloo"}
    arguments = transformers.TrainingArguments("/opt/ml/checkpoints", per_device_train_batch_size=256, **given)
    rows = [{"x": torch.ones(256)}] * 10**6
    transformers.Trainer(Model(256, 256), arguments, train_dataset=rows, callbacks=[Turns()]).train()
"""  # noqa: E501
VARIABLES = {"GLOO_SOCKET_IFNAME": "eth0", "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
_PIPES = ["sh", "-c", '(cd /opt/ml; mkfifo turn0 turn1 done0 done1); echo piped; exec "$@"', "-"]


def by_hand(hosts, host):
    leader, each = LEADER if hosts == 2 else host, 2 // hosts
    common = f"MASTER_ADDR={leader} MASTER_PORT=7777 WORLD_SIZE=2 LOCAL_WORLD_SIZE={each}"
    ranks = (
        f"{common} RANK={local + (host != leader)} LOCAL_RANK={local} {sys.executable} -u t.py &"
        for local in range(each)
    )
    return [*_PIPES, "sh", "-c", " ".join([*ranks, "wait"])]


class Contender:
    """One job, and the seconds that its turns have taken."""

    def __init__(self, job, stack):
        job.wait_for("piped")
        ranks = [(host, local) for host in job.names for local in range(2 // len(job.names))]
        self.done = [stack.enter_context(job.path(h, f"done{n}").open()) for h, n in ranks]
        self.go = [stack.enter_context(job.path(h, f"turn{n}").open("wb", 0)) for h, n in ranks]
        assert all(pipe.readline() for pipe in self.done), job.logs
        processes = [process for host in job.hosts.values() for process in host.processes()]
        self.ranks = [process for process in processes if "t.py" in process.cmdline()]
        assert len(self.ranks) == 2
        self.launchers = [process for process in processes if process not in self.ranks]
        self.turns = []

    def clocks(self):
        return time.monotonic(), cpu_seconds(self.ranks), cpu_seconds(self.launchers)

    def take_turn(self):
        before = self.clocks()
        for pipe in self.go:
            pipe.write(b".")
        sampling = sum(float(pipe.readline()) for pipe in self.done)
        self.turns.append([*(b - a for a, b in zip(before, self.clocks())), sampling])

    def sums(self):
        return map(sum, zip(*self.turns[WARM_UP:]))


def pair(hosts, number, turns):
    given = settings(distribution="direct", autosave=True)
    given["sagemaker_mpi_num_of_processes_per_host"] = 2 // hosts
    commands = (lambda _: [*_PIPES, TRAIN], functools.partial(by_hand, hosts))
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(started_job({"t.py": SCRIPT}, given, hosts, command, VARIABLES))
            for command in commands[:: (-1) ** number]
        ]
        ours, floor = [Contender(job, stack) for job in jobs][:: (-1) ** number]
        for _ in range(WARM_UP + turns):
            ours.take_turn()
            floor.take_turn()
    (wall, ranks, launchers, sampling), (_, bare, _, _) = ours.sums(), floor.sums()
    assert sampling and launchers
    return {
        "Sampling, of a core for each rank": sampling / wall / 2,
        "The launcher's processes, of a core for each host": launchers / wall / hosts,
        "Both, of the CPU time of the job with no launcher": (sampling + launchers) / bare,
        "The ranks' own threads, against those with no launcher": (ranks - sampling) / bare - 1,
    }


if __name__ == "__main__":
    hosts, pairs, turns = [*map(int, sys.argv[1:]), *(PAIRS, TURNS)[len(sys.argv) - 2 :]]
    results = [pair(hosts, number, turns) for number in range(pairs)]
    for name in results[0]:
        values = [100 * result[name] for result in results]
        error = 2 * statistics.stdev(values) / len(values) ** 0.5
        print(f"{name}: {statistics.mean(values):.3f}% ± {error:.3f} (two standard errors)")
