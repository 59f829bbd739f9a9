"""What every platform is."""

from __future__ import annotations

import os
import signal
from typing import Callable, ClassVar, Mapping, Sequence

from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import setting_key
from trainlaunch.model.outcome import Outcome
from trainlaunch.model.platform import Network
from trainlaunch.model.settings import Settings, parse_settings
from trainlaunch.runners.base import DISTRIBUTIONS, Runner, runner_for

#: ``train local`` sets it to SHIFT:FOLDER for hosts that share this machine's network.
LOOPBACK_VARIABLE = "TRAINLAUNCH_LOOPBACK"
LOOPBACK_ADDRESS = "127.0.0.1"
MOST_LOCAL_HOSTS = 250


class Platform:
    """Reads a job into an Environment, and records how it has ended.

    Subclass this, write ``is_present`` and ``load``, and list the class in ``registry.py``. The
    other methods are optional. ``train`` calls them in the order in which they stand here.
    """

    #: Also the ``platform`` of each Environment that it loads.
    name: ClassVar[str]
    #: The signals by which it stops a job. The script gets SIGINT as it is, and else SIGTERM.
    #: SIGHUP, SIGUSR1 and SIGUSR2 may be among them. Otherwise ``train`` only logs those.
    stop_signals: Sequence[int] = (signal.SIGTERM, signal.SIGINT)
    distributions: ClassVar[Mapping[str, str]] = DISTRIBUTIONS

    def __init__(self, variables: Mapping[str, str], *, is_launcher: bool = False) -> None:
        """``is_launcher`` is true for ``train``, and false for a script that reads its job."""
        self.variables = dict(variables)
        self.is_launcher = is_launcher

    @classmethod
    def is_present(cls, variables: Mapping[str, str]) -> bool:
        """Whether a process with these variables runs on this platform."""
        raise NotImplementedError(f"{cls.__name__} must define is_present()")

    def host_name(self) -> str:
        """This host's name in the reason of a job that cannot be loaded."""
        return os.uname().nodename

    def load(self) -> Environment:
        """Describes the job, and changes nothing. Its ``settings.stop_grace`` is the stop's grace.

        Raises LaunchError for a job that cannot run.
        """
        raise NotImplementedError(f"{type(self).__name__} must define load()")

    def settings(self, **given: object) -> Settings:
        """Checks the settings that the platform gives, and lets the variables override them."""
        own = {setting_key(name): value for name, value in given.items()}
        return parse_settings({}, {**own, **self.variables}, self.distributions)

    def warnings(self, env: Environment) -> Sequence[str]:
        """Lines for the log about the way in which the job has been started."""
        return ()

    def choose_runner(self, env: Environment) -> Runner:
        """The runner of the job's distribution, or the plain one if this host takes no part."""
        return runner_for(env.distributions[0] if env.takes_part() else "none", self.distributions)

    def prepare(self, env: Environment) -> None:
        """Gets ready to record a result. An error here reaches every host."""

    def with_tuning(self, env: Environment) -> Environment:
        """Fills in ``tuning``, if that depends on what the job has installed."""
        return env

    def with_script_inputs(self, env: Environment) -> Environment:
        """Fills in ``arguments`` and ``script_variables``, if a runner may have changed the job."""
        return env

    def grace_finder(self, env: Environment) -> Callable[[int], float | None] | None:
        """If stops differ in their grace: a function from a stop's signal to its seconds.

        That is called in a thread when the stop comes, and may give None for ``stop_grace``.
        """
        return None

    def finish(self, outcome: Outcome, host: str, mask: Callable[[str], str]) -> int:
        """Records the result on this host, and gives the status with which ``train`` exits.

        The outcome is masked already. ``mask`` hides the secrets in any other text. If a success
        cannot be recorded, raise LaunchError: this is then called again, with that failure.
        """
        return outcome.exit_code

    def reason_to_stay(self) -> str:
        """Why ``train`` must not exit after a stop, but wait to be ended. Empty if it may."""
        return ""


def network_of(variables: Mapping[str, str]) -> Network:
    """The ordinary network, unless ``train local`` has put the hosts on loopback."""
    shift, _, directory = variables.get(LOOPBACK_VARIABLE, "").partition(":")
    if not shift:
        return Network()
    return Network(shared_address=LOOPBACK_ADDRESS, shared_dir=directory, port_shift=int(shift))
