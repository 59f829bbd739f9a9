"""Fetches, installs and runs the user's program."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, Mapping, Sequence

from sagemaker_training import environment, modules, params, process, runner
from trainlaunch.staging import entry_points as _entry_points
from trainlaunch.staging.fetch import fetch as _fetch


def run(
    uri: str,
    user_entry_point: str,
    args: Sequence[str],
    env_vars: Mapping[str, str] | None = None,
    wait: bool = True,
    capture_error: bool = False,
    runner_type: runner.RunnerType | process.ProcessRunner = runner.ProcessRunnerType,
    extra_opts: Mapping[str, Any] | None = None,
) -> Any:
    """Returns the process. Raises if it fails, or with ``wait=False``, if it cannot start."""
    environment.write_env_vars(env_vars)
    chosen = runner.get(runner_type, user_entry_point, args, env_vars, extra_opts)
    if chosen is runner_type:
        # The caller's own runner may do anything, so the code must be there first.
        name = process.validate_entry_point(user_entry_point)
        if uri != environment.code_dir and not _entry_points.is_there(name, environment.code_dir):
            with process._as_client_error():
                _fetch(uri, environment.code_dir, os.environ.get(params.REGION_NAME_ENV))
        install(user_entry_point, environment.code_dir, capture_error)
        if type(chosen).run.__module__.partition(".")[0] != __package__:
            return chosen.run(wait, capture_error)
    else:
        # The job stages the code after joining the other hosts, so that they hear of a failure.
        chosen._source = uri
        _make_importable(environment.code_dir)
    return chosen.run(wait=wait, capture_error=capture_error)


def install(name: str, path: str = environment.code_dir, capture_error: bool = False) -> None:
    _make_importable(path)
    kind = _entry_points.kind_of(process.validate_entry_point(name), path)
    if kind == "executable" and os.path.isfile(os.path.join(path, name)):
        # The caller may start it by itself.
        with contextlib.suppress(OSError):
            os.chmod(os.path.join(path, name), os.stat(os.path.join(path, name)).st_mode | 0o111)
    modules._pip(kind, path)


def _make_importable(path: str) -> None:
    if path not in sys.path:
        sys.path.insert(0, path)
