import contextlib
import itertools
import os
import shutil

import pytest

pytest.register_assert_rewrite("containers")

from containers import ContainerJob, Engine  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--all-images", action="store_true", help="also build the framework images")


def pytest_configure(config):
    config.addinivalue_line("markers", "heavy: builds a framework's image; needs --all-images")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all-images", False):
        heavy = [item for item in items if item.get_closest_marker("heavy")]
        config.hook.pytest_deselected(items=heavy)
        items[:] = [item for item in items if item not in heavy]


@pytest.fixture(scope="session")
def engine():
    programs = ("buildah", "iptables", "mmdebstrap", "podman", "runc", "/usr/lib/podman/netavark")
    missing = [name for name in programs if not shutil.which(name)]
    if os.geteuid() != 0:
        missing.append("root")
    if missing:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"The images need {', '.join(missing)}; see docs/images.rst")
    with contextlib.closing(Engine()) as engine:
        engine.import_base()
        yield engine


@pytest.fixture
def containers(engine, tmp_path):
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def make(*args, **options):
            job = ContainerJob(engine, tmp_path / f"job{next(numbers)}", *args, **options)
            return stack.enter_context(contextlib.closing(job))

        yield make
