"""Reads a SageMaker job's log streams, which are all that shows of it before it has ended."""

from __future__ import annotations

import logging
import re
import time
from typing import Any, Iterator, Sequence

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from trainlaunch.model.errors import LaunchError, counted
from trainlaunch.model.report import Report
from trainlaunch.tools.local.job import LocalJob
from trainlaunch.tools.report.curves import Curves
from trainlaunch.tools.report.transcript import Transcript
from trainlaunch.tools.report.words import by_number

log = logging.getLogger("trainlaunch")

GROUP = "/aws/sagemaker/TrainingJobs"


def read_streams(job: LocalJob, metrics: Sequence[Curves]) -> list[Report]:
    """Gives the reports that the logs tell, and adds the values in them to the metrics."""
    reports = []
    try:
        # An account has few calls a second, and this mode waits for its turn.
        client = boto3.client("logs", job.region, config=Config(retries={"mode": "adaptive"}))
        streams = _streams(client, job)
        log.info("Reading %s from CloudWatch", counted(len(streams), "log stream"))
        kind = job.groups[0].instance_type if len(job.groups) == 1 else ""
        for host, stream in streams:
            transcript = Transcript(job.name, host, job.hosts, kind)
            for line, when in _lines(client, stream):
                transcript.add(line, when)
                for curves in metrics:
                    curves.add_from(host, line, when)
            reports += transcript.reports
    except (BotoCoreError, ClientError) as error:
        raise LaunchError(
            f"The job's log could not be read from CloudWatch: {str(error).rstrip('.')}. That "
            f"needs logs:DescribeLogStreams and logs:GetLogEvents for {GROUP}."
        ) from error
    return reports


def _streams(client: Any, job: LocalJob) -> list[tuple[str, str]]:
    """Each stream with its host. A job that was interrupted has several for each."""
    pages = client.get_paginator("describe_log_streams").paginate(
        logGroupName=GROUP, logStreamNamePrefix=f"{job.name}/"
    )
    try:
        names = sorted(stream["logStreamName"] for page in pages for stream in page["logStreams"])
    except client.exceptions.ResourceNotFoundException:
        return []
    found = [(host[1], name) for name in names if (host := re.search(r"/(algo-\d+)-", name))]
    return sorted((one for one in found if one[0] in job.hosts), key=lambda one: by_number(one[0]))


def _lines(client: Any, stream: str) -> Iterator[tuple[str, float]]:
    """The lines until now. A running job may write them as fast as they are read."""
    asked: dict[str, str] = {}
    now = 1000 * time.time()
    while True:
        page = client.get_log_events(
            logGroupName=GROUP, logStreamName=stream, startFromHead=True, **asked
        )
        for event in page["events"]:
            for line in event["message"].split("\n"):
                yield line, event["timestamp"] / 1000
        # A page may be empty before the end. Only the same token again says that this is it.
        is_current = page["events"] and page["events"][-1]["timestamp"] > now
        if is_current or page["nextForwardToken"] == asked.get("nextToken"):
            return
        asked = {"nextToken": page["nextForwardToken"]}
