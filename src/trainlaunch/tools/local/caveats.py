"""What ``train local`` says before the hosts start: how this run will differ from SageMaker's."""

from __future__ import annotations

import argparse
import logging
import os
import re

from trainlaunch.diagnosis.masking import Masker
from trainlaunch.model.errors import counted
from trainlaunch.platforms.sagemaker.toolkit import KEYS
from trainlaunch.tools.local import gpus
from trainlaunch.tools.local.hosts import Hosts
from trainlaunch.tools.local.layout import Inputs

log = logging.getLogger("trainlaunch")


def describe_replay(inputs: Inputs, cluster: Hosts, options: argparse.Namespace) -> None:
    job = inputs.job
    mask = Masker(job.hyperparameters, job.variables)
    missing = [*job.not_reproduced, _instances(inputs)]
    if job.checkpoint_uri and options.checkpoints != job.checkpoint_uri:
        missing.append(
            f"its checkpoints; to start from them, give --checkpoints {job.checkpoint_uri}"
        )
    if job.is_isolated:
        who = "the hosts and the installs" if cluster.reaches_outside else "the installs"
        missing.append(f"network isolation; here {who} can reach the network")
    for channel in job.channels.values():
        if channel.name in inputs.code.channels:
            continue
        if channel.max_files:
            missing.append(
                f"the channel {channel.name} beyond {counted(channel.max_files, 'file')}"
            )
        if channel.shuffle_seed is not None:
            missing.append(f"the order into which SageMaker shuffles {channel.name}")
    log.info("Not reproduced:%s", mask("".join(f"\n  - {item}" for item in missing)))
    given = {**job.hyperparameters, **job.variables, "its command": inputs.code.command}
    given.pop(KEYS["intermediate_destination"], None)
    addresses = {name: re.search(r"""s3[an]?://[^\s"']+""", given[name]) for name in given}
    if listed := "".join(f"\n  - {n}: {found[0]}" for n, found in addresses.items() if found):
        log.warning(
            "The script may write to these%s. Replace them with -- --NAME VALUE, --env "
            "or a SCRIPT:%s",
            "" if cluster.reaches_outside else ", once --network lets it reach S3",
            mask(listed),
        )


def _instances(inputs: Inputs) -> str:
    types = list(dict.fromkeys(group.instance_type for group in inputs.job.groups))
    listed = " and ".join(types)
    if any(map(gpus.has_gpus, types)):
        found = gpus.find_gpus({**os.environ, **inputs.job.variables})
        here = counted(len(found), "GPU") if found else "no GPU"
        return f"the GPUs, memory and disk of {listed}; this machine has {here}"
    if any(re.match(r"ml\.(trn|inf)", name) for name in types):
        return f"the Neuron devices, memory and disk of {listed}"
    return f"the CPUs, memory and disk of {listed}"
