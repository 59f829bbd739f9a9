"""What ``train run`` has been asked to do, as one record that travels in a variable."""

import json
import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping, Optional, Tuple

from trainlaunch.model.platform import Roster
from trainlaunch.model.record import Record, from_json, to_json
from trainlaunch.platforms.run import RUN_FILE_VARIABLE, RUN_VARIABLE
from trainlaunch.platforms.run.membership import Membership


@dataclass(frozen=True)
class RunRequest(Record):
    """The command line. Its paths are absolute, and an option that was left out is empty."""

    script: str
    command: str
    arguments: Tuple[str, ...]
    #: Where ``train`` was started.
    directory: str
    source_dir: str
    #: By their names as hyperparameters.
    settings: Mapping[str, str]
    #: The names and values of ``--env``, as a checksum.
    env_digest: int
    processes_per_host: str
    mpi_options: str
    channels: Mapping[str, str]
    output: str
    checkpoints: str
    hosts: str
    host_index: str
    leader: str
    name: str
    #: What the launcher has found out, so that a script need not.
    membership: Optional[Membership] = None
    roster: Optional[Roster] = None

    @classmethod
    def read(cls, variables: Mapping[str, str]) -> "RunRequest":
        text = variables.get(RUN_VARIABLE) or Path(variables[RUN_FILE_VARIABLE]).read_text()
        request: RunRequest = from_json(cls, json.loads(text))
        return request

    def as_variable(self) -> Mapping[str, str]:
        return {RUN_VARIABLE: json.dumps(to_json(self), separators=(",", ":"))}

    @property
    def job_name(self) -> str:
        """``--name``, or one that differs for other code, arguments, variables, data or results."""
        if self.name:
            return self.name
        file = os.path.basename(self.script)
        work = self.source_dir or self.directory, self.script, self.command, self.arguments
        data = self.env_digest, sorted(self.channels.items()), self.output, self.checkpoints
        digest = zlib.crc32(ascii([work, data]).encode())
        stem = re.sub(r"\W+", "-", os.path.splitext(file)[0], flags=re.ASCII).strip("-")
        return f"{stem[:40] or 'job'}-{digest:08x}"
