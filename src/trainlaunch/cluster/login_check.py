"""Says why an SSH login failed. It runs only after one has, so a healthy job never pays for it.

Usage: login_check DIRECTORY FIREWALL_REMEDY STATUS SSH_ARGUMENT...
"""

from __future__ import annotations

import json
import logging
import os
import pwd
import socket
import sys

from trainlaunch.inject import JOB_VARIABLE
from trainlaunch.inject.control import LoginFailed, tell
from trainlaunch.model.errors import setting_key

_SSH_ITSELF_FAILED = "255"
_SECONDS = 2


def why_login_fails(
    address: str, port: int, host_key: str, key_file: str, remedy: str
) -> str | None:
    try:
        connection = socket.create_connection((address, port), _SECONDS)
    except OSError as error:
        return f"{error.strerror or error}. Check that {remedy}"
    import paramiko

    logging.getLogger("paramiko").setLevel(logging.CRITICAL)
    with paramiko.Transport(connection) as transport:
        transport.banner_timeout = transport.auth_timeout = _SECONDS
        try:
            transport.start_client(timeout=_SECONDS)
            if transport.get_remote_server_key().get_base64() != host_key.split()[1]:
                return f"another sshd answers there. Set {setting_key('ssh_port')} to a free port"
            key = paramiko.ECDSAKey.from_private_key_file(key_file)
            transport.auth_publickey(_user(), key)
        except paramiko.AuthenticationException:
            return f"sshd refused the job's key for the user {_user()}. Log level 10 shows its log"
        except (paramiko.SSHException, OSError, EOFError) as error:
            return f"the handshake failed: {error!r}"
    return None


def _user() -> str:
    return pwd.getpwuid(os.geteuid()).pw_name


def main(directory: str, remedy: str, status: str, *arguments: str) -> None:
    with open(os.path.join(directory, "targets.json")) as file:
        targets = json.load(file)
    host = next(argument for argument in arguments if argument in targets)
    address, port, host_key = targets[host]
    cause = None
    if status == _SSH_ITSELF_FAILED:
        cause = why_login_fails(address, port, host_key, os.path.join(directory, "key"), remedy)
    if cause:
        summary = f"cannot log in by SSH on port {port}: {cause}"
    else:
        summary = f"MPI's daemon, started by SSH on port {port}, ended with status {status}"
    # Report in either case: MPICH would wait for the missing host for ever.
    tell(os.environ[JOB_VARIABLE], LoginFailed(host, summary, is_explained=bool(cause)))


if __name__ == "__main__":
    main(*sys.argv[1:])
