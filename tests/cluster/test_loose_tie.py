"""Hosts with no distribution share a cause, a stop and restarts, and never need each other."""

import textwrap

import pytest

from harness import settings

WAIT = "import os, time\nprint('underway')\nwhile not os.path.exists('/opt/ml/enough'): time.sleep(0.02)\n"


def let_finish(job, *hosts):
    for host in hosts or job.names:
        job.path(host, "enough").touch()
    return job.succeeds(*hosts)


def test_a_victim_gives_the_culprits_error(cluster):
    script = """
        import os, socket
        if os.environ["SM_CURRENT_HOST"] == "algo-2":
            peer = socket.create_server(("", 9000)).accept()
            raise KeyError("label")
        while (peer := socket.socket()).connect_ex(("algo-2", 9000)): pass
        peer.recv(1)
        raise RuntimeError("gloo: Connection closed by peer")
    """
    assert cluster({"t.py": script}).start().fails().startswith("algo-2: KeyError: 'label'")


def test_a_stop_on_one_host_reaches_the_other(cluster):
    script = f"import signal, sys; signal.signal(15, lambda *_: print('saved' + chr(10), end='') or sys.exit())\n{WAIT}"
    job = cluster({"t.py": script}).start()
    job.wait_for("underway")
    job.stop("algo-2")
    assert job.succeeds().count("saved\n") == 2


def test_all_hosts_restart_together(cluster):
    script = WAIT + textwrap.dedent("""
        if os.environ["SM_RESTART_COUNT"] == "0": os.remove("/opt/ml/enough"); raise KeyError("once")
        print("RECORD", os.environ["SM_RESTART_COUNT"])
    """)
    job = cluster({"t.py": script}, settings(max_restarts=1)).start()
    job.wait_for("underway")
    job.path("algo-2", "enough").touch()
    job.wait_for("underway", 2)
    assert let_finish(job).records() == [1, 1]


def test_the_script_gets_the_jobs_interface_for_gloo(cluster):
    script = {"run.sh": 'echo "RECORD \\"$GLOO_SOCKET_IFNAME\\""'}
    assert cluster(script).start().succeeds().records() == ["eth0"] * 2
    own = cluster(script, variables={"GLOO_SOCKET_IFNAME": "lo"})
    assert own.start().succeeds().records() == ["lo"] * 2


@pytest.mark.parametrize("first", ["algo-1", "algo-2"])
def test_a_host_runs_and_ends_without_the_other(cluster, first):
    job = cluster({"t.py": "print('ran')"}, settings(join_timeout=3600, peer_timeout=3600))
    job.start(first).succeeds(first)
    job.start(*set(job.names) - {first}).succeeds()


@pytest.mark.parametrize("lost", ["algo-1", "algo-2"])
@pytest.mark.parametrize("fault", ["killed", "cut off"])
def test_a_lost_link_fails_nobody(cluster, lost, fault):
    """The script works on for longer than peer_timeout."""
    script = """
        until ss -Hnt state established | grep -q :7700; do sleep 0.1; done
        python wait.py
        sleep 5
    """
    job = cluster({"run.sh": script, "wait.py": WAIT}, settings(peer_timeout=1)).start()
    job.wait_for("underway")
    if fault == "killed":
        job.kill(lost)
        let_finish(job, *set(job.names) - {lost})
    else:
        job.cluster.set_link(lost, connected=False)
        let_finish(job)


def test_a_script_may_have_taken_the_links_port(cluster):
    job = cluster({"t.py": "print('ran')"})
    hold = "import socket, sys; held = socket.create_server(('', 7700)); print(flush=True); sys.stdin.read()"
    with job.run_on("algo-1", hold) as one, job.run_on("algo-2", hold) as other:
        one.stdout.readline(), other.stdout.readline()
        assert job.start().succeeds().count("ran\n") == 2


def test_untied_hosts_open_no_port_and_fail_alone(cluster):
    script = "ss -Hlnt; [ $SM_CURRENT_HOST = algo-1 ]"
    job = cluster({"run.sh": script}, settings(tie_hosts=False)).start()
    assert job.fails("algo-2").startswith("algo-2: run.sh exited with status 1")
    assert ":7700" not in job.succeeds("algo-1").logs
    assert ":7700" in cluster({"run.sh": "ss -Hlnt"}).start().succeeds().logs


@pytest.mark.parametrize("prefix, is_advised", [("", True), ("RANK=0 LOCAL_RANK=0", False)])
def test_a_script_that_starts_its_own_ranks_is_advised_no_distribution(cluster, prefix, is_advised):
    job = cluster({"run.sh": f"{prefix} python t.py; true", "t.py": ""}).start().succeeds()
    assert ("distribution" in job.logs) == is_advised, job.logs
