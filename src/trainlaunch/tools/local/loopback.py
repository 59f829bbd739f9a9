"""Hosts that are ordinary processes, each with a base folder and ports of its own."""

from __future__ import annotations

import os
import random
import socket
import subprocess
import sys
from typing import Mapping, Sequence

from trainlaunch.model.errors import LaunchError
from trainlaunch.model.platform import Network
from trainlaunch.model.settings import Settings
from trainlaunch.platforms.base import LOOPBACK_ADDRESS, LOOPBACK_VARIABLE
from trainlaunch.platforms.sagemaker.config_files import USUAL_BASE_DIR
from trainlaunch.platforms.sagemaker.toolkit import DISTRIBUTIONS
from trainlaunch.runners.base import runner_for
from trainlaunch.tools.local.hosts import Hosts, RunningHost, Stream
from trainlaunch.tools.local.keeper import Keeper

_USUAL_PORTS = {Settings.link_port, Settings.ssh_port}
_USUAL_PORTS |= {port for name in DISTRIBUTIONS for port in runner_for(name, DISTRIBUTIONS).ports}
# Below the ports that Linux gives to outgoing connections.
_SHIFTS = range(8000, 21000)


class LoopbackHosts(Hosts):
    """Hosts that share this machine's network."""

    description = (
        "as processes on loopback. Unlike on SageMaker, their names do not resolve, ports are "
        "shifted, /opt/ml is $SAGEMAKER_BASE_DIR, channels are writable, and MPI sees one machine"
    )
    interface = "lo0" if sys.platform == "darwin" else "lo"

    def __init__(self, directory: str, names: Sequence[str]) -> None:
        super().__init__(directory, names)
        shift = _free_shift(len(names))
        self._keeper = Keeper()
        self._started: list[RunningHost] = []
        self._variables = {
            LOOPBACK_VARIABLE: f"{shift}:{self._keeper.directory}",
            # A killed rank would leave its segment in this machine's /dev/shm.
            "OMPI_MCA_btl_vader_backing_directory": self._keeper.directory,
            "OMPI_MCA_btl_sm_backing_directory": self._keeper.directory,
            # Every host has one address, so that cannot show who is calling.
            "SAGEMAKER_LAUNCHER_SECRET": os.urandom(16).hex(),
        }

    def close(self) -> None:
        self._keeper.close()
        for host in self._started:
            host.process.wait()

    def base_dir(self, host: str) -> str:
        return self.path(host)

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
        for target, source in {**(read_only or {}), **(shared or {})}.items():
            link = self.path(host, os.path.relpath(target, USUAL_BASE_DIR))
            if os.path.isdir(link) and not os.path.islink(link):
                os.rmdir(link)
            elif os.path.lexists(link):
                os.unlink(link)
            os.symlink(source, link)
        process = subprocess.Popen(
            argv,
            env={**variables, **self._variables, "SAGEMAKER_BASE_DIR": self.path(host)},
            cwd="/",
            stdin=self.stdin,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )
        self._keeper.keep(process.pid)
        self._started.append(RunningHost(host, self.path(host), process, wrappers=0))
        return self._started[-1]


def _free_shift(hosts: int) -> int:
    for shift in random.SystemRandom().sample(_SHIFTS, 100):
        network = Network(shared_address=LOOPBACK_ADDRESS, port_shift=shift)
        ports = (network.port_on(n, usual) for n in range(hosts) for usual in _USUAL_PORTS)
        if all(map(_is_free, ports)):
            return shift
    raise LaunchError("There are too few free ports for the hosts. Use fewer hosts.")


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((LOOPBACK_ADDRESS, port))
        except OSError:
            return False
    return True
