"""`train run` on machines that know only the leader's address."""

import json
import re
import signal
import sys

import pytest

from harness import EXAMPLES, TRAIN, poll, write_files
from running import (
    DATA,
    LOOP,
    SECRET,
    assert_model,
    assert_statuses,
    records,
    run_here,
    saved_steps,
    wait_for_all,
)

DIRECT = "--distribution", "direct"
OUTPUT = "--output", "out"
KUBERNETES = {"KUBERNETES_SERVICE_HOST": "unused"}
# Rank 0 serves at the rendezvous's port, and keeps it until a file appears.
MEETING = """
    import json, os, socket, sys, time
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if os.environ["RANK"] == "0":
        server = socket.create_server(("", address[1]))
        heard = server.accept()[0].recv(100).decode()
        print("RECORD", json.dumps([sys.argv[1], heard, address[1]]), flush=True)
        while not os.path.exists("go"):
            time.sleep(0.02)
    else:
        while (client := socket.socket()).connect_ex(address):
            time.sleep(0.02)
        client.send(sys.argv[1].encode())
"""


@pytest.mark.parametrize("machines", [3], indirect=True)
def test_mpi_trains_on_every_shard(machines, mpi):
    words = EXAMPLES / "train_mpi.py", "--distribution", "mpi", *DATA, *OUTPUT
    assert_statuses(machines.train_all(*words, variables={**mpi, **SECRET}), 0)
    assert_model(machines.directory / "out", 3)


def test_a_scripts_own_mpirun_logs_in_to_the_hosts(machines):
    line = (
        f'mpirun --hostfile "$SM_HOSTFILE" --oversubscribe {sys.executable} {EXAMPLES}/train_mpi.py'
    )
    words = "--command", line, "--distribution", "leader", *DATA, *OUTPUT
    assert_statuses(machines.train_all(*words, variables=SECRET), 0)
    assert_model(machines.directory / "out", 2)


def test_a_script_for_sagemaker_can_reach_the_hosts_that_it_is_told_of(machines):
    script = """
        import json, os, trainlaunch
        from sagemaker_training import environment
        env, old = trainlaunch.Environment.load(), environment.Environment()
        names = "SM_HOSTS", "SM_CURRENT_HOST", "SM_NETWORK_INTERFACE_NAME", "NCCL_SOCKET_IFNAME"
        print("RECORD", json.dumps([*map(os.environ.get, names), env.hosts, old.current_host]))
    """
    write_files(machines.directory, {"t.py": script})
    hosts = machines.train_all("t.py", "--distribution", "none")
    assert_statuses(hosts, 0)
    everyone = machines.addresses
    for host, own in zip(hosts, everyone):
        listed = json.dumps(everyone, separators=(",", ":"))
        assert records(host.text) == [[listed, own, "eth0", "eth0", everyone, own]]


def test_tensorflows_cluster_has_every_hosts_address(machines):
    words = "printenv", "--distribution", "multi_worker_mirrored_strategy", "--", "TF_CONFIG"
    hosts = machines.train_all(*words)
    assert_statuses(hosts, 0)
    config = json.loads(re.search(r"(?m)^\{.*", hosts[1].text)[0])
    assert config["cluster"]["worker"] == [f"{address}:8890" for address in machines.addresses]


def test_a_failure_ends_every_host_with_its_cause_and_the_report_shows_it(machines):
    hosts = machines.train_all(LOOP, *DIRECT, *OUTPUT, "--", "fail")
    assert_statuses(hosts, 1)
    cause = "host-1 rank 1: ValueError: the loss is not a number"
    assert all(f"error: {cause}" in host.text for host in hosts)
    report = machines.start(0, TRAIN, "report", "out")
    assert report.wait() == 0
    assert cause in report.text
    assert "2 hosts" in report.text


def test_a_stop_of_one_host_saves_all_and_none_exits_0(machines):
    hosts = machines.train_all(LOOP, *DIRECT, *OUTPUT)
    wait_for_all(hosts, "underway")
    for name in ("SIGHUP", "SIGUSR1", "SIGUSR2"):
        hosts[1].signal(getattr(signal, name))
        hosts[1].output.wait_for(f"Ignoring {name}")
    hosts[1].signal(signal.SIGTERM)
    assert_statuses(hosts, 143)
    first, second = saved_steps(machines.directory / "out/checkpoints")
    assert first == second
    assert "has 27 s to save" in hosts[0].text
    assert_statuses(machines.train_all(LOOP, *DIRECT, *OUTPUT), 0)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_host_is_the_machines_fault(machines, lost):
    hosts = machines.train_all(LOOP, *DIRECT)
    wait_for_all(hosts, "underway")
    hosts[lost].signal(signal.SIGKILL)
    assert hosts[1 - lost].wait() == 175
    assert f"host-{lost}: lost this host" in hosts[1 - lost].text


def test_what_only_one_host_lacks_ends_them_all(machines):
    hosts = [
        machines.train(n, "true", *DIRECT, "--name=job", "--channel", f"train={path}")
        for n, path in enumerate(["/usr", "/nowhere"])
    ]
    assert_statuses(hosts, 1)
    assert "host-1: The path /nowhere of the channel train does not exist" in hosts[0].text


@pytest.mark.parametrize("variables", [{}, SECRET], ids=["open", "secret"])
def test_two_jobs_on_the_same_machines_each_find_their_own_hosts(machines, variables):
    write_files(machines.directory, {"t.py": MEETING})

    def start(index, name):
        return machines.train(index, "t.py", *DIRECT, "--", name, variables=variables)

    # The second job's follower meets the first job's leader before its own is there.
    hosts = [start(0, "a"), start(1, "b"), start(1, "a")]
    hosts[0].output.wait_for("RECORD")
    hosts.append(start(0, "b"))
    hosts[3].output.wait_for("RECORD")
    (machines.directory / "go").touch()
    assert_statuses(hosts, 0)
    first, second = records(hosts[0].text, hosts[3].text)
    assert (first, second[:2]) == (["a", "a", 7777], ["b", "b"])
    assert len(list(machines.directory.glob("train-output/*/data/trainlaunch/*.json"))) == 4


@pytest.mark.parametrize("odd", ["distribution=mpi", "max_restarts=1"])
def test_hosts_that_disagree_on_how_to_run_fail_together(machines, odd):
    words = "true", "--set", "distribution=direct"
    hosts = [
        machines.train(0, *words, variables=SECRET),
        machines.train(1, *words, "--set", odd, variables=SECRET),
    ]
    assert_statuses(hosts, 1)
    assert all(re.search(f"host-1: this host has .*{odd}.*, but the leader", h.text) for h in hosts)


def test_the_same_job_twice_is_refused_and_the_first_goes_on(machines):
    hosts = machines.train_all(LOOP, *DIRECT)
    wait_for_all(hosts, "underway")
    twin = machines.train(1, LOOP, *DIRECT)
    assert twin.wait() == 1
    assert "give each run a --name" in twin.text
    hosts[0].signal(signal.SIGTERM)
    assert_statuses(hosts, 143)
    assert all("has saved" in host.text for host in hosts)


@pytest.mark.parametrize("machines", [3], indirect=True)
def test_a_second_host_with_one_index_is_refused(machines):
    first = [machines.train(n, "true", *DIRECT, machine=n) for n in (0, 1)]
    # Either may be the second to call.
    twins = [first[1], machines.train(1, "true", *DIRECT, machine=2)]
    refused = poll(lambda: [one for one in twins if "error" in one.text], lambda: "none is refused")
    assert refused[0].wait() == 1
    assert "another launcher has joined as host-1" in refused[0].text


def test_a_host_with_another_secret_gets_nothing_and_the_job_goes_on(machines):
    words = EXAMPLES / "train_mpi.py", "--distribution", "mpi", *DATA, *OUTPUT
    leader = machines.train(0, *words, variables=SECRET)
    stranger = machines.train(1, *words, variables=dict.fromkeys(SECRET, "a guess"))
    assert stranger.wait() == 1
    assert "the secrets differ" in stranger.text
    assert_statuses([leader, machines.train(1, *words, variables=SECRET)], 0)


@pytest.mark.parametrize("machines", [3], indirect=True)
def test_a_replaced_pod_waits_for_the_next_attempt(machines):
    script = """
        import os, sys, time, trainlaunch
        if os.path.exists("go"):
            sys.exit(print("the next attempt"))
        trainlaunch.should_stop()
        print("underway", flush=True)
        while not trainlaunch.should_stop():
            time.sleep(0.02)
        print("saving", flush=True)
        while not os.path.exists("go"):
            time.sleep(0.02)
    """
    write_files(machines.directory, {"t.py": script})

    def start(index, machine, *more):
        place = "--hosts", 2, "--host-index", index, "--leader", machines.addresses[0]
        return machines.start(
            machine, TRAIN, "run", "t.py", *DIRECT, *place, *more, variables=KUBERNETES
        )

    old = [start(0, 0), start(1, 1)]
    wait_for_all(old, "underway")
    old[1].signal(signal.SIGTERM)
    wait_for_all(old, "saving")
    impatient = start(1, 2, "--set", "join_timeout=2")
    assert impatient.wait() == 175
    assert "the leader is still ending the last attempt" in impatient.text
    early = start(1, 2)
    early.output.wait_for("Version")
    (machines.directory / "go").touch()
    assert_statuses(old, 143)
    assert_statuses([start(0, 0), early], 0)
    assert "the next attempt" in early.text


@pytest.mark.parametrize("setting", ["autosave=true", "max_restarts=1"])
def test_a_job_that_resumes_finds_the_other_hosts_checkpoints(machines, setting):
    write_files(machines.directory, {"disk0/state": "step 7"})

    def start(variables):
        line = '--command=cat "$SM_CHECKPOINT_DIR/state"'
        words = line, *DIRECT, "--name=job", "--set", setting, "--checkpoints"
        return [machines.train(n, *words, f"disk{n}", variables=variables) for n in (0, 1)]

    hosts = start({})
    assert_statuses(hosts, 1)
    assert all("must prove that they are this job's" in host.text for host in hosts)
    assert not (machines.directory / "disk1/state").exists()
    hosts = start(SECRET)
    assert_statuses(hosts, 0)
    assert "step 7" in hosts[1].text


def test_autosave_on_a_shared_folder_needs_no_secret(machines):
    write_files(machines.directory, {"ckpt/state": "step 7"})
    words = "true", *DIRECT, "--set", "autosave=true", "--checkpoints", "ckpt"
    assert_statuses(machines.train_all(*words), 0)


def test_a_restart_resumes_on_hosts_with_disks_of_their_own(machines):
    words = (
        EXAMPLES / "train_resumable.py",
        "--distribution",
        "mpi",
        *DATA,
        "--set",
        "max_restarts=1",
    )
    arguments = "--", "--fail-at", 5, "--step-seconds", 0
    hosts = [
        machines.train(
            n, *words, "--name=job", "--output", f"disk{n}", *arguments, variables=SECRET
        )
        for n in (0, 1)
    ]
    assert_statuses(hosts, 0)
    assert "starting at step 4" in hosts[1].text
    assert_model(machines.directory / "disk0", 2)


def test_hosts_on_one_machine_train_together_on_localhost(machines):
    place = "--hosts", 2, "--leader", "localhost", "--distribution", "mpi"
    words = TRAIN, "run", EXAMPLES / "train_mpi.py", *place, *DATA, *OUTPUT, "--host-index"
    assert_statuses([machines.start(0, *words, n) for n in (0, 1)], 0)
    assert_model(machines.directory / "out", 2)


def test_untied_hosts_wait_for_nobody(tmp_path):
    place = "--hosts", 3, "--host-index", 0, "--set", "tie_hosts=false", "--distribution", "none"
    done = run_here(tmp_path, "printenv", *place, "--", "SM_CURRENT_HOST")
    assert (done.returncode, done.stdout) == (0, "host-0\n"), done.stderr


def test_a_script_can_run_a_job_of_its_own_by_the_library(machines):
    script = """
        import sys, trainlaunch
        env = trainlaunch.Environment.load()
        inner = env.replace(options=env.options.replace(program=env.options.program.replace(value="hostname")))
        sys.exit(env.is_leader and trainlaunch.Job(inner).run().exit_code)
    """
    write_files(machines.directory, {"t.py": script})
    hosts = machines.train_all("t.py", "--distribution", "none")
    assert_statuses(hosts, 0)
    assert "machine0" in hosts[0].text
