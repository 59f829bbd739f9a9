"""The options of ``train local``. A bundle has no ``tools/``, so this imports nothing from it."""

from __future__ import annotations

import argparse
import re
from typing import Any, Callable

from trainlaunch.model.errors import LaunchError
from trainlaunch.model.settings import distribution_name
from trainlaunch.platforms.base import MOST_LOCAL_HOSTS
from trainlaunch.platforms.sagemaker.toolkit import DISTRIBUTIONS

_EXAMPLES = """\
The script's arguments follow a lone --. Pairs become hyperparameters.

examples:
  train local train.py --hosts 2 --distribution mpi --channel train=./data -- --epochs 3
  train local --command 'bash launch.sh' --source-dir ./src --hosts 2
  train local --job NAME --hosts 1 --max-files 20 --source-dir ./src
"""


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "local",
        help="run or replay a job on this machine, without Docker",
        usage="train local [SCRIPT] [--job JOB] [OPTION ...] [-- ARGUMENT ...]",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    repeated = {"action": "append", "default": []}

    add = parser.add_argument_group("what runs").add_argument
    add("script", nargs="?", metavar="SCRIPT", help="with --job, it replaces the job's")
    add("--job", help="replay this SageMaker job: its name, or a JSON file that describes it")
    add(
        "--sdk",
        choices=("2", "3"),
        help="run it as an Estimator's job (2, the default), or as a ModelTrainer's (3)",
    )
    add("--command", dest="line", help="a ModelTrainer's command, in place of SCRIPT")
    add("--source-dir", metavar="DIR", help="default: the script's directory, or the job's code")
    add("--exclude", **repeated, metavar="PATTERN", help="leave this out of the code")
    add("--set", **repeated, metavar="NAME=VALUE", help="a launcher setting")
    add("--env", **repeated, metavar="NAME=VALUE", help="a variable of the job")

    add = parser.add_argument_group("hosts").add_argument
    add("--hosts", type=_count, metavar="N", help="default: 1, or the job's")
    add("--instance-group", type=_group, **repeated, metavar="NAME=N", help="a group of N hosts")
    add("--distribution", type=distribution, metavar="NAME", help=", ".join(DISTRIBUTIONS))
    add("--processes-per-host", type=_count, metavar="N", help="default: the host's GPUs, or 1")
    add("--isolation", choices=("namespaces", "loopback"), help="default: namespaces if allowed")
    add("--network", action="store_true", help="let hosts in namespaces reach other networks")

    add = parser.add_argument_group("data").add_argument
    add("--channel", **repeated, metavar="NAME=PATH", help="a folder, a file or an s3:// address")
    add(
        "--channel-config",
        **repeated,
        metavar="NAME=WORD,...",
        help="Pipe, FastFile, ShardedByS3Key, ManifestFile, RecordIO, Gzip, group:NAME, type:TYPE",
    )
    add("--max-files", type=_limit, **repeated, metavar="[NAME=]N", help="a sample of the data")
    add("--cache", metavar="DIR", help="for data from S3; default: ~/.cache/trainlaunch/s3")

    add = parser.add_argument_group("results").add_argument
    add("--output", metavar="DIR", help="default: a new temporary directory")
    add("--metric", **repeated, metavar="NAME=REGEX", help="its first group is the value")
    add(
        "--checkpoints",
        metavar="DIR",
        help="kept between runs; default: checkpoints in the output. An s3:// address is only read",
    )
    add(
        "--checkpoint-mode",
        choices=("shared", "separate"),
        help="separate: as on SageMaker, a host sees the others' only at the next start "
        "or restart. That is the default",
    )

    add = parser.add_argument_group("rehearsals").add_argument
    add("--stop-after", type=_seconds, metavar="SECONDS", help="stop the job, as SageMaker would")
    add("--stop-on", type=_pattern, metavar="REGEX", help="stop it when a line of a log matches")
    add("--kill-host", type=_kill, **repeated, metavar="NAME@SECONDS", help="lose that host")
    add("--kill-host-on", type=_kill_on, **repeated, metavar="NAME@REGEX", help="or at a line")
    add_dry_run(add, "every host")


def add_dry_run(add: Callable[..., object], whose: str) -> None:
    """Adds --dry-run and --json to a command, by its ``add_argument``."""
    # With no default, these cannot undo the same option given before the command's name.
    switch = {"action": "store_true", "default": argparse.SUPPRESS}
    add("--dry-run", **switch, help=f"print what {whose} would run")
    add("--json", **switch, help="with --dry-run: print it as JSON")


def distribution(text: str) -> str:
    try:
        return distribution_name("The name", text, DISTRIBUTIONS)
    except LaunchError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MOST_LOCAL_HOSTS:
        raise argparse.ArgumentTypeError(
            f"{text} is not a whole number from 1 to {MOST_LOCAL_HOSTS}"
        )
    return int(text)


def _group(text: str) -> tuple[str, int]:
    name, count = _split(text, "=", "NAME=N, such as workers=2")
    return name, _count(count)


def _limit(text: str) -> tuple[str, int]:
    name, _, count = text.rpartition("=")
    if not count.isdecimal() or not int(count):
        raise argparse.ArgumentTypeError(f"{count} is not a whole number of 1 or more")
    return name, int(count)


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a number of seconds")
    return float(text)


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text} is no regular expression: {error}") from None


def _kill(text: str) -> tuple[str, float]:
    name, seconds = _split(text, "@", "NAME@SECONDS, such as algo-2@10")
    return name, _seconds(seconds)


def _kill_on(text: str) -> tuple[str, str]:
    name, pattern = _split(text, "@", "NAME@REGEX, such as 'algo-2@saved step 3'")
    return name, _pattern(pattern)


def _split(text: str, separator: str, form: str) -> tuple[str, str]:
    name, _, rest = text.partition(separator)
    if not name or not rest:
        raise argparse.ArgumentTypeError(f"{text} is not {form}")
    return name, rest
