"""Samples the tasks' CPU and memory, the GPUs and the disks, in a thread."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import shutil
import threading
import time
from typing import TYPE_CHECKING, Callable, Mapping

from trainlaunch.host.table import ProcessTable
from trainlaunch.inject import procfs
from trainlaunch.model.course import Course
from trainlaunch.model.environment import Environment
from trainlaunch.model.facts import Process
from trainlaunch.model.plan import Command
from trainlaunch.model.samples import Sample, Series
from trainlaunch.system.hardware import oom_kills, read_gpus

if TYPE_CHECKING:
    import psutil

log = logging.getLogger("trainlaunch")

_FIRST_SECONDS, _USUAL_SECONDS, _GPU_SECONDS = 1, 5, 30
# A large process takes this long to go, and its parent to say so.
_DYING_SECONDS = 10
# On a host with many processes, samples come less often.
_SHARE_OF_A_CORE = 0.001


def task_name(name: str, rank: int | None) -> str:
    return name if rank is None else f"rank {rank}"


class Sampler:
    """Keeps a series of samples, from the first task's start until it is closed."""

    def __init__(self, env: Environment, tasks: Callable[[], Mapping[int, Command]]) -> None:
        """``tasks`` gives the children that the script runs in, by their process ids."""
        self._env, self._tasks = env, tasks
        self._series = Series()
        #: How each attempt has come on, by its number, and how the latest has.
        self.courses: dict[int, Course] = {}
        self.course = Course()
        self._lock = threading.Lock()
        self._is_closed = threading.Event()
        self._seen: dict[psutil.Process, tuple[Process, float]] = {}
        #: The kernel's count of kills for want of memory, each time that it was read.
        self._kills = collections.deque([(time.monotonic(), oom_kills())], maxlen=100)
        self._sampled_at = self._began = self._gpus_due = 0.0
        self._reads_gpus = bool(env.devices.gpus)

    @property
    def samples(self) -> list[Sample]:
        with self._lock:
            return self._series.samples

    def begin_attempt(self, number: int) -> None:
        self.course = self.courses[number] = Course()

    def start(self) -> None:
        if not self._began:
            self._sampled_at = self._began = time.monotonic()
            threading.Thread(target=self._run, name="sampler", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()

    def has_counted_a_kill(self, seconds_ago: float) -> bool:
        """Whether the kernel has killed for want of memory since shortly before then."""
        since, counts = time.monotonic() - seconds_ago - _DYING_SECONDS, list(self._kills)
        before = [count for moment, count in counts if moment <= since] or [counts[0][1]]
        return oom_kills() > before[-1]

    def disks(self, seconds: float = 0.2) -> dict[str, tuple[int, int]]:
        """Each folder's free and total bytes, now. A network file system may never answer."""
        found: dict[str, tuple[int, int]] = {}
        reader = threading.Thread(target=self._read_disks, args=[found], name="disks", daemon=True)
        # With no thread to spare, the disks go unmentioned.
        with contextlib.suppress(RuntimeError):
            reader.start()
            reader.join(seconds)
        return dict(found)

    def _read_disks(self, found: dict[str, tuple[int, int]]) -> None:
        import tempfile

        env, devices = self._env, set()
        folders = env.model_dir, env.checkpoint_dir, env.output_data_dir
        for folder in ("/dev/shm", *folders, tempfile.gettempdir()):
            with contextlib.suppress(OSError):
                if (device := os.stat(folder).st_dev) not in devices:
                    devices.add(device)
                    usage = shutil.disk_usage(folder)
                    found[folder] = usage.free, usage.total

    def _run(self) -> None:
        pause: float = _FIRST_SECONDS
        while not self._is_closed.wait(pause):
            cost = -time.thread_time()
            try:
                sample = self._sample()
            except Exception:
                log.debug("Sampling has failed", exc_info=True)
                continue
            with self._lock:
                self._series.add(sample)
            cost += time.thread_time()
            # A short job gets a few samples too.
            age = time.monotonic() - self._began
            pause = min(max(_FIRST_SECONDS, age / 2), max(_USUAL_SECONDS, cost / _SHARE_OF_A_CORE))

    def _sample(self) -> Sample:
        now = time.monotonic()
        seconds, self._sampled_at = now - self._sampled_at, now
        self._kills.append((now, oom_kills()))
        cores, memory = self._read_tasks(seconds)
        disks: dict[str, tuple[int, int]] = {}
        self._read_disks(disks)
        sample = Sample(time.time(), seconds, cores, memory)
        sample = sample.replace(free={folder: free for folder, (free, _) in disks.items()})
        if not (self._reads_gpus and cores and now >= self._gpus_due):
            return sample
        env = self._env
        gpus = list(
            enumerate(read_gpus(env.variables, env.settings.probe_timeout, env.devices.gpu_ids))
        )
        # A driver that does not answer is asked less often.
        self._gpus_due = now + (min(_GPU_SECONDS, (now - self._began) / 2) if gpus else 600)
        return sample.replace(
            gpu_percent={str(n): gpu.percent for n, gpu in gpus if gpu.percent is not None},
            gpu_memory={str(n): gpu.memory for n, gpu in gpus if gpu.memory is not None},
        )

    def _read_tasks(self, seconds: float) -> tuple[dict[str, float], dict[str, float]]:
        """The cores and the memory of each task. A rank of the script's own counts by itself."""
        import psutil

        seen, usage = {}, {}
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error), process.oneshot():
                described, before = self._seen.get(process) or (_describe(process), 0)
                used = sum(process.cpu_times()[:2])
                seen[process] = described, used
                usage[process.pid] = (used - before) / seconds, process.memory_info().rss
        self._seen = seen
        cores: dict[str, float] = {}
        memory: dict[str, float] = {}
        everyone = ProcessTable((described for described, _ in seen.values()), None)
        for pid, command in self._tasks().items():
            members = [root, *everyone.descendants(root)] if (root := everyone.get(pid)) else []
            table = ProcessTable(members, pid, command.rank)
            for member in members:
                name = task_name(command.name, table.rank_of(member))
                busy, resident = usage.get(member.pid, (0, 0))
                cores[name], memory[name] = (
                    cores.get(name, 0) + busy,
                    memory.get(name, 0) + resident,
                )
        return cores, memory


def _describe(process: psutil.Process) -> Process:
    """Describes a process just enough for the table to tell which rank it works for."""
    import psutil

    variables: Mapping[str, str] = {}
    with contextlib.suppress(OSError, psutil.AccessDenied):
        variables = process.environ()
    numbers, rank = procfs.rank_numbers(variables), procfs.given_rank(variables, or_local=True)
    return Process(process.pid, process.ppid(), "", numbers=numbers, rank=rank)
