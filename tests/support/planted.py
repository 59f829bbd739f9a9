"""Seeded jobs with a planted fault, and healthy ones: which of them get a finding?

Usage: planted.py SEED [CASE ...] runs 24 of each, and says how many were judged rightly.
"""

import contextlib
import itertools
import random
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil

from harness import SCRIPTS, ClusterJob, poll, settings

FRAMEWORKS = ("torch", "trainer", "lightning", "mpi")
#: Each fault, and what its finding must say.
FAULTS = {
    "slow_rank": r"{who} holds the others up.* in augment \(slow_parts.py:\d+\)",
    "slow_host": r"{who} holds? the others up.* in run_layers ",
    "one_slow_loader": r"{who} holds the others up.* in decode_image ",
    "slow_loader": r"the ranks .*data.* in decode_image ",
    "slow_saves": r"saving: rank 0 .* in upload_weights ",
    "slow_evaluation": r"evaluating: rank 0 .* in score_batch ",
    "leak": r"the memory of {who} grows steadily",
    "slower": r"has become slower.* Now rank \d.* in look_up_history ",
}
HABITS = (
    "even",
    "noisy",
    "a_little_uneven",
    "one_hiccup",
    "rank_0_logs",
    "rank_0_saves",
    "brief_evaluation",
    "busy_loader",
    "long_start",
    "pipeline",
    "cache",
)
_ONLY_IN = {"pipeline": ("torch", "mpi")}
_ONLY_IN.update(dict.fromkeys(("busy_loader", "slow_loader", "one_slow_loader"), FRAMEWORKS[:3]))
_EACH, _AT_ONCE = 24, 4


@dataclass
class Case:
    case: str
    framework: str
    victims: tuple = (1,)
    per_host: int = 1
    hosts: int = 2
    step: float = 0.1
    factor: float = 3
    workers: int = 1
    burns: bool = False
    seconds: float = 45
    bytes_a_second: float = 0

    def start(self, directory, **more):
        files = {f"slow_{self.framework}.py": None}
        files.update({path.name: path for path in (SCRIPTS / "slow").glob("*.py")})
        distribution = "mpi" if self.framework == "mpi" else "torch_distributed"
        given = settings(distribution=distribution, **more)
        given["sagemaker_mpi_num_of_processes_per_host"] = self.per_host
        # A waiting rank of MPI's would otherwise take a whole core from the others.
        variables = {"OMPI_MCA_mpi_yield_when_idle": "1", "HF_HUB_OFFLINE": "1"}
        # At this rate the machine would be full in five minutes.
        self.bytes_a_second = psutil.virtual_memory().available / 300
        return ClusterJob(directory, files, {**given, **vars(self)}, variables, self.hosts).start()

    def is_named_in(self, finding, job):
        host = job.order[self.victims[0] // self.per_host]
        who = host if len(self.victims) > 1 else f"rank {self.victims[0]} on {host}"
        return bool(re.search(FAULTS[self.case].replace("{who}", who), finding))


def findings_of(job):
    return re.findall(r"trainlaunch: Finding: (.*)", "".join(o.text for o in job.outputs.values()))


def draw(seed):
    """The faults and then the healthy jobs. Each kind meets the frameworks in turn."""
    chance, cases = random.Random(seed), []
    for kinds in (FAULTS, HABITS):
        for number, kind in zip(range(_EACH), itertools.cycle(kinds)):
            allowed = _ONLY_IN.get(kind, FRAMEWORKS)
            framework = allowed[(seed + number + number // len(kinds)) % len(allowed)]
            hosts, per_host = chance.choice([(2, 1), (2, 1), (3, 1), (2, 2)])
            victims = (chance.randrange(hosts * per_host),)
            if kind == "slow_host":
                first = victims[0] // per_host * per_host
                victims = tuple(range(first, first + per_host))
            case = Case(kind, framework, victims, per_host, hosts)
            case.step = round(chance.uniform(0.08, 0.4), 2)
            case.factor = round(chance.uniform(2.5, 4), 1)
            case.workers = chance.choice([1, 2] if kind == "busy_loader" else [0, 1, 2])
            case.burns = chance.random() < 0.5
            case.seconds = 60 if kind == "slower" else 45
            cases.append(case)
    return cases


def judge(case):
    """Whether the job was judged rightly, and after how many seconds of training."""
    with tempfile.TemporaryDirectory() as directory, contextlib.closing(
        case.start(directory)
    ) as job:
        job.wait_for("training from", hosts=job.order[:1])
        began, is_fault = time.monotonic(), case.case in FAULTS
        poll(
            lambda: (is_fault and findings_of(job)) or time.monotonic() > began + case.seconds,
            lambda: job.logs,
        )
        seconds, findings = time.monotonic() - began, findings_of(job)
        assert all(host.process.poll() is None for host in job.hosts.values()), job.logs
        is_right = not findings
        if is_fault:
            is_right = bool(findings) and all(case.is_named_in(one, job) for one in findings)
    print("right" if is_right else "WRONG", f"{seconds:.0f} s", case, findings, flush=True)
    return is_right, seconds


if __name__ == "__main__":
    chosen = [case for case in draw(int(sys.argv[1])) if case.case in (sys.argv[2:] or case.case)]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        results = list(zip(chosen, pool.map(judge, chosen)))
    faults = [result for case, result in results if case.case in FAULTS]
    healthy = [is_right for case, (is_right, _) in results if case.case in HABITS]
    times = [
        time for case, (found, time) in results if found and case.case in FAULTS.keys() - {"slower"}
    ]
    print(f"Faults named: {sum(found for found, _ in faults)} of {len(faults)}")
    print(f"The slowest finding came after {max(times, default=0):.0f} s of training")
    print(f"Healthy jobs with a finding: {healthy.count(False)} of {len(healthy)}")
    sys.exit(not all(healthy) or 10 * sum(found for found, _ in faults) < 9 * len(faults))
