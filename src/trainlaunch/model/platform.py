"""The data in which a platform describes itself and its job. The Environment holds all of it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Mapping, Sequence, Tuple

from trainlaunch.model.errors import LaunchError, setting_key
from trainlaunch.model.hyperparameters import to_integer
from trainlaunch.model.outcome import LONGEST_REASON
from trainlaunch.model.record import Record
from trainlaunch.model.settings import Settings

# From one host's ports to the next's. No two ports that every host uses share their last digit.
_PORT_STRIDE = 10


@dataclass(frozen=True)
class Option(Record):
    """One value that the user has given, under the name ``key``, which error messages quote.

    It is parsed only when it is used, so that a bad value cannot fail a job that ignores it.
    """

    key: str
    value: Any = None

    def text(self, default: str = "") -> str:
        return default if self.value is None else str(self.value)

    def integer(self, default: int, lowest: int, highest: int | None = None) -> int:
        return default if self.value is None else to_integer(self.key, self.value, lowest, highest)


@dataclass(frozen=True)
class Options(Record):
    """What the user asks to be run."""

    #: The entry point, by its path from the code's folder.
    program: Option = Option("the program")
    #: A line for bash, in place of a program.
    command: Option = Option("the command")
    #: Where the code is fetched from, unless it is in its folder already.
    source: Option = Option("the code's source")
    processes_per_host: Option = Option("the processes per host")
    #: For MPI: the number of ranks if it is not one for each slot, and more options for mpirun.
    total_processes: Option = Option("the number of processes")
    mpi_options: Option = Option("mpirun's options")
    #: A list of the instance groups that train together.
    distribution_groups: Option = Option("the list of groups")


@dataclass(frozen=True)
class TrainingModule(Record):
    """A framework container's function, which is called in place of the launcher's own plan."""

    #: As ``module:function``.
    target: Option
    #: What its process gets, besides the launcher's own variables.
    variables: Mapping[str, str] = field(default_factory=dict)
    #: It does nothing after its script but wait for the other hosts, and may swallow a failure.
    only_runs_the_script: bool = False


@dataclass(frozen=True)
class Rendezvous(Record):
    """How hosts find each other where other jobs use the same network and the same machines.

    All of them join the leader before any gets ready, and it then tells them the ``Roster``.
    """

    #: The same on all of the job's hosts, and different from that of any job beside it.
    job_id: str
    #: Whether scripts may be given the hosts' names. If not, they know each host by its address.
    has_real_names: bool = False
    #: Whether a host that has ended is started again, and may call the leader of an old attempt.
    replaces_hosts: bool = False
    #: If given, a job with no secret draws one. See ``cluster/vouchers.py``.
    voucher_dir: str = ""


@dataclass(frozen=True)
class Roster(Record):
    """For each host, in order: its address, and what it adds to the usual ports."""

    addresses: Tuple[str, ...]
    port_shifts: Tuple[int, ...]


@dataclass(frozen=True)
class Network(Record):
    """How hosts reach each other. By default, each has a name that resolves."""

    #: For each host that is reached otherwise: its address, or None if nobody knows it. Only the
    #: leader's must be known. Without a ``rendezvous``, a host with none needs the job's secret.
    addresses: Mapping[str, str | None] = field(default_factory=dict)
    #: Whether to wait, before the script starts, until the known hosts' names resolve.
    awaits_names: bool = True
    #: If all hosts share one machine's network: its address, and a folder for their sockets.
    #: Give both.
    shared_address: str = ""
    shared_dir: str = ""
    #: Is then added to every port, so that several jobs can run at once.
    port_shift: int = 0
    rendezvous: Rendezvous | None = None
    #: The result of that, once the hosts have met.
    roster: Roster | None = None

    def shares_at_start(self, settings: Settings) -> bool:
        """Whether hosts share their checkpoints before the first attempt, as before a restart.

        After a rendezvous no service has done that, and these settings are for jobs that resume.
        """
        return bool(self.rendezvous and (settings.autosave or settings.max_restarts))

    def known_address(self, host: str) -> str | None:
        return self.shared_address or self.addresses.get(host, host)

    def address_of(self, host: str) -> str:
        if address := self.known_address(host):
            return address
        raise LaunchError(
            f"This distribution needs every host's address, and that of {host} is not known. "
            "Choose one that needs only the leader's, such as torch_distributed."
        )

    def port_on(self, host_index: int, usual: int) -> int:
        if self.roster:
            return usual + self.roster.port_shifts[host_index]
        shift = self.port_shift + _PORT_STRIDE * host_index if self.shared_address else 0
        return usual + shift


@dataclass(frozen=True)
class Conventions(Record):
    """A platform's limits, its names for variables, and its words in our messages."""

    #: How long after a stop the platform kills the host.
    seconds_until_kill: float = math.inf
    #: How many characters of a failure's reason it shows. The first line is never cut for this.
    longest_reason: int = LONGEST_REASON
    #: Whether a script beside a setup.py runs as a module of that package.
    runs_packages: bool = True
    #: Whether the entry point runs where it is, as a shell would find it, and nothing is fetched.
    runs_in_place: bool = False
    #: Whether PyTorch's ranks start without torchrun even at first, unless that has options.
    skips_torchrun: bool = False
    #: Whether a job that saves no model deserves a warning.
    expects_model: bool = False
    #: Where installs keep their downloads, if that folder exists.
    cache_dir: str = ""
    #: Where a script may leave a failure reason of its own.
    failure_file: str = ""
    #: The endings of the files that it puts among the checkpoints. The last one it never uploads.
    checkpoint_markers: Sequence[str] = ()

    #: Begins the variables that describe the job to the script. They may be large or secret.
    job_prefix: str = "TRAINLAUNCH_JOB_"
    #: Other variables that belong to one host, and must not be passed to another's ranks.
    host_variables: Sequence[str] = ()
    #: The variables that tell the script the number of restarts, and the path of the hostfile.
    restart_variable: str = "TRAINLAUNCH_RESTART_COUNT"
    hostfile_variable: str = "TRAINLAUNCH_HOSTFILE"

    #: These two complete "Check that" and "Check".
    open_firewall: str = "the firewall admits the job's other hosts"
    name_service: str = "the DNS settings"
    #: Completes "Save it in".
    model_folder: str = "the job's model folder"
    #: Says why a job with a broken GPU fails at once.
    hardware_repair: str = "it would run on the same hardware"
    #: The option by which a user sends a whole folder of code, if a lone script can be sent too.
    code_folder: str = ""
    #: Says how to have a requirements file installed, whose name replaces {}.
    naming_requirements: str = f"Set {setting_key('requirements')} to {{}}."
    #: For an import's error, if the job has lost the image's own PYTHONPATH.
    lost_path: str = ""
    #: A pattern for the error of a script that reads a channel. One of its groups is the name.
    channel_error: str = ""
    #: More patterns for errors, each with its remedy.
    hints: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True)
class Tuning(Record):
    """A platform's defaults for libraries such as NCCL. The user's own variables win."""

    #: For every program of the job. These are no defaults: they are always set.
    image: Mapping[str, str] = field(default_factory=dict)
    #: For the ranks of every distribution that uses NCCL.
    fabric: Mapping[str, str] = field(default_factory=dict)
    #: For torchrun's ranks, and for mpirun's.
    torchrun: Mapping[str, str] = field(default_factory=dict)
    mpi: Mapping[str, str] = field(default_factory=dict)
    #: The command behind which mpirun's ranks run, and what precedes each of their lines.
    mpi_prefix: Sequence[str] = ()
    mpi_tag: str = "[rank {rank}] "
    #: The hosts have an RDMA device, even if /sys does not show one.
    has_fabric: bool = False
    #: Variables that get no default at all.
    omitted: Sequence[str] = ()
