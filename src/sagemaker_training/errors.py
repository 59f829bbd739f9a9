"""The exception classes that containers catch."""

from __future__ import annotations

import os
from typing import Any

from trainlaunch.model.outcome import Failure as _Failure


class ClientError(Exception):
    """The fault lies with the user's code or settings."""

    #: Set when a job failed. ``train`` reports this in place of a traceback.
    failure: _Failure | None = None


class SMTrainingCompilerConfigurationError(Exception):
    """The job cannot run under torch_xla."""

    failure: _Failure | None = None


class _CalledProcessError(ClientError):
    """A command has failed. Its message has the form that containers parse."""

    def __init__(
        self, cmd: Any, return_code: Any = None, output: Any = None, info: Any = None
    ) -> None:
        super().__init__(cmd, return_code, output, info)
        self.cmd = cmd
        self.return_code = str(return_code)
        self.output = output
        self.extra_info = info

    def __str__(self) -> str:
        output = self.output or ""
        if isinstance(output, bytes):
            output = output.decode(errors="replace")
        lines = [
            f"{type(self).__name__}:",
            f"ExitCode {self.return_code}",
            f'ErrorMessage "{output}"',
        ]
        if self.extra_info is not None:
            lines.append(f'ExtraInfo "{self.extra_info}"')
        return "\n".join([*lines, f'Command "{self.cmd}"'])


class ExecuteUserScriptError(_CalledProcessError):
    """The entry point failed."""


class InstallModuleError(_CalledProcessError):
    """pip could not install the user's package."""


class InstallRequirementsError(_CalledProcessError):
    """pip could not install requirements.txt."""


class _PackageRequirementsError(InstallRequirementsError, InstallModuleError):
    """A failure of the requirements that is also one of the package.

    Beside a setup.py, the original installs both in one step, which fails as the package.
    """


# Its message starts with this name.
_PackageRequirementsError.__name__ = InstallRequirementsError.__name__


def _requirements_error(directory: str) -> type[InstallRequirementsError]:
    if os.path.isfile(os.path.join(directory, "setup.py")):
        return _PackageRequirementsError
    return InstallRequirementsError


class ImportModuleError(ClientError):
    """The user's module raised while it was imported."""


class ChannelDoesNotExistError(Exception):
    """The job has no channel of that name."""

    def __init__(self, channel_name: str) -> None:
        super().__init__(f"Channel {channel_name} is not a valid channel")


class UnsupportedFormatError(Exception):
    """No encoder knows that content type."""

    def __init__(self, content_type: str, **kwargs: Any) -> None:
        self.message = f"Content type {content_type} is not supported. Use JSON, CSV or NPY."
        super().__init__(self.message)
