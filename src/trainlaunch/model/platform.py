"""What the launcher asks of the place where a job runs. ``trainlaunch.platforms`` answers."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, ClassVar, Mapping, Protocol, Sequence

from trainlaunch.model.hyperparameters import to_integer
from trainlaunch.model.outcome import Failure
from trainlaunch.model.record import Record

if TYPE_CHECKING:
    from trainlaunch.model.environment import Environment


@dataclass(frozen=True)
class Option(Record):
    """Something that the job asks for. ``key`` is the user's name for it, for error messages."""

    key: str
    value: Any = None

    def text(self, default: str = "") -> str:
        return default if self.value is None else str(self.value)

    def integer(self, default: int, lowest: int, highest: int | None = None) -> int:
        return default if self.value is None else to_integer(self.key, self.value, lowest, highest)


class Results(Protocol):
    """Tells the platform how the job ended."""

    succeeded: bool

    def prepare(self) -> None:
        """Forget an earlier run, and check that a result can be recorded."""

    def own_reason(self) -> str:
        """The failure reason that the script has left by itself."""

    def forget_failure(self) -> None: ...

    def write_success(self) -> None: ...

    def write_failure(self, cause: Failure, host: str, mask: Callable[[str], str]) -> None: ...


@dataclass(frozen=True)
class Platform(Record, abc.ABC):
    """Reads the job, says what the script receives, and records the result."""

    #: Where the job's folders are, unless a variable moves them.
    usual_base_dir: ClassVar[str]
    #: How long after a stop the platform kills the host.
    seconds_until_kill: ClassVar[float]
    #: Whether a script beside a setup.py runs as a module of that package.
    runs_packages: ClassVar[bool] = True
    #: Variables that runners set by default, and that a script would not otherwise get here.
    omitted_defaults: ClassVar[Sequence[str]] = ()

    @abc.abstractmethod
    def load(
        self,
        variables: Mapping[str, str],
        resource_config: Mapping[str, Any] | None = None,
        input_data_config: Mapping[str, Any] | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
    ) -> Environment: ...

    @abc.abstractmethod
    def host_name(self, variables: Mapping[str, str]) -> str:
        """Works even for a job that cannot be loaded."""

    @abc.abstractmethod
    def results(self, variables: Mapping[str, str]) -> Results: ...

    @abc.abstractmethod
    def code_dir(self, env: Environment) -> str:
        """Where the code is, or will be fetched to. The script starts there."""

    @abc.abstractmethod
    def in_order(self, hosts: Sequence[str]) -> tuple[str, ...]:
        """Takes hosts in their groups' order, and gives the order of their ranks."""

    @abc.abstractmethod
    def warnings(self, env: Environment) -> list[str]:
        """About the way in which the job has been started."""

    @abc.abstractmethod
    def option(self, env: Environment, name: str) -> Option:
        """Takes the launcher's name for it, such as ``processes_per_host``."""

    @abc.abstractmethod
    def distributions(self, env: Environment) -> tuple[str, ...]:
        """Those that the job switches on, highest priority first."""

    @abc.abstractmethod
    def is_for_script(self, env: Environment, hyperparameter: str) -> bool: ...

    @abc.abstractmethod
    def framework_parameters(self, env: Environment) -> dict[str, Any]: ...

    @abc.abstractmethod
    def script_arguments(self, env: Environment) -> list[str]: ...

    @abc.abstractmethod
    def script_variables(self, env: Environment) -> dict[str, str]: ...

    @abc.abstractmethod
    def image_variables(self, env: Environment) -> dict[str, str]:
        """What the image's own start would have given every program of the job."""

    @abc.abstractmethod
    def job_variables(self, env: Environment) -> dict[str, str]:
        """The few that a training module gets too."""


@dataclass(frozen=True)
class Network(Record):
    """How hosts reach each other. Ordinarily each has an address, and a name that resolves."""

    #: What servers listen on; empty for every address.
    listen_address: str = ""
    #: A folder that the hosts share, for their sockets and private files; empty if there is none.
    shared_dir: str = ""

    def address_of(self, host: str) -> str:
        return host

    def port_on(self, host_index: int, usual: int) -> int:
        return usual

    def socket_address(self, name: str, host: str) -> str:
        """Where a host's control socket listens: a path, or else a name that needs no disk."""
        return name
