"""The user's program, staged and ready to run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Mapping, Sequence

from trainlaunch.model.plan import Command
from trainlaunch.model.record import Record


@dataclass(frozen=True)
class EntryPoint(Record):
    name: str
    #: "script", "module", "package" or "executable".
    kind: str
    directory: str
    #: The start of the command line, such as ``python -- train.py``.
    launch: Sequence[str]
    args: Sequence[str] = ()
    #: The job's variables: ``SM_*`` and the like.
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    #: The variables that the launcher itself was given.
    inherited: Mapping[str, str] = field(default_factory=dict, repr=False)
    #: A framework's defaults, which yield to the user's variables and to a runner's defaults.
    defaults: Mapping[str, str] = field(default_factory=dict)
    #: Variables that get no default.
    omitted: Sequence[str] = ()

    def with_defaults(self, defaults: Mapping[str, str]) -> dict[str, str]:
        """The job's variables, and each default that the user has not set."""
        merged = {**self.defaults, **defaults}
        settled = {*self.inherited, *self.omitted}
        unset = {name: value for name, value in merged.items() if name not in settled}
        return {**unset, **self.env}

    def command(
        self, defaults: Mapping[str, str] | None = None, *, prefix: Sequence[str] = ()
    ) -> Command:
        """The command that runs the program, behind ``prefix`` if given."""
        return Command(
            self.name,
            (*prefix, *self.launch, *self.args),
            self.with_defaults(defaults or {}),
            self.directory,
        )
