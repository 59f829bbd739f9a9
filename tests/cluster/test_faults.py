"""The fault table, and what must not count as a fault.

No timeout can explain these endings, except the one that a test sets. tests/support/chaos.py times them.
"""

import re
import signal
import sys

import pytest

from harness import SCRIPTS, Output, write_files
from training import COLLECTIVE, assert_all_saved
from trainlaunch.tools.local.interpreters import layered_python

MPI = {
    "sagemaker_mpi_enabled": True,
    "sagemaker_mpi_num_of_processes_per_host": 2,
    "sagemaker_launcher_peer_timeout": 0,
}
LOOP = {**MPI, "then": "loop"}
PEER_TIMEOUT, JOIN_TIMEOUT = "sagemaker_launcher_peer_timeout", "sagemaker_launcher_join_timeout"
BEHIND_A_SHELL = {"run.sh": 'python collective.py "$@"\nexit $?', **COLLECTIVE}


def running(job):
    job.start().wait_for("underway", 2)
    return job


@pytest.mark.parametrize(
    "fault, cause, status",
    [
        ("raise", "ValueError: the loss is not a number\n  /opt/ml/code/collective.py", 1),
        ("exit", "collective.py exited with status 3\ngiving up", 3),
        ("segfault", "collective.py was killed by SIGSEGV", 139),
        ("kill", "collective.py was killed by SIGKILL", 137),
    ],
)
@pytest.mark.quick
def test_a_rank_fails_while_the_others_sit_in_a_collective(cluster, mpi, fault, cause, status):
    if sys.version_info < (3, 9):
        # There a script's path stays as it was given.
        cause = cause.replace("/opt/ml/code/", "")
    job = cluster(COLLECTIVE, {**MPI, "then": fault, "culprit": "algo-1"}, mpi).start()
    assert job.fails().startswith(f"algo-1 rank 3: {cause}")
    assert set(job.wait().values()) == {status}


@pytest.mark.parametrize(
    "fault, cause",
    [("raise", "ValueError: the loss"), ("exit", "collective.py exited with status 3")],
)
def test_a_rank_behind_a_shell_fails_and_cannot_exit(cluster, fault, cause):
    job = cluster(BEHIND_A_SHELL, {**MPI, "then": fault, "culprit": "algo-2"}).start()
    assert job.fails().startswith(f"algo-2 rank 1: {cause}")


def test_a_shell_may_handle_a_helpers_exception(cluster):
    files = {**BEHIND_A_SHELL, "run.sh": 'python -c "1/0" || true\npython collective.py'}
    assert "ZeroDivisionError" in cluster(files, MPI).start().succeeds().logs


def test_a_rank_that_calls_mpi_abort_is_named(cluster, mpi):
    reason = cluster(COLLECTIVE, {**MPI, "then": "abort", "culprit": "algo-1"}, mpi).start().fails()
    assert "rank 3" in reason.splitlines()[0]


def test_a_rank_that_exits_0_without_finalizing_is_no_success(cluster, mpi):
    assert cluster(COLLECTIVE, {**MPI, "then": "vanish", "culprit": "algo-1"}, mpi).start().fails()


def test_a_victims_error_does_not_overtake_its_cause(cluster):
    script = """
        import os, socket, time
        if os.environ["SM_CURRENT_HOST"] == "algo-1":
            try:
                with socket.create_server(("", 9000)) as server:
                    peer, _ = server.accept()
                    raise KeyError("the real cause")
            finally:
                # Hold the exception back until the victim has reported its own and exited.
                peer.send(b".")
                peer.recv(1)
        else:
            for _ in range(5000):
                peer = socket.socket()
                if not peer.connect_ex(("algo-1", 9000)):
                    break
                time.sleep(0.01)
            peer.recv(1)
            raise RuntimeError("Connection closed by peer")
    """
    job = cluster({"t.py": script}, {"sagemaker_mpi_enabled": True}).start()
    assert job.fails().startswith("algo-1 rank 1: KeyError: 'the real cause'")


def test_a_scripts_own_reason_reaches_every_host(cluster):
    script = """
        import os, sys, time
        if os.environ["SM_CURRENT_HOST"] == "algo-2":
            time.sleep(200)
        with open("/opt/ml/output/failure", "w") as file:
            file.write("The labels are missing")
        sys.exit(9)
    """
    job = cluster({"t.py": script}, {"sagemaker_mpi_enabled": True}).start()
    assert job.wait() == {"algo-2": 9, "algo-1": 9}
    assert job.path("algo-1", "output/failure").read_text() == "The labels are missing"
    assert (
        job.path("algo-2", "output/failure").read_text().startswith("algo-1 rank 1: The labels are")
    )


@pytest.mark.parametrize("host", ["algo-2", "algo-3"])
def test_pip_fails_on_one_host(cluster, host):
    job = cluster(COLLECTIVE, MPI, hosts=3)
    write_files(job.path(host, "code"), {"requirements.txt": "no-such-package"})
    reason = job.start().fails()
    assert reason.startswith(f"{host}: installing requirements.txt failed: ERROR: Could not find")
    assert "no-such-package" in reason.splitlines()[0]


def test_the_fetch_fails_on_one_host(cluster):
    job = cluster(COLLECTIVE, {**MPI, "sagemaker_submit_directory": "/opt/ml/gone.tar.gz"})
    job.path("algo-1", "code/collective.py").unlink()
    assert (
        job.start()
        .fails()
        .startswith(
            "algo-1: fetching the code failed: Cannot fetch /opt/ml/gone.tar.gz: it does not"
        )
    )


@pytest.mark.parametrize("host", ["algo-2", "algo-3"])
def test_a_host_is_killed(cluster, mpi, host):
    job = running(cluster(COLLECTIVE, LOOP, mpi, hosts=3))
    job.kill(host)
    assert job.fails(*set(job.names) - {host}).startswith(f"{host}: lost this host")


@pytest.mark.parametrize("depth", [1, 2], ids=["init", "launcher"])
def test_only_the_launcher_is_killed(cluster, depth):
    job = running(cluster(COLLECTIVE, LOOP))
    job.hosts["algo-1"].processes()[depth].kill()
    assert job.fails("algo-2").startswith("algo-1: lost this host")
    assert job.hosts["algo-1"].process.wait() == 137


@pytest.mark.parametrize("host", ["algo-2", "algo-3"])
@pytest.mark.parametrize("fault", ["cut", "freeze"])
def test_a_host_falls_silent(cluster, host, fault):
    job = running(cluster(COLLECTIVE, {**LOOP, PEER_TIMEOUT: 2}, hosts=3))
    if fault == "cut":
        job.cluster.set_link(host, connected=False)
    else:
        job.signal_all(host, signal.SIGSTOP)
    reason = job.fails(*set(job.names) - {host})
    assert reason.startswith(f"{host}: lost this host: it has not answered for 2 s")
    job.signal_all(host, signal.SIGCONT)
    assert "lost this host" in job.fails(host)


def test_followers_never_start(cluster):
    job = cluster(COLLECTIVE, {**MPI, JOIN_TIMEOUT: 3}, hosts=4).start("algo-3", "algo-2")
    assert job.fails().startswith("algo-2: algo-1, algo-4 did not join within 3 s (join_timeout)")


def test_the_leader_never_starts(cluster):
    job = cluster(COLLECTIVE, {**MPI, JOIN_TIMEOUT: 2}, hosts=3).start("algo-1", "algo-3")
    assert job.fails().startswith("algo-2: this host, the leader, could not be joined")


@pytest.mark.parametrize("switches", [MPI, {}], ids=["tied", "plain"])
def test_a_host_never_resolves(cluster, switches):
    job = cluster(COLLECTIVE, {**switches, JOIN_TIMEOUT: 2})
    job.cluster.set_known_names("algo-2", ["algo-2"])
    assert re.match(
        r"algo-2: algo-1 did not (join|resolve) within 2 s", job.start().fails("algo-2")
    )


def test_sshd_dies(cluster):
    job = running(cluster(COLLECTIVE, LOOP))
    (listener,) = job.find("algo-1", lambda process: "[listener]" in " ".join(process.cmdline()))
    listener.kill()
    assert job.fails().startswith("algo-1: sshd on port 7722 was killed by SIGKILL")


def test_sshd_refuses_the_login(cluster, mpi, tmp_path):
    strict = '#!/bin/sh\nexec /usr/sbin/sshd -o "DenyUsers *" "$@"'
    write_files(tmp_path / "bin", {"sshd": strict})
    job = cluster(COLLECTIVE, MPI, mpi)
    job.start(variables={"PATH": f"{tmp_path}/bin:{job.variables['PATH']}"})
    assert job.fails().startswith("algo-1: cannot log in by SSH on port 7722: sshd refused")


@pytest.mark.parametrize(
    "host, port, cause", [("algo-1", 7722, "sshd on port 7722"), ("algo-2", 7700, "link_port")]
)
def test_a_port_is_taken(cluster, host, port, cause):
    job = cluster(COLLECTIVE, MPI)
    hold = f"import socket; s = socket.create_server(('', {port})); print(flush=True); input()"
    with job.run_on(host, hold) as holder:
        holder.stdout.readline()
        reason = job.start().fails(host)
        holder.communicate(b"\n")
    assert reason.startswith(f"{host}: ")
    assert cause in reason
    assert "Address already in use" in reason


def test_mpis_daemon_cannot_start(cluster, mpi):
    job = cluster(COLLECTIVE, MPI, mpi).start("algo-2")
    prefix = mpi["MPI4PY_LIBMPI"][: -len("/lib")] if mpi else "/usr"
    daemon = {"/usr": "orted", "mpi5": "prted", "pich": "hydra_pmi_proxy"}[prefix[-4:]]
    job.start("algo-1", mounts={f"{prefix}/bin/{daemon}": "/bin/false"})
    assert job.fails().startswith("algo-1: MPI's daemon, started by SSH on port 7722, ended")


@pytest.mark.parametrize(
    "options, cause", [("--no-such-option", "no-such-option"), ("--version", "without starting")]
)
def test_options_that_start_no_rank_are_no_success(cluster, options, cause):
    job = cluster(COLLECTIVE, {**MPI, "sagemaker_mpi_custom_mpi_options": options}).start()
    assert re.match(f"(?s)algo-2: mpirun .*{cause}", job.fails())


@pytest.mark.parametrize("late", ["algo-2", "algo-1"])
def test_a_host_may_join_late(cluster, late):
    job = cluster(COLLECTIVE, MPI)
    job.start(*set(job.names) - {late}).wait_for("each rank")
    job.start(late).succeeds()


def test_dns_may_lag(cluster):
    job = cluster({**COLLECTIVE, "requirements.txt": "pip"}, MPI)
    for host in job.names:
        job.cluster.set_known_names(host, [])
    job.start().wait_for("already satisfied")
    for host in job.names:
        job.cluster.set_known_names(host, job.names)
    job.succeeds()


def test_an_install_may_outlast_both_timeouts(cluster, tmp_path):
    job = cluster(COLLECTIVE, {**MPI, JOIN_TIMEOUT: 4, PEER_TIMEOUT: 1})
    slow = {
        "requirements.txt": "./slow",
        "slow/setup.py": "import setuptools, time; time.sleep(4); setuptools.setup(name='slow')",
    }
    write_files(job.path("algo-1", "code"), slow)
    python = layered_python(str(tmp_path / "python"))
    job.start("algo-2")
    job.start("algo-1", argv=[python, "-m", "trainlaunch"])
    assert "Successfully installed slow" in job.succeeds().logs


def test_a_partition_just_inside_peer_timeout(cluster):
    """TCP retransmits after about 13 and 26 s, so the old connection alone would be too late."""
    script = """
        import os, time
        print("underway")
        time.sleep(14)
        print("long enough")
        while not os.path.exists("/opt/ml/enough"):
            time.sleep(0.05)
    """
    hyperparameters = {"sagemaker_multi_worker_mirrored_strategy_enabled": True, PEER_TIMEOUT: 16}
    job = cluster({"t.py": script}, hyperparameters).start()
    job.wait_for("underway")
    job.cluster.set_link("algo-1", connected=False)
    # What the follower says during the partition must arrive after it.
    job.path("algo-1", "enough").touch()
    job.path("algo-2", "enough").touch()
    job.wait_for("long enough")
    job.cluster.set_link("algo-1", connected=True)
    job.succeeds()


def test_ranks_may_saturate_every_core(cluster):
    script = "import time\nend = time.time() + 6\nwhile time.time() < end: pass"
    busy = {**MPI, "sagemaker_mpi_num_of_processes_per_host": 8, PEER_TIMEOUT: 1}
    cluster({"t.py": script}, busy).start().succeeds()


def test_a_job_may_end_at_once(cluster, mpi):
    cluster({"t.sh": "true"}, MPI, mpi, hosts=3).start().succeeds()


@pytest.mark.parametrize(
    "secret", [{}, {"SAGEMAKER_LAUNCHER_SECRET": "open sesame"}], ids=["open", "secret"]
)
def test_a_stranger_neither_fails_the_job_nor_gets_a_shell(cluster, secret):
    job = cluster(COLLECTIVE, LOOP, secret, hosts=["algo-2", "algo-1", "algo-3", "other"])
    for host in job.names[:3]:
        config = job.path(host, "input/config/resourceconfig.json")
        config.write_text(config.read_text().replace(', "other"', ""))
    job.start("algo-2", "algo-1").wait_for("each rank")
    with job.run_on("other", (SCRIPTS / "stranger.py").read_text()) as stranger:
        said = Output(stranger.stdout)
        said.wait_for("posed")
        job.start("algo-3").wait_for("underway", 2)
        stranger.stdin.write(b"\n")
        stranger.stdin.close()
        said.join()
    assert said.text.split() == ["posed", "refused", "ssh", "denied"]
    job.path("algo-2", "enough").touch()
    job.succeeds()


def test_a_secret_may_come_from_a_file(cluster, tmp_path):
    write_files(tmp_path, {"secret": "open sesame\n"})
    job = cluster(COLLECTIVE, MPI)
    job.start("algo-2", variables={"SAGEMAKER_LAUNCHER_SECRET": "open sesame"})
    job.start("algo-1", variables={"SAGEMAKER_LAUNCHER_SECRET_FILE": str(tmp_path / "secret")})
    job.succeeds()


@pytest.mark.parametrize("secrets", [("one", "two"), ("one", ""), ("", "two")])
def test_hosts_whose_secrets_differ_do_not_join(cluster, secrets):
    job = cluster(COLLECTIVE, MPI)
    for host, secret in zip(job.names, secrets):
        job.start(host, variables={"SAGEMAKER_LAUNCHER_SECRET": secret})
    assert "the secrets differ" in job.fails("algo-1")
    assert "underway" not in job.logs


@pytest.mark.parametrize("host, how", [("algo-2", "save"), ("algo-1", "save-abruptly")])
@pytest.mark.quick
def test_a_stop_on_one_host_gives_every_rank_its_time(cluster, mpi, host, how):
    job = running(cluster(COLLECTIVE, {**MPI, "then": how, "seconds": 1.5}, mpi))
    job.stop(host)
    assert_all_saved(job, 4)


def test_a_stop_reaches_ranks_behind_a_shell(cluster):
    job = running(cluster(BEHIND_A_SHELL, {**MPI, "then": "save", "seconds": 1.5}))
    job.stop("algo-1")
    assert_all_saved(job, 4)


@pytest.mark.parametrize("lost", ["algo-2", "algo-1"])
def test_a_host_lost_during_a_stop_does_not_cut_the_others_short(cluster, lost):
    """Not under MPI, whose library ends a rank itself when it loses a host."""
    script = """
        import signal, sys, time
        def save(*_):
            time.sleep(3)
            open("/opt/ml/checkpoints/saved", "w").close()
            sys.exit(0)
        signal.signal(signal.SIGTERM, save)
        print("underway")
        time.sleep(200)
    """
    job = cluster({"t.py": script}, {"sagemaker_multi_worker_mirrored_strategy_enabled": True})
    job.start().wait_for("underway")
    (other,) = set(job.names) - {lost}
    job.stop(lost)
    job.wait_for("Stopping on SIGTERM")
    job.kill(lost)
    assert job.fails(other).startswith(f"{lost}: lost this host")
    assert job.path(other, "checkpoints/saved").exists()


def test_ranks_that_outlast_the_grace_are_killed(cluster):
    job = running(cluster(COLLECTIVE, {**MPI, "then": "save", "sagemaker_launcher_stop_grace": 1}))
    job.stop("algo-1")
    assert "was killed 1 s after the stop (stop_grace)" in job.fails().splitlines()[0]


@pytest.mark.parametrize("host", ["algo-2", "algo-1"])
def test_a_stop_ends_the_wait_for_other_hosts(cluster, host):
    job = cluster(COLLECTIVE, MPI, hosts=3).start("algo-2", "algo-1")
    job.wait_for("each rank")
    job.stop(host)
    assert "stopped by SIGTERM before the script had started" in job.fails()


def test_a_rank_behind_a_shell_raises_while_a_thread_lives_on(cluster):
    script = """
        import os, threading, time
        threading.Thread(target=time.sleep, args=[1000]).start()
        assert os.environ["SM_CURRENT_HOST"] == "algo-2", "only here"
    """
    patient = {"sagemaker_mpi_enabled": True, "sagemaker_launcher_stop_grace": 1000}
    job = cluster({"run.sh": "set -e; python t.py", "t.py": script}, patient).start()
    assert job.fails().startswith("algo-1 rank 1: AssertionError: only here")
