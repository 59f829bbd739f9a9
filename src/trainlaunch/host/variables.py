"""The variables of one attempt's children."""

from __future__ import annotations

import json
import logging
import os
import shutil
from typing import Mapping, Sequence

from trainlaunch import inject
from trainlaunch.inject import JOB_VARIABLE, procfs
from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import TEMPORARY_REMEDY, using
from trainlaunch.model.hyperparameters import LONGEST_STRING, size_of
from trainlaunch.model.plan import Command, Plan, Ranks

log = logging.getLogger("trainlaunch")

# For what engines and shells add on the way, and what the script passes to its own children.
_MARGIN = 256 * 1024
# Set on the way by shells, and by mpirun, which puts its own prefix ahead of the user's Python.
_NOT_FOR_RANKS: tuple[str, ...] = ("PATH", "PWD", "OLDPWD", "SHLVL", "_", "LC_CTYPE")
# Where hosts share a machine, the proxy has the leader's.
_NOT_FOR_RANKS += (JOB_VARIABLE, inject.AUTOSAVE_VARIABLE, "VIRTUAL_ENV")


class Variables:
    """What every child of one attempt inherits, and what each gets besides."""

    def __init__(self, env: Environment, name: str | None, restarts: int = 0) -> None:
        """``name`` is the attempt's, alike on all tied hosts. A lone host gets a random one."""
        self.restarts = restart_count(env, restarts)
        #: The control socket's. It also marks the attempt's processes.
        self.address = f"trainlaunch-{name or os.urandom(12).hex()}"
        if shared := env.network.shared_dir:
            # A path, because macOS has no abstract sockets.
            self.address = os.path.join(shared, f"{self.address}@{env.current_host}")
        #: What every child gets.
        self.inherited = {"PYTHONUNBUFFERED": "1", **_unwatched(env.variables)}
        self.inherited[JOB_VARIABLE] = self.address
        self.inherited[env.conventions.restart_variable] = str(self.restarts)
        if env.settings.rank_tags or env.settings.log_ranks:
            self.inherited[inject.TAG_VARIABLE] = "-"
        if env.settings.autosave:
            # A training module's launches belong to the attempt of the job around them.
            self.inherited.setdefault(inject.AUTOSAVE_VARIABLE, _for_autosave(env))
        self._host, self._watches = env.current_host, env.settings.watch
        self._conventions = env.conventions
        self._overflow = _Overflow(env.conventions.job_prefix)

    def for_command(self, command: Command, child: int, *, watched: bool) -> dict[str, str]:
        variables = _unwatched({**self.inherited, **command.env})
        variables[inject.CHILD_VARIABLE] = f"{child}@{self._host}"
        if inject.TAG_VARIABLE in variables and command.rank is not None:
            variables[inject.TAG_VARIABLE] = str(command.rank)
        return self._overflow.fit(self._watched(variables) if watched else variables, command.argv)

    def for_login(self, plan: Plan) -> dict[str, str]:
        """The variables for the script's own logins, or else for an engine's daemons."""
        if plan.ssh and (session := plan.ssh.session):
            variables = {**self.inherited, **session.env, inject.SESSION_VARIABLE: "1"}
            if hostname := variables.get("TRAINLAUNCH_HOSTNAME"):
                variables["TRAINLAUNCH_LOGIN_HOSTNAME"] = hostname
            return self._overflow.fit(self._watched(_unwatched(variables)), session.argv)
        return {**self.inherited, **(plan.ranks.engine_env if plan.ranks else {})}

    def rank_command(
        self,
        ranks: Ranks,
        proxy_env: Mapping[str, str],
        descriptors: Sequence[int],
    ) -> Command:
        """The planned command, plus whatever the engine has set for this rank's proxy."""
        engine_had = {**self.inherited, **ranks.engine_env}
        from_engine = {
            name: value
            for name, value in proxy_env.items()
            if engine_had.get(name) != value
            and name not in (*_NOT_FOR_RANKS, *self._conventions.host_variables)
            and not (name.startswith(self._conventions.job_prefix) and name in ranks.command.env)
        }
        own_libraries = {**self.inherited, **ranks.command.env}.get("LD_LIBRARY_PATH")
        if own_libraries and "LD_LIBRARY_PATH" in from_engine:
            # mpirun adds its prefix, which ranks may need, but not ahead of the user's libraries.
            folders = f"{own_libraries}:{from_engine['LD_LIBRARY_PATH']}".split(":")
            from_engine["LD_LIBRARY_PATH"] = ":".join(dict.fromkeys(folders))
        for alias, name in ranks.aliases.items():
            if name in proxy_env:
                from_engine[alias] = proxy_env[name]
        if descriptors:
            from_engine["PMI_FD"] = str(descriptors[0])
        return ranks.command.replace(env={**ranks.command.env, **from_engine})

    def close(self) -> None:
        self._overflow.close()

    def _watched(self, variables: dict[str, str]) -> dict[str, str]:
        if not self._watches:
            return variables
        # Last on the path, so that a Python which has no .pth file of ours finds the watcher too.
        paths = filter(None, (variables.get("PYTHONPATH"), inject.SITE_DIRECTORY))
        launch = (f"{n}={variables.get(n, '').replace(' ', '')}" for n in inject.LAUNCH_VARIABLES)
        return {
            **variables,
            "PYTHONPATH": os.pathsep.join(paths),
            inject.WATCH_VARIABLE: inject.SITE_DIRECTORY,
            inject.LAUNCHER_VARIABLE: f"{os.getpid()} {procfs.sandbox()}",
            inject.ABOVE_VARIABLE: " ".join(["-", *launch]),
        }


def restart_count(env: Environment, own: int) -> int:
    """Adds to a job's own restarts those of the job whose process has made it, if one has."""
    around = env.variables.get(env.conventions.restart_variable, "")
    return own + (int(around) if around.isdecimal() and JOB_VARIABLE in env.variables else 0)


def _for_autosave(env: Environment) -> str:
    return json.dumps(
        {
            "checkpoint_dir": env.checkpoint_dir,
            "model_dir": env.model_dir,
            "markers": env.conventions.checkpoint_markers,
            "host": env.hosts.index(env.current_host),
            "attempt": os.urandom(8).hex(),
        }
    )


def _unwatched(variables: Mapping[str, str]) -> dict[str, str]:
    """Takes out our own variables, which a process of a job has inherited."""
    ours = (
        inject.WATCH_VARIABLE,
        inject.CHILD_VARIABLE,
        inject.ABOVE_VARIABLE,
        inject.LAUNCHER_VARIABLE,
        inject.MODULE_VARIABLE,
    )
    kept = {name: value for name, value in variables.items() if name not in ours}
    paths = kept.get("PYTHONPATH", "").split(os.pathsep)
    if inject.SITE_DIRECTORY in paths:
        kept["PYTHONPATH"] = os.pathsep.join(p for p in paths if p != inject.SITE_DIRECTORY)
    return kept


class _Overflow:
    """Fits variables into what the system can pass. Those that do not fit become files."""

    def __init__(self, job_prefix: str) -> None:
        self._job_prefix = job_prefix
        self._directory: str | None = None
        self._files: dict[tuple[str, str], str] = {}
        self._refused: set[str] = set()

    def fit(self, variables: Mapping[str, str], argv: Sequence[str] = ()) -> dict[str, str]:
        """A variable NAME that is left out is replaced by NAME_FILE."""
        for name in {name for name in variables if "=" in name} - self._refused:
            self._refused.add(name)
            log.warning("%s is not exported, because its name holds =", name)
        kept = {name: value for name, value in variables.items() if "=" not in name}
        sizes = {name: size_of(f"{name}={value}") for name, value in kept.items()}
        excess = sum(sizes.values()) + sum(map(size_of, argv)) + _MARGIN - os.sysconf("SC_ARG_MAX")
        moved = []
        for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if sizes[name] >= LONGEST_STRING or (excess > 0 and name.startswith(self._job_prefix)):
                excess -= sizes[name] - 200
                key = name, kept.pop(name)
                if key not in self._files:
                    self._files[key] = self._write(key[1])
                    moved.append(name)
                # That name may be another hyperparameter's. This one is in the list of all too.
                kept.setdefault(f"{name}_FILE", self._files[key])
        if moved:
            log.warning(
                "Too large for a variable, so in the file that NAME_FILE names instead: %s%s",
                ", ".join(moved[:8]),
                f" and {len(moved) - 8} more" if len(moved) > 8 else "",
            )
        return kept

    def close(self) -> None:
        if self._directory:
            shutil.rmtree(self._directory, ignore_errors=True)

    def _write(self, value: str) -> str:
        import tempfile

        with using("a temporary file for a large variable", TEMPORARY_REMEDY):
            self._directory = self._directory or tempfile.mkdtemp(prefix="trainlaunch-")
            path = os.path.join(self._directory, str(len(self._files)))
            with open(path, "w", encoding="utf-8", errors="replace", newline="") as file:
                file.write(value)
        return path
