"""The report, and what its samples add to a reason."""

import json
import re

import pytest

from harness import TRAIN, settings
from training import IN_A_CONTAINER, gpus

DIRECT = settings(distribution="direct")


@pytest.mark.parametrize("container", [False, True], ids=["plain", "in a container"])
def test_a_report_tells_of_every_attempt_failure_and_rank(cluster, container):
    script = """
        import os, time
        attempt, rank = os.environ["SM_RESTART_COUNT"], os.environ["OMPI_COMM_WORLD_RANK"]
        held = bytearray(60_000_000)
        # Each sample ends by asking nvidia-smi.
        asked = lambda: open("asked").read().count("query")
        enough = asked() + 2 * int(attempt)
        while asked() < enough: time.sleep(0.05)
        from mpi4py import MPI; MPI.COMM_WORLD.barrier()
        if rank == "1": raise ValueError(f"attempt {attempt} used {os.environ['HF_TOKEN']}")
        time.sleep(200)
    """
    files, variables = IN_A_CONTAINER if container else ({}, {})
    stand_in, path = gpus("50, 3, 0")
    files, variables = {**files, **stand_in}, {**variables, **path, "HF_TOKEN": "hf_secret"}
    job = cluster(
        {"t.py": script, **files}, settings(distribution="mpi", max_restarts=1), variables
    )
    reason = job.start().fails()
    for host, rank in zip(job.order, (0, 1)):
        report = job.report(host)
        assert (report["format_version"], report["host"]) == (1, host)
        assert (report["outcome"]["succeeded"], report["outcome"]["cause"]["reason"]) == (
            False,
            reason,
        )
        assert [(f["attempt"], f["rank"], f["summary"]) for f in report["failures"]] == [
            (n, 1, f"ValueError: attempt {n} used ******") for n in (0, 1)
        ]
        assert "hf_secret" not in json.dumps(report)
        first, last = report["attempts"]
        assert [span["activity"] for span in last["timeline"]][-2:] == ["run", "end"]
        assert first["timeline"][-1]["end"] <= last["timeline"][0]["start"]
        (process,) = (p for p in last["processes"] if p["rank"] == rank)
        assert (process["status"], process["killed"]) in (
            [(1, False), (1, True)] if rank else [(-9, True)]
        )
        assert max(sample["memory"].get(f"rank {rank}", 0) for sample in report["samples"]) > 6e7
        assert report["samples"][0]["free"]["/dev/shm"] > 0


def test_after_a_stop_with_two_failures_and_after_a_hang(cluster):
    script = """
        import signal, time
        signal.signal(15, lambda *_: 1 / 0)
        print("underway"); time.sleep(200)
    """
    given = {**DIRECT, **settings(hang_timeout=4), "sagemaker_mpi_num_of_processes_per_host": 2}
    job = cluster({"t.py": script}, given).start()
    job.fails()
    report = job.report("algo-1")
    assert report["outcome"]["stopped"]
    assert {failure["rank"] for failure in report["failures"]} == {None, 2, 3}
    (attempt,) = report["attempts"]
    assert [span["activity"] for span in attempt["timeline"]] == ["wait", "run", "stop", "end"]
    (group,) = attempt["stacks"][0]["groups"]
    assert sorted(group["members"]) == ["rank 2", "rank 3"] and "t.py:3" in group["stack"]


def test_gpus_are_sampled_and_idle_ones_named(cluster):
    files, variables = gpus("97, 2048, 0", "0, 3, [N/A]")
    script = "import os, time\nwhile open('asked').read().count('query') < 2: time.sleep(0.05)"
    job = cluster({"t.py": script, **files}, {}, variables, hosts=1).start().succeeds()
    sample = job.report("algo-1")["samples"][0]
    assert (sample["gpu_percent"], sample["gpu_memory"]["0"]) == ({"0": 97, "1": 0}, 2 << 30)
    assert job.logs.endswith("GPU 1 sat idle in every sample\n")


def test_a_report_can_be_turned_off(solo):
    job = solo({"t.py": ""}, settings(report=False)).run()
    assert (job.status, list(job.base.glob("output/data/*"))) == (0, [])


def test_a_report_that_cannot_be_written_changes_nothing(solo):
    script = "import os; open(os.environ['SM_OUTPUT_DATA_DIR'] + '/trainlaunch', 'w')"
    job = solo({"t.py": script}).run()
    assert job.status == 0 and (job.base / "output/success").exists()
    assert "The report could not be written" in job.err.text


def test_a_killed_ranks_memory_is_in_the_reason(cluster):
    script = """
        import os, time
        if os.environ["RANK"] == "0": time.sleep(200)
        held = bytearray(300_000_000); os.kill(os.getpid(), 9)
    """
    reason = cluster({"t.py": script}, DIRECT).start().fails()
    assert re.match(
        r"algo-1 rank 1: .*SIGKILL\n.* its memory had grown to 0.3 of [\d.]+ GB", reason
    )


def test_a_full_disk_is_in_the_reason_though_the_error_hides_it(cluster):
    script = """
        try: open("/opt/ml/checkpoints/last", "wb").write(bytes(5_000_000))
        except OSError: raise RuntimeError("file write failed") from None
    """
    small = 'mkdir -p /opt/ml/checkpoints; mount -t tmpfs -o size=4m none /opt/ml/checkpoints; exec "$0"'
    job = cluster({"t.py": script}, hosts=1).start(
        argv=["unshare", "-Urm", "sh", "-ec", small, TRAIN]
    )
    assert (
        job.fails().splitlines()[0] == "algo-1: RuntimeError: file write failed "
        "(the disk of /opt/ml/checkpoints had filled to 4.2 of 4.2 MB)"
    )


@pytest.mark.parametrize("own", [{}, {"TORCH_NCCL_DEBUG_INFO_TEMP_FILE": "/mine"}])
def test_the_flight_recorder_dumps_into_the_output_unless_told_otherwise(solo, own):
    script = "import json, os; print(json.dumps(os.environ.get('TORCH_FR_DUMP_TEMP_FILE')))"
    job = solo({"t.py": script}).run(own)
    assert job.printed() == (None if own else f"{job.base}/output/data/flight_recorder_rank_")
