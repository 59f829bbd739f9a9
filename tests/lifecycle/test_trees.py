"""Seeded process trees against the pure code. `make chaos` runs more of them for real."""

import collections

import pytest

import trees

pytestmark = pytest.mark.quick

BATCH = 250
batches = [0, *(pytest.param(n, marks=pytest.mark.thorough) for n in range(1, 10_000 // BATCH))]


@pytest.mark.parametrize("batch", batches)
def test_seeded_trees(batch):
    seeds = range(batch * BATCH, (batch + 1) * BATCH)
    seen = collections.Counter(trees.check(seed, trees.check_pure).event for seed in seeds)
    assert set(seen) == set(trees.EVENTS)
