"""Turns a proxy's request into the Command for its rank. See ``plan.Ranks``."""

from __future__ import annotations

from typing import Mapping, Sequence

from trainlaunch.model.plan import Command, Ranks
from trainlaunch.standalone import JOB_VARIABLE, ROOT_VARIABLE

# Set on the way by shells, and by mpirun, which puts its own prefix ahead of the user's Python.
_NOT_FOR_RANKS: tuple[str, ...] = ("PATH", "PWD", "OLDPWD", "SHLVL", "_", "LC_CTYPE")
# Where hosts share a machine, the proxy has the leader's.
_NOT_FOR_RANKS += (JOB_VARIABLE, ROOT_VARIABLE, "SAGEMAKER_BASE_DIR", "CURRENT_HOST", "VIRTUAL_ENV")


def rank_command(
    ranks: Ranks,
    inherited: Mapping[str, str],
    proxy_env: Mapping[str, str],
    descriptors: Sequence[int],
) -> Command:
    """The planned command, plus whatever the engine has set for this rank."""
    engine_had = {**inherited, **ranks.engine_env}
    from_engine = {
        name: value
        for name, value in proxy_env.items()
        if engine_had.get(name) != value
        and name not in _NOT_FOR_RANKS
        and not (name.startswith("SM_") and name in ranks.command.env)
    }
    own_libraries = {**inherited, **ranks.command.env}.get("LD_LIBRARY_PATH")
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
