"""Ordinary scripts reach an uninterrupted run's weights through stops, crashes and lost hosts."""

import dataclasses
import random
import sysconfig
from pathlib import Path

import pytest

import interruptions
from service import stand_in
from training import assert_stops_and_resumes

pytestmark = pytest.mark.timeout(1200)

STOP, CRASH, LOSS = ((fault, True) for fault in interruptions.FAULTS)


@pytest.mark.parametrize(
    "framework, faults",
    [
        ("trainer", [LOSS, STOP]),
        ("trl", [CRASH, STOP, LOSS]),
        pytest.param("lightning", [CRASH], marks=pytest.mark.smoke),
        ("lightning", [STOP, LOSS]),
        ("deepspeed", [CRASH, LOSS, STOP]),
        pytest.param("fsdp", [LOSS, CRASH], marks=pytest.mark.smoke),
    ],
)
def test_the_weights_are_an_uninterrupted_runs(framework, faults):
    interruptions.run(framework, faults, seed=1)


@pytest.mark.smoke
def test_so_they_are_through_attach_in_a_stock_image(service, submitted, tmp_path):
    # The image has the frameworks, and neither trainlaunch nor our sagemaker_training.
    (packages := tmp_path / "packages").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.startswith(("trainlaunch", "sagemaker")):
            (packages / path.name).symlink_to(path)
    image = stand_in("pytorch")
    image = dataclasses.replace(image, variables={**image.variables, "PYTHONPATH": packages})
    request = submitted("sdk3", "autosaved")["on_spot"]

    def make_job():
        return service(request, image, interruptions.OFFLINE)

    job = interruptions.survive(make_job, tmp_path, [CRASH, STOP], random.Random(2))
    assert interruptions.weights_of(job) == interruptions.reference("trainer")
    assert list(job.path("algo-1", ".system/tmp").glob("trainlaunch-bundle-*"))


def test_the_manuals_fsdp_job_saves_on_a_stop_and_resumes(tmp_path):
    assert_stops_and_resumes(tmp_path, "fsdp")
