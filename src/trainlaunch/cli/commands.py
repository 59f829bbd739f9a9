"""``train`` with arguments, such as ``run`` and ``report``. SageMaker's jobs never import this."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from typing import Any, Sequence

from trainlaunch import __version__
from trainlaunch.cli import local_options, run_options, train
from trainlaunch.model.errors import LaunchError, described
from trainlaunch.model.settings import distribution_name
from trainlaunch.platforms.sagemaker import takeover, toolkit
from trainlaunch.platforms.sagemaker.toolkit import DISTRIBUTIONS
from trainlaunch.runners.base import Runner, runner_for
from trainlaunch.system.logs import log_to_stderr

_REPORT_EXAMPLES = """\
examples:
  train report ./output
  train report my-job-2026-01-31 --html page.html --log job.log --metric 'loss=loss: (\\S+)'
"""


def dispatch(arguments: list[str], runner: Runner | None) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser = _parser()
    options, unknown = parser.parse_known_args(arguments[:split])
    if unknown and options.command == "local":
        parser.exit(2, f"train: {unknown[0]} is no option. Put hyperparameters after a lone --.\n")
    if unknown and options.command == "run":
        parser.exit(
            2, f"train: {unknown[0]} is no option. Put the script's arguments after a lone --.\n"
        )
    if options.command == "local" and not (options.script or options.job or options.line):
        parser.exit(2, "train: give a SCRIPT to run, or a --job to replay. See train local -h.\n")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if options.json and not options.dry_run:
        parser.error("--json goes with --dry-run")
    try:
        if options.command == "run":
            os.environ.update(run_options.variables_for(options, arguments[split + 1 :]))
            if not options.dry_run:
                train(runner)
        log_to_stderr("train" if options.command in ("local", "report") else "trainlaunch")
        if options.command == "local":
            from trainlaunch.tools.local.run import run_locally

            return run_locally(options, arguments[split + 1 :], own_runner=runner is not None)
        if options.command == "report":
            return _report(options)
        if options.command == "doctor":
            return _doctor(options.required)
        if options.dry_run:
            from trainlaunch.cli.dry_run import dry_run

            return dry_run(runner, as_json=options.json)
    except (LaunchError, OSError) as error:
        print(
            f"train: {described(error) if isinstance(error, OSError) else error}", file=sys.stderr
        )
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
    run_options.add_command(commands)
    local_options.add_command(commands)
    _add_report(commands)
    return parser


def _add_report(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="show what has happened in a job, also while it runs",
        epilog=_REPORT_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("job", metavar="JOB", help="an output folder, an output.tar.gz, an s3:// address or a name")
    add("--html", metavar="FILE", help="also write a page with timelines and curves")
    add(
        "--log",
        action="extend",
        nargs="+",
        default=[],
        metavar="FILE",
        help="where to look for metrics; default: the job's own logs",
    )
    add("--metric", action="append", default=[], metavar="NAME=REGEX", help="besides the job's own")


def _report(options: argparse.Namespace) -> int:
    """Runs ``train report``. It succeeds if there is something to show, however the job ended."""
    from trainlaunch.tools.report import page
    from trainlaunch.tools.report.loading import load
    from trainlaunch.tools.report.summary import summary_lines

    if options.html:
        page.check(options.html)
    job = load(options.job, options.log, options.metric)
    text = "\n".join(summary_lines(job))
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    if options.html:
        page.write(job, options.html)
        print(f"\nThe page is in {options.html}")
    return 0


def _doctor(required: Sequence[str]) -> int:
    """Says what this image can run. It fails if a required distribution cannot."""
    required = [distribution_name("The distribution", name, DISTRIBUTIONS) for name in required]
    if problem := takeover.installation_problem():
        raise LaunchError(problem)
    print(f"trainlaunch {__version__} on Python {sys.version.split()[0]} ({sys.executable})")
    command = shutil.which("train")
    if not command:
        print("No `train` is on PATH\n")
    else:
        owner = takeover.owner_of(command) or "another program"
        print(f"The `train` on PATH is {command}, from {owner}\n", flush=True)
        if problem := takeover.replaced(command):
            raise LaunchError(problem)
    env = toolkit.load(
        os.environ, resource_config={"hosts": ["algo-1"]}, input_data_config={}, hyperparameters={}
    )
    findings = {name: runner_for(name, DISTRIBUTIONS).check(env) for name in DISTRIBUTIONS}
    for name, finding in findings.items():
        remedy = "no   add " + " and ".join(f"`{line}`" for line in finding.missing)
        print(f"{name:31}{remedy if finding.missing else 'yes  ' + finding.remarks}".rstrip())
    if unable := [name for name in required if findings[name].missing]:
        sys.stdout.flush()
        raise LaunchError(f"This image cannot run {' or '.join(unable)}. Add the lines above.")
    return 0
