"""``train report``. A bundle has no ``tools/``, so that is imported only when this runs."""

from __future__ import annotations

import argparse
import sys
from typing import Any

_EXAMPLES = """\
examples:
  train report ./output
  train report my-job-2026-01-31 --html page.html --log job.log --metric 'loss=loss: (\\S+)'
"""


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="show what happened in a job that has ended",
        epilog=_EXAMPLES,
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
        help="where to look for metrics; default: a local run's logs",
    )
    add("--metric", action="append", default=[], metavar="NAME=REGEX", help="besides the job's own")


def run(options: argparse.Namespace) -> int:
    """Succeeds if there is something to show, however the job ended."""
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
