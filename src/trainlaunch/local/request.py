"""The job that the arguments of ``train local`` ask for."""

from __future__ import annotations

import argparse
import functools
import json
import os
import re
from typing import Sequence

from trainlaunch.model.environment import Environment
from trainlaunch.model.errors import LaunchError, setting_key, suggest
from trainlaunch.platforms.settings import load_settings
from trainlaunch.platforms.toolkit import KEYS, SWITCHES
from trainlaunch.staging import entry_points


class Request:
    def __init__(
        self, options: argparse.Namespace, script_arguments: Sequence[str], launcher: Sequence[str]
    ) -> None:
        #: Python's arguments for the program that each host runs.
        self.launcher = launcher
        self.source, self.program = _locate(options.script, options.source_dir)
        self.channels = dict(map(_channel, options.channel))
        self.names = [f"algo-{number}" for number in range(1, options.hosts + 1)]
        self.hyperparameters = {KEYS["program"]: json.dumps(self.program)}
        if options.distribution in SWITCHES:
            self.hyperparameters[SWITCHES[options.distribution]] = "true"
        elif options.distribution:
            self.hyperparameters[setting_key("distribution")] = options.distribution
        if options.processes_per_host:
            self.hyperparameters[KEYS["processes_per_host"]] = str(options.processes_per_host)
        self.hyperparameters.update(map(_setting, options.set))
        self.hyperparameters.update(_hyperparameters(script_arguments))
        # Once, here, instead of on every host.
        self.settings = load_settings(self.hyperparameters, os.environ)
        for name, _ in options.kill_host:
            if name not in self.names:
                raise LaunchError(f"--kill-host names {name}. {suggest(name, self.names)}")

    @functools.cached_property
    def environment(self) -> Environment:
        """Enough of the job to install for it."""
        alone = Environment.load(
            resource_config={"hosts": self.names[:1]}, input_data_config={}, hyperparameters={}
        )
        return alone.replace(settings=self.settings)


def _setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise LaunchError(f"--set {text} must be NAME=VALUE, such as hang_timeout=60.")
    return setting_key(name.replace("-", "_")), value


def _locate(script: str, source_dir: str | None) -> tuple[str, str]:
    source = os.path.abspath(source_dir or os.path.dirname(script))
    if not os.path.isdir(source):
        raise LaunchError(f"The source directory {source} does not exist.")
    # With --source-dir, the script may be named from there or from here.
    from_source = source_dir and (
        os.path.exists(os.path.join(source, script)) or not os.path.exists(script)
    )
    program = os.path.relpath(os.path.join(source, script) if from_source else script, source)
    if program.startswith("../"):
        raise LaunchError(f"{script} is outside {source}. Give a --source-dir that holds it.")
    kind = entry_points.kind_of(entry_points.check_name(program, source), source)
    # For its complaints.
    entry_points.launch_arguments(program, kind, source)
    return source, program


def _channel(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,64}", name) or not name.strip(".") or not path:
        raise LaunchError(f"--channel {text} must be NAME=PATH, such as train=./data.")
    if not os.path.exists(path):
        raise LaunchError(f"The path {path} of the channel {name} does not exist.")
    return name, os.path.abspath(path)


def _hyperparameters(arguments: Sequence[str]) -> dict[str, str]:
    found, words = {}, iter(arguments)
    for word in words:
        name, equals, attached = word.lstrip("-").partition("=")
        value = attached if equals else next(words, None)
        if (
            not word.startswith("-")
            or not name
            or value is None
            or (value.startswith("--") and not equals)
        ):
            raise LaunchError(
                f"Hyperparameters come in pairs, as --key value, and {word} has no partner. For a "
                "bare switch, give it the value true and use --set arg_style=flags."
            )
        found[name] = value
    return found
