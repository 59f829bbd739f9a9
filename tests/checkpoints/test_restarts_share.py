"""What real hosts find in their folders after a restart, and when there is none."""

import contextlib
import signal
import textwrap

import pytest

from checkpoint_files import put, tree_of
from harness import TRAIN, settings

DIRECT = settings(distribution="direct", max_restarts=2)
CAUSE = "algo-1 rank 1: KeyError: 'the fault'"


def script(first, then=""):
    """Each host runs `first`, algo-2 before algo-1, which then fails. A restart runs `then`."""
    return "\n".join(
        map(
            textwrap.dedent,
            [
                """
                import json, os, pathlib, socket, time
                HOST = os.environ["SM_CURRENT_HOST"]
                C, M = (pathlib.Path(os.environ[f"SM_{n}_DIR"]) for n in ("CHECKPOINT", "MODEL"))
                if os.environ["SM_RESTART_COUNT"] != "0":
                    found = {str(p)[8:]: p.read_text() for f in (C, M) for p in f.rglob("*") if p.is_file()}
                    print("RECORD", json.dumps(found))
                """,
                textwrap.indent(textwrap.dedent(then), "    "),
                """
                if os.environ["SM_RESTART_COUNT"] != "0":
                    raise SystemExit
                while HOST == "algo-1" and socket.socket().connect_ex(("algo-2", 9000)):
                    time.sleep(0.05)
                # More than the doubt in the measure of the clocks.
                time.sleep(0.2)
                """,
                first,
                """
                if HOST == "algo-1":
                    raise KeyError("the fault")
                with socket.create_server(("", 9000 + (HOST != "algo-2"))):
                    time.sleep(200)
                """,
            ],
        )
    )


SAVES = """
    for folder in (C, M):
        (folder / "last").write_text(HOST)
        (folder / f"shard-{HOST}").write_text(HOST)
    if HOST == "algo-2":
        (C / "old").unlink()
"""
MODULE = {"SAGEMAKER_TRAINING_MODULE": "container:main", "PYTHONPATH": "/opt/ml/code"}
CONTAINER = "from sagemaker_training import entry_point\ndef main(): entry_point.run('/opt/ml/code', 't.py', [])"


@pytest.mark.parametrize(
    "given, variables",
    [
        pytest.param(DIRECT, {}, marks=pytest.mark.quick),
        (DIRECT, MODULE),
        (settings(distribution="mpi", max_restarts=1), {"SAGEMAKER_LAUNCHER_SECRET": "s" * 20}),
        (settings(max_restarts=1), {}),
    ],
    ids=["direct", "training module", "mpi with a secret", "no distribution"],
)
def test_a_restart_sees_what_a_new_job_would_and_the_model_gains_no_copy(cluster, given, variables):
    job = cluster({"t.py": script(SAVES), "container.py": CONTAINER}, given, variables)
    for host in job.names:
        put(job.path(host, "checkpoints"), {"old": b"0"})
    both = {"last": "algo-1", "shard-algo-1": "algo-1", "shard-algo-2": "algo-2"}
    expected = {f"{top}/{name}": both[name] for top in ("checkpoints", "model") for name in both}
    assert job.start().succeeds().records() == [expected] * 2
    for host in job.names:
        assert sorted(tree_of(job.path(host, "model"))) == ["last", f"shard-{host}"]
    assert job.count("have written 1 file in /opt/ml/checkpoints differently, such as 'last'") == 2


AN_HOUR_AHEAD = """
    import os, time
    from trainlaunch.checkpoints import folder
    HOUR, time_ns, walk, fstat = 3600 * 10**9, time.time_ns, folder.SharedFolder._walk, os.fstat
    class Ahead:
        def __init__(self, status): self.status = status
        def __getattr__(self, name): return getattr(self.status, name) + HOUR * name.endswith("time_ns")
    folder.SharedFolder._walk = lambda self: ((name, Ahead(status)) for name, status in walk(self))
    os.fstat = lambda descriptor: Ahead(fstat(descriptor))
    if os.environ["AHEAD"] == "host":
        time.time_ns = lambda: time_ns() + HOUR
    import trainlaunch; trainlaunch.main()
"""


@pytest.mark.parametrize("what", ["host", "file server"])
def test_a_clock_that_is_ahead_does_not_make_an_older_file_win(cluster, what):
    """A namespace cannot have a time of day of its own, so this launcher's readings are moved."""
    job = cluster({"t.py": script("(C / 'last').write_text(HOST)"), "a.py": AN_HOUR_AHEAD}, DIRECT)
    job.start("algo-2", argv=["python", "/opt/ml/code/a.py"], variables={"AHEAD": what})
    assert job.start("algo-1").succeeds().records() == [{"checkpoints/last": "algo-1"}] * 2


LARGE = """
    if HOST == "algo-1":
        (M / "small").write_text("1")
        open(M / "large", "w").truncate({})
"""


def assert_not_restarted(job, reason, why):
    first, second = reason.splitlines()[:2]
    assert first == CAUSE and second.startswith("No restart: ") and why in second, reason
    assert job.records() == []


def test_without_room_there_is_no_restart(cluster):
    job = cluster({"t.py": script(LARGE.format(10**7))}, DIRECT).start("algo-1")
    small = 'mount -t tmpfs -o size=1m tmpfs /opt/ml/model && exec "$0"'
    job.start("algo-2", argv=["sh", "-c", small, TRAIN])
    assert_not_restarted(
        job,
        job.fails(),
        "algo-2: the checkpoints could not be shared: the other hosts' files need 10 MB in /opt/ml/model",
    )


def await_receiving(job, host):
    while job.hosts[host].process.poll() is None:
        with contextlib.suppress(FileNotFoundError):
            if any(p.stat().st_size for p in job.path(host, "model").glob(".trainlaunch-*")):
                return
    raise AssertionError(job.logs)


def slowed(job):
    """The sharing then outlasts the test."""
    code = "import os; exit(os.system('tc qdisc add dev eth0 root tbf rate 20mbit burst 32k latency 50ms'))"
    with job.run_on("algo-1", code) as process:
        assert process.wait() == 0
    return job


@pytest.mark.parametrize("lost, other", [("algo-1", "algo-2"), ("algo-2", "algo-1")])
def test_a_host_that_is_lost_meanwhile_leaves_the_original_cause(cluster, lost, other):
    job = slowed(cluster({"t.py": script(LARGE.format(10**9))}, DIRECT)).start()
    job.wait_for("Restart 1")
    await_receiving(job, "algo-2")
    job.kill(lost)
    assert_not_restarted(job, job.fails(other), lost)
    if other == "algo-2":
        assert tree_of(job.path(other, "model")) == {}


def test_a_deadline_ends_it(cluster):
    given = {**DIRECT, **settings(share_timeout=1)}
    job = slowed(cluster({"t.py": script(LARGE.format(10**9))}, given)).start()
    assert_not_restarted(job, job.fails(), "not shared within 1 s (share_timeout)")
    assert tree_of(job.path("algo-2", "model")) == {}


def test_a_stop_ends_it(cluster):
    job = slowed(cluster({"t.py": script(LARGE.format(10**9))}, DIRECT)).start()
    job.wait_for("Restart 1")
    await_receiving(job, "algo-2")
    job.stop("algo-1", signal.SIGTERM)
    assert job.fails().startswith(CAUSE)
    assert tree_of(job.path("algo-2", "model")) == {}
