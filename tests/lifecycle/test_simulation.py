"""No schedule of faults, stops and restarts gives a hang, a false success or a disagreement."""

import collections

import pytest

from simulation import World

pytestmark = pytest.mark.quick

BATCH = 500
batches = [0, *(pytest.param(n, marks=pytest.mark.thorough) for n in range(1, 10_000 // BATCH))]


@pytest.mark.parametrize("batch", batches)
def test_seeded_schedules(batch):
    seen = collections.Counter()
    for seed in range(batch * BATCH, (batch + 1) * BATCH):
        world = World(seed)
        try:
            world.run().check()
        except Exception as error:
            raise AssertionError(f"seed {seed}: {world.shape} with {world.faults}") from error
        for host in world.living()[:1]:
            seen[host.outcome.succeeded, host.outcome.stopped, host.attempt > 0] += 1
    # The schedules do reach every kind of ending, with and without a restart.
    assert len(seen) >= 7, seen
