"""The two distributions that bring no engine. Real frameworks use them in tests/frameworks."""

import pytest

from harness import EXAMPLES
from training import COLLECTIVE, assert_all_saved, assert_large_input_runs, assert_trained, example

TWO_EACH = {"sagemaker_mpi_num_of_processes_per_host": 2}
DIRECT = {"sagemaker_launcher_distribution": "direct", **TWO_EACH}
LEADER = {"sagemaker_launcher_distribution": "leader", **TWO_EACH}
MPIRUN = {
    "run.sh": 'exec mpirun --hostfile "$SM_HOSTFILE" --bind-to none python collective.py "$@"',
    **COLLECTIVE,
}


def test_direct_gives_each_process_its_numbers(cluster):
    names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT JAX_COORDINATOR_ADDRESS"
    script = "echo RECORD '\"'" + " ".join(f"${name}" for name in names.split()) + "'\"'"
    job = (
        cluster({"run.sh": script}, DIRECT, {"RANK": "9", "MASTER_PORT": "7000"}).start().succeeds()
    )
    assert sorted(job.records()) == [f"{n} {n % 2} 4 2 algo-2 7000 algo-2:7778" for n in range(4)]


def test_direct_names_the_failing_rank(cluster):
    script = "import os, time; time.sleep(200 * (os.environ['RANK'] != '2')); raise KeyError"
    assert cluster({"t.py": script}, DIRECT).start().fails().startswith("algo-1 rank 2: KeyError")


@pytest.mark.parametrize("given, tasks", [(DIRECT, 4), (LEADER, 1)], ids=["direct", "leader"])
def test_the_largest_legal_input(cluster, given, tasks):
    assert_large_input_runs(cluster, given, tasks)


@pytest.mark.parametrize("hosts", [1, 3])
def test_a_login_has_its_own_hosts_variables_and_the_code(cluster, hosts):
    script = """
        for host in $(cut -d' ' -f1 "$SM_HOSTFILE") localhost; do
            ssh $host 'echo RECORD "[\\"$SM_CURRENT_HOST\\", \\"$PWD\\", \\"$HF_TOKEN\\"]"' || exit
        done
        echo 'exit 7' | ssh $SM_CURRENT_HOST; [ $? = 7 ] && grep -c 'slots=2$' "$SM_HOSTFILE"
    """
    job = cluster({"run.sh": script}, LEADER, {"HF_TOKEN": "a b"}, hosts).start().succeeds()
    assert job.records() == [[host, "/opt/ml/code", "a b"] for host in (*job.order, job.order[0])]


@pytest.mark.parametrize("hostname", [None, "aws"])
def test_a_hand_written_mpirun_trains(cluster, hostname):
    files = {"launch_mpirun.sh": EXAMPLES / "launch_mpirun.sh", **example("train_mpi.py")}
    assert_trained(cluster(files, LEADER).start(hostname=hostname), 4)


def test_a_stop_reaches_the_ranks_and_spares_their_launcher(cluster):
    job = cluster(MPIRUN, {**LEADER, "then": "save", "seconds": 1.5}).start()
    job.wait_for("underway", 4, ["algo-2"])
    job.stop("algo-1")
    assert_all_saved(job, 4)


SAVER = """
    import ctypes, os, signal, sys, time
    def save(*_):
        time.sleep(3)
        print("saving")
        open("/opt/ml/checkpoints/saved", "w")
        sys.exit()
    if os.environ["SM_CURRENT_HOST"] == "algo-1":
        signal.signal(15, save)
    if "title" in sys.argv:
        start, end = map(int, open("/proc/self/stat").read().split()[49:51])
        ctypes.memset(start, 0, end - start)
    print("underway")
    time.sleep(200)
"""


@pytest.mark.parametrize(
    "script, ranks",
    [
        ("ssh algo-1 python t.py & wait", 1),
        ("mpirun --host algo-1 python t.py; mpirun --host algo-1 python t.py", 1),
        ("mpirun --host algo-2,algo-1 python t.py", 2),
        ("mpirun --host algo-2,algo-1 python t.py title", 2),
    ],
    ids=["plain ssh", "no rank here, and a second stage", "one has no handler", "process title"],
)
def test_a_stop_lets_a_follower_save_and_then_ends_the_script(cluster, script, ranks):
    job = cluster({"run.sh": f"{script}; sleep 200", "t.py": SAVER}, LEADER).start()
    job.wait_for("underway", ranks, ["algo-2"])
    job.stop("algo-2")
    assert "run.sh was stopped by SIGTERM" in job.fails()
    assert job.path("algo-1", "checkpoints/saved").exists()


def test_a_python_script_with_a_handler_hears_of_the_stop_too(cluster):
    script = """
        import signal, subprocess
        stops = []
        signal.signal(15, lambda *_: stops.append(1))
        subprocess.run("mpirun --host algo-1 python t.py".split(), check=True)
        print("RECORD", stops)
    """
    job = cluster({"main.py": script, "t.py": SAVER}, LEADER).start()
    job.wait_for("underway", hosts=["algo-2"])
    job.stop("algo-1")
    assert job.succeeds().records() == [[1]]


def test_scp(cluster):
    job = cluster({"run.sh": "scp run.sh algo-1:/opt/ml/copy"}, LEADER).start().succeeds()
    assert job.path("algo-1", "copy").read_text().startswith("scp")


def test_an_exception_that_was_retried_is_not_blamed_later(cluster):
    script = "mpirun --host algo-1 python -c 1/0 || mpirun --host algo-1 python -c 1; exit 5"
    assert (
        cluster({"run.sh": script}, LEADER)
        .start()
        .fails()
        .startswith("algo-2: run.sh exited with status 5")
    )


def test_direct_on_one_host_blames_the_cause_and_not_its_echo(cluster):
    script = """
        import os, socket, threading, time
        if os.environ["RANK"] == "0":
            socket.create_server(("", 9000)).accept()[0].recv(1)
            raise ConnectionResetError("reset by peer")
        with socket.socket() as peer:
            while peer.connect_ex(("127.0.0.1", 9000)): time.sleep(0.01)
        threading.Thread(target=time.sleep, args=[200]).start()
        time.sleep(0.1)
        raise KeyError
    """
    assert (
        cluster({"t.py": script}, DIRECT, hosts=1)
        .start()
        .fails()
        .startswith("algo-1 rank 1: KeyError")
    )


def test_the_reason_is_the_remote_ranks_exception(cluster):
    job = cluster(MPIRUN, {**LEADER, "then": "raise", "culprit": "algo-1"}).start()
    assert job.fails().startswith("algo-1 rank 3: ValueError: the loss is not a number")


def test_a_lost_follower_fails_the_leader(cluster):
    job = cluster(MPIRUN, {**LEADER, "then": "loop"}).start()
    job.wait_for("underway", 4, ["algo-2"])
    job.kill("algo-1")
    assert job.fails("algo-2").startswith("algo-1: lost this host")


def test_a_ranks_exception_that_the_script_deals_with_is_no_failure(cluster):
    script = """mpirun --hostfile "$SM_HOSTFILE" python -c 1/0 || echo dealt with"""
    assert "dealt with" in cluster({"run.sh": script}, LEADER).start().succeeds().logs


def test_direct_sets_deepspeeds_variables_unless_the_user_has(cluster):
    job = cluster(
        {"run.sh": 'echo RECORD "[$RANK, $LOCAL_SIZE, $CROSS_RANK, $CROSS_SIZE]"'}, DIRECT, hosts=3
    )
    job.start("algo-1", "algo-2").start("algo-3", variables={"LOCAL_SIZE": "7"}).succeeds()
    assert sorted(job.records()) == [[n, 2 if n < 4 else 7, n // 2, 3] for n in range(6)]
