"""PyTorch under SDK version 3, and in an image that has lost its entry point."""

import pytest

from service import HOOK, Image, assert_same_as_under_the_sdk
from training import assert_trained

pytestmark = pytest.mark.timeout(600)

PLAIN_GLOO = """
    import json, os, torch, torch.distributed as dist
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    hosts = json.loads(os.environ["SM_HOSTS"])
    rank = sorted(hosts, key=os.environ["MASTER_ADDR"].__ne__).index(os.environ["SM_CURRENT_HOST"])
    dist.init_process_group("gloo", rank=rank, world_size=len(hosts))
    value = torch.tensor(rank + 1)
    dist.all_reduce(value)
    print("RECORD", value.item(), flush=True)
    os._exit(0)
"""


def test_torchrun_gives_what_the_sdks_driver_gives(service, submitted, root):
    assert_same_as_under_the_sdk(service, submitted("sdk3", "unchanged")["torchrun"], Image())


def test_an_unchanged_model_trainer_trains_under_torchrun(service, submitted):
    job = service(
        submitted("sdk3", "unchanged")["torchrun_ddp"], Image(variables={"BASH_ENV": HOOK})
    )
    assert_trained(job.start(hostname="aws"), 4)
    assert "Running Torchrun Driver" not in job.logs


def test_plain_gloo_works_in_awss_container_on_hosts_that_share_a_name(cluster):
    module = {"SAGEMAKER_TRAINING_MODULE": "sagemaker_pytorch_container.training:main"}
    job = cluster({"t.py": PLAIN_GLOO}, {}, module).start(hostname="aws").succeeds()
    assert job.records() == [3, 3]
