"""`train`, given what version 3 of the SDK has submitted."""

import json

import pytest

from service import Image, assert_same_as_under_the_sdk
from training import assert_trained


@pytest.fixture
def jobs(submitted):
    return submitted("sdk3", "unchanged")


@pytest.fixture
def train(service, jobs):
    def train(name, variables=None, image=None):
        return service(jobs[name], image or Image(), variables).start(argv=["train"])

    return train


@pytest.mark.parametrize(
    "name",
    [
        "script",
        "shell_script",
        "beside_a_package",
        "archive",
        "command",
        "command_in_an_archive",
        "mpi_on_one_host",
    ],
)
def test_the_script_gets_what_the_sdks_drivers_give(service, jobs, name, root):
    assert_same_as_under_the_sdk(service, jobs[name], Image())


def test_two_hosts_of_two_processes_make_four_ranks(train):
    job = train("mpi")
    assert_trained(job, 4)
    # The group's order begins with algo-2, but scripts take SM_MASTER_ADDR for rank 0's host.
    assert job.path("algo-1", "model/model.json").exists()
    assert [seen["variables"]["NOTE"] for seen in job.seen("algo-2")] == ["a b", "a b"]


def test_a_tuning_job_has_its_distribution_and_only_the_scripts_hyperparameters(train):
    # AWS's images name a module, which knows nothing of distributed.json.
    job = train("tuning", {"SAGEMAKER_TRAINING_MODULE": "absent:main"})
    assert_trained(job, 4)
    seen = job.seen("algo-1")[0]
    assert seen["argv"] == ["job.py", "--amp", "True", "--depth", "2"]
    assert seen["variables"]["SM_SOURCE_DIR"] == seen["cwd"]


def test_settings_work_and_are_not_passed_on_and_an_apostrophe_is_harmless(train):
    (seen,) = train("settings").succeeds().seen("algo-1")
    assert seen["argv"] == ["job.py", "note='it\\'s'", "-v"]
    assert json.loads(seen["variables"]["SM_HPS"]) == {"note": "it's"}


def test_the_named_requirements_are_installed(train):
    reason = train("requirements").fails()
    assert "needs/these.txt" in reason and "no-such-package" in reason


def test_a_command_without_code_starts_in_the_images_folder_and_ends_at_its_first_error(train):
    job = train("command_without_code")
    assert job.fails().startswith("algo-1: the command exited with status 1")
    lines = job.outputs["algo-1"].text.splitlines()
    assert "/" in lines and "not stopped" not in lines


def test_a_command_may_call_train_for_the_toolkits_contract(train):
    (seen,) = train("command_that_calls_train").succeeds().seen("algo-1")
    assert seen["variables"]["SM_USER_ENTRY_POINT"] == "job.py"


def test_a_dry_run_prints_the_job_and_unpacks_nothing(service, jobs):
    job = service(jobs["archive"], Image()).start(argv=["train", "--dry-run"])
    assert job.wait() == {"algo-1": 0}
    assert "job.py --zeta " in job.outputs["algo-1"].text
    assert len(list(job.path("algo-1", "input/data/code").iterdir())) == 1


def test_somebody_elses_driver_is_not_replaced(train):
    job = train("own_driver")
    assert "names no program" in job.fails()
    assert "The job has a driver of its own, Own." in job.logs


def test_the_count_for_a_distribution_of_ours_is_no_argument(service, jobs):
    # The script's own sockets allow for only one process on a host.
    variables = {"SAGEMAKER_LAUNCHER_DISTRIBUTION": "direct", "THEN": "leave"}
    job = service(jobs["script"], Image(), variables)
    for host in job.names:
        path = job.path(host, "input/config/hyperparameters.json")
        path.write_text('{"sagemaker_mpi_num_of_processes_per_host": "2"}')
    seen = job.start(argv=["train"]).succeeds().seen("algo-1")
    assert [one["argv"][1:] for one in seen] == [[], []]
