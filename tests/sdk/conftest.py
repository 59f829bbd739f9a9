import pytest

from service import STOCK


@pytest.fixture(scope="session", autouse=True)
def stock(program):
    return program(STOCK / "xgboost/bin/train")


def pytest_collection_modifyitems(items):
    for item in items:
        # The first test of each worker waits for the SDK.
        if item.path.parent.name == "sdk":
            item.add_marker(pytest.mark.timeout(600))
