"""Jobs under mpirun: finds out which MPI is installed, and plans its command line."""

from __future__ import annotations

import glob
import os
import re
from typing import Sequence

from trainlaunch.cluster.ssh import missing_for_ssh
from trainlaunch.inject import RANK_PROXY
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.plan import Command, EntryPoint, Plan, Ranks, Ssh
from trainlaunch.model.platform import Option
from trainlaunch.runners import mpi_options, probes, ranks
from trainlaunch.runners.base import DistributedRunner, Facts, Readiness
from trainlaunch.runners.probes import hostname_variables, probe_remote
from trainlaunch.system.packages import missing_program, system_line
from trainlaunch.system.programs import probe

_PACKAGES = "openmpi-bin", "openssh-server"
_NAMES = {"openmpi4": "Open MPI 4", "openmpi5": "Open MPI 5", "mpich": "MPICH"}


class MPIRunner(DistributedRunner):
    """The leader runs mpirun, which reaches the followers through the job's own sshd."""

    name = "mpi"

    def check(self, env: Environment) -> Readiness:
        return check_mpi(env)

    def hands_out_keys(self, env: Environment) -> bool:
        return not probes.is_one_machine(env)

    def processes_here(self, env: Environment) -> int:
        per_host = ranks.processes_per_host(env)
        before = env.distribution_hosts.index(env.current_host) * per_host
        return max(0, min(per_host, self.total_processes(env) - before))

    def probe(self, env: Environment) -> Facts:
        return probe_mpi(env)

    def plan(self, env: Environment, entry: EntryPoint, facts: Facts) -> Plan:
        hosts = env.distribution_hosts
        custom = self._user_options(env)
        user = mpi_options.parse(custom.key, custom.text(), facts.mpi)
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
            proxy = (*proxy, rank_variable, str(ranks.processes_per_host(env)), *hosts)
        engine = None
        if env.is_leader:
            words = mpi_options.merge(self._default_options(env, facts), user, env.variables)
            engine = Command(
                "mpirun",
                [facts.programs["mpirun"], *words, *proxy],
                engine_env,
                entry.directory,
            )
        planned = Ranks(
            command.replace(env=variables, cwd=directory),
            engine,
            engine_env,
            required=not user.places_ranks and self.processes_here(env) > 0,
            rank_variable=rank_variable,
            world_size_variable="PMI_SIZE" if mpich else "OMPI_COMM_WORLD_SIZE",
            tag=env.tuning.mpi_tag,
        )
        remedy = None if facts.hostname_library else _hostname_remedy()
        port = (
            None
            if probes.is_one_machine(env)
            else env.port_on(env.current_host, env.settings.ssh_port)
        )
        ports = {"sshd": port} if port and not env.is_leader else {}
        return Plan(
            ranks=planned,
            ssh=Ssh(facts.private_dir, port, remedy),
            ports=ports,
            slots=ranks.processes_per_host(env),
        )

    def total_processes(self, env: Environment) -> int:
        return env.options.total_processes.integer(all_slots(env), 1)

    def _default_options(self, env: Environment, facts: Facts) -> list[list[str]]:
        hosts, per_host = env.distribution_hosts, ranks.processes_per_host(env)
        # One machine needs no DNS.
        spread = not probes.is_one_machine(env)
        slots = (
            ",".join(f"{name}:{per_host}" for name in hosts)
            if spread
            else f"localhost:{all_slots(env)}"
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
        has_fabric = facts.has_fabric or env.tuning.has_fabric
        parameters = {
            **ranks.interface_defaults(env, facts, "btl_tcp_if_include", "oob_tcp_if_include"),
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
            *(mpi_options.mca(name, value, facts.mpi) for name, value in parameters.items()),
        ]

    def _placement(self, facts: Facts) -> list[list[str]]:
        display = ["--display", "map"] if facts.mpi == "openmpi5" else ["--display-map"]
        return [display, ["--bind-to", "none"], ["--map-by", "slot"]]

    def _user_options(self, env: Environment) -> Option:
        return env.options.mpi_options

    def _rank_defaults(self, env: Environment, facts: Facts) -> dict[str, str]:
        return {**nccl_defaults(env, facts), **env.tuning.mpi}

    def _prefix(self, env: Environment, facts: Facts) -> Sequence[str]:
        return env.tuning.mpi_prefix


def _hostname_remedy() -> str:
    return (
        "Give each container its own hostname, or install trainlaunch with a C compiler present "
        f"({system_line('gcc')}), which builds the library that corrects it."
    )


def nccl_defaults(env: Environment, facts: Facts) -> dict[str, str]:
    return {**ranks.interface_defaults(env, facts, "NCCL_SOCKET_IFNAME"), **env.tuning.fabric}


def all_slots(env: Environment) -> int:
    return ranks.processes_per_host(env) * len(env.distribution_hosts)


def probe_mpi(env: Environment) -> Facts:
    facts = probe_remote(env, "mpirun")
    if "mpirun" not in facts.programs:
        raise missing_program("mpirun", *_PACKAGES)
    mpirun = facts.programs["mpirun"]
    # Open MPI 5 refuses root even this.
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    version = probe([mpirun, "--version"], {**env.variables, **as_root}, env.settings.probe_timeout)
    has_fabric = bool(glob.glob("/sys/class/infiniband/*"))
    return facts.replace(mpi=_dialect(mpirun, version or ""), has_fabric=has_fabric)


def check_mpi(env: Environment) -> Readiness:
    missing = missing_for_ssh(env.variables)
    try:
        facts = probe_mpi(env)
    except LaunchError:
        return Readiness([system_line("openmpi-bin"), *missing])
    remarks = _NAMES[facts.mpi]
    if not facts.hostname_library:
        remarks += "; if hosts share a hostname, install trainlaunch with gcc present"
    return Readiness(missing, remarks)


def _dialect(mpirun: str, version: str) -> str:
    if match := re.search(r"\((?:Open MPI|OpenRTE)\) (\d+)", version):
        return "openmpi5" if int(match[1]) >= 5 else "openmpi4"
    if "HYDRA" in version:
        return "mpich"
    answer = version.strip().splitlines()[0] if version.strip() else "nothing"
    raise LaunchError(
        f"{mpirun} is neither Open MPI nor MPICH: --version gave {answer}. Add this line to the "
        f"Dockerfile: {system_line(*_PACKAGES)}"
    )
