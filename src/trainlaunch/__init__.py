"""The launcher that runs inside a training container.

The names in ``__all__`` and the modules ``tf_config`` and ``sdk`` are the whole public API.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.3.0"

# Names load on first use, so that `train` can start its init before it imports the rest.
_MODULES = {
    "Channel": "model.environment",
    "Command": "model.plan",
    "EntryPoint": "model.plan",
    "Environment": "platforms.registry",
    "Event": "model.events",
    "Facts": "runners.base",
    "Failure": "model.outcome",
    "InstanceGroup": "model.environment",
    "Job": "job.job",
    "LaunchError": "model.errors",
    "MPIRunner": "runners.mpi",
    "Outcome": "model.outcome",
    "ParameterServerRunner": "runners.parameter_servers",
    "Plan": "model.plan",
    "ProcessRunner": "runners.base",
    "Runner": "runners.base",
    "TorchRunner": "runners.torch",
    "choose_runner": "platforms.registry",
    "main": "cli",
    "should_stop": "inject.stopping",
}

__all__ = [
    "Channel",
    "Command",
    "EntryPoint",
    "Environment",
    "Event",
    "Facts",
    "Failure",
    "InstanceGroup",
    "Job",
    "LaunchError",
    "MPIRunner",
    "Outcome",
    "ParameterServerRunner",
    "Plan",
    "ProcessRunner",
    "Runner",
    "TorchRunner",
    "choose_runner",
    "main",
    "should_stop",
]

if TYPE_CHECKING:
    from trainlaunch.cli import main
    from trainlaunch.inject.stopping import should_stop
    from trainlaunch.job.job import Job
    from trainlaunch.model.environment import Channel, Environment, InstanceGroup
    from trainlaunch.model.errors import LaunchError
    from trainlaunch.model.events import Event
    from trainlaunch.model.outcome import Failure, Outcome
    from trainlaunch.model.plan import Command, EntryPoint, Plan
    from trainlaunch.platforms.registry import choose_runner
    from trainlaunch.runners.base import Facts, ProcessRunner, Runner
    from trainlaunch.runners.mpi import MPIRunner
    from trainlaunch.runners.parameter_servers import ParameterServerRunner
    from trainlaunch.runners.torch import TorchRunner
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'trainlaunch' has no attribute {name!r}")
        # Kept, because a training loop looks should_stop up in every step.
        globals()[name] = getattr(importlib.import_module(f"trainlaunch.{_MODULES[name]}"), name)
        return globals()[name]
