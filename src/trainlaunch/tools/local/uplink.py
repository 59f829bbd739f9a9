"""Connects hosts in namespaces to the outside network, through slirp4netns."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile

from trainlaunch.model.errors import LaunchError
from trainlaunch.system.programs import find_program

DEVICE = "uplink"
# slirp4netns takes these addresses of its network. The first also stands for this machine.
_NETWORK, GATEWAY, _NAME_SERVER = "10.77.1.0/24", "10.77.1.2", "10.77.1.3"


class Uplink:
    """Makes ``DEVICE`` in the process's network namespace, and serves it until we close or die."""

    def __init__(self, pid: int) -> None:
        program = find_program("slirp4netns", os.environ)
        if not program:
            raise LaunchError(
                "--network needs the program slirp4netns. Install the package of that name, or "
                "use --isolation loopback."
            )
        (ready, ready_end), (exit_end, self._exit) = os.pipe(), os.pipe()
        argv = [program, f"--cidr={_NETWORK}", f"--ready-fd={ready_end}", f"--exit-fd={exit_end}"]
        with tempfile.TemporaryFile() as errors, open(ready, "rb", buffering=0) as readiness:
            self._process = subprocess.Popen(
                [*argv, str(pid), DEVICE],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                pass_fds=(ready_end, exit_end),
                start_new_session=True,
            )
            os.close(ready_end)
            os.close(exit_end)
            if not readiness.read(1):
                self.close()
                errors.seek(0)
                said = " ".join(errors.read().decode(errors="replace").split())
                raise LaunchError(
                    f"--network failed, because slirp4netns did ({said}). It needs to open "
                    "/dev/net/tun. Or use --isolation loopback."
                )

    def close(self) -> None:
        os.close(self._exit)
        self._process.wait()


def resolver_config() -> str:
    """This machine's resolv.conf, but for its name servers, which may be on its own loopback."""
    kept = []
    with contextlib.suppress(OSError), open("/etc/resolv.conf", errors="replace") as file:
        kept = [line.rstrip() for line in file if line.startswith(("search", "domain", "options"))]
    return "\n".join([f"nameserver {_NAME_SERVER}", *kept, ""])
