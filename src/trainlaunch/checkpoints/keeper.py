"""Looks after this host's checkpoints from the start of a job to its end.

Most jobs start with empty folders and never restart, and so load nothing else of this package.
"""

from __future__ import annotations

import logging
import os
from functools import partial
from typing import TYPE_CHECKING, Sequence

from trainlaunch.checkpoints import is_in_use, lies_in
from trainlaunch.cluster.link import job_secret
from trainlaunch.cluster.messages import Invitation
from trainlaunch.cluster.rendezvous import require_secret
from trainlaunch.cluster.wire import sign
from trainlaunch.model.environment import Environment

if TYPE_CHECKING:
    from trainlaunch.checkpoints.folder import SharedFolder
    from trainlaunch.checkpoints.transport import SharingServer

log = logging.getLogger("trainlaunch")


class CheckpointKeeper:
    """Readies the checkpoint folder and the model folder for each attempt."""

    def __init__(self, env: Environment, linked: Sequence[str], *, all_wait: bool) -> None:
        """With ``all_wait``, no host of the job starts its script before every host is ready."""
        self._env, self._all_wait = env, all_wait
        self._is_leader = env.current_host == linked[0]
        self._markers = env.conventions.checkpoint_markers
        self._checkpoints, model = map(os.path.realpath, (env.checkpoint_dir, env.model_dir))
        self._paths = {"checkpoints": self._checkpoints, "model": model}
        if lies_in(model, self._checkpoints):
            del self._paths["model"]
        elif lies_in(self._checkpoints, model):
            del self._paths["checkpoints"]
        self._shared: dict[str, SharedFolder] = {}
        self._server: SharingServer | None = None
        self._has_started = False
        if len(linked) > 1 and (
            env.settings.max_restarts or env.network.shares_at_start(env.settings)
        ):
            from trainlaunch.checkpoints.folder import SharedFolder

            self._shared = {n: SharedFolder(p, self._markers) for n, p in self._paths.items()}

    def before_script(self) -> None:
        """Sets half a checkpoint aside, and notes what the script starts with."""
        self._has_started = True
        for label, path in self._paths.items():
            moves = self._set_aside(path) if self._env.settings.check_checkpoints else {}
            if label in self._shared:
                self._shared[label].note_start(moves)

    def invite(self) -> Invitation | None:
        """If this host leads others: opens the port at which they will call."""
        if not (self._shared and self._is_leader):
            return None
        self._hang_up()
        self._server = self._listen()
        return Invitation(self._server.port, os.urandom(16).hex())

    def share(self, invitation: Invitation) -> None:
        """Returns when all the invited hosts have the same folders."""
        from trainlaunch.checkpoints.sharing import Sharing

        env, hosts = self._env, invitation.hosts
        server = self._server = self._server or self._listen()
        # The link is not encrypted, so where the job has a secret, the token alone admits nobody.
        secret = job_secret(env).encode(errors="surrogateescape")
        token = sign(secret, invitation.token.encode()).decode()
        leader = "" if self._is_leader else env.address_of(hosts[0]), invitation.port
        if not self._has_started:
            # What an earlier job has left is not new, so files that seem alike are not read whole.
            for folder in self._shared.values():
                folder.note_start({})
        permit = partial(require_secret, env, "they do not share the folder with its checkpoints")
        # After a failure the port stays open, so that the others' errors do not hide the first.
        Sharing(env.current_host, hosts, leader, server, token, permit).share(self._shared)
        self._hang_up()

    def close(self) -> None:
        """Ends any sharing, and takes the other hosts' files out of the model folder again."""
        self._hang_up()
        for folder in self._shared.values():
            folder.close()
        if "model" in self._shared:
            # A platform that uploads the checkpoints would pass such a deletion on.
            self._shared["model"].withdraw_copies(spared=self._checkpoints)

    def _listen(self) -> SharingServer:
        from trainlaunch.checkpoints.transport import SharingServer

        return SharingServer(
            self._env.network.shared_address, self._env.settings.peer_timeout or 60
        )

    def _hang_up(self) -> None:
        server, self._server = self._server, None
        if server:
            server.close()

    def _set_aside(self, folder: str) -> dict[str, str]:
        if not is_in_use(folder):
            return {}
        from trainlaunch.checkpoints.repair import set_aside_incomplete

        try:
            return set_aside_incomplete(folder, self._markers, may_be_written=not self._all_wait)
        except Exception as error:
            # The script may well not need them.
            log.warning("The checkpoints in %s could not be checked: %s", folder, error)
            return {}
