"""``train local``."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import os
import subprocess
import sys
import tempfile
from typing import Sequence

from trainlaunch.local import workspace
from trainlaunch.local.control import Platform
from trainlaunch.local.hosts import Host, Hosts
from trainlaunch.local.interpreters import layered_python, variables_for
from trainlaunch.local.keeper import Keeper
from trainlaunch.local.loopback import LoopbackHosts
from trainlaunch.local.namespaces import NamespaceHosts
from trainlaunch.local.request import Request
from trainlaunch.local.summary import summarise
from trainlaunch.model.errors import LaunchError
from trainlaunch.staging import entry_points, steps
from trainlaunch.system.lines import outlet_to
from trainlaunch.system.relay import STDERR, STDOUT, Relay

log = logging.getLogger("trainlaunch")

_TRAIN = ("-m", "trainlaunch")
_COLOURS = (36, 33, 32, 35, 34, 31)


def run_locally(
    options: argparse.Namespace, script_arguments: Sequence[str], *, own_runner: bool
) -> int:
    """With ``own_runner``, the hosts run the program that has passed one to ``main``."""
    request = Request(options, script_arguments, _own_program() if own_runner else _TRAIN)
    if options.dry_run:
        with tempfile.TemporaryDirectory() as scratch:
            return _dry_run(request, workspace.prepare_output(scratch), options)
    output = workspace.prepare_output(options.output)
    checkpoints = os.path.abspath(options.checkpoints or os.path.join(output, "checkpoints"))
    os.makedirs(checkpoints, exist_ok=True)
    hosts, relays = [], []
    with _cluster(output, request.names, options.isolation) as cluster:
        pythons = {name: _lay_out(request, cluster, name, checkpoints) for name in request.names}
        for name, python in pythons.items():
            _install(request, python, cluster.path(name, "code"))
        if os.listdir(checkpoints):
            log.info("The hosts start with the checkpoints in %s", checkpoints)
        if len(request.names) == 1:
            # For breakpoint().
            cluster.stdin = None
        platform = Platform(options.stop_after, options.kill_host)
        for name, python in pythons.items():
            (out, out_end), (err, err_end) = os.pipe(), os.pipe()
            installed = {steps.INSTALLED_VARIABLE: os.path.join(cluster.base_dir(name), "code")}
            hosts.append(
                _start(request, cluster, name, [python], installed, checkpoints, out_end, err_end)
            )
            os.close(out_end)
            os.close(err_end)
            relays.append(Relay(out, outlet_to(STDOUT.write, _prefix(request.names, name, 1))))
            relays.append(Relay(err, outlet_to(STDERR.write, _prefix(request.names, name, 2))))
        platform.watch(hosts)
    for relay in relays:
        relay.finish()
        relay.ended.wait()
    return summarise(output, checkpoints, hosts, platform)


def _own_program() -> Sequence[str]:
    main = sys.modules["__main__"]
    if main.__spec__:
        # The hosts start in another folder, from which a module may not be found.
        search = f"import runpy, sys; sys.path.insert(0, {sys.path[0]!a}); "
        return "-c", f"{search}runpy.run_module({main.__spec__.name!a}, None, '__main__', True)"
    if not os.path.isfile(getattr(main, "__file__", "")):
        raise LaunchError("Each host must run the program that calls main(). Put it in a file.")
    return (os.path.abspath(str(main.__file__)),)


def _dry_run(request: Request, output: str, options: argparse.Namespace) -> int:
    plans = []
    os.mkdir(checkpoints := os.path.join(output, "checkpoints"))
    with _cluster(output, request.names, options.isolation) as cluster:
        for name in request.names:
            python = _lay_out(
                request, cluster, name, os.path.abspath(options.checkpoints or output)
            )
            argv = [python, "--dry-run", *(["--json"] if options.json else [])]
            host = _start(request, cluster, name, argv, {}, checkpoints, subprocess.PIPE, 2)
            plans.append(host.process.communicate()[0].decode())
            if host.process.returncode:
                return 1
    text = json.dumps(list(map(json.loads, plans)), indent=2) if options.json else "\n".join(plans)
    print(text.rstrip())
    return 0


def _cluster(output: str, names: Sequence[str], isolation: str | None) -> Hosts:
    cluster: Hosts | None = None
    if isolation != "loopback":
        try:
            cluster = NamespaceHosts(output, names)
        except LaunchError as error:
            if isolation:
                raise LaunchError(f"This user {error}. Use --isolation loopback.") from error
            log.info("Falling back, because this user %s", error)
    cluster = cluster or LoopbackHosts(output, names)
    log.info("The hosts run %s", cluster.description)
    return cluster


def _lay_out(request: Request, cluster: Hosts, name: str, checkpoints: str) -> str:
    """Returns the host's Python."""
    cluster.configure(name, request.hyperparameters, list(request.channels))
    skipped = {checkpoints, *request.channels.values()} - {request.source}
    workspace.copy_code(request.source, cluster.path(name, "code"), skipped)
    return layered_python(cluster.path(name, ".system", "python"))


def _install(request: Request, python: str, code: str) -> None:
    """Out here, because hosts in namespaces have no network."""
    kind = entry_points.kind_of(request.program, code)
    for command in steps.install_steps(request.environment, kind, code).values():
        log.info("For %s, %s", os.path.basename(os.path.dirname(code)), command.name)
        variables = {"PIP_QUIET": "1", **variables_for(python)}
        with contextlib.closing(Keeper()) as keeper:
            process = subprocess.Popen(
                [python, *command.argv[1:]], env=variables, cwd="/", stdout=2
            )
            keeper.keep(process.pid)
            if process.wait():
                raise LaunchError(f"{command.name} failed. The output above says why.")


def _start(
    request: Request,
    cluster: Hosts,
    name: str,
    argv: Sequence[str],
    variables: dict[str, str],
    checkpoints: str,
    output: int,
    errors: int,
) -> Host:
    python, *arguments = argv
    return cluster.start(
        name,
        [python, *request.launcher, *arguments],
        {"TRAINING_JOB_NAME": "local", **variables_for(python), **variables},
        output=output,
        errors=errors,
        read_only=workspace.channel_mounts(cluster.path(name), request.channels),
        shared={"/opt/ml/checkpoints": checkpoints},
    )


def _prefix(names: Sequence[str], name: str, descriptor: int) -> str | None:
    if len(names) == 1:
        return None
    plain = f"{name:{len(names[-1])}} |"
    if not os.isatty(descriptor) or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return f"{plain} "
    return f"\x1b[{_COLOURS[names.index(name) % len(_COLOURS)]}m{plain}\x1b[0m "
