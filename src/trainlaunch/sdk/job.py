"""What ``attach`` does in either SDK: it marks the job, and amends each request made of it.

The job's own fields are never changed. So whatever the user assigns to them later, and whatever
the SDK fills in from its config file, is in the request by the time that we add to it.
"""

from __future__ import annotations

import abc
import functools
import inspect
import operator
import types
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Callable, ClassVar, Mapping, Sequence

from trainlaunch.model.errors import LaunchError
from trainlaunch.model.record import Record
from trainlaunch.platforms.sagemaker.takeover import BUNDLE_CHANNEL, SPOT_VARIABLE
from trainlaunch.platforms.sagemaker.toolkit import KEYS
from trainlaunch.sdk import images, variables

_MARK = "_trainlaunch"
_MOST_CHANNELS = 20


@dataclass(frozen=True)
class JobRequest(Record):
    """The parts of a training job's request that ``attach`` adds to."""

    variables: Mapping[str, Any]
    #: In the API's form, or as the SDK's own objects.
    channels: Sequence[Any]
    #: What the container is started with, if the SDK replaces the image's own entry point.
    entry_point: Sequence[str] = ()
    is_tuning: bool = False


class SdkJob(abc.ABC):
    """An SDK's object, whichever the version."""

    #: The object's class, the package that has it, and the major version that we know.
    sdk_class: ClassVar[str]
    package: ClassVar[str]
    major_version: ClassVar[str]
    #: How its user gives the checkpoints an address.
    checkpoint_option: ClassVar[str]

    def __init__(self, original: Any) -> None:
        self.original = original

    def attach(self, settings: Mapping[str, Any]) -> None:
        self.check()
        merged = {**self._private().get(_MARK, {}), **settings}
        self._with_settings(self.original.environment or {}, merged)
        self.hook_into_sdk()
        self._private()[_MARK] = merged

    def amended(self, request: JobRequest) -> JobRequest:
        """The request with trainlaunch in it. Raises LaunchError if that cannot be sent."""
        self.check()
        found = self._with_settings(request.variables, self._private()[_MARK])
        if self.is_on_spot() and not self.has_checkpoints():
            found[SPOT_VARIABLE] = "1"
        found, entry_point = variables.with_way_in(found, request.entry_point)
        variables.check_limits(found, request.variables, is_tuning=request.is_tuning)
        described = [(channel, self.in_api_form(channel)) for channel in request.channels]
        others = [own for own, api in described if api["ChannelName"] != BUNDLE_CHANNEL]
        if len(others) >= _MOST_CHANNELS:
            raise LaunchError(
                f"With trainlaunch's, the job would have {len(others) + 1} channels, and SageMaker "
                f"allows {_MOST_CHANNELS}. Put the data of two under one prefix."
            )
        # The service wants instance groups on every channel or on none.
        has_groups = any(_instance_groups(api) for _, api in described)
        ours = self.bundle_channel(self.instance_groups() if has_groups else None)
        return request.replace(variables=found, channels=[*others, ours], entry_point=entry_point)

    def check(self) -> None:
        """Raises LaunchError if the job cannot run on trainlaunch."""
        try:
            version = metadata.version(self.package)
        except metadata.PackageNotFoundError:
            version = "of an unknown version"
        if version.partition(".")[0] != self.major_version:
            raise self._unknown_sdk(version)
        self.check_kind()
        images.check(self.image(), has_script=self.has_script())

    def has_script(self) -> bool:
        names = (*self.hyperparameters(), *(self.original.environment or ()))
        return KEYS["program"] in map(str.lower, names)

    def in_api_form(self, channel: Any) -> Mapping[str, Any]:
        return dict(channel)

    @classmethod
    def after(cls, owner: Any, name: str, job_at: str, amend: Callable[[Any, Any], None]) -> None:
        """Has ``amend`` called with a marked job, and the result of an SDK's function for it.

        ``job_at`` names the function's argument that is the job, or an attribute of one.
        The SDKs have no public way to change a request that they put into a pipeline or a queue.
        """
        member = inspect.getattr_static(owner, name, None)
        function = getattr(member, "__func__", member)
        if function is None:
            raise cls._unknown_sdk(metadata.version(cls.package))
        if hasattr(function, _MARK):
            return

        @functools.wraps(function)
        def wrapper(*arguments: Any, **named: Any) -> Any:
            result = function(*arguments, **named)
            bound = inspect.signature(function).bind(*arguments, **named).arguments
            job = cls(operator.attrgetter(job_at)(types.SimpleNamespace(**bound)))
            if _MARK in job._private():
                amend(job, result)
            return result

        setattr(wrapper, _MARK, True)
        # A classmethod or a staticmethod stays one.
        setattr(owner, name, wrapper if member is function else type(member)(wrapper))

    @abc.abstractmethod
    def check_kind(self) -> None:
        """Raises LaunchError if the job has no script, or starts it in a way of its own."""

    @abc.abstractmethod
    def image(self) -> object:
        """Its address, or a pipeline's variable."""

    @abc.abstractmethod
    def hyperparameters(self) -> Mapping[str, Any]: ...

    @abc.abstractmethod
    def has_checkpoints(self) -> bool: ...

    @abc.abstractmethod
    def is_on_spot(self) -> bool: ...

    @abc.abstractmethod
    def instance_groups(self) -> list[Any]:
        """Their names."""

    @abc.abstractmethod
    def hook_into_sdk(self) -> None:
        """Calls ``after`` for each function in which the SDK makes a request of a job."""

    @abc.abstractmethod
    def bundle_channel(self, groups: list[Any] | None) -> Any:
        """Uploads the bundle, and gives its channel."""

    def _with_settings(self, own: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
        found = variables.with_settings(own, self.hyperparameters(), settings)
        if (
            variables.settings_in(self.hyperparameters(), found).autosave
            and not self.has_checkpoints()
        ):
            raise LaunchError(
                "With autosave, the job needs an address in S3 for its checkpoints, or they are "
                f"lost when it ends. Give it {self.checkpoint_option}."
            )
        return found

    def _private(self) -> dict[str, Any]:
        """Where the mark is kept, so that a copy of the job has it too."""
        private = getattr(self.original, "__pydantic_private__", None)
        return getattr(self.original, "__dict__", {}) if private is None else private

    @classmethod
    def _unknown_sdk(cls, version: str) -> LaunchError:
        return LaunchError(
            f"attach does not know {cls.package} {version}. "
            f"Run: pip install --upgrade '{cls.package}=={cls.major_version}.*'"
        )


def _instance_groups(channel: Mapping[str, Any]) -> object:
    return channel["DataSource"].get("S3DataSource", {}).get("InstanceGroupNames")
