"""Writes the page. Its libraries come with an extra, so they are imported only when needed."""

from __future__ import annotations

import os
import textwrap
from pathlib import Path
from typing import Any

from trainlaunch.model.errors import LaunchError, counted, duration, size_in_words
from trainlaunch.system.programs import is_installed
from trainlaunch.tools.report import words
from trainlaunch.tools.report.job import ReportedJob
from trainlaunch.tools.report.life import time_spent

_EXTRA = ("jinja2", "matplotlib", "numpy")


def check(path: str) -> None:
    """Raises whatever can be known before the job has been read."""
    if missing := [package for package in _EXTRA if not is_installed(package)]:
        raise LaunchError(
            f"--html needs {' and '.join(missing)}. Install trainlaunch with its extra: "
            "pip install '.[report]'"
        )
    if os.path.exists(path) and not path.lower().endswith((".html", ".htm")):
        raise LaunchError(f"--html would replace {path}. Give a name that ends with .html.")
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise LaunchError(f"--html names the folder {folder}, which does not exist.")


def write(job: ReportedJob, path: str) -> None:
    import jinja2

    from trainlaunch.tools.report import sections

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trainlaunch.tools.report", "templates"),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        attempt_name=words.attempt_name,
        counted=counted,
        dedent=textwrap.dedent,
        duration=duration,
        moment=words.moment,
        size=size_in_words,
    )
    text = environment.get_template("page.html").render(
        job=job,
        spent=time_spent(job.stints),
        timelines=sections.timelines(job),
        metrics=sections.metric_panels(job),
        usage=sections.usage_panels(job),
        hosts=sections.host_tables(job),
    )
    Path(path).write_text(text, encoding="utf-8")


def _as_text(value: Any) -> Any:
    """Sees every value that the template prints. A macro's result is no plain string."""
    if type(value) is not str:
        return value
    return "\n".join(map(words.printable, words.lines_of(value)))
