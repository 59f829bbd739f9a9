"""Every file in docker/, built from a local base and given real jobs."""

import json
from pathlib import Path

import pytest

from harness import EXAMPLES, ROOT, write_files
from training import COLLECTIVE, DESCENT, EXACT, assert_all_saved, assert_trained, example

# A test's first use of an image builds it.
pytestmark = pytest.mark.timeout(1800)
heavy = pytest.mark.heavy

IMAGES = sorted(path.stem for path in ROOT.glob("docker/*.Dockerfile"))
LIGHT = ("base", "dlc", "mpi")
# Named exactly, so that pip fails rather than fetch gigabytes of CUDA.
ARGUMENTS = {"pytorch": {"PACKAGES": "torch==2.13.0+cpu numpy"}}

TWO_EACH = {"sagemaker_mpi_num_of_processes_per_host": 2}
MPI = {**TWO_EACH, "sagemaker_mpi_enabled": True}
SERVERS = {"sagemaker_parameter_server_enabled": True}
MIRRORED = {"sagemaker_multi_worker_mirrored_strategy_enabled": True}
TORCHRUN = {**TWO_EACH, "sagemaker_torch_distributed_enabled": True}

REPORT = """
    import json, os, sys
    report = {"args": sys.argv[1:], "shards": sorted(os.listdir(os.environ["SM_CHANNEL_TRAIN"]))}
    with open(os.path.join(os.environ["SM_MODEL_DIR"], "model.json"), "w") as file:
        json.dump(report, file)
"""
SAVES_ON_STOP = """
    import signal
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    print("waiting for the stop", flush=True)
    signal.sigwait([signal.SIGTERM])
    open("/opt/ml/checkpoints/rank-0", "w").close()
"""
LOCAL_RANKS = """
    import socket
    from mpi4py import MPI
    local = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    print(f"{socket.gethostname()} has local rank {local.rank} of {local.size}")
"""


@pytest.fixture
def image(engine):
    def image(name):
        if name == "stand_in":
            return engine.build(name, Path(__file__).parent)
        if name == "dlc":
            return engine.build(name, BASE=image("stand_in"))
        return engine.build(name, **ARGUMENTS.get(name, {}))

    return image


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in LIGHT else heavy) for name in IMAGES]
)
def test_what_the_image_holds(engine, image, name):
    built = image(name)
    details = engine.inspect(built)
    print(f"{name}: {details['Size'] / 1e6:.0f} MB")
    assert details["Config"]["Entrypoint"] == ["train"]
    assert engine.find(built, "usr/local/lib/*/site-packages/trainlaunch/**/hostname*.so")
    assert engine.find(built, "etc/ssh/ssh_host_*", "root/.ssh/*") == []
    # A Deep Learning Container brings its own compiler.
    assert bool(engine.find(built, "usr/bin/gcc*")) == (name == "dlc")


@pytest.mark.parametrize("name", ["base", "dlc"])
def test_a_plain_job(containers, image, name):
    job = containers(image(name), {"t.py": REPORT}, {"epochs": 3}, hosts=1).start().succeeds()
    assert json.loads(job.path("algo-1", "model/model.json").read_text()) == {
        "args": ["--epochs", "3"],
        "shards": sorted(path.name for path in EXAMPLES.glob("data/*")),
    }
    assert ("sagemaker_mxnet_container" in job.logs) == (name == "dlc")


@pytest.mark.parametrize("name", ["base", "dlc"])
def test_a_failure_has_its_reason(containers, image, name):
    job = containers(image(name), {"t.py": "raise ValueError('no data')"}, hosts=1).start()
    assert job.wait() == {"algo-1": 1}
    reason = job.path("algo-1", "output/failure").read_text()
    assert reason.startswith("algo-1: ValueError: no data")


@pytest.mark.parametrize("name", ["base", "dlc"])
def test_podman_stop_lets_the_script_checkpoint(containers, image, name):
    job = containers(image(name), {"t.py": SAVES_ON_STOP}, hosts=1).start()
    job.wait_for("waiting for the stop")
    job.stop("algo-1")
    assert_all_saved(job, 1)


@pytest.mark.parametrize("name", ["base", "dlc", "mpi"])
def test_a_model_trainers_job_gets_its_stop(containers, image, name):
    """tests/sdk has the real SDK. This shows that the image has the hook in place."""
    job = containers(image(name), {"t.py": ""}, hosts=1)
    source_code = json.dumps({"source_dir": "src", "entry_script": "t.py"})
    files = {"code/t.py": SAVES_ON_STOP, "sm_drivers/sourcecode.json": source_code}
    write_files(job.path("algo-1", "input/data"), files)
    write_files(job.path("algo-1", "input/config"), {"hyperparameters.json": "{}"})
    script = "/opt/ml/input/data/sm_drivers/sm_train.sh"
    job.start("/bin/bash", "-c", f"chmod +x {script} && {script}")
    job.wait_for("waiting for the stop")
    job.stop("algo-1")
    assert_all_saved(job, 1)


def test_the_swap_keeps_what_the_entry_point_gave(containers, image):
    script = "import os, socket; print('found', socket.gethostname(), os.environ['TOKENIZERS_PARALLELISM'])"
    job = containers(image("dlc"), {"t.py": script}, hosts=1).start().succeeds()
    assert "found algo-1 false" in job.logs


def test_the_swap_keeps_the_older_toolkit_and_the_bases_bash_env(engine, image):
    command = "train doctor && pip show sagemaker-containers && echo from the base: $FROM_THE_BASE"
    output = engine.run(image("dlc"), "bash", "-c", command)
    assert "/train, from trainlaunch" in output and "from the base: yes" in output


def test_before_the_swap_a_stop_loses_the_checkpoint(containers, image):
    job = containers(image("stand_in"), {"t.py": SAVES_ON_STOP}, hosts=1).start()
    job.wait_for("waiting for the stop")
    job.stop("algo-1", grace=2)
    assert job.wait() == {"algo-1": 137}
    assert list(job.path("algo-1", "checkpoints").iterdir()) == []


def test_mpi_trains_on_two_containers(containers, image):
    assert_trained(containers(image("mpi"), example("train_mpi.py"), MPI).start(), 4)


def test_mpi_tells_containers_of_one_hostname_apart(containers, image):
    job = containers(image("mpi"), {"t.py": LOCAL_RANKS}, MPI).start().succeeds()
    for host in job.names:
        for rank in range(2):
            assert f"{host} has local rank {rank} of 2" in job.outputs[host].text


@pytest.mark.parametrize("host", ["algo-1", "algo-2"])
def test_podman_stop_of_one_container_lets_every_rank_checkpoint(containers, image, host):
    job = containers(image("mpi"), COLLECTIVE, {**MPI, "then": "save", "seconds": 1.5}).start()
    job.wait_for("underway", 2)
    job.stop(host)
    assert_all_saved(job, 4)


def test_the_containers_have_no_route_out(containers, image):
    script = """
        for route in open("/proc/net/route").readlines()[1:]:
            interface, _, gateway, *_ = route.split()
            print("route", interface, "through", int(gateway, 16))
    """
    job = containers(image("base"), {"t.py": script}, hosts=1).start().succeeds()
    routes = [line for line in job.logs.splitlines() if line.startswith("route")]
    assert routes == ["route eth0 through 0"]


@heavy
@pytest.mark.parametrize(
    "name, script, hyperparameters, workers, weights",
    [
        pytest.param("horovod", "train_horovod.py", MPI, 4, DESCENT, id="horovod"),
        pytest.param("mxnet", "train_mxnet.py", SERVERS, 2, DESCENT, id="mxnet"),
        pytest.param("pytorch", "train_ddp.py", TORCHRUN, 4, DESCENT, id="pytorch"),
        pytest.param("tensorflow", "train_mirrored.py", MIRRORED, 2, DESCENT, id="tensorflow"),
        pytest.param("tensorflow", "train_between_graph.py", SERVERS, 2, EXACT, id="tensorflow-ps"),
    ],
)
def test_a_framework_trains_on_two_containers(
    containers, image, name, script, hyperparameters, workers, weights
):
    job = containers(image(name), example(script), hyperparameters).start()
    assert_trained(job, workers, weights)
