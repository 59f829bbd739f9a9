import contextlib
import functools
import itertools
import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite(
    "harness", "interruptions", "running", "service", "simulation", "slurm", "syncing", "training"
)

import descriptions  # noqa: E402
import submitting  # noqa: E402
from harness import CACHE, ORIGINAL, ROOT, ClusterJob, SoloJob, mpi_variables  # noqa: E402
from running import Machines  # noqa: E402
from service import ServiceJob  # noqa: E402
from slurm import SLURM, SlurmCluster  # noqa: E402
from trainlaunch.platforms.sagemaker.platform import SageMaker  # noqa: E402

with contextlib.suppress(ImportError):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def require(path):
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{path} is missing; see make test")
    return path


@pytest.fixture(scope="session")
def program():
    return require


@pytest.fixture(params=["ordinary", "confined"], ids=["namespaces", "loopback"])
def user(request):
    """See local_run.LocalRun."""
    return request.param


@pytest.fixture
def root():
    if os.geteuid():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("only root can act as other users")


@pytest.fixture
def limited(root):
    """limited("memory" or "pids", LIMIT) gives the words that run a command in such a cgroup."""
    groups = []

    def limited(controller, limit):
        parent, name = Path("/sys/fs/cgroup"), f"{controller}.max"
        if (parent / controller).is_dir():
            lines = Path("/proc/self/cgroup").read_text().split()
            own = next(line for line in lines if f":{controller}:" in line).split(":")[2]
            parent /= f"{controller}{own}"
            name = "memory.limit_in_bytes" if controller == "memory" else name
        group = parent / f"trainlaunch-test-{os.getpid()}"
        group.mkdir()
        groups.append(group)
        (group / name).write_text(str(limit))
        return "sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")

    yield limited
    for group in groups:
        group.rmdir()


def _factory(kind, tmp_path):
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def make(*args, **options):
            job = kind(tmp_path / f"job{next(numbers)}", *args, **options)
            return stack.enter_context(contextlib.closing(job))

        yield make


@pytest.fixture
def solo(tmp_path):
    yield from _factory(SoloJob, tmp_path)


@pytest.fixture
def cluster(tmp_path):
    yield from _factory(ClusterJob, tmp_path)


@pytest.fixture
def machines(request, tmp_path):
    """Plain hosts that share tmp_path. An indirect parameter is their number."""
    with contextlib.closing(Machines(tmp_path, getattr(request, "param", 2))) as made:
        yield made


@pytest.fixture
def slurm(request, tmp_path, root):
    """A cluster that shares tmp_path. An indirect parameter is a dict of its options."""
    require(SLURM / "usr/sbin/slurmctld-wlm")
    with SlurmCluster(tmp_path, **getattr(request, "param", {})) as cluster:
        yield cluster
        # pytest shows this only for a test that has failed.
        print(cluster.logs)


@pytest.fixture(scope="session")
def submitted(tmp_path_factory):
    """submitted(SDK, PROGRAM) gives the jobs of a file in tests/sdk/programs, by name."""

    def submitted(sdk, name):
        require(submitting.python_of(sdk))
        return submitting.capture_once(
            sdk, ROOT / f"tests/sdk/programs/{name}.py", tmp_path_factory
        )

    return submitted


@pytest.fixture
def service(tmp_path, s3):
    for make in _factory(ServiceJob, tmp_path):
        yield functools.partial(make, s3=s3)


@pytest.fixture
def api():
    with descriptions.api() as server:
        yield server


@pytest.fixture
def cloudwatch():
    from cloudwatch import CloudWatch

    with contextlib.closing(CloudWatch()) as made:
        yield made


@pytest.fixture
def load():
    """An Environment from values, with no files."""

    def load(hyperparameters=None, variables=None, hosts=2, **resources):
        names = [f"algo-{n}" for n in range(1, hosts + 1)]
        return SageMaker({"PATH": os.devnull, **(variables or {})}).load(
            resource_config={"current_host": "algo-1", "hosts": names, **resources},
            input_data_config={},
            hyperparameters=hyperparameters or {},
        )

    return load


@pytest.fixture(params=["openmpi4", "openmpi5", "mpich"])
def mpi(request):
    """The variables that select one MPI."""
    if request.param != "openmpi4":
        require(CACHE / "programs" / request.param / "bin" / "mpirun")
    return mpi_variables(request.param)


@pytest.fixture
def every_mpi():
    for name in ("openmpi5", "mpich"):
        require(CACHE / "programs" / name / "bin" / "mpirun")


@pytest.fixture(scope="session")
def original():
    """The bin folder of an environment that has sagemaker-training 5.1.4."""
    return require(ORIGINAL / "train").parent


@pytest.fixture(scope="session")
def s3():
    """A client for a MinIO server with the bucket `bucket`. `variables` point a job at it."""
    from s3_server import MINIO, minio

    require(MINIO)
    with minio() as client:
        client.create_bucket(Bucket="bucket")
        yield client
