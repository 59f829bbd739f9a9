"""SAGEMAKER_TRAINING_MODULE on tied hosts, with a function that serves as AWS's containers do."""

import textwrap

import pytest

MODULE = {"SAGEMAKER_TRAINING_MODULE": "container:main", "PYTHONPATH": "/opt/ml/code"}
DIRECT = {"sagemaker_launcher_distribution": "direct"}
# This ties the functions, but not the jobs that they run.
SERVERS = {"sagemaker_parameter_server_enabled": True}
CONTAINER = """
    import socketserver, threading
    from sagemaker_training import entry_point

    class Weights(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(b"weights")

    def main():
        server = socketserver.TCPServer(("", 9000), Weights)
        threading.Thread(target=server.serve_forever).start()
        try:
            entry_point.run("/opt/ml/code", "t.py", [])
        finally:
            print("the function is over")
"""
# algo-2 does as it is told at once. algo-1 needs algo-2's server when the test lets it go on.
SCRIPT = """
    import os, signal, socket, sys, time

    def finish(*_):
        if os.environ["SM_CURRENT_HOST"] == "algo-2":
            exec(os.environ["FIRST"])
        while not os.path.exists("/opt/ml/go"):
            time.sleep(0.02)
        print("saved", socket.create_connection(("algo-2", 9000)).recv(7).decode())
        sys.exit(0)

    signal.signal(signal.SIGTERM, finish)
    print("underway")
    time.sleep(float(os.environ["SECONDS_TO_TRAIN"]))
    finish()
"""
FILES = {"t.py": SCRIPT, "container.py": CONTAINER}


def outlast_the_first(cluster, first, *, stop):
    variables = {**MODULE, "FIRST": first, "SECONDS_TO_TRAIN": "200" if stop else "0"}
    job = cluster(FILES, SERVERS, variables).start()
    job.wait_for("underway")
    if stop:
        job.stop("algo-1")
    job.wait_for("the function is over", hosts=["algo-2"])
    job.wait_for("has ended. What it left running", hosts=["algo-2"])
    return job


@pytest.mark.parametrize("stop", [False, True], ids=["to the end", "stopped"])
def test_a_functions_server_lasts_until_every_host_is_done(cluster, stop):
    job = outlast_the_first(cluster, "sys.exit(0)", stop=stop)
    job.path("algo-1", "go").touch()
    assert "saved weights" in job.succeeds().outputs["algo-1"].text


def test_a_failure_during_a_stop_leaves_the_server_to_those_who_still_save(cluster):
    job = outlast_the_first(cluster, "raise KeyError('disk')", stop=True)
    job.path("algo-1", "go").touch()
    assert job.fails().startswith("algo-2: KeyError: 'disk'")
    assert "saved weights" in job.outputs["algo-1"].text


def test_the_death_of_that_server_fails_the_job(cluster):
    job = outlast_the_first(cluster, "sys.exit(0)", stop=False)
    (function,) = job.find("algo-2", lambda process: "container:main" in process.cmdline())
    function.kill()
    assert job.fails().startswith("algo-2: container:main was killed by SIGKILL")


@pytest.mark.parametrize(
    "mode, variables",
    [(DIRECT, {}), (DIRECT, MODULE), (SERVERS, MODULE)],
    ids=["built-in", "tied inside", "alone inside"],
)
@pytest.mark.parametrize(
    "handler, cause",
    [
        ("raise KeyError('disk')", "KeyError: 'disk'"),
        ("raise ConnectionResetError('gone')", "ConnectionResetError: gone"),
        ("pass", "t.py was killed 1 s after the stop (stop_grace)"),
    ],
    ids=["an error", "an error like a victim's", "no error"],
)
def test_the_cause_of_a_script_that_outlasts_the_grace(cluster, mode, variables, handler, cause):
    script = f"""
        import atexit, os, signal, sys, time
        def save(*_):
            if os.environ["SM_CURRENT_HOST"] == "algo-2":
                os._exit(0)
            {handler}
        signal.signal(signal.SIGTERM, save)
        atexit.register(time.sleep, 200)
        print("underway")
        time.sleep(200)
    """
    grace = {**mode, "sagemaker_launcher_stop_grace": 1}
    job = cluster({**FILES, "t.py": script}, grace, variables).start()
    job.wait_for("underway")
    job.stop("algo-2")
    place, _, summary = job.fails().partition(": ")
    assert place.startswith("algo-1") and summary.startswith(cause), job.logs
    assert job.outputs["algo-1"].text.count("Stopping on SIGTERM") == 1


def container(body):
    lines = textwrap.indent(textwrap.dedent(body), "    ")
    return (
        "import os, resource, sys\nfrom sagemaker_training import entry_point, errors, runner\n"
        "def run(*args, **options):\n"
        "    return entry_point.run('/opt/ml/code', 't.py', list(args), **options)\n"
        f"def main():\n{lines}"
    )


MPI_SCRIPT = """
    import json, sys
    from mpi4py import MPI
    if sys.argv[1:] == ["bad"] and MPI.COMM_WORLD.rank == 1:
        raise KeyError("first try")
    print("RECORD", json.dumps(MPI.COMM_WORLD.allreduce(1)))
"""


@pytest.mark.parametrize(
    "given",
    [{"sagemaker_mpi_enabled": True}, {}, {"sagemaker_launcher_tie_hosts": False}],
    ids=["tied", "loosely tied", "not tied"],
)
def test_a_function_may_catch_a_failure_across_hosts_and_try_again(cluster, given):
    body = """
        try:
            run("bad", runner_type=runner.MPIRunnerType)
        except errors.ExecuteUserScriptError as error:
            print("caught", "KeyError: 'first try'" in str(error))
        run(runner_type=runner.MPIRunnerType)
    """
    job = cluster({"t.py": MPI_SCRIPT, "container.py": container(body)}, given, MODULE).start()
    assert job.succeeds().records() == [2, 2]
    assert job.count("caught True") == 2


def test_the_script_is_the_launchers_child_on_the_one_link_with_one_socket(cluster):
    script = """
        import json, psutil
        own = psutil.Process()
        ports = {c.laddr.port for c in psutil.net_connections() if c.status == "LISTEN"}
        print("RECORD", json.dumps([own.parent().name(), len(own.net_connections("unix")), [*ports - {7700}]]))
    """
    job = cluster({"t.py": script, "container.py": container("run()")}, DIRECT, MODULE).start()
    assert job.succeeds().records() == [["train", 1, []]] * 2


def test_the_script_inherits_from_the_function(cluster):
    script = """
        import os, resource
        print(oct(os.umask(0)), resource.getrlimit(resource.RLIMIT_NOFILE)[0], os.environ["OWN"])
    """
    body = """
        os.umask(0o27)
        resource.setrlimit(resource.RLIMIT_NOFILE, (321, 321))
        os.environ["OWN"] = "set"
        os.dup2(os.open("/opt/ml/captured", os.O_WRONLY | os.O_CREAT), 1)
        run()
    """
    job = cluster({"t.py": script, "container.py": container(body)}, {}, MODULE, hosts=1).start()
    assert job.succeeds().path("algo-1", "captured").read_text() == "0o27 321 set\n"


def test_a_function_that_is_killed_during_its_launch_is_the_cause(cluster):
    files = {
        "t.py": "import time; print('up'); time.sleep(200)",
        "container.py": container("run()"),
    }
    job = cluster(files, DIRECT, MODULE).start()
    job.wait_for("up\n")
    (function,) = job.find("algo-1", lambda process: "container:main" in process.cmdline())
    function.kill()
    assert job.fails().startswith("algo-1: container:main was killed by SIGKILL")


@pytest.mark.parametrize(
    "otherwise, why",
    [("None", "it has returned"), ("signal.pause()", "within 5 s (join_timeout)")],
)
def test_a_launch_that_another_host_never_joins_fails(cluster, otherwise, why):
    body = f"import signal\nrun() if os.environ['CURRENT_HOST'] == 'algo-2' else {otherwise}"
    given = {**DIRECT, "sagemaker_launcher_join_timeout": 5 if "5 s" in why else 900}
    reason = cluster({"t.py": "", "container.py": container(body)}, given, MODULE).start().fails()
    assert "the training module on algo-1 did not start the script" in reason and why in reason


SAVER = """
    import os, signal, sys, time
    def save(*_):
        print("saving")
        while not os.path.exists("/opt/ml/go"):
            time.sleep(0.02)
        sys.exit(print("saved" + chr(10), end=""))
    if sys.argv[1:] == ["saves"]:
        signal.signal(signal.SIGTERM, save)
    print("underway")
    time.sleep(200)
"""


def test_a_script_may_save_after_the_function_has_failed_of_the_stop(cluster):
    body = "run('saves', wait=False)\nrun()"
    job = cluster({"t.py": SAVER, "container.py": container(body)}, SERVERS, MODULE).start()
    job.wait_for("underway", 2)
    job.stop("algo-1")
    job.wait_for("has ended. What it left running")
    for name in job.names:
        job.path(name, "go").touch()
    assert "t.py was stopped by SIGTERM" in job.fails()
    assert job.count("saved\n") == 2


def test_a_script_that_the_function_has_left_running_gets_the_stop(cluster):
    body = "run('saves', wait=os.environ['CURRENT_HOST'] == 'algo-2')"
    job = cluster({"t.py": SAVER, "container.py": container(body)}, SERVERS, MODULE).start()
    job.wait_for("underway")
    job.wait_for("has ended. What it left running", hosts=["algo-1"])
    for name in job.names:
        job.path(name, "go").touch()
    job.stop("algo-2")
    assert job.succeeds().count("saved\n") == 2


def test_a_script_that_outlives_the_job_is_killed_with_a_warning(cluster):
    files = {"t.py": SAVER, "container.py": container("run(wait=False)")}
    job = cluster(files, {}, MODULE, hosts=1).start().succeeds()
    assert job.count("a script that it left running is killed") == 1


def test_the_scripts_error_is_the_reason_behind_the_functions_own(cluster):
    body = "try: run()\nexcept Exception as error: raise RuntimeError('wrapped') from error"
    files = {"t.py": "raise ValueError('boom')", "container.py": container(body)}
    job = cluster(files, {}, MODULE, hosts=1).start()
    assert job.fails().startswith("algo-1: ValueError: boom")
    assert job.count("RuntimeError: wrapped") == 1
