"""Tells a job's trainings apart, so that none resumes from another's checkpoint.

A script may train in stages or in folds, in one process or in several. Each training has a folder
below ``autosave/`` among the checkpoints, with a record of what it was. Its rank 0 writes that.
"""

from __future__ import annotations

import contextlib
import glob
import itertools
import json
import os
import zlib
from typing import NamedTuple, Sequence

_RECORD = "training.json"


class Places(NamedTuple):
    """What the launcher says of the job."""

    checkpoint_dir: str
    model_dir: str
    #: The endings of the platform's own files among the checkpoints.
    markers: Sequence[str]
    #: This host's place among the job's.
    host: int
    #: Is new for every attempt.
    attempt: str


class TrainingRecord(NamedTuple):
    """What is kept of one training from one job to the next."""

    #: Its script and the shape of its model. No other's checkpoint could be its own.
    kind: str
    #: A digest of its arguments, and the folder of its own checkpoints. Either may hold a date.
    arguments: str
    output: str
    #: The latest attempt in which it has begun.
    attempt: str
    is_finished: bool = False
    #: Of its folder, and its place among the job's trainings.
    name: str = ""
    number: int = 0
    #: The checkpoints that ``output`` held when it first began, if they may be another's.
    foreign: Sequence[str] = ()
    #: The step at which it has once stopped early, by its own rule.
    early_end: int = 0


class Records:
    """The records of a job's trainings."""

    def __init__(self, places: Places) -> None:
        self.folder = os.path.join(places.checkpoint_dir, "autosave")
        #: This process's, which need not have been written yet.
        self._own: dict[str, TrainingRecord] = {}

    def claim(self, new: TrainingRecord) -> TrainingRecord:
        """This training's record from an earlier attempt or job, or else ``new`` with a name."""
        known = self.read()
        alike = [old for old in known if old.kind == new.kind]
        # What has been through in this very attempt is another training, however alike.
        free = [old for old in alike if old.name not in self._own]
        free = [old for old in free if not (old.attempt == new.attempt and old.is_finished)]
        same = [old for old in free if (old.arguments, old.output) == (new.arguments, new.output)]
        if not same and len(alike) == 1:
            # Arguments may change between two jobs, if there is no doubt which training is meant.
            same = [old for old in free if not old.is_finished and old.attempt != new.attempt]
        if same:
            return same[0]._replace(
                arguments=new.arguments, output=new.output, attempt=new.attempt, is_finished=False
            )
        digest = zlib.crc32(ascii((new.kind, new.arguments, new.output)).encode())
        names = (f"{digest:08x}{'_' * repeats}" for repeats in itertools.count())
        name = next(name for name in names if all(old.name != name for old in known))
        return new._replace(name=name, number=1 + max((old.number for old in known), default=0))

    def read(self) -> list[TrainingRecord]:
        found = {}
        for path in glob.glob(os.path.join(glob.escape(self.folder), "*", _RECORD)):
            with contextlib.suppress(OSError, TypeError, ValueError), open(path, "rb") as file:
                record = TrainingRecord(**json.load(file))
                found[record.name] = record
        return sorted({**found, **self._own}.values(), key=lambda record: record.number)

    def keep(self, record: TrainingRecord, *, on_disk: bool = True) -> None:
        self._own[record.name] = record
        if on_disk:
            os.makedirs(folder := os.path.join(self.folder, record.name), exist_ok=True)
            with open(new := os.path.join(folder, f"{_RECORD}.{os.getpid()}.tmp"), "w") as file:
                json.dump(record._asdict(), file, indent=1)
            os.replace(new, os.path.join(folder, _RECORD))
