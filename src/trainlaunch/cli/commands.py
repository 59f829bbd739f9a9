"""``train`` with arguments. A real job never imports this."""

from __future__ import annotations

import argparse
import sys

from trainlaunch import __version__
from trainlaunch.model.errors import LaunchError
from trainlaunch.runners.base import Runner
from trainlaunch.runners.registry import DISTRIBUTIONS
from trainlaunch.system.logs import log_to_stderr


def dispatch(arguments: list[str], runner: Runner | None) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser = _parser()
    options, unknown = parser.parse_known_args(arguments[:split])
    if unknown and options.command == "local":
        parser.exit(2, f"train: {unknown[0]} is no option. Put hyperparameters after a lone --.\n")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if options.json and not options.dry_run:
        parser.error("--json goes with --dry-run")
    log_to_stderr("train" if options.command == "local" else "trainlaunch")
    try:
        if options.command == "local":
            from trainlaunch.local.run import run_locally

            return run_locally(options, arguments[split + 1 :], own_runner=runner is not None)
        if options.command == "doctor":
            from trainlaunch.cli.doctor import doctor

            return doctor(options.required)
        if options.dry_run:
            from trainlaunch.cli.dry_run import dry_run

            return dry_run(runner, as_json=options.json)
    except (LaunchError, OSError) as error:
        print(f"train: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    parser.error("the script's arguments come from the job's hyperparameters")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="train",
        description="With no arguments, runs the SageMaker job that /opt/ml describes.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"trainlaunch {__version__}")
    parser.add_argument("--dry-run", action="store_true", help="print what this host would run")
    parser.add_argument("--json", action="store_true", help="with --dry-run: print it as JSON")
    commands = parser.add_subparsers(dest="command")
    doctor = commands.add_parser("doctor", help="say which distributions this image can run")
    doctor.add_argument("required", nargs="*", metavar="NAME", help="fail unless this one can run")
    local = commands.add_parser(
        "local",
        help="run a job on this machine, without Docker",
        epilog="Hyperparameters follow a lone --, as in: train local train.py -- --epochs 3",
        allow_abbrev=False,
    )
    add = local.add_argument
    add("script", metavar="SCRIPT")
    add("--hosts", type=_count, default=1, metavar="N", help="default: 1")
    add("--distribution", choices=DISTRIBUTIONS, metavar="NAME", help="%(choices)s")
    add("--processes-per-host", type=_count, metavar="N", help="default: the GPUs, or 1")
    add("--channel", action="append", default=[], metavar="NAME=PATH", help="a folder or a file")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="a launcher setting")
    add("--source-dir", metavar="DIR", help="default: the script's directory")
    add("--output", metavar="DIR", help="default: a new temporary directory")
    add(
        "--checkpoints", metavar="DIR", help="kept between runs; default: checkpoints in the output"
    )
    add("--isolation", choices=("namespaces", "loopback"), help="default: namespaces if allowed")
    add("--stop-after", type=_seconds, metavar="SECONDS", help="stop the job, as SageMaker would")
    add(
        "--kill-host",
        type=_kill,
        action="append",
        default=[],
        metavar="NAME@SECONDS",
        help="lose it",
    )
    # With no default, these cannot undo the same option given before the word `local`.
    switch = {"action": "store_true", "default": argparse.SUPPRESS}
    add("--dry-run", **switch, help="print what every host would run")  # type: ignore[arg-type]
    add("--json", **switch, help="with --dry-run: print it as JSON")  # type: ignore[arg-type]
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 250:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 to 250")
    return int(text)


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a number of seconds")
    return float(text)


def _kill(text: str) -> tuple[str, float]:
    name, at, seconds = text.partition("@")
    if not at:
        raise argparse.ArgumentTypeError(f"{text} is not NAME@SECONDS, such as algo-2@10")
    return name, _seconds(seconds)
