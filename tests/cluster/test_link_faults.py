"""Trouble on the link that is no lost host."""

import threading

import pytest

DIRECT = {"sagemaker_launcher_distribution": "direct"}
SCRIPT = """
    import os, time
    print("underway in attempt", os.environ["SM_RESTART_COUNT"])
    while os.environ["SM_RESTART_COUNT"] == "0" and not os.path.exists("/opt/ml/enough"):
        if os.path.exists("/opt/ml/fail"):
            raise KeyError("label")
        time.sleep(0.02)
"""


def running(cluster, **settings):
    given = {f"sagemaker_launcher_{name}": value for name, value in settings.items()}
    job = cluster({"t.py": SCRIPT}, {**DIRECT, **given}).start()
    job.wait_for("underway")
    return job


@pytest.mark.parametrize("host", ["algo-1", "algo-2"])
def test_a_reset_connection_is_dialled_again(cluster, host):
    job = running(cluster, peer_timeout=0)
    seen = set()
    for _ in range(3):
        seen.add(job.reset_link(host))
    assert len(seen) == 3
    for name in job.names:
        job.path(name, "enough").touch()
    job.succeeds()


@pytest.mark.parametrize("host, other", [("algo-1", "algo-2"), ("algo-2", "algo-1")])
def test_a_host_that_is_killed_with_unread_data_is_still_lost(cluster, host, other):
    """Its kernel then resets the connection, in place of closing it."""
    job = running(cluster, peer_timeout=0)
    job.signal_all(host, 19)
    threading.Event().wait(1)
    job.kill(host)
    assert job.fails(other).startswith(f"{host}: lost this host: its connection closed")


@pytest.mark.parametrize("restarts", [0, 1])
@pytest.mark.parametrize("culprit", ["algo-1", "algo-2"])
def test_a_rank_fails_during_a_short_partition(cluster, culprit, restarts):
    job = running(cluster, max_restarts=restarts)
    job.cluster.set_link("algo-1", connected=False)
    job.path(culprit, "fail").touch()
    job.wait_for("KeyError", hosts=[culprit])
    threading.Event().wait(4)
    job.cluster.set_link("algo-1", connected=True)
    cause = f"{culprit} rank {job.order.index(culprit)}: KeyError"
    if restarts:
        assert job.succeeds().logs.count(f"Restart 1 of 1, after: {cause}") == 2
    else:
        assert job.fails().startswith(cause)
