"""SageMaker's features under `train local`, with no S3."""

import gzip
import json
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest

import descriptions
from harness import PATIENCE, SCRIPTS, TRAIN, base_variables, write_files
from local_run import LocalRun
from reports import train_report
from trainlaunch.tools.local.interpreters import layered_python

HEAD = """
import json, os, pathlib, sys, time
E, HOST = os.environ, os.environ["SM_CURRENT_HOST"]
def record(*seen): print("RECORD", json.dumps([HOST, *seen]))
"""


def run_script(tmp_path, script, *arguments, status=0, **how):
    (tmp_path / "code").mkdir(exist_ok=True)
    write_files(tmp_path, {"body": script})
    (tmp_path / "code/t.py").write_text(HEAD + (tmp_path / "body").read_text())
    run = LocalRun(tmp_path, "code/t.py", *arguments, **how).wait()
    assert run.status == status, run.text
    run.records = sorted(map(json.loads, re.findall(r"RECORD (\[.*)", run.text)))
    return run


def test_groups_shards_samples_and_variables(tmp_path, user):
    write_files(tmp_path / "data", dict.fromkeys(["a", "b/1", "b/2", "c", "d"], "row"))
    script = """
        files = {
            name: sorted(str(p.relative_to(top)) for p in top.rglob("*") if p.is_file())
            for name in json.loads(E["SM_CHANNELS"])
            for top in [pathlib.Path(E["SM_CHANNEL_" + name.upper()])]
        }
        record(E["SM_CURRENT_INSTANCE_GROUP"], files, json.loads(E["SM_INPUT_DATA_CONFIG"])["few"], E["MODE"])
    """
    options = (
        *("--instance-group", "feed=1", "--instance-group", "fit=2", "--env", "MODE=a=b"),
        *("--channel", "train=data", "--channel-config", "train=ShardedByS3Key,group:fit"),
        *(
            "--channel",
            "few=data",
            "--max-files",
            "few=2",
            "--channel-config",
            "few=FastFile,type:a/b",
        ),
    )
    run = run_script(tmp_path, script, *options, user=user)
    few = {"few": ["a", "b/1"]}
    config = {"TrainingInputMode": "FastFile", "S3DistributionType": "FullyReplicated"}
    config.update(RecordWrapperType="None", ContentType="a/b")
    assert run.records == [
        ["algo-1", "feed", few, config, "a=b"],
        ["algo-2", "fit", {**few, "train": ["a", "b/2", "d"]}, config, "a=b"],
        ["algo-3", "fit", {**few, "train": ["b/1", "c"]}, config, "a=b"],
    ]
    assert os.stat(tmp_path / "data/a").st_nlink == 1


def test_pipes(tmp_path, user):
    write_files(tmp_path / "data", {"1": "a" * 300_000, "2": "b" * 300_000, "3": "c"})
    (tmp_path / "packed").write_bytes(gzip.compress(b"12345"))
    script = """
        fifo = lambda name, epoch: pathlib.Path(f"{E['SM_CHANNEL_' + name]}_{epoch}")
        assert fifo("TRAIN", 0).is_fifo() and not os.path.exists(E["SM_CHANNEL_TRAIN"])
        whole = fifo("TRAIN", 0).read_text()
        with fifo("TRAIN", 1).open() as left_early:
            left_early.read(1)
        assert fifo("TRAIN", 2).read_text() == whole and not fifo("TRAIN", 0).exists()
        record(len(whole), whole[0] + whole[-1], fifo("PACKED", 0).read_bytes().hex())
        fifo("TRAIN", 3).open().read(1)
    """
    options = (
        *("--channel", "train=data", "--channel-config", "train=Pipe,ShardedByS3Key"),
        *("--channel", "packed=packed", "--channel-config", "packed=Pipe,Gzip,RecordIO"),
    )
    run = run_script(tmp_path, script, "--hosts", 2, *options, user=user)
    wrapped = (struct.pack("<II", 0xCED7230A, 5) + b"12345\0\0\0").hex()
    assert run.records == [["algo-1", 300_001, "ac", wrapped], ["algo-2", 300_000, "bb", wrapped]]
    assert os.listdir(run.output / "algo-1/input/data") == []


def test_a_pipe_that_breaks_off_is_no_success(tmp_path):
    (tmp_path / "packed").write_bytes(gzip.compress(os.urandom(1000))[:-20])
    options = "--channel", "train=packed", "--channel-config", "train=Pipe,Gzip"
    run = run_script(
        tmp_path, "open(E['SM_CHANNEL_TRAIN'] + '_0', 'rb').read()", *options, status=1
    )
    assert "The job failed: the channel train cannot stream packed" in run.text
    summary = train_report(run.output).stdout
    assert summary.startswith("The job failed") and "cannot stream packed" in summary


def test_logs_metrics_and_output_data(tmp_path):
    script = """
        if HOST == "algo-2":
            print("loss=0.5\\nloss=", end="")
            print("to stderr", file=sys.stderr)
            print("0.25\\n10%\\r20%", end="")
        for name in (HOST, "same"):
            pathlib.Path(E["SM_OUTPUT_DATA_DIR"], name).write_text(HOST)
    """
    defined = "--metric", r"loss=^loss=(\S+)$", "--metric", r"prefix=algo-(\d) \|"
    run = run_script(
        tmp_path, script, "--hosts", 2, *defined, "--stop-on", "absent", "--processes-per-host", 2
    )
    assert re.search(
        r"\nloss +0.25 +the last of 2 values\nWarning: .* never matched: prefix\n", run.text
    )
    lines = (run.output / "logs/algo-2.log").read_bytes().decode().split("\n")
    own = [line for line in lines if not line.startswith("trainlaunch: ")]
    assert sorted(own) == ["", "10%\r20%", "loss=0.25", "loss=0.5", "to stderr"]
    assert "trainlaunch: The job succeeded" in (run.output / "logs/algo-1.log").read_text()
    assert json.loads((run.output / "metrics.json").read_text())[0] == {
        "Name": "loss",
        "Regex": r"^loss=(\S+)$",
    }
    assert {"algo-1", "algo-2", "same"} <= set(os.listdir(run.output / "output/data"))
    assert "Warning: output/data/same was saved by algo-1 and algo-2" in run.text
    assert "Warning: no line of the logs matched absent" in run.text
    assert "warning: --processes-per-host does nothing without a --distribution" in run.text


@pytest.mark.parametrize(
    "rehearsal, status, said",
    [
        (("--stop-on", r"step 3\b"), 0, "The job was stopped cleanly"),
        (("--kill-host-on", "algo-1@step [3]"), 137, "failed: algo-1 was killed (--kill-host-on)"),
    ],
    ids=["stop", "kill"],
)
def test_an_interruption_at_a_line(tmp_path, rehearsal, status, said):
    script = """
        __import__("signal").signal(15, lambda *_: sys.exit(0))
        print("step 2\\rstep 3\\r", end="")
        time.sleep(200)
    """
    assert said in run_script(tmp_path, script, *rehearsal, status=status).text


@pytest.mark.parametrize("chosen, sees", [((), False), (("--checkpoint-mode", "shared"), True)])
def test_by_default_a_host_sees_anothers_checkpoint_only_after_a_restart(tmp_path, chosen, sees):
    script = """
        from mpi4py import MPI
        folder, restarts = pathlib.Path(E["SM_CHECKPOINT_DIR"]), E["SM_RESTART_COUNT"]
        before = (folder / "state").exists()
        MPI.COMM_WORLD.barrier()
        if HOST == "algo-1":
            (folder / "state").write_text(restarts)
        for top in (folder, pathlib.Path(E["SM_MODEL_DIR"])):
            (top / "alike").write_text("the same")
        MPI.COMM_WORLD.barrier()
        if HOST == "algo-2":
            record(before, (folder / "state").exists())
            sys.exit(restarts == "0")
    """
    options = "--hosts", 2, "--distribution", "mpi", "--set", "max_restarts=1"
    run = run_script(tmp_path, script, *options, *chosen)
    assert {tuple(record[1:]) for record in run.records} == {(False, sees), (True, True)}
    assert (run.output / "checkpoints/state").read_text() == "1"
    # Only the summary's own lines count: Open MPI now and then warns of a harmless race.
    assert not re.findall(r"(?m)^Warning.*", run.text)


def test_the_checkpoints_of_a_run_that_was_killed_are_collected_by_the_next(tmp_path):
    script = """
        import os, pathlib, time
        own = pathlib.Path(os.environ["SM_CHECKPOINT_DIR"], os.environ["SM_CURRENT_HOST"])
        if own.exists():
            exit(print("found", sorted(os.listdir(own.parent))))
        own.touch()
        print("underway")
        time.sleep(200)
    """
    write_files(tmp_path, {"code/t.py": script})
    killed = LocalRun(tmp_path, "code/t.py", "--hosts", 2).wait_for("underway", 2)
    killed.process.kill()
    killed.wait()
    run = LocalRun(tmp_path, "code/t.py", "--hosts", 2).wait()
    assert run.text.count("found ['algo-1', 'algo-2']") == 2, run.text


@pytest.mark.parametrize(
    "path, user",
    [
        ("/opt/ml/state", "confined"),
        ("/trainlaunch-test/state", "ordinary"),
        ("/var/lib/trainlaunch-test", None),
        ("/trainlaunch-test/state", "confined"),
    ],
)
def test_a_jobs_checkpoints_are_separate_and_at_its_own_path(tmp_path, path, user):
    write_files(tmp_path / "kept", {"old/step-1": "1", "untouched": "1", "both": "0"})
    script = """
        folder = pathlib.Path(sys.argv[2])
        assert folder == pathlib.Path(E["SM_CHECKPOINT_DIR"])
        record(str(folder), sorted(os.listdir(folder)))
        (folder / "both").write_text(HOST)
        (folder / HOST).touch()
        if HOST == "algo-2":
            (folder / "old/step-1").unlink()
    """
    config = {"S3Uri": "s3://absent/state", "LocalPath": path}
    job = descriptions.save(
        tmp_path, descriptions.job({"state": json.dumps(path)}, 2, CheckpointConfig=config)
    )
    run = run_script(tmp_path, script, "--job", job, "--checkpoints", "kept", user=user)
    for host, folder, found in run.records:
        own = f"{run.output}/{host}/{'state' if path.startswith('/opt/ml') else 'checkpoints'}"
        assert (folder, found) == (
            own if user == "confined" else path,
            ["both", "old", "untouched"],
        )
    assert sorted(os.listdir(tmp_path / "kept")) == ["algo-1", "algo-2", "both", "untouched"]
    assert (tmp_path / "kept/both").read_text() in ("algo-1", "algo-2")
    assert "Warning: the checkpoint both was saved by algo-1 and algo-2" in run.text
    assert not list(run.output.glob("algo-*/*/untouched"))
    assert not os.path.exists(path)


def test_a_pasted_command_line_and_opt_ml_on_loopback(tmp_path):
    words = ["fit", "--fp16", "--to", "/opt/ml/model", "a=/opt/ml", "/opt/mlflow", "x/opt/ml"]
    options = "--isolation", "loopback", "--env", "PLACE=file:///opt/ml/x", "--", *words
    script = "record(sys.argv[1:], E['PLACE'], E['SM_HP_TO'])"
    run = run_script(tmp_path, script, *options, output='an "out"')
    own = f"{run.output}/algo-1"
    moved = [*words[:3], f"{own}/model", f"a={own}", *words[5:]]
    assert run.records == [["algo-1", moved, f"file://{own}/x", f"{own}/model"]]
    shown = "'sagemaker_launcher_arg_style': 'none',\n  'sagemaker_launcher_args': "
    assert f"{shown}'{json.dumps(words)}',\n" in run.text


@pytest.mark.parametrize(
    "visible, shares", [(None, ["0,1", "2,3"]), ("3,GPU-b,9,0", ["3", "GPU-b"]), ("", ["", ""])]
)
def test_gpus_are_divided(tmp_path, visible, shares):
    listing = "".join(f"echo 'GPU {n}: Card (UUID: GPU-{c})'\n" for n, c in enumerate("abcde"))
    write_files(tmp_path, {"bin/nvidia-smi": f"#!/bin/sh\n{listing}"})
    variables = {"PATH": f"{tmp_path}/bin:{base_variables()['PATH']}"}
    variables.update({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    script = "record(E['CUDA_VISIBLE_DEVICES'], int(E['SM_NUM_GPUS']), len(os.popen('nvidia-smi -L').readlines()))"
    run = run_script(tmp_path, script, "--hosts", 2, "--distribution", "mpi", variables=variables)
    count = len(list(filter(None, shares[0].split(","))))
    hosts = [[f"algo-{number}", share, count, count] for number, share in enumerate(shares, 1)]
    assert run.records == sorted(hosts * max(count, 1))


@pytest.mark.parametrize("folder", ["outer", "with space"])
def test_console_scripts_see_what_was_installed(tmp_path, folder):
    """pip writes the command, in an outer environment of this test's own."""
    setup = "import setuptools; setuptools.setup(name='{0}', py_modules=['{0}'], entry_points={1})"
    commands = {"console_scripts": ["launch=launcher:main"]}
    files = {
        "launcher/setup.py": setup.format("launcher", commands),
        "launcher/launcher.py": "def main():\n    import needed",
        "code/needed/setup.py": setup.format("needed", {}),
        "code/needed/needed.py": "print('imported')",
        "code/requirements.txt": "./needed",
        "code/run.sh": 'cd / && launch && python "$(command -v launch)"',
    }
    write_files(tmp_path, files)
    python = layered_python(str(tmp_path / folder))
    how = {"env": base_variables(python), "cwd": tmp_path, "timeout": PATIENCE, "text": True}
    subprocess.run([python, "-m", "pip", "install", "-q", "./launcher"], check=True, **how)
    argv = [python, "-m", "trainlaunch", "local", "code/run.sh", "--output", f"{folder}.out"]
    assert subprocess.check_output(argv, **how) == "imported\n" * 2


def test_large_copies_are_announced_and_do_not_stay(tmp_path):
    write_files(tmp_path / "code", dict.fromkeys(["runs/a", "runs/b", "wandb/c", "deep/x.log"], ""))
    os.truncate(tmp_path / "code/runs/a", 30 * 10**6)
    script = "record(sorted(map(str, pathlib.Path().rglob('*')))); open('runs/b', 'w').write('new')"
    run = run_script(
        tmp_path, script, "--hosts", 2, "--exclude", "code/wandb/", "--exclude", "*.log"
    )
    assert "takes 60 MB until the run ends. The largest: runs (30 MB). Leave one out" in run.text
    assert run.records[1] == ["algo-2", ["deep", "runs", "runs/a", "runs/b", "t.py"]]
    left = sorted(p.name for p in (run.output / "algo-2/code").rglob("*") if p.is_file())
    assert (left, (tmp_path / "code/runs/b").read_text()) == (["b", "t.py"], "")


def test_a_copy_that_does_not_fit_is_refused(tmp_path):
    write_files(tmp_path / "code", {"t.py": "", "sparse": ""})
    os.truncate(tmp_path / "code/sparse", 10**12)
    run = LocalRun(tmp_path, "code/t.py", "--hosts", 250, "--isolation", "loopback").wait()
    assert (run.status, "would take 250 TB" in run.text, "sparse (1.0 TB)" in run.text) == (
        1,
        True,
        True,
    )


@pytest.mark.parametrize("network", [True, False])
def test_the_outside_network(tmp_path, network):
    script = """
        import os, socket, urllib.request
        assert urllib.request.urlopen("http://models.test:8000").read() == b"pretrained"
        assert [name for _, name in socket.if_nameindex() if name[0] == "e"] == ["eth0"]
        open("/opt/ml/model/" + os.environ["SM_CURRENT_HOST"], "w")
    """
    write_files(tmp_path, {"code/t.py": script})
    outer = "unshare", "-Urnm", sys.executable, SCRIPTS / "outside.py"
    ordinary = "unshare", "--map-user=1", "--map-group=1"
    local = TRAIN, "local", "code/t.py", "--hosts=2", "--distribution=direct", "--output=out"
    argv = [*outer, *ordinary, *local, *(["--network"] if network else [])]
    done = subprocess.run(
        argv, env=base_variables(), cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE
    )
    saved = sorted(os.listdir(tmp_path / "out/model"))
    assert (done.returncode, saved) == ((0, ["algo-1", "algo-2"]) if network else (1, [])), (
        done.stderr
    )
    assert ("Give them one with --network" in done.stderr) == (not network)


def test_the_network_needs_its_program(tmp_path):
    write_files(tmp_path, {"code/t.py": ""})
    (tmp_path / "bin").mkdir()
    for name in (
        "cat",
        "cp",
        "mkdir",
        "mktemp",
        "mount",
        "nsenter",
        "sh",
        "touch",
        "true",
        "unshare",
    ):
        (tmp_path / "bin" / name).symlink_to(Path("/usr/bin", name))
    run = LocalRun(tmp_path, "code/t.py", "--network", variables={"PATH": f"{tmp_path}/bin"}).wait()
    assert (run.status, "--network needs the program slirp4netns" in run.text) == (1, True), (
        run.text
    )
