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
from pathlib import Path
from typing import Callable, Iterator, Sequence

from trainlaunch.model.errors import LaunchError, counted, using
from trainlaunch.model.hyperparameters import decode
from trainlaunch.platforms.sagemaker.toolkit import check_process_count
from trainlaunch.tools.local import caveats, checkpoints, workspace
from trainlaunch.tools.local.cache import Cache
from trainlaunch.tools.local.channels import Channels
from trainlaunch.tools.local.code import toolkit_code
from trainlaunch.tools.local.control import Controller
from trainlaunch.tools.local.drivers import driver_code
from trainlaunch.tools.local.hosts import Hosts, RunningHost
from trainlaunch.tools.local.layout import Inputs, Layout
from trainlaunch.tools.local.logs import Logs
from trainlaunch.tools.local.loopback import LoopbackHosts
from trainlaunch.tools.local.namespaces import NamespaceHosts
from trainlaunch.tools.local.request import Request, read_request
from trainlaunch.tools.local.summary import Summary

log = logging.getLogger("trainlaunch")

_TRAIN = ("-m", "trainlaunch")


def run_locally(
    options: argparse.Namespace, script_arguments: Sequence[str], *, own_runner: bool
) -> int:
    """Runs ``train local``, and gives its exit status.

    With ``own_runner``, the hosts run the program that has passed one to ``main``.
    """
    launcher = _own_program() if own_runner else _TRAIN
    request = read_request(options, script_arguments)
    if not options.dry_run:
        workspace.check_output(options.output, _inputs(request, options))
    if request.is_replay:
        log.info("Replaying %s on %s", request.job.name, counted(len(request.job.hosts), "host"))
    cache = Cache(options.cache, request.job.region)
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="trainlaunch-"))
        find_code = driver_code if request.is_model_trainers else toolkit_code
        job, code = find_code(request.job, options, cache, scratch)
        code = code.replace(excluded=(*code.excluded, *options.exclude))
        channels = Channels(job, cache, code.channels)
        inputs = Inputs(job, code, channels, launcher, request.is_replay)
        if options.dry_run:
            # A plan needs no data, but it may need more hyperparameters.
            channels.fetch([request.settings.hyperparameters_file.partition("/")[0]])
            output = stack.enter_context(workspace.claimed_output(f"{scratch}/output"))
            return _dry_run(inputs, output, options)
        channels.fetch(job.channels)
        place = options.output or tempfile.gettempdir()
        with using(place, "Give another --output."), workspace.claimed_output(
            options.output
        ) as output:
            return _run(inputs, request, cache, options, output, laid_out=stack.close)


def _inputs(request: Request, options: argparse.Namespace) -> dict[str, str]:
    """The paths that the run may read, by the words that give them."""
    job = request.job
    paths = {f"--channel {name}": channel.location for name, channel in job.channels.items()}
    paths.update({"--checkpoints": options.checkpoints, "--cache": options.cache})
    paths.update({"--source-dir": options.source_dir, "The script": options.script})
    for name, value in {**job.hyperparameters, **job.variables}.items():
        if os.path.isabs(path := str(decode(value))) and os.path.exists(path):
            paths[f"The value of {name}"] = path
    return {words: path for words, path in paths.items() if path}


def _own_program() -> Sequence[str]:
    main = sys.modules["__main__"]
    if main.__spec__:
        # The hosts start in another folder, from which a module may not be found.
        search = f"import runpy, sys; sys.path.insert(0, {sys.path[0]!a}); "
        return "-c", f"{search}runpy.run_module({main.__spec__.name!a}, None, '__main__', True)"
    if not os.path.isfile(getattr(main, "__file__", "")):
        raise LaunchError("Each host must run the program that calls main(). Put it in a file.")
    return (os.path.abspath(str(main.__file__)),)


def _run(
    inputs: Inputs,
    request: Request,
    cache: Cache,
    options: argparse.Namespace,
    output: str,
    laid_out: Callable[[], None],
) -> int:
    """``laid_out`` is called once the hosts have their copies of the code."""
    job = inputs.job
    store = checkpoints.prepare_store(options.checkpoints, output, cache)
    # A lone host needs no copy to be separate, unless the job has its own path for them.
    is_alone = len(job.hosts) == 1 and not request.is_replay
    mode = options.checkpoint_mode or ("shared" if is_alone else "separate")
    with open(os.path.join(output, workspace.METRICS), "w") as file:
        json.dump([metric.to_api() for metric in job.metrics], file, indent=2)
    with contextlib.ExitStack() as afterwards:
        with _cluster(output, inputs, options) as cluster:
            layout = Layout(inputs, cluster, store, shared=mode == "shared")
            afterwards.callback(layout.tidy)
            _lay_out(layout, inputs, options)
            laid_out()
            for name in job.hosts:
                layout.install(name)
            summary = Summary(request, output, store, is_offline=not cluster.reaches_outside)
            if os.listdir(store):
                log.info("The hosts start with the checkpoints in %s", store)
            if mode == "separate":
                folders = {name: layout.checkpoint_folder(name) for name in job.hosts}
                separate = checkpoints.SeparateCheckpoints.lay_out(store, folders, output)
                afterwards.callback(separate.tidy)
            if len(job.hosts) == 1:
                # For breakpoint().
                cluster.stdin = None
            platform = Controller(
                options.stop_after, options.kill_host, options.stop_on, options.kill_host_on
            )
            hosts = _watch(layout, inputs, cluster, platform, summary)
        if platform.fault:
            Path(output, workspace.FAULT).write_text(platform.fault, "utf-8", "replace")
        if mode == "separate":
            summary.add_clashes(separate.collect(since=summary.restarted_at()), "the checkpoint ")
        return summary.print(hosts, platform)


def _watch(
    layout: Layout, inputs: Inputs, cluster: Hosts, platform: Controller, summary: Summary
) -> list[RunningHost]:
    """Starts the hosts, and returns when they have ended and their output has been shown."""
    hosts = []
    folder = os.path.join(cluster.directory, workspace.LOGS)
    triggers = [*platform.triggers, *summary.triggers]
    with contextlib.ExitStack() as stack:
        logs = Logs(folder, cluster.names, [tally.add for tally in summary.tallies], triggers)
        stack.callback(logs.close)
        feeders = stack.enter_context(contextlib.ExitStack())
        # First of all, because a process that is left could hold a FIFO open.
        stack.callback(cluster.close)
        for name in cluster.names:
            for feeder in inputs.channels.feeders(name, cluster.path(name), platform.fail):
                feeders.callback(feeder.close)
            ends = logs.open(name)
            hosts.append(layout.start(name, *ends))
            for end in ends:
                os.close(end)
        platform.watch(hosts)
    return hosts


def _dry_run(inputs: Inputs, output: str, options: argparse.Namespace) -> int:
    plans = []
    with _cluster(output, inputs, options) as cluster:
        layout = Layout(
            inputs, cluster, os.path.abspath(options.checkpoints or output), shared=False
        )
        _lay_out(layout, inputs, options)
        for name in cluster.names:
            arguments = ["--dry-run", "--json"] if options.json else ["--dry-run"]
            host = layout.start(name, subprocess.PIPE, 2, *arguments)
            plans.append(host.process.communicate()[0].decode())
            if host.process.returncode:
                return 1
    text = json.dumps(list(map(json.loads, plans)), indent=2) if options.json else "\n".join(plans)
    print(text.rstrip())
    return 0


def _lay_out(layout: Layout, inputs: Inputs, options: argparse.Namespace) -> None:
    layout.make()
    # A runner of the user's own may do anything with the number.
    if options.processes_per_host and inputs.launcher == _TRAIN:
        check_process_count(layout.environment(inputs.job.hosts[0]))


@contextlib.contextmanager
def _cluster(output: str, inputs: Inputs, options: argparse.Namespace) -> Iterator[Hosts]:
    cluster: Hosts | None = None
    if options.isolation != "loopback":
        try:
            cluster = NamespaceHosts(output, inputs.job.hosts)
        except LaunchError as error:
            if options.isolation:
                raise LaunchError(f"This user {error}. Use --isolation loopback.") from error
            log.info("Falling back, because this user %s", error)
    with cluster or LoopbackHosts(output, inputs.job.hosts) as cluster:
        if options.network and isinstance(cluster, NamespaceHosts):
            cluster.connect()
        log.info("The hosts run %s", cluster.description)
        if inputs.is_replay:
            caveats.describe_replay(inputs, cluster, options)
        yield cluster
