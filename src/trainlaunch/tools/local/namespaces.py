"""Hosts made of Linux namespaces, on a bridge that no other network can reach into.

One process, the switch, holds the bridge and is PID 1 above all hosts. It ends when its stdin
does, and then the kernel ends every host, however the caller went away.
"""

from __future__ import annotations

import os
import stat
import subprocess
import sys
from typing import Mapping, Sequence

import psutil

from trainlaunch.model.errors import LaunchError
from trainlaunch.platforms.sagemaker.config_files import USUAL_BASE_DIR
from trainlaunch.system.programs import find_program
from trainlaunch.tools.local import uplink
from trainlaunch.tools.local.files import is_inside
from trainlaunch.tools.local.hosts import Hosts, RunningHost, Stream

# Makes the folder $2, which the machine must not get, below the folder $1, which exists.
# That is covered with one in memory that shows the same entries.
_MOUNT_POINT = """
mount_point() {
    cover=$(mktemp -d /run/cover.XXXXXX)
    mount -t tmpfs -o mode=755 tmpfs "$cover"
    for entry in "$1"/* "$1"/.[!.]*; do
        name=$cover/${entry##*/}
        if [ -L "$entry" ]; then cp -P "$entry" "$name"
        elif [ -d "$entry" ]; then mkdir "$name"; mount --rbind "$entry" "$name"
        elif [ -e "$entry" ]; then touch "$name"; mount --bind "$entry" "$name"; fi
    done
    mkdir -p "$cover/$2"
    mount --rbind "$cover" "$1"
}
"""
_SWITCH = """
set -e
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/netns /run/tmp /run/sshd
[ -d /opt/ml ] || mount_point /opt ml
# Each host will need these. A container may hide parts of /proc; an old unshare lacks --map-user.
unshare --pid --fork --mount-proc true
[ "$1" = root ] || unshare --map-user=1 true
echo ready
exec cat
"""

# Arguments: hostname, then triples of mount options, source and target, then --, then a command.
_HOST = """
set -e
hostname "$1"
shift
mount -t sysfs sysfs /sys 2>/dev/null || true
while [ "$1" != -- ]; do mount -o "$1" "$2" "$3"; shift 3; done
shift
mount -t tmpfs tmpfs /dev/shm
cd /
exec "$@"
"""
# On many machines resolv.conf is a link into /run, which the switch has emptied.
_RESOLVER = """
set -e
cat > /run/resolv.conf.hosts
target=$(readlink -m /etc/resolv.conf)
case $target in /run/*) mkdir -p "${target%/*}"; touch "$target";; esac
mount --bind /run/resolv.conf.hosts "$target"
"""
# Leaves room for an interface that programs find first.
_ETH0_INDEX = 100
_YEAR_IN_CENTISECONDS = 365 * 24 * 3600 * 100
_SYSTEM_FOLDERS = ("bin", "dev", "etc", "lib", "proc", "run", "sbin", "sys", "usr")
_DESCRIPTION = "in namespaces, each with its own /opt/ml, hostname and network"


class NamespaceHosts(Hosts):
    """Hosts that each have a network, a hostname and mounts of their own."""

    description = (
        f"{_DESCRIPTION}. Unlike on SageMaker, they reach only each other; if the script downloads "
        "anything, use --network"
    )
    reaches_outside = False

    def __init__(self, directory: str, hosts: Sequence[str]) -> None:
        super().__init__(directory, hosts)
        self.addresses = {name: f"10.77.0.{number}" for number, name in enumerate(hosts, 2)}
        self._started: list[RunningHost] = []
        self._uplink: uplink.Uplink | None = None
        self._root = os.geteuid() == 0
        self._tools = {name: _tool(name) for name in ("ip", "nsenter", "unshare")}
        argv = [self._tools["unshare"], *([] if self._root else ["--user", "--map-root-user"])]
        argv += ["--net", "--mount", "--pid", "--fork", "--kill-child", "sh", "-c"]
        argv += [_MOUNT_POINT + _SWITCH, "switch", "root" if self._root else "user"]
        pipe = subprocess.PIPE
        self._switch = subprocess.Popen(
            argv, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
        assert self._switch.stdout
        if not self._switch.stdout.readline():
            problem = self._switch.communicate()[1].decode(errors="replace").strip()
            raise LaunchError(f"cannot make namespaces here ({' '.join(problem.split())})")
        self._switch_pid = psutil.Process(self._switch.pid).children()[0].pid
        try:
            self._build()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._switch.returncode is None:
            assert self._switch.stdin
            self._switch.stdin.close()
            for host in self._started:
                host.process.wait()
            self._switch.stdin = None
            self._switch.communicate()
            if self._uplink:
                self._uplink.close()

    def connect(self) -> None:
        """Give the hosts a route and a name server for the outside network."""
        self._uplink = uplink.Uplink(self._switch_pid)
        self._ip(
            f"link set {uplink.DEVICE} master switch up",
            # It would answer packets that are meant for a host.
            f"link set {uplink.DEVICE} type bridge_slave flood off",
            f"link set switch type bridge ageing_time {_YEAR_IN_CENTISECONDS}",
        )
        self._shell(_RESOLVER, text=uplink.resolver_config())
        for host in self.addresses:
            self._ip(f"route add default via {uplink.GATEWAY} dev eth0 onlink", host=host)
            self._set_name_services(host, "files dns")
        self.description = f"{_DESCRIPTION}. They reach other networks through slirp4netns"
        self.reaches_outside = True

    def add_mount_point(self, path: str) -> bool:
        existing = path = os.path.realpath(path)
        while not os.path.exists(existing):
            existing = os.path.dirname(existing)
        needed = (self.directory, sys.prefix, sys.base_prefix, USUAL_BASE_DIR)
        hides = any(is_inside(os.path.realpath(folder), path) for folder in needed)
        if hides or not os.path.isdir(existing) or path.split("/")[1] in _SYSTEM_FOLDERS:
            return False
        if os.stat(existing).st_mode & stat.S_ISVTX:
            # Such as /tmp, where an empty folder does no harm and there is too much to cover.
            os.makedirs(path, exist_ok=True)
        elif existing != path:
            script = f'set -e{_MOUNT_POINT}mount_point "$@"'
            self._shell(script, existing, os.path.relpath(path, existing))
        return True

    def hostname(self, host: str) -> str:
        return host

    def set_known_names(self, host: str, names: Sequence[str]) -> None:
        """Write the host's /etc/hosts. A running host sees the change."""
        lines = ["127.0.0.1 localhost", *(f"{self.addresses[name]} {name}" for name in names)]
        with open(self.path(host, ".system", "hosts"), "w") as file:
            file.write("\n".join(lines) + "\n")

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
        """Run ``argv`` as the host's PID 1."""
        mounts = ["bind", self.path(host, ".system", "tmp"), "/run/tmp"]
        for name in ("hosts", "nsswitch.conf"):
            if os.path.exists(f"/etc/{name}"):
                mounts += ["bind", self.path(host, ".system", name), f"/etc/{name}"]
        mounts += ["bind", self.path(host), USUAL_BASE_DIR]
        for target, source in (read_only or {}).items():
            mounts += ["bind,ro", source, target]
        for target, source in (shared or {}).items():
            mounts += ["bind", source, target]
        unshare = self._tools["unshare"]
        # sshd cannot work as the root of a user namespace, so become ourselves again.
        own_ids = [unshare, f"--map-user={os.geteuid()}", f"--map-group={os.getegid()}", "--"]
        command = [*self._enter("--pid"), self._tools["nsenter"], f"--net=/run/netns/{host}"]
        command += [unshare, "--mount", "--uts", "--ipc", "--pid", "--fork", "--mount-proc"]
        command += ["sh", "-c", _HOST, "host", self.hostname(host), *mounts, "--"]
        command += [*([] if self._root else own_ids), *argv]
        env = {**variables, "TMPDIR": "/run/tmp"}
        env.pop("SAGEMAKER_BASE_DIR", None)
        process = subprocess.Popen(
            command,
            env=env,
            stdin=self.stdin,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )
        self._started.append(RunningHost(host, self.path(host), process, wrappers=2))
        return self._started[-1]

    def _build(self) -> None:
        commands = ["link add switch type bridge", "link set switch up"]
        for host in self.addresses:
            port = self._port(host)
            commands += [
                f"netns add {host}",
                f"link add {port} type veth peer name eth0 index {_ETH0_INDEX} netns {host}",
                f"link set {port} master switch up",
            ]
        self._ip(*commands)
        for host, address in self.addresses.items():
            self._ip(
                "link set lo up",
                f"address add {address}/24 dev eth0",
                "link set eth0 up",
                host=host,
            )
            os.makedirs(self.path(host, ".system", "tmp"))
            self.set_known_names(host, list(self.addresses))
            # No name server can be reached, so none should be asked.
            self._set_name_services(host, "files")

    def _set_name_services(self, host: str, services: str) -> None:
        with open(self.path(host, ".system", "nsswitch.conf"), "w") as file:
            file.write(f"hosts: {services}\n")

    def _shell(self, script: str, *arguments: str, text: str = "") -> None:
        """Runs it on the switch, whose mounts every host starts with."""
        argv = [*self._enter(), "sh", "-c", script, "switch", *arguments]
        done = subprocess.run(argv, input=text, capture_output=True, text=True)
        if done.returncode:
            raise LaunchError(f"Cannot set the hosts up: {' '.join(done.stderr.split())}")

    def _port(self, host: str) -> str:
        return "port" + self.addresses[host].rpartition(".")[2]

    def _enter(self, *more: str) -> list[str]:
        user = [] if self._root else ["--user", "--preserve-credentials"]
        return [
            self._tools["nsenter"],
            "--target",
            str(self._switch_pid),
            *user,
            "--mount",
            "--net",
            *more,
        ]

    def _ip(self, *commands: str, host: str | None = None) -> None:
        inside = [self._tools["nsenter"], f"--net=/run/netns/{host}"] if host else []
        argv = [*self._enter(), *inside, self._tools["ip"], "-batch", "-"]
        done = subprocess.run(argv, input="\n".join(commands), capture_output=True, text=True)
        if done.returncode:
            raise LaunchError(f"cannot build a network here ({done.stderr.splitlines()[0]})")


def _tool(name: str) -> str:
    path = find_program(name, os.environ, "/usr/sbin", "/sbin")
    if path is None:
        package = "iproute2" if name == "ip" else "util-linux"
        raise LaunchError(f"cannot make namespaces without {name}, from Linux's {package}")
    return path
