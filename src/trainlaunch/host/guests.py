"""Ranks that the script's own launcher has started, under the distribution ``leader``.

They are not our children. A stop must reach them directly, because mpirun would give them a
second, and their launcher must not hear of it until they have saved on every host.
"""

from __future__ import annotations

import contextlib
import re
import signal
import threading
from typing import Callable, Iterable

import psutil

from trainlaunch.cluster.messages import Done, Failed, Message, Saved, Suspect
from trainlaunch.diagnosis.reasons import Evidence, Raised, explain
from trainlaunch.host.child import Child
from trainlaunch.model.environment import Environment
from trainlaunch.model.outcome import Failure
from trainlaunch.standalone import RANK_VARIABLES, SESSION_VARIABLE
from trainlaunch.system import processes

_GO_BETWEENS = ("bash", "dash", "sh", "zsh", "hydra_pmi_proxy", "orted", "prted", "ssh")


class Guests:
    def __init__(
        self,
        env: Environment,
        job: str,
        mask: Callable[[str], str],
        send: Callable[[Message], None],
    ) -> None:
        self._env, self._job, self._mask, self._send = env, job, mask, send
        self._suspected: set[str] = set()
        self._saved = threading.Event()

    def raised(self, rank: str, raised: Raised) -> Failure:
        """Whether that ends the job is for the script to judge."""
        env, number = self._env, int(rank) if rank.isdecimal() else None
        evidence = Evidence(
            "a rank", raised.status, number, directory=env.code_dir, raised=raised, has_peers=True
        )
        failure = explain(env.current_host, evidence, self._mask, env.devices.gpus)
        self._suspected.add(rank)
        self._send(Suspect(failure))
        return failure

    def started(self, rank: str) -> None:
        """If that rank has raised before, the script has dealt with it and is trying again."""
        if rank in self._suspected:
            self._suspected.clear()
            self._send(Suspect(None))

    def stop(self, number: int, known_ranks: Iterable[int]) -> None:
        """One with no handler is left alone: its death would make the launcher kill the others."""
        savers = [guest for guest in self._find(known_ranks) if _handles(guest.pid, number)]
        processes.send_signal(savers, number)
        threading.Thread(target=self._await, args=(savers,), daemon=True).start()

    def may_hear(self, script: Child, number: int) -> bool:
        """A Python with a handler wants the stop at once, and does not pass it on by accident."""
        return not script.command.signal_group and _handles(script.process.pid, number)

    def when_saved(self, done: Done) -> None:
        def send() -> None:
            self._saved.wait()
            self._send(done)

        threading.Thread(target=send, daemon=True).start()

    def _find(self, known_ranks: Iterable[int]) -> list[psutil.Process]:
        """The ranks on this host, or if there are none, whatever runs over SSH."""
        ranks, sessions = {}, {}
        for process in processes.marked(self._job):
            with contextlib.suppress(psutil.Error):
                if process.name() not in _GO_BETWEENS and not processes.is_filter(process):
                    names = process.environ().keys()
                    if names & RANK_VARIABLES:
                        ranks[process] = process.parent()
                    elif SESSION_VARIABLE in names:
                        sessions[process] = process.parent()
        # A process that sets its title has overwritten its variables.
        for pid in known_ranks:
            with contextlib.suppress(psutil.Error):
                ranks[psutil.Process(pid)] = psutil.Process(pid).parent()
        parents = ranks or sessions
        # Only the outermost: their data loaders must survive until they have saved.
        return [process for process in parents if parents[process] not in parents]

    def _await(self, savers: list[psutil.Process]) -> None:
        grace = self._env.settings.stop_grace
        processes.wait_until_gone(savers, grace)
        if overdue := list(filter(processes.is_alive, savers)):
            processes.send_signal(overdue, signal.SIGKILL)
            summary = f"a rank was killed {grace:g} s after the stop (stop_grace)"
            self._send(Failed(Failure(self._env.current_host, summary, exit_code=137)))
        self._send(Saved(len(savers)))
        self._saved.set()


def _handles(pid: int, number: int) -> bool:
    """True where that cannot be told."""
    try:
        with open(f"/proc/{pid}/status") as file:
            caught = re.search(r"SigCgt:\s*(\w+)", file.read())
    except OSError:
        return True
    return not caught or bool(int(caught[1], 16) >> (number - 1) & 1)
