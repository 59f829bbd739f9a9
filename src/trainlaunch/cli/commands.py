"""``train`` with arguments. A real job never imports this."""

from __future__ import annotations

import argparse
import sys

from trainlaunch import __version__
from trainlaunch.cli import local_options, report
from trainlaunch.model.errors import LaunchError
from trainlaunch.runners.base import Runner
from trainlaunch.system.logs import log_to_stderr


def dispatch(arguments: list[str], runner: Runner | None) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser = _parser()
    options, unknown = parser.parse_known_args(arguments[:split])
    if unknown and options.command == "local":
        parser.exit(2, f"train: {unknown[0]} is no option. Put hyperparameters after a lone --.\n")
    if options.command == "local" and not (options.script or options.job):
        parser.exit(2, "train: give a SCRIPT to run, or a --job to replay. See train local -h.\n")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if options.json and not options.dry_run:
        parser.error("--json goes with --dry-run")
    log_to_stderr("train" if options.command in ("local", "report") else "trainlaunch")
    try:
        if options.command == "local":
            from trainlaunch.tools.local.run import run_locally

            return run_locally(options, arguments[split + 1 :], own_runner=runner is not None)
        if options.command == "report":
            return report.run(options)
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
    local_options.add_command(commands)
    report.add_command(commands)
    return parser
