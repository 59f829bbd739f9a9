"""``train run``: its options, and the request that they make."""

from __future__ import annotations

import argparse
import os
import re
import sys
import zlib
from typing import Any, Sequence

from trainlaunch.cli.local_options import add_dry_run, distribution
from trainlaunch.model.errors import SETTING_PREFIX, LaunchError, setting_key
from trainlaunch.model.hyperparameters import named_values
from trainlaunch.platforms.run.request import RunRequest
from trainlaunch.platforms.sagemaker.toolkit import DISTRIBUTIONS

_EXAMPLES = """\
Start it once on each host. Slurm and Kubernetes tell it which hosts there are. The script's
arguments follow a lone --, and reach it as they are.

examples:
  srun train run train.py --distribution torch_distributed --checkpoints ckpt -- --lr 1e-4
  train run train.py --distribution mpi --hosts 4 --host-index 2 --leader 10.0.0.5
"""
_USUAL_PATH = "/usr/local/bin:/usr/bin:/bin"
_NAME = r"\w[\w.-]{0,63}"


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a job on Slurm, on Kubernetes or on plain hosts",
        usage="train run SCRIPT [OPTION ...] [-- ARGUMENT ...]",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    repeated = {"action": "append", "default": []}

    add = parser.add_argument_group("what runs").add_argument
    add("script", nargs="?", metavar="SCRIPT", help="a file, a module, or a program on PATH")
    add("--command", dest="line", help="a line for bash, in place of SCRIPT")
    add("--source-dir", metavar="DIR", help="where it runs; default: here")
    add("--set", **repeated, metavar="NAME=VALUE", help="a launcher setting")
    add("--env", **repeated, metavar="NAME=VALUE", help="a variable of the job")

    add = parser.add_argument_group("hosts").add_argument
    add("--distribution", type=distribution, metavar="NAME", help=", ".join(DISTRIBUTIONS))
    add("--processes-per-host", metavar="N", help="default: the job's GPUs on a host, or 1")
    add("--mpi-options", metavar="TEXT", help="more for mpirun, as in --mpi-options='-x NAME'")
    add("--hosts", metavar="N", help="default: as the scheduler says, or 1")
    add("--host-index", metavar="N", help="this host's number, from 0")
    add("--leader", metavar="ADDRESS", help="the name or address of host 0")
    add("--name", help="the same on all hosts; default: made from the rest of the command")

    add = parser.add_argument_group("data and results").add_argument
    add(
        "--channel", **repeated, metavar="NAME=PATH", help="a folder or a file, for SM_CHANNEL_NAME"
    )
    add("--output", metavar="DIR", help="for the model and the report; default: in ./train-output")
    add("--checkpoints", metavar="DIR", help="default: checkpoints in the output")
    add_dry_run(add, "this host")


def variables_for(options: argparse.Namespace, arguments: Sequence[str]) -> dict[str, str]:
    """What must be added to this process's variables, so that they describe the job."""
    if bool(options.script) == bool((options.line or "").strip()):
        raise LaunchError("Give either a SCRIPT or a --command, such as 'bash launch.sh'.")
    if options.line and arguments:
        raise LaunchError("A --command gets no words after --. Write them into it.")
    if options.name is not None and not re.fullmatch(_NAME, options.name, re.ASCII):
        raise LaunchError(
            f"--name {options.name} must be up to 64 letters, digits, dots and hyphens."
        )
    for option in ("hosts", "host_index", "leader", "output", "checkpoints"):
        # A variable that was not set must not make this host a job of its own.
        if getattr(options, option) == "":
            raise LaunchError(f"--{option.replace('_', '-')} is empty. Give it a value.")
    given = named_values("--env", options.env, "NAME=VALUE, such as NCCL_DEBUG=INFO")
    if setting_key("secret") in (name.lower() for name, _ in given):
        raise _secret_in_sight()
    source_dir = _path("--source-dir", options.source_dir)
    request = RunRequest(
        script=_script(options.script or "", source_dir),
        command=options.line or "",
        arguments=tuple(arguments),
        directory=os.getcwd(),
        source_dir=source_dir,
        settings=_settings(options),
        env_digest=zlib.crc32(ascii(sorted(given)).encode()),
        processes_per_host=options.processes_per_host or "",
        mpi_options=options.mpi_options or "",
        channels=_channels(options.channel),
        output=_path("--output", options.output),
        checkpoints=_path("--checkpoints", options.checkpoints),
        hosts=options.hosts or "",
        host_index=options.host_index or "",
        leader=options.leader or "",
        name=options.name or "",
    )
    # `srun --export=NONE` leaves none, and mpirun cannot do without.
    path = os.environ.get("PATH") or f"{os.path.dirname(sys.executable)}:{_USUAL_PATH}"
    return {"PATH": path, **dict(given), **request.as_variable()}


def _script(name: str, source_dir: str) -> str:
    """With ``--source-dir``, a script's path may lead from there or from here."""
    if source_dir and os.path.isfile(name) and not os.path.isfile(os.path.join(source_dir, name)):
        return os.path.relpath(name, source_dir)
    return name


def _path(option: str, given: str | None) -> str:
    if given and "://" in given:
        raise LaunchError(
            f"{option} is {given}, but train run fetches and uploads nothing. Give a path."
        )
    return os.path.abspath(os.path.expanduser(given)) if given else ""


def _settings(options: argparse.Namespace) -> dict[str, str]:
    settings = {}
    for name, value in named_values("--set", options.set, "NAME=VALUE, such as hang_timeout=60"):
        # Messages name a setting with its prefix.
        key = name.lower().replace("-", "_")
        settings[key if key.startswith(SETTING_PREFIX) else setting_key(key)] = value
    if setting_key("secret") in settings:
        raise _secret_in_sight()
    if options.distribution:
        settings[setting_key("distribution")] = options.distribution
    return settings


def _secret_in_sight() -> LaunchError:
    return LaunchError(
        "Every user of this host can read a command line, so the secret must not stand in it. "
        f"Export {setting_key('secret').upper()}, or give --set secret_file=PATH."
    )


def _channels(texts: Sequence[str]) -> dict[str, str]:
    form, channels = "NAME=PATH, such as train=./data", {}
    for name, path in named_values("--channel", texts, form):
        if not (re.fullmatch(_NAME, name, re.ASCII) and path):
            raise LaunchError(f"--channel {name}={path} must be {form}.")
        channels[name] = _path(f"The channel {name}", path)
    return channels
