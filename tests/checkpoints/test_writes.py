"""A failure lets a save finish that is under way on another rank."""

import pytest

from harness import settings
from trainlaunch.cluster import messages as m
from trainlaunch.cluster.coordinator import Coordinator
from trainlaunch.cluster.gatherings import ANSWER_SECONDS
from trainlaunch.model.outcome import Failure
from trainlaunch.model.settings import Settings

DIRECT = settings(distribution="direct")
WAITING = "may finish first"
SCRIPT = """
    import os, pathlib, socket, time
    folder = pathlib.Path(os.environ["SM_CHECKPOINT_DIR"])
    def write(name, pieces, mode="wb"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(folder / name, mode, 0) as file:
            for _ in range(pieces):
                file.write(b"x")
                time.sleep(0.05)
    if os.environ["SM_CURRENT_HOST"] == os.environ.get("CULPRIT", "algo-2"):
        while socket.socket().connect_ex((os.environ.get("WRITER", "algo-1"), 9000)):
            time.sleep(0.05)
        time.sleep(0.3)
        print("failing", flush=True)
        time.sleep(200) if "WAITS" in os.environ else exit("the fault")
    server = socket.create_server(("", 9000))
    {}
    time.sleep(200)
"""
SAVE = "write('step-1/model.pt', 60); time.sleep(0.2); write('step-1/optimizer.pt', 10)"


def sizes(job, host="algo-1"):
    files = job.path(host, "checkpoints").rglob("*.pt")
    return {f"{path.parent.name}/{path.name}": path.stat().st_size for path in files}


@pytest.mark.parametrize("distribution", ["direct", "mpi", "none"])
def test_every_file_of_the_save_is_finished(cluster, distribution):
    job = cluster({"t.py": SCRIPT.format(SAVE)}, settings(distribution=distribution)).start()
    job.wait("algo-2")
    # The platform would now end the other host.
    assert sizes(job) == {"step-1/model.pt": 60, "step-1/optimizer.pt": 10}
    assert "the fault" in job.fails().splitlines()[0]
    assert "The save of /opt/ml/checkpoints/step-1/model.pt may finish first, for 60 s" in job.logs


def test_so_is_a_save_of_small_files_that_are_hardly_ever_open(cluster):
    work = "for n in range(20): write(f'step-1/model/{n}.pt', 0); time.sleep(0.1)"
    job = cluster({"t.py": SCRIPT.format(work)}, DIRECT).start()
    assert "the fault" in job.fails() and len(sizes(job)) == 20


def test_also_when_the_leader_is_lost(cluster):
    job = cluster({"t.py": SCRIPT.format(SAVE)}, DIRECT, {"WAITS": "1"}).start()
    job.wait_for("failing", hosts=["algo-2"])
    job.kill("algo-2")
    assert "lost this host" in job.fails("algo-1")
    assert sizes(job) == {"step-1/model.pt": 60, "step-1/optimizer.pt": 10}


def test_the_wait_has_a_limit(cluster):
    given = {**DIRECT, **settings(write_grace=1)}
    job = cluster({"t.py": SCRIPT.format("write('model.pt', 10**6)")}, given).start()
    assert "the fault" in job.fails().splitlines()[0]
    assert "has outlasted write_grace" in job.logs


@pytest.mark.parametrize(
    "work, waits",
    [
        ("file = open(folder / 'model.pt', 'wb', 0); file.write(b'x')", True),
        ("for n in range(10**6): write(f'step-{n}/model.pt', 20); time.sleep(0.1)", True),
        ("while True: write('last.pt', 20); time.sleep(0.1)", True),
        ("write('train.log', 10**6)", False),
        ("write('train.log.rank0', 10**6)", False),
        ("write('mlflow.db', 10**6)", False),
        ("for n in range(10**6): write(f'epoch_1/{n}.png', 2)", False),
        ("write('events.out.tfevents.1', 10**6)", False),
        ("write('metrics', 10**6, 'ab')", False),
        ("write('../output/data/images.bin', 10**6)", False),
        ("write('model.pt', 1)", False),
    ],
)
def test_what_has_stalled_or_is_no_save_does_not_use_the_limit_up(cluster, work, waits):
    job = cluster({"t.py": SCRIPT.format(work)}, {**DIRECT, **settings(write_grace=1000)}).start()
    assert "the fault" in job.fails().splitlines()[0]
    assert waits or WAITING not in job.logs


@pytest.mark.quick
@pytest.mark.parametrize(
    "answers, seconds",
    [([False], 0), ([True, False], 0), ([], ANSWER_SECONDS), ([True], 60 + 2 * ANSWER_SECONDS)],
)
def test_how_long_the_verdict_waits_for_a_host(answers, seconds):
    coordinator = Coordinator(["a", "b"], Settings())
    for host in "ab":
        coordinator.receive(host, m.Ready(), 0)
    assert coordinator.receive("a", m.Failed((Failure("a", "fault"),)), 0)[-1] == m.FinishWrites()
    for host, answer in [("a", False), *(("b", answer) for answer in answers)]:
        coordinator.receive(host, m.Writing(answer), 0)
    coordinator.tick(seconds - 0.1)
    assert bool(coordinator.verdict) == (not seconds)
    coordinator.tick(seconds)
    assert coordinator.verdict.cause.summary == "fault"
