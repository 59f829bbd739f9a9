"""The job's own keys, sshd and ssh. Nothing in /etc or ~/.ssh is read or written."""

from __future__ import annotations

import contextlib
import json
import os
import pwd
import re
import shlex
import sys
from typing import TYPE_CHECKING, Mapping, Sequence

from trainlaunch.cluster.names import addresses_of
from trainlaunch.diagnosis.masking import holds_secret
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import TEMPORARY_REMEDY, LaunchError, using
from trainlaunch.model.plan import Command, Ssh
from trainlaunch.system.packages import missing_program, system_line
from trainlaunch.system.programs import find_program

if TYPE_CHECKING:
    from trainlaunch.cluster.messages import Member

# The post-quantum default of OpenSSH 9 costs a tenth of a second for each login.
_KEY_EXCHANGE = "ecdh-sha2-nistp256"
_OWN_ADDRESS = "127.0.0.1"
_SFTP_FOLDERS = "/usr/lib/openssh", "/usr/libexec/openssh", "/usr/libexec", "/usr/lib/ssh"
_SSHD_FOLDERS = "/usr/sbin", "/usr/local/sbin", "/sbin"

_START = (
    'set -- "${SSH_ORIGINAL_COMMAND:-exec /bin/sh}"',
    "unset SSH_CLIENT SSH_CONNECTION SSH_ORIGINAL_COMMAND HOME USER LOGNAME MAIL SHELL",
)
# bash, which may be /bin/sh, refuses to set these.
_READ_ONLY = ("BASHOPTS", "EUID", "PPID", "SHELLOPTS", "UID")


class JobSsh:
    """One host's SSH files. It has one key: the leader's logs in, a follower's is its sshd's."""

    def __init__(self, ssh: Ssh, env: Environment) -> None:
        self._ssh = ssh
        self._network, self._variables = env.network, env.variables
        self._conventions = env.conventions
        self._user = _current_user()
        self._shell = self._user.pw_shell or "/bin/sh"
        self._key = self._path("key")

    def key_command(self) -> Command:
        keygen = self._find("ssh-keygen", "openssh-client")
        # Without a comment, half of all keys need no padding, and paramiko cannot read those.
        argv = [keygen, "-q", "-t", "ecdsa", "-b", "256", "-N", "", "-C", "job", "-f", self._key]
        return Command("making the job's SSH key", argv, cwd="/")

    def public_key(self) -> str:
        with open(self._key + ".pub") as file:
            return " ".join(file.read().split()[:2])

    def server_command(self) -> Command:
        sshd = self._find("sshd", "openssh-server", *_SSHD_FOLDERS)
        if not _is_login_shell(self._shell):
            raise LaunchError(
                f"sshd on port {self._ssh.port} would refuse the login: the shell of "
                f"{self._user.pw_name} is {self._shell}. Add this line to the Dockerfile: "
                f"RUN usermod --shell /bin/sh {self._user.pw_name}"
            )
        return Command(
            f"sshd on port {self._ssh.port}",
            (sshd, "-D", "-e", "-f", self._path("sshd_config")),
            cwd="/",
            ready_text="Server listening",
            quiet=True,
            hosts_ranks=bool(self._ssh.session),
        )

    def authorize(self, leader_key: str) -> None:
        # With SHLVL set, bash does not take itself for a remote shell and run ~/.bashrc.
        self._write("authorized_keys", f'restrict,pty,environment="SHLVL=2" {leader_key}')

    def write_server(self, login_variables: Mapping[str, str]) -> None:
        if os.geteuid() == 0:
            # As root, sshd insists on this empty folder. If it is missing, sshd says so.
            with contextlib.suppress(OSError):
                os.makedirs("/run/sshd", 0o755, exist_ok=True)
        sftp = find_program("sftp-server", self._variables, *_SFTP_FOLDERS)
        self._write(
            "sshd_config",
            f"Port {self._ssh.port}",
            "AddressFamily inet",
            *([f"ListenAddress {listen}"] if (listen := self._network.shared_address) else []),
            f"HostKey {self._key}",
            *([f"Subsystem sftp {sftp}"] if sftp and self._ssh.session else []),
            f"AuthorizedKeysFile {self._path('authorized_keys')}",
            f"ForceCommand exec /bin/sh {self._write_session(login_variables)}",
            f"KexAlgorithms {_KEY_EXCHANGE}",
            "AuthenticationMethods publickey",
            "PasswordAuthentication no",
            "ChallengeResponseAuthentication no",
            "PermitRootLogin prohibit-password",
            "PermitUserEnvironment yes",
            "PermitUserRC no",
            "PidFile none",
            # Our folder is private, but sshd distrusts anything below /tmp.
            "StrictModes no",
            "UseDNS no",
            # Idle strangers must not crowd the leader out.
            "MaxStartups 1000",
            "LoginGraceTime 60",
            # The link judges whether a host is lost.
            "TCPKeepAlive no",
            *(["UsePAM yes"] if _is_locked(self._user.pw_name) else []),
        )

    def write_client(self, members: Sequence[Member], connect_timeout: float) -> None:
        """Makes the program ``ssh`` that mpirun or the script calls."""
        if self._ssh.hostname_remedy and (clash := _hostname_clash(members)):
            raise LaunchError(f"{clash}, so MPI would confuse them. {self._ssh.hostname_remedy}")
        known = self._write("known_hosts", *(f"{m.host} {m.ready.host_key}" for m in members))
        targets, entries = {}, []
        for member in members:
            host, port = member.host, member.ready.ssh_port
            # The addresses come from the link, so a lagging DNS cannot fail the login.
            address = member.address or _OWN_ADDRESS
            # Launchers also log in by address.
            aliases = member.address or f"localhost {_OWN_ADDRESS}"
            if self._ssh.session and not member.address:
                aliases = " ".join([aliases, *addresses_of(self._network.address_of(host))])
            targets[host] = address, port, member.ready.host_key
            entries += [f"Host {host} {aliases}", f"HostName {address}", f"Port {port}"]
            entries.append(f"HostKeyAlias {host}")
        config = self._write(
            "ssh_config",
            *entries,
            "Host *",
            f"IdentityFile {self._key}",
            f"UserKnownHostsFile {known}",
            "GlobalKnownHostsFile /dev/null",
            f"KexAlgorithms {_KEY_EXCHANGE}",
            f"ConnectTimeout {int(connect_timeout) + 1}",
            "StrictHostKeyChecking yes",
            "CheckHostIP no",
            "IdentitiesOnly yes",
            "BatchMode yes",
            "TCPKeepAlive no",
            "LogLevel ERROR",
        )
        ssh = shlex.join([self._find("ssh", "openssh-client"), "-F", config])
        if self._ssh.session:
            os.mkdir(self._path("bin"))
            self._write("bin/ssh", "#!/bin/sh", f'exec {ssh} "$@"')
            if scp := find_program("scp", self._variables):
                self._write("bin/scp", "#!/bin/sh", f'exec {shlex.join([scp, "-F", config])} "$@"')
            self._write("hostfile", *self._ssh.hostfile.splitlines())
            return
        self._write("targets.json", json.dumps(targets))
        check = [sys.executable, "-m", "trainlaunch.cluster.login_check", self._ssh.directory]
        check.append(self._conventions.open_firewall)
        self._write(
            "ssh",
            "#!/bin/sh",
            # All that a daemon prints there is its own copy of mpirun's map.
            f'{ssh} "$@" > /dev/null && exit',
            "status=$?",
            f'cd / && {shlex.join(check)} $status "$@"',
            "exit $status",
        )

    def _write_session(self, variables: Mapping[str, str]) -> str:
        if script := self._ssh.session:
            lines = _session_for_the_script(variables, script.cwd or "/", self._shell)
        else:
            lines = _session_for_daemons(variables, self._conventions.job_prefix)
        return self._write("session", *lines)

    def _path(self, name: str) -> str:
        return os.path.join(self._ssh.directory, name)

    def _write(self, name: str, *lines: str) -> str:
        path = self._path(name)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with using(path, TEMPORARY_REMEDY), open(os.open(path, flags, 0o700), "wb") as file:
            file.write(os.fsencode("".join(f"{line}\n" for line in lines)))
        return path

    def _find(self, program: str, package: str, *also: str) -> str:
        path = find_program(program, self._variables, *also)
        if path is None:
            raise missing_program(program, package)
        return path


def missing_for_ssh(variables: Mapping[str, str]) -> list[str]:
    """The Dockerfile lines without which SSH between hosts cannot work."""
    found = (
        find_program(name, variables, *_SSHD_FOLDERS) for name in ("ssh", "ssh-keygen", "sshd")
    )
    lines = [] if all(found) else [system_line("openssh-server")]
    try:
        user = _current_user()
    except LaunchError:
        return [*lines, f"RUN useradd --uid {os.geteuid()} trainer"]
    usable = _is_login_shell(user.pw_shell or "/bin/sh")
    return lines if usable else [*lines, f"RUN usermod --shell /bin/sh {user.pw_name}"]


def _is_login_shell(shell: str) -> bool:
    return os.path.basename(shell) not in ("nologin", "false") and os.path.exists(shell)


def _current_user() -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(os.geteuid())
    except KeyError:
        raise LaunchError(
            f"SSH needs a name for user {os.geteuid()}. Add this line to the Dockerfile: "
            f"RUN useradd --uid {os.geteuid()} trainer"
        ) from None


def _is_locked(user: str) -> bool:
    """Whether the user's password is locked.

    Without PAM, sshd refuses even keys for an account whose password is locked.
    """
    try:
        with open("/etc/shadow", errors="replace") as file:
            return any(line.startswith(f"{user}:!") for line in file)
    except OSError:
        return False


def _hostname_clash(members: Sequence[Member]) -> str | None:
    owners = {member.host: member.host for member in members}
    for member in members:
        host = member.host
        # Open MPI compares names without their domains.
        hostname = member.ready.hostname.partition(".")[0]
        other = owners.setdefault(hostname, host)
        if other != host:
            return f"{other} and {host} both go by the hostname {hostname}"
    return None


def _session_for_daemons(variables: Mapping[str, str], job_prefix: str) -> list[str]:
    """The script that sshd runs for mpirun. It has no secrets: ranks get those from us."""
    needed = {
        name: value
        for name, value in variables.items()
        if not (name.startswith(job_prefix) or holds_secret(name, value))
    }
    return [*_START, *_exports(needed), 'exec /bin/sh -c "$1"']


def _session_for_the_script(variables: Mapping[str, str], directory: str, shell: str) -> list[str]:
    """The script that sshd runs for the user's own login, with the variables that sshd drops."""
    run = f'cd {shlex.quote(directory)} && exec {shlex.quote(shell)} -c "$1"'
    return [*_START, *_exports(variables), run]


def _exports(variables: Mapping[str, str]) -> list[str]:
    return [
        f"export {name}={shlex.quote(value)}"
        for name, value in variables.items()
        if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and name not in _READ_ONLY
    ]
