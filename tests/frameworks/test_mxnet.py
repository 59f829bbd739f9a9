"""MXNet's kvstore on real hosts."""

import pytest

from harness import SCRIPTS
from manual import run_commands
from training import (
    COLLECTIVE,
    LINEAR,
    assert_all_saved,
    assert_hang_is_found,
    assert_large_input_runs,
    assert_restarts,
    assert_trained,
    assert_trains_locally,
    example,
)

SERVERS = {"sagemaker_parameter_server_enabled": True, "sagemaker_launcher_peer_timeout": 0}
KVSTORE = {**SERVERS, "engine": "mxnet"}
CONTAINER = {"SAGEMAKER_TRAINING_MODULE": "sagemaker_mxnet_container.training:main"}
launchers = pytest.mark.parametrize("launcher", [{}, CONTAINER], ids=["built-in", "container"])


@pytest.mark.parametrize(
    "kvstore, hosts", [("dist_sync", 1), ("dist_sync", 3), ("dist_device_sync", 2)]
)
def test_synchronous_training(cluster, kvstore, hosts):
    job = cluster(example("train_mxnet.py"), {**SERVERS, "kvstore": kvstore}, hosts=hosts)
    assert_trained(job.start(), hosts)


@pytest.mark.parametrize("hosts", [1, 2, 3])
def test_asynchronous_training_with_workers_that_finish_far_apart(cluster, hosts):
    job = cluster(example("mxnet_async.py", SCRIPTS), SERVERS, hosts=hosts)
    assert_trained(job.start(), hosts, LINEAR)


def test_a_shell_entry_point_and_the_port(cluster):
    files = {"run.sh": 'echo "$DMLC_PS_ROOT_PORT $PS_VERBOSE"\npython train_mxnet.py "$@"'}
    job = cluster(
        {**files, **example("train_mxnet.py")}, {**SERVERS, "_ps_port": 8123, "_ps_verbose": 1}
    )
    assert_trained(job.start(), 2)
    assert "8123 1" in job.outputs["algo-1"].text
    assert "port=8123" in job.outputs["algo-2"].text


@launchers
def test_with_mpi_as_well(cluster, launcher):
    job = cluster(example("train_mxnet.py"), {**SERVERS, "sagemaker_mpi_enabled": True}, launcher)
    assert_trained(job.start(), 2)
    assert "[1,mpirank:1,algo-1]<stdout>:worker" in job.logs


@pytest.mark.smoke
def test_aws_container_trains(cluster):
    assert_trained(cluster(example("train_mxnet.py"), SERVERS, CONTAINER).start(), 2)


def test_a_script_that_picks_the_local_store_ends(cluster):
    job = cluster(example("train_mxnet.py"), {**SERVERS, "kvstore": "local"}).start().succeeds()
    assert job.logs.count("worker 0 of 1") == 2


@launchers
@pytest.mark.parametrize(
    "wrapper", [{}, {"run.sh": 'python collective.py "$@"'}], ids=["python", "shell"]
)
def test_a_worker_that_raises_and_never_exits(cluster, launcher, wrapper):
    job = cluster(
        {**wrapper, **COLLECTIVE}, {**KVSTORE, "then": "raise", "culprit": "algo-1"}, launcher
    )
    assert job.start().fails().startswith("algo-1: ValueError: the loss is not a number")


def test_a_worker_that_calls_exit(cluster):
    job = cluster(COLLECTIVE, {**KVSTORE, "then": "exit", "culprit": "algo-2"}).start()
    assert job.fails().startswith("algo-2: collective.py exited with status 3\ngiving up")


def test_an_exception_in_a_helper_is_no_failure(cluster):
    script = """
        import multiprocessing, subprocess, sys
        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                helper = multiprocessing.get_context(method).Process(target=int, args=("x",))
                helper.start()
                helper.join()
                assert helper.exitcode == 1
            assert subprocess.run([sys.executable, "-c", "import mxnet; 1/0"]).returncode == 1
            import train_mxnet
    """
    assert_trained(cluster({"t.py": script, **example("train_mxnet.py")}, SERVERS).start(), 2)


@pytest.mark.parametrize("host, role", [("algo-1", "server"), ("algo-2", "scheduler")])
def test_a_dead_service_fails_the_job_by_name(cluster, host, role):
    job = cluster(COLLECTIVE, {**KVSTORE, "then": "loop"}).start()
    job.wait_for("underway")
    (service,) = job.find(host, lambda process: process.environ().get("DMLC_ROLE") == role)
    service.kill()
    assert job.fails().startswith(f"{host}: MXNet {role} was killed by SIGKILL")


@launchers
def test_a_host_is_killed(cluster, launcher):
    job = cluster(COLLECTIVE, {**KVSTORE, "then": "loop"}, launcher).start()
    job.wait_for("underway")
    job.kill("algo-2")
    assert job.fails("algo-1").startswith("algo-2: lost this host")


@launchers
def test_a_stop(cluster, launcher):
    job = cluster(COLLECTIVE, {**KVSTORE, "then": "save", "seconds": 2}, launcher).start()
    job.wait_for("underway")
    job.stop("algo-1")
    assert_all_saved(job, 2)


def test_the_hint_when_the_switch_is_off(solo):
    reason = solo({"t.py": "import mxnet; mxnet.kv.create('dist_sync')"}).run().failure
    assert reason.index("DMLC_NUM_WORKER") < reason.index("Hint: A dist_* kvstore needs servers")


@launchers
def test_the_largest_legal_input(cluster, launcher):
    assert_large_input_runs(cluster, SERVERS, 2, launcher)


def test_train_local_on_loopback(tmp_path):
    """The manual's commands cover namespaces."""
    assert_trains_locally(tmp_path, "train_mxnet.py", "parameter_server", user="confined")


@launchers
def test_a_hang(cluster, launcher):
    assert "algo-2 in total" in assert_hang_is_found(cluster, KVSTORE, launcher)


@launchers
def test_a_restart_restarts_the_servers_too(cluster, launcher):
    assert_restarts(cluster, KVSTORE, 2, launcher)


def test_the_manuals_commands(tmp_path):
    run_commands("mxnet", tmp_path)
