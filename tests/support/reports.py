"""Reports for `train report`: the stored ones, and a large job that is made from them."""

import io
import json
import math
import random
import subprocess
import tarfile

from harness import PATIENCE, ROOT, TRAIN, base_variables

#: Two hosts wrote these, with a stand-in for nvidia-smi. Never write them anew: every release must
#: open them. In the first attempt a rank raised an exception, and in the second one hung.
STORED = ROOT / "tests/stored/version-1"


def stored(host):
    return json.loads((STORED / f"trainlaunch/{host}.json").read_text())


def save(directory, *reports):
    (folder := directory / "trainlaunch").mkdir(parents=True, exist_ok=True)
    for report in reports:
        (folder / f"{report['host']}.json").write_text(json.dumps(report))
    return directory


def packed(members, mode="w:gz"):
    """An archive of bytes by name. A TarInfo is added as it is."""
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode=mode) as tar:
        for name, content in members.items():
            if isinstance(content, tarfile.TarInfo):
                tar.addfile(content)
                continue
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def files_in(directory):
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def train_report(*arguments, status=0, variables=None, cwd=None):
    done = subprocess.run(
        [TRAIN, "report", *map(str, arguments)],
        env={**base_variables(), **(variables or {})},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == status, done.stderr
    return done


def large_job(samples=40):
    """Six hours on 64 hosts of 8 ranks. Rank 299 leaks memory and fails, and algo-50 is lost.

    No machine here can run that, so the numbers are made up.
    """
    chance, hosts = random.Random(0), [f"algo-{n}" for n in range(1, 65)]
    base, step = stored("algo-1"), 6 * 3600 / samples
    start = base["start"]
    end = start + 6 * 3600
    cause = {**base["outcome"]["cause"], "host": "algo-38", "rank": 299, "exit_code": 137}
    cause.update(summary="train.py was killed by SIGKILL", details="  Its memory had grown")

    def sample(ranks, number):
        def memory(rank):
            leak = 9e10 * (number / samples) ** 2 if rank == 299 else 0
            return 2e10 * (1 - math.exp(-number)) + 1e9 * chance.random() + leak

        busy = (35 if rank == 100 else 97 - 8 * chance.random() for rank in ranks)
        return {
            "time": start + number * step,
            "seconds": step,
            "cores": {f"rank {rank}": 3 + chance.random() for rank in ranks},
            "memory": {f"rank {rank}": memory(rank) for rank in ranks},
            "gpu_percent": {str(index): percent for index, percent in enumerate(busy)},
            "gpu_memory": {str(index): 7e10 + 2e9 * chance.random() for index in range(8)},
            "free": {"/dev/shm": 5e11, "/opt/ml/model": 3e12 - 2e12 * number / samples},
        }

    def report(index, host):
        ranks = range(8 * index, 8 * index + 8)
        ready = start + 200 + 300 * chance.random()
        times = start, start + 60, ready, start + 520, end - 30, end
        activities = "fetch", "install", "wait", "run", "end"
        process = {**base["attempts"][0]["processes"][0], "status": -9}
        stack = "    /opt/ml/code/train.py:80 in <module>\n    /opt/ml/code/train.py:{}"
        places = {"52 in step": [r for r in ranks if r not in (100, 299)]}
        places.update({"31 in load_batch": [100]} if 100 in ranks else {})
        groups = [
            {"members": [f"rank {rank}" for rank in members], "stack": stack.format(place)}
            for place, members in places.items()
        ]
        attempt = {
            "number": 0,
            "cause": cause,
            "timeline": [
                {"activity": activity, "start": began, "end": ended}
                for activity, began, ended in zip(activities, times, times[1:])
            ],
            "processes": [{**process, "rank": rank, "killed": rank != 299} for rank in ranks],
            "stacks": [{"time": end - 30, "groups": groups}],
        }
        echo = {**cause, "host": host, "summary": "RuntimeError: Connection reset by peer"}
        failures = [cause, *({**echo, "rank": rank} for rank in ranks if rank != 299)]
        return {
            **base,
            "host": host,
            "hosts": hosts,
            "instance_type": "ml.p5.48xlarge",
            "end": end,
            "cpus": 192,
            "gpus": 8,
            "memory_limit": 2 * 10**12,
            "outcome": {"succeeded": False, "stopped": False, "exit_code": 137, "cause": cause},
            "failures": [{**failure, "time": end - 31, "attempt": 0} for failure in failures],
            "attempts": [attempt],
            "samples": [sample(ranks, number) for number in range(1, samples + 1)],
        }

    return [report(index, host) for index, host in enumerate(hosts) if host != "algo-50"]
