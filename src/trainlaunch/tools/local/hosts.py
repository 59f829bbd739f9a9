"""What every kind of local cluster shares: the hosts' folders and processes."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import time
from typing import IO, Any, Mapping, Sequence, TypeVar, Union

import psutil

from trainlaunch.platforms.sagemaker import config_files
from trainlaunch.platforms.sagemaker.config_files import USUAL_BASE_DIR

INSTANCE_TYPE = "local"

T = TypeVar("T", bound="Hosts")
Stream = Union[IO[bytes], int]


class RunningHost:
    """A running host. ``process`` ends with the exit status of its first process."""

    def __init__(
        self, name: str, directory: str, process: subprocess.Popen[bytes], wrappers: int
    ) -> None:
        self.name = name
        self.directory = directory
        self.process = process
        self.began = time.monotonic()
        self._wrappers = wrappers

    def processes(self) -> list[psutil.Process]:
        """Every process on the host, beginning with its first."""
        with contextlib.suppress(psutil.Error, IndexError):
            if self.process.returncode is None:
                first = psutil.Process(self.process.pid)
                for _ in range(self._wrappers):
                    first = first.children()[0]
                return [first, *first.children(recursive=True)]
        return []

    def signal(self, number: int) -> None:
        """Signals the host's first process. SIGKILL takes the whole host."""
        processes = self.processes()[: None if number == signal.SIGKILL else 1]
        if processes and self._wrappers and number == signal.SIGKILL:
            # unshare cannot die of its child's SIGKILL. It would complain, and exit 1.
            with contextlib.suppress(psutil.Error):
                processes[:0] = filter(None, [processes[0].parent()])
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


class Hosts:
    """A cluster on this machine.

    Each host's ``/opt/ml`` is the folder of its name in ``directory``.
    """

    #: For the user: what was chosen, and how it differs from SageMaker.
    description = ""
    interface = "eth0"
    reaches_outside = True

    def __init__(self, directory: str, names: Sequence[str]) -> None:
        self.directory = os.path.abspath(directory)
        self.names = list(names)
        self.stdin: int | None = subprocess.DEVNULL

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End every process of every host."""
        raise NotImplementedError

    def start(
        self,
        host: str,
        argv: Sequence[str],
        variables: Mapping[str, str],
        *,
        output: Stream,
        errors: Stream = subprocess.STDOUT,
        read_only: Mapping[str, str] | None = None,
        shared: Mapping[str, str] | None = None,
    ) -> RunningHost:
        """``read_only`` and ``shared`` map paths in ``/opt/ml`` to paths here."""
        raise NotImplementedError

    def base_dir(self, host: str) -> str:
        """The host's own name for its folder."""
        return USUAL_BASE_DIR

    def add_mount_point(self, path: str) -> bool:
        """Lets ``start`` put a folder at a path outside ``/opt/ml``. False if it cannot."""
        return False

    def path(self, host: str, *parts: str) -> str:
        return os.path.join(self.directory, host, *parts)

    def configure(
        self,
        host: str,
        hyperparameters: Mapping[str, str],
        channels: Mapping[str, Mapping[str, str]],
        resources: Mapping[str, Any],
    ) -> None:
        """Lay the host's ``/opt/ml`` out as SageMaker does.

        ``channels`` is inputdataconfig.json, and ``resources`` describes the instance groups.
        """
        for folder in ("input/config", "model", "output/data", "checkpoints"):
            os.makedirs(self.path(host, folder), exist_ok=True)
        for channel, config in channels.items():
            # A pipe's FIFOs lie where the channel's folder would.
            folder = "" if config["TrainingInputMode"] == "Pipe" else channel
            os.makedirs(self.path(host, "input", "data", folder), exist_ok=True)
        identity = {
            "current_host": host,
            "hosts": sorted(self.names),
            "network_interface_name": self.interface,
        }
        for name, content in (
            (config_files.HYPERPARAMETERS, dict(hyperparameters)),
            (config_files.INPUT_DATA, channels),
            (config_files.RESOURCES, {**identity, **resources}),
        ):
            with open(self.path(host, "input", "config", name), "w") as file:
                json.dump(content, file)
