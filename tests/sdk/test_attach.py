"""Jobs that both SDKs have submitted after attach, in stand-ins for AWS's stock images."""

import dataclasses
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trainlaunch
from harness import CACHE, write_files
from service import HOOK, STOCK, Image, stand_in
from training import assert_all_saved, assert_trained

CHANNEL = "trainlaunch_bundle"
# Its entry point runs `train` as a child of bash or of Python, execs it, or does not exist.
KINDS = ("pytorch", "tensorflow218", "tensorflow", "sklearn")
# SDK 3 replaces the entry point, so the kind of image matters only under tuning.
WAYS = [
    ("sdk3", "plain", "pytorch", 2),
    ("sdk3", "mpi", "sklearn", 4),
    *(("sdk3", "tuning", kind, 4) for kind in KINDS),
    ("sdk2", "plain", "pytorch", 2),
    ("sdk2", "plain", "tensorflow218", 2),
    ("sdk2", "mpi", "tensorflow", 4),
    ("sdk2", "mpi", "newest", 4),
    ("sdk2", "sklearn", "sklearn", 1),
    ("sdk2", "xgboost", "xgboost", 2),
    ("sdk2", "huggingface", "huggingface", 2),
    *(("sdk2", "tuning", kind, 4) for kind in KINDS),
]
IMPORTED = ("psutil", "retrying.py")
LEAVE = {"THEN": "leave"}


@pytest.fixture(params=["sdk2", "sdk3"])
def sdk(request):
    return request.param


@pytest.fixture
def jobs(submitted, sdk):
    return submitted(sdk, f"attached{sdk[-1]}")


def only(sdk):
    return pytest.mark.parametrize("sdk", [sdk])


def channels_of(request):
    return {channel["ChannelName"]: channel for channel in request["InputDataConfig"]}


@pytest.mark.smoke
@pytest.mark.parametrize("sdk, name, kind, ranks", WAYS)
def test_it_trains_on_every_shard_and_saves_on_a_stop(service, jobs, name, kind, ranks):
    job = service(jobs[name], stand_in(kind), {"THEN": "wait"}).start(hostname="aws")
    job.wait_for("underway", ranks // len(job.names))
    for host in job.names:
        job.stop(host)
    assert_all_saved(job, ranks)
    assert_trained(job, ranks)
    assert "Standing aside" not in job.logs and "PID 1" not in job.logs
    for seen in job.seen("algo-1"):
        assert seen["argv"][:3] == ["job.py", "--depth", "2" if name == "tuning" else "3"]
        assert [
            name for name, v in seen["variables"].items() if CHANNEL in f"{name}{v}".lower()
        ] == []


@pytest.mark.parametrize("sdk, name, kind, ranks", WAYS)
def test_the_scripts_exception_is_the_reason(service, jobs, name, kind, ranks):
    job = service(jobs[name], stand_in(kind), {"THEN": "raise"}).start()
    # Hosts with no distribution are not tied, and the last one raises.
    reason = job.fails(*(job.names if ranks == 4 else job.names[-1:]))
    assert reason.splitlines()[0].endswith(": ValueError: the loss is not a number")


def test_a_pipelines_step_runs(service, jobs):
    step = jobs["pipeline"]
    variables = step.request["Environment"]
    given = {"Std:Join": {"On": "", "Values": [{"Get": "Parameters.seconds"}]}}
    assert variables["SAGEMAKER_LAUNCHER_HANG_TIMEOUT"] == given
    job = service(step, stand_in("pytorch"), {"SAGEMAKER_LAUNCHER_HANG_TIMEOUT": "600"}).start()
    assert_trained(job, 2)


def test_the_users_own_things_are_kept_however_often_it_is_called(service, jobs):
    request = jobs["own_things"].request
    assert sorted(
        c["ChannelName"] for c in request["InputDataConfig"] if c["ChannelName"] != "sm_drivers"
    ) == [
        "code",
        "model",
        "train",
        CHANNEL,
    ]
    assert {name: v for name, v in request["Environment"].items() if "LAUNCHER" in name} == {
        "SAGEMAKER_LAUNCHER_ARGS": '["-v"]',
        "SAGEMAKER_LAUNCHER_REQUIRE_MODEL": "false",
    }
    job = service(jobs["own_things"], stand_in("pytorch"), LEAVE)
    for host in job.names:
        write_files(job.path(host), {"own.sh": "export FROM_OWN_FILE=yes"})
    before = sorted(job.path("algo-1", "input/data", CHANNEL).iterdir())
    (seen,) = job.start().succeeds().seen("algo-1")
    variables = seen["variables"]
    assert seen["argv"][-1] == "-v"
    assert [variables[name] for name in ("NOTE", "BASH_ENV", "FROM_OWN_FILE")] == [
        "kept",
        "/opt/ml/own.sh",
        "yes",
    ]
    assert {"model", "train"} <= set(json.loads(variables["SM_CHANNELS"]))
    (folder,) = job.path("algo-1", ".system/tmp").glob("trainlaunch-bundle-*")
    # All that the script's path has gained is one package, behind the user's own folders.
    assert [path.name for path in folder.iterdir()] == ["trainlaunch"]
    added = [
        path
        for path in seen["path"]
        if not path.startswith(("/opt/ml", sys.base_prefix, str(STOCK)))
    ]
    assert added == ["/own/path", f"/run/tmp/{folder.name}"]
    assert sorted(job.path("algo-1", "input/data", CHANNEL).iterdir()) == before


def test_other_jobs_of_the_session_are_untouched(jobs):
    """This one came after, and shares its dictionary of variables with an attached job."""
    assert "trainlaunch" not in json.dumps(jobs["untouched"].request).lower()


@pytest.mark.parametrize("name", ["groups", "queued_in_groups", "step_in_groups"])
def test_the_bundle_reaches_every_instance_group(jobs, name):
    source = channels_of(jobs[name].request)[CHANNEL]["DataSource"]["S3DataSource"]
    assert source["InstanceGroupNames"] == ["a", "b"]


def runs_on_trainlaunch(job):
    (seen,) = job.start().succeeds().seen("algo-1")
    assert "trainlaunch: Version" in job.outputs["algo-1"].text
    return seen


@pytest.mark.parametrize(
    "sdk, name",
    [*itertools.product(["sdk2", "sdk3"], ["queued", "step"]), ("sdk2", "for_airflow")],
)
def test_a_request_that_the_sdk_does_not_send_itself_has_all_of_it(service, jobs, name):
    assert {"model", "train", CHANNEL} <= channels_of(jobs[name].request).keys()
    # Airflow would upload the code later.
    if name != "for_airflow":
        runs_on_trainlaunch(service(jobs[name], stand_in("pytorch"), LEAVE))


def test_what_is_assigned_afterwards_is_kept_and_so_is_trainlaunch(service, jobs):
    seen = runs_on_trainlaunch(service(jobs["assigned_afterwards"], stand_in("pytorch"), LEAVE))
    expected = {
        "NOTE": "kept",
        "NCCL_SOCKET_IFNAME": "^lo",
        "SAGEMAKER_LAUNCHER_HANG_TIMEOUT": "1800",
        "SM_CHANNEL_TRAIN": "/opt/ml/input/data/train",
    }
    assert expected.items() <= seen["variables"].items()


def test_the_variables_of_the_sdks_config_file_are_kept(jobs):
    found = [request["Environment"]["CA_REPOSITORY_ARN"] for request in jobs["configured"].requests]
    assert set(found) == {"of the administrator"}


def test_the_output_path_and_its_key_may_be_parameters(jobs):
    request = jobs["output_by_parameters"].request
    assert request["OutputDataConfig"]["KmsKeyId"] == {"Get": "Parameters.key"}
    assert CHANNEL in channels_of(request)


def test_every_bundle_is_under_the_sessions_prefix(jobs):
    sources = [channels_of(r)[CHANNEL]["DataSource"] for r in jobs["prefixed"].requests]
    assert [source["S3DataSource"]["S3Uri"].split("/")[3] for source in sources] == ["team"] * 2


@only("sdk3")
def test_the_bundle_is_under_the_prefix_of_the_code(jobs):
    source = channels_of(jobs["prefixed"].requests[1])[CHANNEL]["DataSource"]["S3DataSource"]
    assert "/team/alice/trainlaunch/" in source["S3Uri"]


@only("sdk2")
def test_no_field_changes_and_local_mode_uploads_nothing(jobs):
    model_dir, source = jobs["unsent"].result
    assert (model_dir, source["FileDataSource"]["FileUri"][:7]) == (None, "file://")


def test_a_job_that_has_become_one_that_cannot_be_served_is_not_submitted(jobs):
    refusals = jobs["limits"].result
    assert "49 variables, and SageMaker allows 48 in a tuning job" in refusals["variables"]
    assert "21 channels, and SageMaker allows 20" in refusals["channels"]
    assert re.search("a driver of its own|container_entry_point", refusals["changed"])
    assert jobs["limits"].requests == []


def with_variables(image, **variables):
    return dataclasses.replace(image, variables={**image.variables, **variables})


@only("sdk3")
def test_a_model_trainers_job_keeps_the_images_own_variables(service, jobs, tmp_path):
    write_files(tmp_path, {"own.sh": "export FROM_OWN_FILE=yes"})
    own = {"PYTHONPATH": "/of/the/image", "BASH_ENV": str(tmp_path / "own.sh")}
    seen = runs_on_trainlaunch(
        service(jobs["plain"], with_variables(stand_in("pytorch"), **own), LEAVE)
    )
    assert "/of/the/image" in seen["path"]
    assert [seen["variables"][n] for n in ("BASH_ENV", "FROM_OWN_FILE")] == [own["BASH_ENV"], "yes"]


@pytest.mark.parametrize(
    "sdk, name, is_lost",
    [
        ("sdk2", "plain", True),
        ("sdk2", "own_things", False),
        ("sdk3", "tuning", True),
        ("sdk3", "plain", False),
    ],
)
def test_an_import_error_says_if_the_images_path_was_replaced(service, jobs, name, is_lost):
    job = service(jobs[name], stand_in("sklearn"))
    # The script imports this first.
    for host in job.names:
        write_files(job.path(host), {"code/numpy.py": "import of_the_image"})
        write_files(job.path(host), {"input/data/code/numpy.py": "import of_the_image"})
    reason = job.start().fails()
    assert "No module named 'of_the_image'" in reason
    assert ("attach has had to set PYTHONPATH" in reason) == is_lost


@only("sdk2")
def test_a_library_that_the_entry_point_has_not_built_makes_no_noise(service, jobs):
    job = service(jobs["sklearn"], stand_in("newest"))
    script = "import os; os.system('true'); print('its last words', flush=True); os._exit(3)"
    write_files(job.path("algo-1"), {"code/job.py": script})
    assert job.start().fails().splitlines()[1:] == ["its last words"]
    before, _, after = job.outputs["algo-1"].text.partition("trainlaunch: Version")
    assert ("ld.so" in before, "ld.so" in after) == (True, False)


@only("sdk2")
def test_a_stop_is_kept_while_a_python_entry_point_prepares(service, jobs):
    job = service(
        jobs["sklearn"], stand_in("tensorflow218"), {"HOLD": "/opt/ml/go", "THEN": "wait"}
    )
    os.mkfifo(job.path("algo-1", "go"))
    job.start().wait_for("preparing")
    job.stop("algo-1")
    job.path("algo-1", "go").write_text("\n")
    assert "stopped by SIGTERM" in job.fails()


@only("sdk2")
@pytest.mark.parametrize("name", ["own_model_under_tuning", "own_model_afterwards"])
def test_a_model_uri_that_is_set_later_is_kept(jobs, name):
    channels = channels_of(jobs[name].request)
    assert sorted(channels) == ["model", "train", CHANNEL]
    assert channels["model"]["DataSource"]["S3DataSource"]["S3Uri"].endswith("shard-0.csv")


@only("sdk2")
def test_the_bundle_is_stored_like_the_code_and_is_never_a_pipe(jobs):
    channel = channels_of(jobs["encrypted"].request)[CHANNEL]
    assert channel["DataSource"]["S3DataSource"]["S3Uri"].startswith("s3://data/code/")
    assert (channel["InputMode"], jobs["encrypted"].result) == ("File", ["the-key"] * 3)


def test_what_cannot_be_served_is_refused_before_it_is_submitted(jobs, sdk):
    expected = {
        "autosave": "needs an address in S3 for its checkpoints",
        "setting": "HANG_TIMEOUT is 'soon'. Set it to a number",
        "built-in": "built-in algorithm",
        "xgboost": "built-in algorithm sagemaker-xgboost",
        "marketplace": "from the Marketplace",
        "recipe": "closed images",
        "own start": "a driver of its own, Own" if sdk == "sdk3" else "container_entry_point",
        "old image": "needs Python 3.8 or later",
        "tuner": "Attach to the one that the tuner is made from",
        "version": "does not know sagemaker",
        **({"own arguments": "its container_arguments"} if sdk == "sdk2" else {}),
    }
    found = jobs["refusals"].result
    assert {case: text for case, text in found.items() if expected[case] not in str(text)} == {}
    assert sorted(found) == sorted(expected)


@only("sdk2")
def test_the_images_entry_point_gets_the_status_whenever_a_stop_comes(service, jobs, root):
    """Here `train` ends in a storm of signals, in which bash's own `wait` loses statuses."""
    job = service(jobs["sklearn"], Image(("/opt/ml/bin",)))
    storm = """
        #!/bin/sh
        trap '' TERM
        (for n in $(seq 1000); do kill 1; done) &
        sleep 0.002; exit 3
    """
    write_files(job.path("algo-1"), {"bin/train": storm})
    entry = "train; status=$?; kill 1; echo status $status"
    loop = f"for n in $(seq 50); do unshare --pid --fork bash -c '{entry}'; done"
    job.start(argv=["sh", "-c", loop])
    job.wait()
    assert re.findall(r"(?m)^status (.*)", job.outputs["algo-1"].text) == ["3"] * 50


@only("sdk2")
def test_the_images_entry_point_runs_in_full(service, jobs):
    job = service(jobs["huggingface"], stand_in("huggingface"), LEAVE).start(hostname="aws")
    (seen,) = job.succeeds().seen("algo-2")
    assert seen["hostname"] == "algo-2"
    assert seen["variables"]["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    assert seen["variables"]["TOKENIZERS_PARALLELISM"] == "true"
    assert job.outputs["algo-2"].text.endswith("the entry point has ended\n")


@only("sdk2")
def test_without_bash_env_the_job_runs_and_the_log_says_what_is_lost(service, jobs):
    job = service(jobs["plain"], stand_in("pytorch"), {"BASH_ENV": None}).start()
    assert job.wait() == {"algo-1": 0, "algo-2": 0}
    assert len([host for host in job.names if job.path(host, "model/model.json").exists()]) == 1
    (warning,) = [
        line for line in job.outputs["algo-1"].text.splitlines() if "trainlaunch: warning" in line
    ]
    assert "stop" in warning and "not reach the script" in warning


@only("sdk2")
@pytest.mark.parametrize(
    "entrypoint",
    [(), ("python", "/opt/ml/bin/train"), ("bash", "-c", "python /opt/ml/own.py; exit")],
)
def test_an_images_own_program_is_left_to_run(service, jobs, entrypoint):
    job = service(jobs["sklearn"], Image(("/opt/ml/bin", STOCK / "bin"), entrypoint))
    program = "#!/usr/bin/env python\nimport sys\nprint('own program', [p for p in sys.path if 'bundle' in p])"
    write_files(job.path("algo-1"), {"bin/train": program, "own.py": program})
    assert job.start().wait() == {"algo-1": 0}
    assert re.search("Standing aside, because|only if it goes on to start `train`", job.logs)
    assert "own program []" in job.logs


@only("sdk2")
@pytest.mark.parametrize(
    "ending",
    ["export PYTHONPATH=/own; train", "PYTHONPATH=/own train", 'PYTHONPATH=/own; exec "$@"'],
)
def test_an_entry_point_may_set_its_own_path_and_prepare_with_python(service, jobs, ending):
    entry = "bash", "-euc", f'python /opt/ml/prepare.py; : kept; [ "$_" = kept ]; {ending}', "bash"
    job = service(jobs["sklearn"], Image((STOCK / "bin",), entry), LEAVE)
    write_files(job.path("algo-1"), {"prepare.py": ""})
    assert "/own" in runs_on_trainlaunch(job)["path"]
    assert "Standing aside" not in job.logs


@only("sdk3")
def test_files_that_the_bundle_does_not_understand_are_left_to_the_sdk(service, jobs):
    job = service(jobs["plain"], stand_in("pytorch"), LEAVE)
    path = job.path("algo-1", "input/data/sm_drivers/sourcecode.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "setup_script": "new.sh"}))
    assert job.start("algo-1").wait() == {"algo-1": 0}
    log = job.outputs["algo-1"].text
    assert "unknown field setup_script" in log and log.count("Standing aside") == 1
    assert job.seen("algo-1")


@pytest.mark.parametrize("version, runs_its_own", [(None, True), ("99.0", True), ("0.2.0", False)])
def test_an_images_trainlaunch_runs_unless_it_is_older(
    service, jobs, tmp_path, version, runs_its_own
):
    """None stands for the bundle's very own. This image has no compiler, and hosts of one name."""
    image = bare_image(tmp_path / "image", sys.executable, IMPORTED)
    (site,) = tmp_path.glob("image/lib/*/site-packages")
    for package in ("trainlaunch", "sagemaker_training"):
        shutil.copytree(Path(trainlaunch.__file__).parents[1] / package, site / package)
    if version:
        with open(site / "trainlaunch/__init__.py", "r+") as file:
            text = file.read().replace(trainlaunch.__version__, version)
            file.seek(0)
            file.write(f"{text}\n# Another release.\n")
    train = f"#!{site.parents[2]}/bin/python\nfrom trainlaunch.cli import main\nmain()"
    write_files(image.path[0], {"train": train, "gcc": "#!/bin/sh\nexit 127"})
    job = service(jobs["mpi"], with_variables(image, BASH_ENV=HOOK, TRAINLAUNCH_BASH_ENV=""))
    script = "import sagemaker_training.entry_point as it; print('found', it.__file__)"
    for host, folder in itertools.product(job.names, ("code", "input/data/code")):
        write_files(job.path(host, folder), {"job.py": script})
    job.start(hostname="aws").succeeds()
    assert job.count(f"found {site}" if runs_its_own else "found /run/tmp/trainlaunch-bundle") == 4


def test_the_example_confirms_a_stop_and_a_reason(service, jobs):
    job = service(jobs["confirm"], stand_in("pytorch"), {"SECONDS_TO_SAVE": "0"}).start()
    job.wait_for("waiting for the time limit")
    job.stop("algo-1")
    assert [output.text.count("CONFIRMED") for output in job.succeeds().outputs.values()] == [4, 4]
    reason = service(jobs["confirm_by_tuning"], stand_in("sklearn")).start().fails()
    assert "rank 1: RuntimeError: CONFIRMED" in reason.splitlines()[0]


def test_the_example_confirms_a_checkpoint_that_is_written_on_the_stop(service, jobs):
    small = {"MEGABYTES_TO_SAVE": "2"}
    job = service(jobs["confirm_save"], stand_in("pytorch"), small).start()
    job.wait_for("waiting for the time limit")
    job.stop("algo-1")
    job.wait_for("may still be uploading the checkpoints")
    resumed, empty = (service(jobs["confirm_resume"], stand_in("pytorch"), small) for _ in "12")
    for source, target in itertools.product(job.names, repeat=2):
        folders = job.path(source, "checkpoints"), resumed.path(target, "checkpoints")
        shutil.copytree(*folders, dirs_exist_ok=True)
    assert resumed.start().succeeds().count("CONFIRMED: each rank's 2 MB") == 2
    assert "NOT CONFIRMED" in empty.start().fails()


def test_a_spot_job_stays_after_a_stop(service, jobs):
    job = service(jobs["spot"], stand_in("pytorch"), {"THEN": "wait"}).start()
    job.wait_for("underway")
    job.stop("algo-1")
    job.wait_for("because SageMaker may resume this spot job")
    job.stop("algo-1")
    job.succeeds()


def bare_image(folder, python, packages):
    """Another Python, with nothing but some of the stock image's packages."""
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    (site,), (source,) = (
        folder.glob("lib/python3.*/site-packages"),
        STOCK.glob("lib/*/site-packages"),
    )
    for name in packages:
        (site / name).symlink_to(source / name)
    return Image((folder / "bin",))


@only("sdk3")
@pytest.mark.parametrize("version", ["oldest", "newest"])
def test_the_bundle_fits_other_pythons(service, jobs, tmp_path, program, version):
    python = program(CACHE / "programs" / version / "bin/python")
    job = service(jobs["mpi"], bare_image(tmp_path / "image", python, ["psutil", "retrying.py"]))
    for host in job.names:
        job.path(host, "input/data/code/job.py").write_text("raise ValueError('as it should')")
    assert "ValueError: as it should" in job.start().fails().splitlines()[0]


@only("sdk3")
def test_the_reason_names_a_package_that_the_image_lacks(service, jobs, tmp_path):
    job = service(jobs["plain"], bare_image(tmp_path / "image", sys.executable, ["retrying.py"]))
    assert "python3 lacks psutil. " in job.start().fails()


@only("sdk3")
def test_the_reason_names_a_python_that_is_too_old(service, jobs, program):
    python = program(CACHE / "programs/too-old/bin/python3")
    reason = service(jobs["plain"], Image((python.parent,))).start().fails()
    assert "needs Python 3.8 or later" in reason and " is 3.7" in reason


@only("sdk3")
def test_the_reason_names_a_compiler_if_hosts_share_a_name(service, jobs, tmp_path):
    write_files(tmp_path, {"bin/gcc": "#!/bin/sh\nexit 127"})
    job = service(jobs["mpi"], Image((tmp_path / "bin", STOCK / "bin"))).start(hostname="aws")
    assert "C compiler" in job.fails()
