"""Samples the tasks' CPU and memory, the GPUs and the disks, in a thread."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import tempfile
import threading
import time
from typing import Callable, Mapping

import psutil

from trainlaunch.model.environment import Environment
from trainlaunch.model.samples import Sample, Series
from trainlaunch.standalone import RANK_VARIABLES, ROOT_VARIABLE
from trainlaunch.system.gpus import read_gpus

log = logging.getLogger("trainlaunch")

_FIRST_SECONDS, _USUAL_SECONDS, _GPU_SECONDS = 1, 5, 30
# On a host with many processes, samples come less often.
_SHARE_OF_A_CORE = 0.001


def task_name(name: str, rank: int | str | None) -> str:
    return name if rank is None else f"rank {rank}"


class Sampler:
    def __init__(self, env: Environment, tasks: Callable[[], Mapping[int, str]]) -> None:
        """``tasks`` names the children that the script runs in, by their process ids."""
        self._env, self._tasks = env, tasks
        self._series = Series()
        self._lock = threading.Lock()
        self._is_closed = threading.Event()
        self._seen: dict[psutil.Process, tuple[str, float]] = {}
        self._sampled_at = self._began = self._gpus_due = 0.0
        self._reads_gpus = bool(env.devices.gpus) and ROOT_VARIABLE not in env.variables

    @property
    def samples(self) -> list[Sample]:
        with self._lock:
            return self._series.samples

    def start(self) -> None:
        if not self._began:
            self._sampled_at = self._began = time.monotonic()
            threading.Thread(target=self._run, name="sampler", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()

    def disks(self, seconds: float = 0.2) -> dict[str, tuple[int, int]]:
        """Each folder's free and total bytes, now. A network file system may never answer."""
        found: dict[str, tuple[int, int]] = {}
        reader = threading.Thread(target=self._read_disks, args=[found], name="disks", daemon=True)
        reader.start()
        reader.join(seconds)
        return dict(found)

    def _read_disks(self, found: dict[str, tuple[int, int]]) -> None:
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
        cores, memory = self._read_tasks(seconds)
        disks: dict[str, tuple[int, int]] = {}
        self._read_disks(disks)
        sample = Sample(time.time(), seconds, cores, memory)
        sample = sample.replace(free={folder: free for folder, (free, _) in disks.items()})
        if not (self._reads_gpus and cores and now >= self._gpus_due):
            return sample
        gpus = list(enumerate(read_gpus(self._env.variables, self._env.settings.probe_timeout)))
        # A driver that does not answer is asked less often.
        self._gpus_due = now + (min(_GPU_SECONDS, (now - self._began) / 2) if gpus else 600)
        return sample.replace(
            gpu_percent={str(n): gpu.percent for n, gpu in gpus if gpu.percent is not None},
            gpu_memory={str(n): gpu.memory for n, gpu in gpus if gpu.memory is not None},
        )

    def _read_tasks(self, seconds: float) -> tuple[dict[str, float], dict[str, float]]:
        owners, seen = dict(self._tasks()), {}
        cores: dict[str, float] = {}
        memory: dict[str, float] = {}
        # Parents come before their children.
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error), process.oneshot():
                if not (owner := owners.get(process.pid) or owners.get(process.ppid(), "")):
                    continue
                name, before = self._seen.get(process) or (_name_of(process, owner), 0)
                used = sum(process.cpu_times()[:2])
                owners[process.pid], seen[process] = name, (name, used)
                cores[name] = cores.get(name, 0) + (used - before) / seconds
                memory[name] = memory.get(name, 0) + process.memory_info().rss
        self._seen = seen
        return cores, memory


def _name_of(process: psutil.Process, owner: str) -> str:
    """A rank that the script's own launcher has started counts by itself."""
    rank = None
    with contextlib.suppress(OSError, psutil.AccessDenied):
        rank = next(filter(None, map(process.environ().get, RANK_VARIABLES)), None)
    return task_name(owner, rank)
