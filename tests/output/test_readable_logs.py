"""The opening lines, rank_tags, log_ranks and progress_bar_interval."""

import subprocess

import pytest

from harness import settings
from training import IN_A_CONTAINER, gpus
from trainlaunch.host.output import FILE_LIMIT

TWO_EACH = {"sagemaker_mpi_num_of_processes_per_host": 2}
MPIRUN = {"run.sh": 'echo starting; exec mpirun --hostfile "$SM_HOSTFILE" sh rank.sh'}
# What a rank's shell captures must stay as it is.
MPIRUN["rank.sh"] = 'echo "print(7)" > /tmp/7.py; [ "$(python /tmp/7.py)" = 7 ] && python t.py'
SPEAK = """
    import os, sys, time
    rank = os.getenv("RANK") or os.getenv("OMPI_COMM_WORLD_RANK")
    print("I", end=""); time.sleep(0.1); print(" am", rank)
    print("and I warn", rank, file=sys.stderr)
"""


def lines_with(job, word):
    lines = (line for output in job.outputs.values() for line in output.text.splitlines())
    return sorted(line for line in lines if word in line and "trainlaunch:" not in line)


@pytest.mark.parametrize("shape", ["direct", "leader"])
def test_each_line_has_its_ranks_tag_once(cluster, shape):
    given = settings(distribution=shape, rank_tags=True)
    files = {**(MPIRUN if shape == "leader" else {}), "t.py": SPEAK}
    job = cluster(files, {**given, **TWO_EACH}).start().succeeds()
    assert lines_with(job, " am ") == [f"[rank {n}] I am {n}" for n in range(4)]
    assert lines_with(job, "I warn") == [f"[rank {n}] and I warn {n}" for n in range(4)]
    assert lines_with(job, "starting") == ["[algo-2] starting"] * (shape == "leader")


@pytest.mark.parametrize("files, variables", [({}, {}), IN_A_CONTAINER], ids=["plain", "container"])
def test_mpi_keeps_its_tag_and_its_log_is_brief(cluster, files, variables):
    given = settings(distribution="mpi", rank_tags=True)
    job = cluster({"t.py": SPEAK, **files}, given, variables).start().succeeds()
    assert lines_with(job, " am 1") == ["[1,mpirank:1,algo-1]<stdout>:I am 1"]
    assert (job.count("JOB MAP"), job.count("--allow-run-as-root")) == (1, 0)
    first = job.outputs["algo-1"].text.splitlines()[0]
    assert first.endswith(
        "on algo-1, one of 2 (algo-1, algo-2): it follows algo-2 under mpi. "
        "Processes: 1. GPUs: 0. Channels: train"
    )


def test_unused_hosts_and_gpus_are_remarked_on(cluster):
    files, variables = gpus("0, 3, 0", "0, 3, 0")
    job = cluster({"t.py": SPEAK, **files}, settings(rank_tags=True), variables).start().succeeds()
    assert job.count("No distribution is on, so each of the 2 hosts") == 2
    assert job.count("This host has 2 GPUs and starts one process") == 2
    assert lines_with(job, " am ") == ["[algo-1] I am None", "[algo-2] I am None"]


@pytest.mark.parametrize("distribution", ["mpi", "leader"])
def test_other_ranks_go_to_files_but_a_failing_one_is_heard(cluster, distribution):
    script = SPEAK + (
        "    from mpi4py import MPI; MPI.COMM_WORLD.barrier()\n"
        "    if rank == '3': raise ValueError('no good')\n"
        "    time.sleep(200)"
    )
    files = {**(MPIRUN if distribution == "leader" else {}), "t.py": script}
    job = cluster(files, {**settings(distribution=distribution, log_ranks="0-1"), **TWO_EACH})
    assert job.start().fails().startswith("algo-1 rank 3: ValueError: no good")
    assert [line[-1] for line in lines_with(job, " am ")] in (["0", "1", "3"], ["3", "0", "1"])
    assert job.count("The last lines of rank 3") == 1
    holder = "algo-2" if distribution == "leader" else "algo-1"
    assert "I am 2\n" in job.path(holder, "output/data/trainlaunch/rank-2.log").read_text()


def test_a_ranks_files_have_a_limit_and_keep_the_end(solo):
    script = "for n in range(300): print('x' * 100_000, n)"
    job = solo({"t.py": script}, settings(distribution="direct", log_ranks=1)).run()
    old, new = sorted(job.base.glob("output/data/trainlaunch/rank-0.log*"), reverse=True)
    assert (job.status, job.out.text) == (0, "")
    assert max(old.stat().st_size, new.stat().st_size) <= FILE_LIMIT
    assert new.read_text().endswith("x 299\n")


def test_a_real_bar_gives_its_first_and_last_state_on_every_host(cluster):
    script = """
        import sys, tqdm
        for step in tqdm.trange(50, mininterval=0, miniters=1, desc="train"):
            if step == 20: print("a warning", file=sys.stderr); tqdm.tqdm.write("a note")
    """
    job = cluster({"t.py": script}, settings(progress_bar_interval=1000)).start().succeeds()
    for output in job.outputs.values():
        lines = [line for line in output.text.split("\n") if line and "trainlaunch:" not in line]
        bars = [line for line in lines if line.startswith("train:")]
        assert len(bars) <= 2 and "50/50" in bars[-1], lines
        assert sorted(set(lines) - set(bars)) == ["a note", "a warning"]


def test_a_bar_that_stalls_shows_where_it_is(solo):
    script = "import time\nfor n in range(9): print(f'step {n}', end='\\r')\ntime.sleep(200)"
    solo({"t.py": script}, settings(progress_bar_interval=0.5)).start().out.wait_for("step 8\n")


@pytest.mark.parametrize("shell", ["bash", "sh"])
def test_tags_never_enter_output_that_is_data(solo, shell):
    """Wrappers often export RANK for the number of their host."""
    script = """
        python -c "import os, subprocess; os.environ['RANK'] = '0'; print(subprocess.check_output(['python', '-c', 'print(1)']))"
        export RANK=0
        python -c "print(3)" > file
        echo "$(python -c 'print(2)') $(cat file) $(true; timeout 99 python -c 'print(4)')"
        python -c "print(5)"
    """
    job = solo({"run.sh": f"{shell} t.sh", "t.sh": script}, settings(rank_tags=True)).run()
    assert job.out.text.splitlines() == ["[algo-1] b'1\\n'", "[algo-1] 2 3 4", "[rank 0] 5"]


def test_the_launchers_lines_never_continue_a_scripts(solo):
    job = solo({"t.py": "print('50%', end='')"}).start(stderr=subprocess.STDOUT).wait()
    assert "\n50%\ntrainlaunch: " in job.out.text
