"""What the launcher and the uploader process tell each other."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Callable

from trainlaunch.model.record import Record


@dataclass(frozen=True)
class Target(Record):
    """Which folder goes where."""

    directory: str
    prefix: str
    region: str | None
    endpoint: str | None


class Report(enum.Enum):
    """The kinds of message from the uploader, and the details that follow each."""

    UPLOADED = "name, receipt"
    FAILED = "name, reason"
    VANISHED = "name"
    PROGRESS = "nothing: a step that completes no upload, such as one part of a large file"
    NOTICE = "text for the log"
    ENDED = "the reason for a crash, or nothing after the last sweep"


#: Takes a Report and its details.
Send = Callable[..., None]
