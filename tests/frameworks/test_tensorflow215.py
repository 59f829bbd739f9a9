"""What needs TensorFlow 2.15: Keras 2, Estimator and Horovod."""

import pytest

from harness import SCRIPTS, settings
from training import LINEAR, assert_all_saved, assert_trained, example

MPI = {"sagemaker_mpi_enabled": True, "sagemaker_mpi_num_of_processes_per_host": 2}
CONTAINER = {"SAGEMAKER_TRAINING_MODULE": "sagemaker_tensorflow_container.training:main"}


def test_keras_fit(cluster):
    switch = {"sagemaker_multi_worker_mirrored_strategy_enabled": True}
    assert_trained(cluster(example("keras_fit.py", SCRIPTS), switch).start(), 2)


def test_estimator_whose_master_works_on_after_the_workers(cluster):
    job = cluster(example("estimator.py", SCRIPTS), {"sagemaker_parameter_server_enabled": True})
    assert_trained(job.start(), 2, LINEAR)


@pytest.mark.smoke
@pytest.mark.parametrize("launcher", [{}, CONTAINER], ids=["built-in", "container"])
def test_horovod(cluster, launcher):
    assert_trained(cluster(example("train_horovod.py"), MPI, launcher).start(), 4)


def test_aws_container_in_its_data_parallel_mode(cluster):
    """Without AWS's closed smddprun, that is mpirun with other variables."""
    switch = {"sagemaker_distributed_dataparallel_enabled": True}
    assert_trained(cluster(example("train_horovod.py"), switch, CONTAINER).start(), 2)


def test_horovod_behind_a_shell_with_one_hostname(cluster):
    script = """
        #!/usr/bin/env python
        import sys
        from train_horovod import hvd
        assert sys.argv[1:] == ["--note", "a b : c"]
        assert (hvd.local_rank(), hvd.local_size()) == (hvd.rank() % 2, 2)
    """
    files = {"run.sh": './train.py "$@"', "train.py": script, **example("train_horovod.py")}
    assert_trained(cluster(files, {**MPI, "note": "a b : c"}).start(hostname="aws"), 4)


def test_horovod_blames_the_rank_that_raised(cluster):
    script = """
        import horovod.tensorflow as hvd
        hvd.init()
        if hvd.rank() == 3:
            raise OSError("the shard is corrupt")
        hvd.allgather_object(1)
    """
    reason = cluster({"t.py": script}, MPI).start().fails()
    assert reason.startswith("algo-1 rank 3: OSError: the shard is corrupt")


LEADER = {"sagemaker_launcher_distribution": "leader"}
HOROVODRUN = (
    'horovodrun -np 2 --disable-cache --network-interface eth0 --hostfile "$SM_HOSTFILE" python'
)


def test_horovodrun_as_the_scripts_own_launcher(cluster):
    files = {"run.sh": f"{HOROVODRUN} train_horovod.py", **example("train_horovod.py")}
    assert_trained(cluster(files, LEADER).start(), 2)


def test_a_stop_reaches_horovodruns_ranks_although_it_gives_them_the_leaders_variables(cluster):
    files = {
        "run.sh": f"{HOROVODRUN} saver.py",
        "saver.py": """
        import os, signal, sys, time
        path = "/opt/ml/checkpoints/rank-" + os.environ["OMPI_COMM_WORLD_RANK"]
        signal.signal(15, lambda *_: (time.sleep(2), open(path, "w"), sys.exit()))
        print("underway")
        time.sleep(200)
    """,
    }
    job = cluster(files, LEADER).start()
    job.wait_for("underway", 2, ["algo-2"])
    job.stop("algo-2")
    assert_all_saved(job, 2)


def test_horovods_stall_warning_does_not_hide_a_hang(cluster):
    script = """
        import time, horovod.tensorflow as hvd
        def read_shard(): time.sleep(600)
        hvd.init()
        print("underway")
        if hvd.rank() == 1: read_shard()
        hvd.allgather_object(1)
    """
    given = {"sagemaker_mpi_enabled": True, **settings(hang_timeout=10, startup_timeout=200)}
    job = cluster({"t.py": script}, given, {"HOROVOD_STALL_CHECK_TIME_SECONDS": "1"})
    reason = job.start().fails()
    assert "(hang_timeout): rank 1 on algo-1 in read_shard (t.py:2)" in reason
    assert "only repeats" in reason and "Missing ranks" in reason
