"""Loads the job that the user names: its reports, SageMaker's word on it, and its metrics."""

from __future__ import annotations

import glob
import json
import os
import time
from pathlib import Path
from typing import Any, Mapping, Sequence

from trainlaunch.model.environment import LONGEST_REPORT_PAUSE
from trainlaunch.model.errors import LaunchError
from trainlaunch.model.report import Report
from trainlaunch.tools.local import workspace
from trainlaunch.tools.local.metrics import Metric
from trainlaunch.tools.local.replay import job_of
from trainlaunch.tools.local.request import with_metrics
from trainlaunch.tools.report.curves import Curves, read_logs
from trainlaunch.tools.report.job import ReportedJob
from trainlaunch.tools.report.runs import life_of, overlap, runs_of
from trainlaunch.tools.report.sources import Haul, find_earlier_reports, find_reports
from trainlaunch.tools.report.words import by_number, lines_of, listed, printable

_PROBLEMS_SHOWN = 5
_NO_REPORT = (
    "Check that this is one job's own folder, or its output.tar.gz. A job leaves no report without "
    "trainlaunch, with the setting report=false, or if it was killed in its first second."
)


def load(given: str, logs: Sequence[str] = (), metrics: Sequence[str] = ()) -> ReportedJob:
    """``metrics`` are written NAME=REGEX."""
    # Before a long download.
    with_metrics((), metrics)
    for path in logs:
        if not os.path.exists(path):
            raise LaunchError(f"The log {path} does not exist.")
    loader = _JobLoader(logs, metrics)
    if os.path.isfile(os.path.join(given, workspace.MARK)):
        return loader.local_run(given)
    if given.startswith("s3://") or os.path.exists(given):
        return loader.stored(given)
    from trainlaunch.tools.local import job_file

    if not (description := job_file.describe(given)):
        raise LaunchError(
            f"{given} is no file or folder here. "
            "Give a job's output, its s3:// address or its name."
        )
    return loader.on_sagemaker(description)


class _JobLoader:
    """Loads one job, from any of three kinds of place."""

    def __init__(self, logs: Sequence[str], metrics: Sequence[str]) -> None:
        self._logs, self._metrics = logs, metrics
        self._warnings: list[str] = []

    def stored(self, location: str) -> ReportedJob:
        job = self._job(location, find_reports(location), find_earlier_reports(location))
        if self._metrics and not self._logs:
            self._warnings.append("There is no log in which to find the metrics. Give --log FILE.")
        read_logs(metrics := self._wanted(()), self._logs)
        is_fresh = time.time() - job.end < 2 * LONGEST_REPORT_PAUSE
        return self._complete(
            job, metrics if self._logs else (), is_running=is_fresh and bool(job.unfinished)
        )

    def local_run(self, output: str) -> ReportedJob:
        folders = glob.glob(os.path.join(glob.escape(output), workspace.EARLIER, "*", ""))
        earlier = {folder: _of_local_hosts(folder).reports for folder in folders}
        job = self._job(output, _of_local_hosts(output), [r for rs in earlier.values() for r in rs])
        if (fault := Path(output, workspace.FAULT)).is_file():
            job = job.replace(status="Failed", failure_reason=fault.read_text("utf-8", "replace"))
        metrics = self._wanted(self._local_definitions(output))
        life = [f for run in job.earlier for f in earlier if run[0] in earlier[f]]
        for logs in [self._logs] if self._logs else map(_local_logs, (*life, output)):
            read_logs(metrics, logs)
        return self._complete(job, metrics, is_running=workspace.is_in_use(output))

    def on_sagemaker(self, description: Mapping[str, Any]) -> ReportedJob:
        from trainlaunch.tools.report.cloudwatch import read_streams

        request, output = job_of(description), description["OutputDataConfig"]
        location = f"{output['S3OutputPath'].rstrip('/')}/{request.name}/output/"
        # A reader of the archive needs no permission to list the bucket.
        location += "" if output.get("CompressionType") == "NONE" else "output.tar.gz"
        status = description["TrainingJobStatus"]
        is_running = status in ("InProgress", "Stopping")
        haul = Haul() if is_running else find_reports(location, request.region)
        metrics = self._wanted(description["AlgorithmSpecification"].get("MetricDefinitions", ()))
        read_logs(metrics, self._logs)
        stages = {stage["Status"] for stage in description.get("SecondaryStatusTransitions", ())}
        is_whole = haul.has_every_host and not stages & {"Interrupted", "Restarting"}
        logged: list[Report] = []
        if not is_whole or (metrics and not self._logs):
            try:
                logged = read_streams(request, () if self._logs else metrics)
            except LaunchError as error:
                haul.problems.append(str(error))
                metrics = metrics if self._logs else []
        logged = [
            one
            for one in logged
            if not any(one.host == own.host and overlap(one, own) for own in haul.reports)
        ]
        if not (haul.reports or logged):
            lines = [
                f"There is no log, and no readable report in {location}",
                *_first_of(haul.problems),
                f"SageMaker's status is {status}.",
                *lines_of(request.failure_reason),
            ]
            raise LaunchError("\n".join(map(printable, lines)))
        *earlier, latest = reversed(runs_of([*haul.reports, *logged]))
        self._warnings[:0] = _first_of(haul.problems)
        job = ReportedJob(latest, earlier, status, request.failure_reason)
        return self._complete(job, metrics, is_running=is_running)

    def _job(self, location: str, haul: Haul, earlier: Sequence[Report]) -> ReportedJob:
        if not haul.reports:
            lines = [f"There is no readable report in {location}", *_first_of(haul.problems)]
            raise LaunchError("\n".join(map(printable, lines + [_NO_REPORT] * (not haul.problems))))
        self._warnings += _first_of(haul.problems)
        end = max(report.end for report in haul.reports)
        *life, latest = life_of(runs_of([*haul.reports, *(r for r in earlier if r.end < end)]))
        if strangers := [r.host for r in haul.reports if r.job_name != latest[0].job_name]:
            self._warnings.append(
                f"These reports are of another job, and are left out: {listed(strangers)}."
            )
        return ReportedJob(latest, life)

    def _wanted(self, definitions: Sequence[Mapping[str, str]]) -> list[Curves]:
        own = []
        for definition in definitions:
            try:
                own.append(Metric.from_api(definition))
            except LaunchError as error:
                self._warnings.append(str(error))
        wanted = with_metrics(own, self._metrics)
        if self._logs and not wanted:
            self._warnings.append(
                "The job defines no metric to find in the log. Give --metric NAME=REGEX."
            )
        return list(map(Curves, wanted))

    def _local_definitions(self, output: str) -> list[dict[str, str]]:
        path = os.path.join(output, workspace.METRICS)
        try:
            with open(path, "rb") as file:
                return [{k: str(d[k]) for k in ("Name", "Regex")} for d in json.load(file)]
        except (OSError, ValueError, LookupError, TypeError) as error:
            self._warnings.append(f"{path} holds no list of metrics ({error}).")
            return []

    def _complete(
        self, job: ReportedJob, metrics: Sequence[Curves], *, is_running: bool
    ) -> ReportedJob:
        return job.replace(metrics=metrics, problems=tuple(self._warnings), is_running=is_running)


def _of_local_hosts(output: str) -> Haul:
    """The merged folder has the reports of a run that has ended. Before, each host has its own."""
    haul = find_reports(output)
    merged = {report.host for report in haul.reports}
    for folder in sorted(glob.glob(os.path.join(glob.escape(output), "algo-*"))):
        if os.path.isdir(folder) and os.path.basename(folder) not in merged:
            own = find_reports(folder)
            haul.reports += own.reports
            haul.problems += [problem for problem in own.problems if problem not in haul.problems]
    return haul


def _local_logs(output: str) -> list[str]:
    logs = glob.glob(os.path.join(glob.escape(output), workspace.LOGS, "*.log"))
    return sorted(logs, key=lambda log: by_number(os.path.splitext(log)[0]))


def _first_of(problems: Sequence[str]) -> list[str]:
    more = len(problems) - _PROBLEMS_SHOWN
    return [
        *problems[:_PROBLEMS_SHOWN],
        *([f"And {more} more cannot be read."] if more > 0 else []),
    ]
