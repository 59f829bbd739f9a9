"""Loads the job that the user names: its reports, SageMaker's word on it, and its metrics."""

from __future__ import annotations

import glob
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping, Sequence

from trainlaunch.model.errors import LaunchError
from trainlaunch.model.record import Record
from trainlaunch.model.report import Report
from trainlaunch.tools.local import workspace
from trainlaunch.tools.local.metrics import Metric
from trainlaunch.tools.local.replay import job_of
from trainlaunch.tools.local.request import with_metrics
from trainlaunch.tools.report.curves import read_curves
from trainlaunch.tools.report.job import FinishedJob
from trainlaunch.tools.report.sources import Findings, find_reports
from trainlaunch.tools.report.words import by_number, lines_of, listed, printable

_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class _Origin(Record):
    """Where a job's reports and logs are, and what else is known of it."""

    #: A path or an S3 address.
    location: str
    region: str | None = None
    status: str = ""
    failure_reason: str = ""
    definitions: Sequence[Mapping[str, str]] = ()
    logs: Sequence[str] = ()


def load(given: str, logs: Sequence[str] = (), metrics: Sequence[str] = ()) -> FinishedJob:
    """``metrics`` are written NAME=REGEX."""
    # Before a long download.
    with_metrics((), metrics)
    for path in logs:
        if not os.path.exists(path):
            raise LaunchError(f"The log {path} does not exist.")
    warnings: list[str] = []
    origin = _origin(given, warnings)
    findings = find_reports(origin.location, origin.region)
    if not findings.reports:
        raise LaunchError("\n".join(map(printable, _why_none(origin, findings))))
    reports = _of_one_run(findings.reports, warnings)
    wanted = with_metrics(_usable(origin.definitions, warnings), metrics)
    if logs and not wanted:
        warnings.append("The job defines no metric to find in the log. Give --metric NAME=REGEX.")
    logs = logs or origin.logs
    if metrics and not logs:
        warnings.append("There is no log in which to find the metrics. Give --log FILE.")
    return FinishedJob(
        reports,
        status=origin.status,
        failure_reason=origin.failure_reason,
        metrics=read_curves(wanted, logs) if logs else (),
        problems=(*_first_of(findings.problems), *warnings),
    )


def _origin(given: str, warnings: list[str]) -> _Origin:
    if given.startswith("s3://") or os.path.isfile(given):
        return _Origin(given)
    if os.path.isfile(os.path.join(given, workspace.MARK)):
        return _local_run(given, warnings)
    if os.path.isdir(given):
        return _Origin(given)
    from trainlaunch.tools.local import job_file

    if not (description := job_file.describe(given)):
        raise LaunchError(
            f"{given} is no file or folder here. "
            "Give a job's output, its s3:// address or its name."
        )
    return _on_sagemaker(description)


def _local_run(output: str, warnings: list[str]) -> _Origin:
    path, definitions = os.path.join(output, workspace.METRICS), []
    try:
        with open(path, "rb") as file:
            definitions = [{k: str(d[k]) for k in ("Name", "Regex")} for d in json.load(file)]
    except (OSError, ValueError, LookupError, TypeError) as error:
        warnings.append(f"{path} holds no list of metrics ({error}).")
    logs = glob.glob(os.path.join(glob.escape(output), workspace.LOGS, "*.log"))
    logs.sort(key=lambda log: by_number(os.path.splitext(log)[0]))
    origin = _Origin(output, definitions=definitions, logs=logs)
    if (fault := Path(output, workspace.FAULT)).is_file():
        return origin.replace(status="Failed", failure_reason=fault.read_text("utf-8", "replace"))
    return origin


def _on_sagemaker(description: Mapping[str, Any]) -> _Origin:
    job, output = job_of(description), description["OutputDataConfig"]
    folder = f"{output['S3OutputPath'].rstrip('/')}/{job.name}/output/"
    return _Origin(
        # A reader of the archive needs no permission to list the bucket.
        folder if output.get("CompressionType") == "NONE" else f"{folder}output.tar.gz",
        job.region,
        description["TrainingJobStatus"],
        job.failure_reason,
        description["AlgorithmSpecification"].get("MetricDefinitions", ()),
    )


def _why_none(origin: _Origin, findings: Findings) -> list[str]:
    lines = [f"There is no readable report in {origin.location}", *_first_of(findings.problems)]
    if origin.status in ("InProgress", "Stopping"):
        return [*lines, "The job has not ended yet. SageMaker uploads its output at the end."]
    if not findings.problems:
        lines.append(
            "Check that this is one job's own folder, or its output.tar.gz. A job leaves no report "
            "without trainlaunch, with the setting report=false, or if its hosts were killed."
        )
    if origin.status:
        lines += [f"SageMaker's status is {origin.status}.", *lines_of(origin.failure_reason)]
    return lines


def _first_of(problems: Sequence[str]) -> list[str]:
    more = len(problems) - _PROBLEMS_SHOWN
    return [
        *problems[:_PROBLEMS_SHOWN],
        *([f"And {more} more cannot be read."] if more > 0 else []),
    ]


def _of_one_run(files: Mapping[str, Report], warnings: list[str]) -> tuple[Report, ...]:
    """Keeps the reports of one run.

    Two archives may have been unpacked into one folder. The later run is shown.
    """
    latest_first = sorted(files.items(), key=lambda item: -item[1].end)
    latest = latest_first[0][1]
    kept: dict[str, Report] = {}
    others = []
    for name, report in latest_first:
        is_same_job = (report.job_name, set(report.hosts)) == (latest.job_name, set(latest.hosts))
        if is_same_job and report.host not in kept:
            kept[report.host] = report
        else:
            others.append(os.path.splitext(name)[0])
    if others:
        warnings.append(
            f"These reports are copies, or of another job, and are left out: {listed(others)}."
        )
    return tuple(kept[host] for host in sorted(kept, key=by_number))


def _usable(definitions: Sequence[Mapping[str, str]], warnings: list[str]) -> list[Metric]:
    metrics = []
    for definition in definitions:
        try:
            metrics.append(Metric.from_api(definition))
        except LaunchError as error:
            warnings.append(str(error))
    return metrics
