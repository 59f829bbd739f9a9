"""Hosts that share one machine's network, as ``train local`` makes them without namespaces.

They can run a job of either contract, so all that they replace is the network.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Mapping

from trainlaunch.model.platform import Network

VARIABLE = "TRAINLAUNCH_LOOPBACK"
ADDRESS = "127.0.0.1"
MOST_HOSTS = 250
# From one host's ports to the next's. No two ports that every host uses share their last digit.
_STRIDE = 10


@dataclass(frozen=True)
class Loopback(Network):
    listen_address: str = ADDRESS
    #: Added to every port, so that several jobs can run at once.
    shift: int = 0

    def as_variables(self) -> dict[str, str]:
        return {VARIABLE: f"{self.shift}:{self.shared_dir}"}

    def address_of(self, host: str) -> str:
        return ADDRESS

    def port_on(self, host_index: int, usual: int) -> int:
        return usual + self.shift + _STRIDE * host_index

    def socket_address(self, name: str, host: str) -> str:
        # A path, because macOS has no abstract sockets.
        return os.path.join(self.shared_dir, f"{name}@{host}")


def network_of(variables: Mapping[str, str]) -> Network:
    shift, _, directory = variables.get(VARIABLE, "").partition(":")
    return Loopback(shared_dir=directory, shift=int(shift)) if shift else Network()
