"""MPIRunner, and the variants for AWS's distributed training libraries."""

from __future__ import annotations

import os
from typing import Sequence

from trainlaunch.inject import RANK_PROXY
from trainlaunch.model.entry_point import EntryPoint
from trainlaunch.model.environment import Environment
from trainlaunch.model.hyperparameters import unwrap
from trainlaunch.model.plan import Command, Plan, Ranks, Ssh
from trainlaunch.runners import probes
from trainlaunch.runners.base import DistributedRunner, Facts, Readiness
from trainlaunch.runners.mpi import options
from trainlaunch.runners.mpi.installation import check_mpi, probe_mpi
from trainlaunch.runners.remote import hostname_variables
from trainlaunch.system.programs import find_program

# The form that metric regexes written for AWS's containers expect.
_TAG = "[1,mpirank:{rank},{host}]<{stream}>:"
_DATA_PARALLEL_PORT = 7592
_NO_LIBRARY = (
    "Give each container its own hostname, or install trainlaunch with a C compiler present "
    "(RUN apt-get install -y gcc), which builds the library that corrects it."
)


class MPIRunner(DistributedRunner):
    """The leader runs mpirun, which reaches the followers through the job's own sshd."""

    name = "mpi"
    _custom_options = "mpi_options"

    def check(self, env: Environment) -> Readiness:
        return check_mpi(env)

    def processes_here(self, env: Environment) -> int:
        per_host = probes.processes_per_host(env)
        before = env.distribution_hosts.index(env.current_host) * per_host
        return max(0, min(per_host, self.total_processes(env) - before))

    def probe(self, env: Environment) -> Facts:
        return probe_mpi(env)

    def plan(self, env: Environment, entry: EntryPoint, facts: Facts) -> Plan:
        hosts = env.distribution_hosts
        custom = env.option(self._custom_options)
        user = options.parse(custom.key, custom.text(), facts.mpi)
        hosts_share_a_machine = len(hosts) > 1 and probes.is_one_machine(env)
        if hosts_share_a_machine:
            # MPI must see the one machine that there is.
            facts = facts.replace(misnamed=False)
        command = entry.command(self._rank_defaults(env, facts), prefix=self._prefix(env, facts))
        variables = {**command.env, **user.expanded({**env.variables, **command.env})}
        variables.update(hostname_variables(env, facts, variables.get("LD_PRELOAD")))
        directory = os.path.join(entry.directory, user.directory) if user.directory else command.cwd
        # Session files land in the job's own folder, which is removed however mpirun ends.
        engine_env = {**hostname_variables(env, facts), "TMPDIR": facts.private_dir}
        mpich = facts.mpi == "mpich"
        rank_variable = "PMI_RANK" if mpich else "OMPI_COMM_WORLD_RANK"
        proxy: Sequence[str] = RANK_PROXY
        if hosts_share_a_machine:
            proxy = (*proxy, rank_variable, str(probes.processes_per_host(env)), *hosts)
        engine = None
        if env.is_leader:
            words = options.merge(self._default_options(env, facts), user, env.variables)
            engine = Command(
                "mpirun",
                [facts.programs["mpirun"], *words, *proxy],
                engine_env,
                entry.directory,
            )
        ranks = Ranks(
            command.replace(env=variables, cwd=directory),
            engine,
            engine_env,
            required=not user.places_ranks and self.processes_here(env) > 0,
            rank_variable=rank_variable,
            world_size_variable="PMI_SIZE" if mpich else "OMPI_COMM_WORLD_SIZE",
            tag=_TAG,
        )
        remedy = None if facts.hostname_library else _NO_LIBRARY
        port = None if probes.is_one_machine(env) else env.settings.ssh_port
        ports = {"sshd": port} if port and not env.is_leader else {}
        return Plan(
            ranks=ranks,
            ssh=Ssh(facts.private_dir, port, remedy),
            ports=ports,
            slots=probes.processes_per_host(env),
        )

    def total_processes(self, env: Environment) -> int:
        return env.option("total_processes").integer(_slots(env), 1)

    def _default_options(self, env: Environment, facts: Facts) -> list[list[str]]:
        hosts, per_host = env.distribution_hosts, probes.processes_per_host(env)
        # One machine needs no DNS.
        spread = not probes.is_one_machine(env)
        slots = (
            ",".join(f"{name}:{per_host}" for name in hosts)
            if spread
            else f"localhost:{_slots(env)}"
        )
        total, ssh = str(self.total_processes(env)), os.path.join(facts.private_dir, "ssh")
        if facts.mpi == "mpich":
            words = [["-hosts", slots], ["-n", total], ["-genvnone"]]
            if not spread:
                return [*words, ["-launcher", "fork"], ["-localhost", "localhost"]]
            way_back = (
                ["-iface", env.network_interface]
                if facts.has_interface
                else ["-localhost", env.leader]
            )
            return [*words, ["-launcher", "ssh"], ["-launcher-exec", ssh], way_back]
        has_fabric = facts.has_fabric or probes.instance_type(env) in probes.EFA_INSTANCES
        parameters = {
            **probes.interface_defaults(env, facts, "btl_tcp_if_include", "oob_tcp_if_include"),
            "plm_rsh_no_tree_spawn": "1",
            "pml": "ob1",
            # Looking for a fabric that is not there takes libfabric over a second.
            "btl": "^openib" if has_fabric else "^openib,ofi",
            "orte_abort_on_non_zero_status": "1",
            "btl_vader_single_copy_mechanism": "none",
            # The job's names may have domains. The machine's own has one that must be cut off.
            "orte_keep_fqdn_hostnames": "1" if any("." in name for name in hosts) else "0",
        }
        if facts.mpi == "openmpi5" and spread and facts.misnamed and not facts.hostname_library:
            # Only by its address can it tell that the leader's name means this machine.
            parameters["prte_do_not_resolve"] = "0"
        if env.network_interface in ("lo", "lo0"):
            # Open MPI 5 refuses that interface here.
            parameters.pop("oob_tcp_if_include", None)
        if spread:
            # The daemons check that the agent's first word exists on their own hosts too.
            parameters["plm_rsh_agent"] = f"/bin/sh {ssh}"
            # mpirun would wait for ever for a detached daemon that died before calling back.
            parameters["orte_leave_session_attached"] = "1"
            # With sessions attached, its limit of 128 logins would never free a place.
            parameters["plm_rsh_num_concurrent"] = str(len(hosts))
        return [
            ["--host", slots],
            ["-np", total],
            ["--allow-run-as-root"],
            *self._placement(facts),
            *(options.mca(name, value, facts.mpi) for name, value in parameters.items()),
        ]

    def _placement(self, facts: Facts) -> list[list[str]]:
        display = ["--display", "map"] if facts.mpi == "openmpi5" else ["--display-map"]
        return [display, ["--bind-to", "none"], ["--map-by", "slot"]]

    def _rank_defaults(self, env: Environment, facts: Facts) -> dict[str, str]:
        defaults = {**_nccl_defaults(env, facts), "NCCL_MIN_NRINGS": "4"}
        torch = env.variables.get("SM_DLC_TORCH_VERSION") or facts.packages.get("torch")
        if torch and _model_parallel(env) is not None:
            defaults["NCCL_PROTO"] = "simple"
            if not torch.startswith(("0.", "1.")):
                defaults["NCCL_ALGO"] = "ring"
        return defaults

    def _prefix(self, env: Environment, facts: Facts) -> Sequence[str]:
        parameters = _model_parallel(env)
        if parameters is None or parameters.get("ddp_dist_backend", "auto") != "auto":
            return ()
        tool = facts.programs.get("smddpmprun")
        return (tool, "-i", probes.instance_type(env), "--allow-bypass") if tool else ()


class DataParallelRunner(MPIRunner):
    """For AWS's data parallel library."""

    name = "smdataparallel"
    ports = (_DATA_PARALLEL_PORT,)
    _custom_options = "dataparallel_options"

    def check(self, env: Environment) -> Readiness:
        has_tool = find_program("smddprun", env.variables)
        remarks = "" if has_tool else "as plain MPI: AWS's smddprun is absent"
        return Readiness(check_mpi(env).missing, remarks)

    def total_processes(self, env: Environment) -> int:
        return _slots(env)

    def _placement(self, facts: Facts) -> list[list[str]]:
        return [["--oversubscribe"]]

    def _rank_defaults(self, env: Environment, facts: Facts) -> dict[str, str]:
        defaults = {**_nccl_defaults(env, facts), "FI_PROVIDER": "efa", "RDMAV_FORK_SAFE": "1"}
        if len(env.distribution_hosts) == 1:
            return {**defaults, "SMDATAPARALLEL_USE_SINGLENODE": "1"}
        return {
            **defaults,
            "SMDATAPARALLEL_USE_HOMOGENEOUS": "1",
            "SMDATAPARALLEL_SERVER_ADDR": env.address_of(env.leader),
            "SMDATAPARALLEL_SERVER_PORT": str(env.port_on(env.leader, _DATA_PARALLEL_PORT)),
            "SAGEMAKER_INSTANCE_TYPE": probes.instance_type(env),
        }

    def _prefix(self, env: Environment, facts: Facts) -> Sequence[str]:
        return [facts.programs["smddprun"]] if "smddprun" in facts.programs else ()


class PyTorchDDPRunner(DataParallelRunner):
    name = "pytorch_ddp"

    def check(self, env: Environment) -> Readiness:
        found = super().check(env)
        return found.replace(missing=[*found.missing, *probes.missing_package("torch")])


def _slots(env: Environment) -> int:
    return probes.processes_per_host(env) * len(env.distribution_hosts)


def _nccl_defaults(env: Environment, facts: Facts) -> dict[str, str]:
    return {
        **probes.interface_defaults(env, facts, "NCCL_SOCKET_IFNAME"),
        **probes.efa_defaults(env),
        "NCCL_DEBUG": "INFO",
        **probes.host_identity(env),
    }


def _model_parallel(env: Environment) -> dict[str, object] | None:
    parameters = unwrap(
        env.raw_hyperparameters.get("mp_parameters") or env.variables.get("SM_HP_MP_PARAMETERS")
    )
    return parameters if isinstance(parameters, dict) and parameters else None
