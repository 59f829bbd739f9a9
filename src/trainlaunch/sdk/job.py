"""What ``attach`` needs of an SDK's object."""

from __future__ import annotations

import abc
from importlib import metadata
from typing import Any, ClassVar, Mapping

from trainlaunch.model.errors import LaunchError
from trainlaunch.platforms.sagemaker.toolkit import KEYS


class SdkJob(abc.ABC):
    """What ``attach`` needs of an SDK's object, whichever the version."""

    #: The object's class, the package that has it, and the major version that we know.
    sdk_class: ClassVar[str]
    package: ClassVar[str]
    major_version: ClassVar[str]

    def __init__(self, original: Any) -> None:
        self.original = original

    def check(self) -> None:
        """Raises LaunchError if the job cannot run on trainlaunch."""
        try:
            version = metadata.version(self.package)
        except metadata.PackageNotFoundError:
            version = "of an unknown version"
        if version.partition(".")[0] != self.major_version:
            raise LaunchError(
                f"attach does not know {self.package} {version}. "
                f"Install '{self.package}=={self.major_version}.*'."
            )

    def environment(self) -> Mapping[str, Any]:
        return self.original.environment or {}

    def set_environment(self, variables: dict[str, Any]) -> None:
        # A new dictionary, because other jobs may share the old one.
        self.original.environment = variables

    def has_script(self) -> bool:
        names = (*self.hyperparameters(), *self.environment())
        return KEYS["program"] in map(str.lower, names)

    @abc.abstractmethod
    def image(self) -> object:
        """Its address, or a pipeline's variable."""

    @abc.abstractmethod
    def hyperparameters(self) -> Mapping[str, Any]: ...

    @abc.abstractmethod
    def add_bundle(self) -> None:
        """Upload the bundle, and make it a channel in place of any earlier one."""


def cannot_serve(what: str) -> LaunchError:
    return LaunchError(
        f"This job is {what}. It has no script for trainlaunch to run, so submit it without attach."
    )
