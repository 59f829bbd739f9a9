"""What `train run` makes of its options and variables, with no process started."""

import argparse
import signal

import pytest

from harness import write_files
from trainlaunch import Failure, Job, LaunchError, Outcome
from trainlaunch.cli import run_options
from trainlaunch.model.outcome import Kind, Sign
from trainlaunch.platforms.registry import detect
from trainlaunch.platforms.run.scontrol import expand_nodes
from trainlaunch.system.hardware import usable_cpus, visible_gpus

pytestmark = pytest.mark.quick

STEP = {
    "SLURM_JOB_ID": "12",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "10.0.0.5,n[08-09]",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_NODEID": "2",
    "SLURMD_NODENAME": "n09",
}
KUBEFLOW = {"PET_NNODES": "3", "PET_NODE_RANK": "2", "PET_MASTER_ADDR": "job-master-0"}
BATCH = {"AWS_BATCH_JOB_NUM_NODES": "3", "AWS_BATCH_JOB_MAIN_NODE_INDEX": "0"}
BATCH_LEADER = {**BATCH, "AWS_BATCH_JOB_NODE_INDEX": "0", "AWS_BATCH_JOB_ID": "ab#0"}
BATCH_FOLLOWER = {
    **BATCH,
    "AWS_BATCH_JOB_NODE_INDEX": "2",
    "AWS_BATCH_JOB_ID": "ab#2",
    "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS": "10.0.0.5",
}
SKY = {
    "SKYPILOT_NUM_NODES": "2",
    "SKYPILOT_NODE_RANK": "1",
    "SKYPILOT_NODE_IPS": "10.0.0.5\n10.0.0.6\n",
}
PAIR = "--hosts 2 --host-index 0"


def platform(line="", variables=None, arguments=()):
    parser = argparse.ArgumentParser()
    run_options.add_command(parser.add_subparsers())
    options = parser.parse_args(["run", "t.py", "--distribution", "none", *line.split()])
    given = run_options.variables_for(options, arguments)
    return detect({**(variables or {}), **given, "PATH": "/nowhere"})


@pytest.mark.parametrize(
    ("line", "variables", "expected"),
    [
        ("", {}, ("hosts", 1, 0, None)),
        ("--hosts 4 --host-index 2 --leader 10.0.0.5", {}, ("hosts", 4, 2, "10.0.0.5")),
        (PAIR, {}, ("hosts", 2, 0, None)),
        ("", STEP, ("slurm", 3, 2, "10.0.0.5")),
        ("--hosts 3", STEP, ("slurm", 3, 2, "10.0.0.5")),
        ("--hosts 1", {"SLURM_JOB_ID": "12"}, ("slurm", 1, 0, None)),
        ("", {**STEP, "KUBERNETES_SERVICE_HOST": "k"}, ("slurm", 3, 2, "10.0.0.5")),
        ("", {"KUBERNETES_SERVICE_HOST": "k"}, ("kubernetes", 1, 0, None)),
        ("--hosts 1", {"JOB_COMPLETION_INDEX": "5"}, ("kubernetes", 1, 0, None)),
        ("--hosts 3 --leader a-0.a", {"JOB_COMPLETION_INDEX": "1"}, ("kubernetes", 3, 1, "a-0.a")),
        ("", {**KUBEFLOW, "JOB_COMPLETION_INDEX": "0"}, ("kubernetes", 3, 2, "job-master-0")),
        ("", {**KUBEFLOW, "RANK": "2", "WORLD_SIZE": "24"}, ("hosts", 3, 2, "job-master-0")),
        (
            "",
            {**KUBEFLOW, "PET_NODE_RANK": "0", "PET_MASTER_ADDR": "localhost"},
            ("hosts", 3, 0, None),
        ),
        ("--leader other", KUBEFLOW, ("hosts", 3, 2, "other")),
        ("", BATCH_LEADER, ("hosts", 3, 0, None)),
        ("", BATCH_FOLLOWER, ("hosts", 3, 2, "10.0.0.5")),
        ("", SKY, ("hosts", 2, 1, "10.0.0.5")),
        ("", {"WORLD_SIZE": "1", "RANK": "0"}, ("hosts", 1, 0, None)),
    ],
)
def test_the_cluster_is_found(line, variables, expected):
    env = platform(line, variables).load()
    leader = env.network.known_address(env.leader)
    assert (env.platform, len(env.hosts), env.hosts.index(env.current_host), leader) == expected


@pytest.mark.parametrize(
    ("line", "variables", "message"),
    [
        ("--host-index 1", {}, "--host-index is 1, but nothing says how many"),
        ("--leader a", {}, "--leader is a, but nothing says how many"),
        ("--hosts 2", {}, "nothing says which host this is"),
        ("--hosts 2 --host-index 1", {}, "nothing says where host 0 is"),
        ("--hosts 2 --host-index 2 --leader a", {}, "--host-index is 2, but --hosts is only 2"),
        ("--hosts 1 --host-index 1", {}, "--host-index is '1'"),
        ("--hosts two --host-index 0", {}, "--hosts is 'two'"),
        ("--hosts 2001 --host-index 0", {}, "--hosts is '2001'"),
        ("--hosts= --host-index=", {}, "--hosts is empty"),
        (f"{PAIR} --leader 10.0.0.5:29500", {}, "with no port"),
        (f"{PAIR} --leader fe80::1", {}, "IPv4"),
        ("", {"JOB_COMPLETION_INDEX": "0"}, "JOB_COMPLETION_INDEX is 0, but nothing says how many"),
        ("", {"PET_NNODES": "2"}, "PET_NNODES is 2, but nothing says which host"),
        ("", {**KUBEFLOW, "PET_NNODES": "1:4"}, "cannot change"),
        ("", {**BATCH_FOLLOWER, "AWS_BATCH_JOB_MAIN_NODE_INDEX": "1"}, "must be node 0"),
        ("", {"WORLD_SIZE": "8"}, "another launcher"),
        ("", {"OMPI_COMM_WORLD_SIZE": "2"}, "another launcher"),
        ("", {"TRAINING_JOB_ARN": "arn"}, "This is a SageMaker job"),
        ("", {"SLURM_JOB_ID": "12", "SLURM_NNODES": "2"}, "srun has not started train"),
        ("", {**STEP, "SLURM_STEP_ID": "4294967290"}, "srun has not started train"),
        ("", {**STEP, "SLURM_STEP_NUM_TASKS": "24"}, "24 tasks on 3 nodes"),
        ("", {**STEP, "SLURM_HET_SIZE": "2"}, "heterogeneous"),
        ("--hosts 2", STEP, "the step has 3 nodes"),
        ("--set autosave=true", {}, "with --checkpoints"),
        ("--set secret=x", {}, "can read a command line"),
        ("--env SAGEMAKER_LAUNCHER_SECRET=x", {}, "can read a command line"),
        ("--set max_restart=1", {}, "Did you mean max_restarts"),
        ("--channel train=s3://bucket/data", {}, "fetches and uploads nothing"),
        ("--channel train", {}, "NAME=PATH"),
        ("--name ../up", {}, "--name ../up must be"),
        (f"{PAIR} --distribution mpi", {}, "because it gives them keys"),
        (f"{PAIR} --distribution leader", {}, "because it gives them keys"),
        (f"{PAIR} --distribution ray", {}, "because it gives them keys"),
        (f"{PAIR} --set max_restarts=1", {}, "because it sends them checkpoints"),
    ],
)
def test_what_is_refused(line, variables, message):
    with pytest.raises(LaunchError, match=message):
        Job(platform(line, variables).load())


def test_hosts_of_one_job_agree_on_its_id_and_no_other_has_it():
    def job_id(variables, line="", arguments=()):
        return platform(line, variables, arguments).load().network.rendezvous.job_id

    assert job_id(BATCH_LEADER) == job_id(BATCH_FOLLOWER, "--set hang_timeout=9")
    assert job_id(SKY, "--name x", ["1"]) == job_id(SKY, "--name x", ["2"])
    changes = [{}, {"SLURM_JOB_ID": "13"}, {"SLURM_STEP_ID": "1"}, {"SLURM_RESTART_COUNT": "1"}]
    ids = [job_id({**STEP, **change}) for change in changes] + [job_id(SKY), job_id(SKY, "", ["2"])]
    ids += [
        job_id(SKY, line)
        for line in ("--env SEED=1", "--source-dir a", "--output a", "--channel a=b")
    ]
    assert len(set(ids)) == len(ids)


def test_a_requeued_job_has_the_same_folder_and_another_job_or_script_has_not():
    def folder(change, arguments=()):
        return platform("--set autosave=true", {**STEP, **change}, arguments).load().checkpoint_dir

    assert folder({}) == folder({"SLURM_RESTART_COUNT": "3"})
    assert len({folder({}), folder({"SLURM_JOB_ID": "13"}), folder({}, ["--lr", "1"])}) == 3


def test_only_a_distribution_takes_the_launchers_own_numbers_away():
    given = {**KUBEFLOW, "RANK": "2", "PET_NPROC_PER_NODE": "4", "PET_MAX_RESTARTS": "1"}
    assert given.items() <= platform("", given).load().variables.items()
    env = platform("--distribution direct", given).load()
    assert given.keys() & env.variables.keys() == {"PET_MAX_RESTARTS"}
    assert env.options.processes_per_host.integer(1, 1) == 4


@pytest.mark.parametrize(
    ("packed", "nodes"),
    [
        ("a", "a"),
        ("gpu[1-3]", "gpu1 gpu2 gpu3"),
        ("n[08-10,007],login", "n08 n09 n10 n007 login"),
        ("ip-10-0-[1-2]-[5,7]", "ip-10-0-1-5 ip-10-0-1-7 ip-10-0-2-5 ip-10-0-2-7"),
        ("a[9-10]-ib,b[1]", "a9-ib a10-ib b1"),
    ],
)
def test_node_lists(packed, nodes):
    assert expand_nodes(packed) == nodes.split()


def test_too_many_nodes_are_refused_quickly():
    with pytest.raises(LaunchError, match="from 1 to 2,000"):
        expand_nodes("a[1-999999999]b[1-999999999]")


@pytest.mark.parametrize(
    ("listed", "visible"),
    [
        ("", ""),
        ("2,3", "2 3"),
        ("1, 0", "1 0"),
        ("0,-1,1", "0"),
        ("0,7", "0"),
        ("0,0", ""),
        ("NoDevFiles", ""),
        ("GPU-ab,MIG-cd", "GPU-ab MIG-cd"),
    ],
)
def test_visible_gpus(listed, visible):
    assert visible_gpus(listed, 4) == tuple(visible.split())


@pytest.mark.parametrize(
    ("membership", "files", "limited"),
    [
        ("0::/pod", {"cpu.max": "50000 100000"}, True),
        ("0::/pod", {"pod/cpu.max": "100000 100000"}, True),
        ("0::/", {"cpu.max": "max 100000"}, False),
        (
            "1:cpu,cpuacct:/pod",
            {"cpu/cpu.cfs_quota_us": "10000", "cpu/cpu.cfs_period_us": "10000"},
            True,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, False),
    ],
)
def test_a_quota_limits_the_cpus(tmp_path, membership, files, limited):
    write_files(tmp_path, {"own": membership, **files})
    unlimited = usable_cpus(str(tmp_path), "/nowhere")
    assert usable_cpus(str(tmp_path), str(tmp_path / "own")) == (1 if limited else unlimited)


@pytest.mark.parametrize(
    ("outcome", "status"),
    [
        (Outcome(), 0),
        (Outcome(stopped=True, stop_origin=signal.SIGTERM), 143),
        (Outcome(stopped=True, stop_origin=signal.SIGUSR1), 138),
        (Outcome(Failure("a", "raised while it saved"), stopped=True), 143),
        (Outcome(Failure("a", "hangs", kind=Kind.HANG), stopped=True), 1),
        (Outcome(Failure("a", "", exit_code=3, kind=Kind.EXIT)), 3),
        (Outcome(Failure("a", "", exit_code=143, kind=Kind.EXIT)), 1),
        (Outcome(Failure("a", "", exit_code=137, kind=Kind.OUT_OF_MEMORY)), 1),
        (Outcome(Failure("a", "", kind=Kind.LOST_HOST)), 175),
        (Outcome(Failure("a", "", kind=Kind.EXCEPTION, signs=(Sign.HARDWARE,))), 175),
        (Outcome(Failure("a", "the launcher was killed", exit_code=137)), 175),
    ],
)
def test_the_exit_status_says_whether_to_try_again(outcome, status):
    assert platform().finish(outcome, "a", str) == status
