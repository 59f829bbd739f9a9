"""A few of the planted faults, with the real frameworks."""

import contextlib

import pytest

from planted import Case, findings_of


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case("slow_loader", "torch", step=0.2), marks=pytest.mark.smoke),
        Case("slow_saves", "trainer", step=0.2),
        Case("slow_rank", "lightning", step=0.2),
    ],
    ids=lambda case: f"{case.case} with {case.framework}",
)
def test_a_fault_is_named(tmp_path, case):
    with contextlib.closing(case.start(tmp_path)) as job:
        job.wait_for("Finding: ", hosts=job.order[:1])
        assert case.is_named_in(findings_of(job)[0], job), job.logs
