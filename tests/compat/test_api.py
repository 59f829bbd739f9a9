"""`sagemaker_training` as containers call it. Each call runs in a process with a job of its own."""

import json
import signal
import sys
import textwrap

import pytest

from harness import write_files
from trainlaunch.tools.local.interpreters import layered_python

pytestmark = pytest.mark.every_python

PRELUDE = """
import json, os, signal, subprocess, sys, threading, time
from sagemaker_training import (
    entry_point, environment, errors, files, functions, intermediate_output, mapping, modules,
    mpi, process, runner, timeout, trainer,
)
def run(name="t.py", args=(), **options):
    return entry_point.run(environment.code_dir, name, list(args), **options)
"""


@pytest.fixture(params=["alone", "in a training module"])
def call(solo, request, tmp_path):
    def call(code, files=None, hyperparameters=None, variables=None, python=sys.executable):
        code = PRELUDE + textwrap.dedent(code)
        argv = [python, "-W", "error", "-c", code]
        if request.param != "alone":
            write_files(
                tmp_path / "image", {"container.py": f"def main(): exec({code!r}, globals())"}
            )
            module = {
                "SAGEMAKER_TRAINING_MODULE": "container:main",
                "PYTHONPATH": str(tmp_path / "image"),
            }
            argv, variables = [python, "-m", "trainlaunch"], {**module, **(variables or {})}
        job = solo(files, hyperparameters).run(variables, argv)
        assert job.status == 0, job.err.text
        return job

    return call


def test_run_gives_the_script_what_the_caller_chose(call):
    script = "import os, sys; print(sys.argv[1:], os.environ['SM_HP_LR'], os.environ['INHERITED'])"
    code = """
        env = environment.Environment()
        env.hyperparameters["added"] = [1]
        os.environ["INHERITED"] = "yes"
        done = run(args=mapping.to_cmd_args(env.hyperparameters), env_vars=env.to_env_vars())
        assert (done.returncode, env.hyperparameters["lr"], len(env)) == (0, 0.1, 37)
    """
    job = call(code, {"t.py": script}, {"lr": "0.10"})
    assert job.out.text == "['--added', '[1]', '--lr', '0.10'] 0.10 yes\n"


def test_a_failure_keeps_its_class_and_its_lines(call):
    code = """
        try:
            run(args=["--hf_token", "hush-hush"])
        except errors.ExecuteUserScriptError as error:
            assert isinstance(error, errors.ClientError) and error.return_code == "1"
            print(json.dumps(str(error).splitlines()))
    """
    lines = call(code, {"t.py": "raise KeyError('lost')"}).printed()
    assert lines[:3] == [
        "ExecuteUserScriptError:",
        "ExitCode 1",
        "ErrorMessage \"algo-1: KeyError: 'lost'",
    ]
    assert lines[-1] == f'Command "{sys.executable} -- t.py --hf_token ******"'


@pytest.mark.parametrize(
    "files, name, error",
    [
        ({"t.py": "", "requirements.txt": "no-such-package"}, "t.py", "InstallRequirementsError"),
        ({"t.py": "", "setup.py": "1/0"}, "t.py", "InstallModuleError"),
        ({"t.py": ""}, "../t.py", "ClientError"),
    ],
)
def test_staging_errors_keep_their_classes(call, files, name, error):
    code = f"""
        for attempt in (run, entry_point.install):
            try:
                attempt({name!r})
            except Exception as error:
                print("raised", type(error).__name__)
    """
    assert call(code, files).out.text.count(f"raised {error}\n") == 2


@pytest.mark.parametrize("setup", [{}, {"setup.py": ""}], ids=["script", "package"])
def test_beside_a_setup_py_failed_requirements_are_the_packages_too(call, setup):
    code = """
        for attempt in (run, entry_point.install):
            try:
                attempt("t.py")
            except errors.InstallRequirementsError as error:
                print("raised", isinstance(error, errors.InstallModuleError), str(error).split()[0])
    """
    job = call(code, {"t.py": "", "requirements.txt": "not a requirement", **setup})
    assert job.out.text.count(f"raised {bool(setup)} InstallRequirementsError:\n") == 2


def test_an_install_that_was_asked_for_is_never_passed_over(call):
    project = '[build-system]\nrequires = ["absent"]\n[project]\nname = "mine"\nversion = "1"'
    code = """
        try:
            modules.install(environment.code_dir)
        except errors.InstallModuleError:
            print(1)
    """
    files = {"t.py": "", "pyproject.toml": project}
    assert call(code, files, variables={"PIP_NO_BUILD_ISOLATION": "1"}).printed() == 1


def test_a_mappings_errors_are_the_originals_and_a_mappings(call, solo, original):
    code = """
        class Sample(mapping.MappingMixin):
            plain = 1
        def caught(key):
            try:
                Sample()[key]
            except Exception as error:
                return [c.__name__ for c in (KeyError, AttributeError, TypeError) if isinstance(error, c)]
        print(json.dumps([caught(key) for key in ("plain", "absent", 1)]))
    """
    program = "import json; from sagemaker_training import mapping" + textwrap.dedent(code)
    theirs = json.loads(solo().run(argv=[original / "python", "-c", program]).out.text)
    ours = call(code + '    assert Sample().get("absent") is None and 1 not in Sample()').printed()
    assert theirs == [["KeyError"], ["AttributeError"], ["TypeError"]]
    assert [set(kinds) for kinds in ours] == [{"KeyError", *kinds} for kinds in theirs]


def test_wait_false_returns_a_live_process(call):
    script = """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        open("fifo", "w").close()
        time.sleep(200)
    """
    code = """
        os.mkfifo(f"{environment.code_dir}/fifo")
        child = run(wait=False)
        files.read_file(f"{environment.code_dir}/fifo")
        assert child.poll() is None and "t.py" in files.read_file(f"/proc/{child.pid}/cmdline")
        child.terminate()
        print(child.wait())
    """
    assert call(code, {"t.py": script}).printed() == 7


def test_a_custom_runner(call):
    code = """
        class Echo(process.ProcessRunner):
            def _setup(self):
                os.environ["FROM_SETUP"] = "set up"
            def _create_command(self):
                return ["sh", "-c", 'echo "$FROM_SETUP" "$@"', "sh", *self._args]
            def _tear_down(self):
                print("torn down")

        class Optimized(process.ProcessRunner):
            def _python_command(self):
                return [*super()._python_command(), "-O"]

        class Own(process.ProcessRunner):
            def run(self, block=True, capture=False):
                return "my result"

        run(runner_type=Echo("t.py", ["a b"], {}, 1))
        run(runner_type=Optimized("t.py", [], {}, 1))
        print(run(runner_type=Own("t.py", [], {}, 1)))
    """
    job = call(code, {"t.py": "print(__debug__)"})
    assert job.out.text.splitlines() == ["set up a b", "torn down", "False", "my result"]


def test_threads_handlers_and_the_callers_children(call):
    code = """
        handler = lambda *_: None
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, handler)
        ended = subprocess.Popen(["sh", "-c", "exit 7"])
        living = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        statuses = []
        threads = [threading.Thread(target=lambda: statuses.append(run().returncode)) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        statuses.append(run().returncode)
        assert {signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD)} == {handler}
        living.communicate()
        print(json.dumps([statuses, ended.wait(), living.returncode]))
    """
    assert call(code, {"t.py": ""}).printed() == [[0] * 5, 7, 0]


def test_the_callers_timeout_ends_the_script_and_its_daemons(call):
    script = """
        import os, signal, subprocess, sys, time
        daemon = subprocess.Popen(["setsid", "sleep", "200"])
        print(os.getpid(), daemon.pid, file=open("pids", "w"), flush=True)
        os.kill(int(sys.argv[1]), signal.SIGALRM)
        time.sleep(200)
    """
    code = """
        import psutil
        try:
            with timeout.timeout(minutes=3):
                run(args=[os.getpid()])
        except timeout.TimeoutError:
            pids = map(int, files.read_file(f"{environment.code_dir}/pids").split())
            print([pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"])
    """
    assert call(code, {"t.py": script}).printed() == []


def test_runner_get_and_extra_opts(call):
    script = "import os; print('size', os.environ['OMPI_COMM_WORLD_SIZE'], os.environ['ADDED'])"
    code = """
        assert type(runner.get(runner.MPIRunnerType)) is mpi.MasterRunner
        options = {"sagemaker_mpi_num_of_processes_per_host": 3, "sagemaker_mpi_custom_mpi_options": "-x ADDED=1"}
        run(runner_type=runner.MPIRunnerType, extra_opts=options)
    """
    job = call(code, {"t.py": script}, {"sagemaker_mpi_num_of_processes_per_host": 1})
    assert job.out.text.count("size 3 1") == 3


def test_xla_without_a_gpu_is_a_configuration_error(call):
    code = """
        try:
            run(runner_type=runner.PyTorchXLARunnerType)
        except errors.SMTrainingCompilerConfigurationError as error:
            print(json.dumps(str(error)))
    """
    assert "needs a GPU" in call(code, {"t.py": ""}).printed()


def test_import_module_installs_plain_files(call, tmp_path):
    write_files(
        tmp_path / "source", {"mine.py": "from helper import ANSWER", "helper.py": "ANSWER = 42"}
    )
    code = f"""
        assert not modules.exists("mine")
        print(modules.import_module("{tmp_path}/source", "mine").ANSWER)
    """
    assert call(code, python=layered_python(str(tmp_path / "python"))).printed() == 42


def test_import_module_gives_the_new_code_for_a_name_that_was_imported(call, tmp_path):
    for folder, answer in (("old", 1), ("new", 2)):
        package = {
            "mine/__init__.py": "from .part import ANSWER",
            "mine/part.py": f"ANSWER = {answer}",
        }
        write_files(tmp_path / folder, package)
    code = f"""
        sys.path.append("{tmp_path}/old")
        import mine
        print([mine.ANSWER, modules.import_module("{tmp_path}/new", "mine").ANSWER])
    """
    assert call(code, python=layered_python(str(tmp_path / "python"))).printed() == [1, 2]


def test_small_helpers(call):
    code = """
        assert mapping.split_by_criteria({"a": 1, "pb": 2, "c": 3}, ["a"], "p") == ({"a": 1, "pb": 2}, {"c": 3})
        assert mapping.to_env_vars({"a": None, "b": [1, "x"]}) == {"SM_A": "", "SM_B": '[1,"x"]'}
        assert functions.matching_args(lambda model_dir, x=1: 0, environment.Environment()) == {"model_dir": environment.model_dir}
        assert process.create(["sh", "-c", "exit 3"], None, 1)[0] == 3
        for attempt, expected in (
            (functions.error_wrapper(lambda: 1 / 0, errors.ClientError), errors.ClientError),
            (lambda: process.check_error(["false"], errors.InstallModuleError, 1), errors.InstallModuleError),
        ):
            try:
                attempt()
            except expected:
                print("raised")
        files.write_failure_file("first")
        files.write_failure_file("second")
        print(files.read_file(intermediate_output.failure_file_path))
    """
    assert call(code).out.text.split() == ["raised", "raised", "first"]


@pytest.mark.parametrize("call", ["alone"], indirect=True)
def test_trainer_ends_through_the_function_that_test_suites_patch(call):
    code = """
        trainer._exit_processes = print
        trainer.train()
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    """
    job = call(code, {"t.py": "raise SystemExit(5)"})
    assert job.printed() == 5
    assert (job.base / "output/failure").read_text() == "algo-1: t.py exited with status 5"


@pytest.mark.parametrize("entry", ["trainer import train as main", "cli.train import main"])
def test_images_that_call_train_from_python_get_the_stop(solo, entry):
    script = """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        print("underway")
        time.sleep(200)
    """
    job = solo({"t.py": script}).start(
        argv=[sys.executable, "-c", f"from sagemaker_training.{entry}; main()"]
    )
    job.out.wait_for("underway")
    job.process.send_signal(signal.SIGTERM)
    assert job.wait().status == 0
    assert (job.base / "output/success").exists()


def test_start_sync(call, s3):
    code = """
        assert intermediate_output.start_sync(None, "eu-north-1") is None
        sync = intermediate_output.start_sync("s3://bucket/api", "eu-north-1", os.environ.pop("ENDPOINT"))
        files.write_file(f"{environment.output_intermediate_dir}/a.json", "[1]")
        files.write_success_file()
        sync.join()
    """
    variables = {**s3.variables, "S3_ENDPOINT_URL": "", "ENDPOINT": s3.variables["S3_ENDPOINT_URL"]}
    call(code, variables=variables)
    stored = s3.get_object(Bucket="bucket", Key="api/test-job/output/intermediate/a.json")
    assert json.load(stored["Body"]) == [1]


def test_s3_download(call, s3):
    s3.put_object(Bucket="bucket", Key="api/answer", Body=b"42")
    code = """
        path = f"{environment.base_dir}/answer"
        try:
            files.s3_download("s3://bucket/api/absent", path)
        except errors.ClientError as error:
            assert "no such key" in str(error) and not os.path.exists(path)
            files.s3_download("s3://bucket/api/answer", path)
        print(files.read_file(path))
    """
    assert call(code, variables=s3.variables).printed() == 42


@pytest.mark.parametrize("call", ["alone"], indirect=True)
def test_a_status_that_the_caller_throws_away_is_no_success(call):
    code = """
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        print(json.dumps(process.create(["sh", "-c", "exit 7"], None, 1)[:2]))
    """
    status, (_, reason) = call(code).printed()
    assert (status, "ignores SIGCHLD" in reason) == (1, True)


def test_kill_cuts_the_grace_short(call):
    code = """
        os.mkfifo(f"{environment.code_dir}/fifo")
        child = run("run.sh", wait=False)
        files.read_file(f"{environment.code_dir}/fifo")
        child.terminate()
        child.kill()
        print(child.wait())
    """
    files = {"run.sh": "trap '' TERM; : > fifo; sleep 1000"}
    assert call(code, files, {"sagemaker_launcher_stop_grace": 1000}).printed() == 137


def test_containers_see_switches_as_we_read_them(call):
    code = "print(json.dumps(environment.Environment().additional_framework_parameters))"
    variables = {"SAGEMAKER_TORCH_DISTRIBUTED_ENABLED": "true"}
    seen = call(code, None, {"sagemaker_mpi_enabled": "False"}, variables).printed()
    assert seen == {"sagemaker_mpi_enabled": False, "sagemaker_torch_distributed_enabled": True}
