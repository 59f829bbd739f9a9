"""A script that exits 0 has failed if its main work crashed, and has not if a helper did."""

import json

import pytest

from harness import FRAMEWORK, settings

pytestmark = pytest.mark.every_python

SAVE = "import os; open(os.environ['SM_MODEL_DIR'] + '/weights.bin', 'w')"
FILES = {
    "t.py": "def fit():\n    raise KeyError('label')\nfit()",
    "fit.py": "import sklearn, t",
    "good.py": SAVE,
    "slow.py": "import time; time.sleep(2.5); import t",
    "quiet.py": "",
    "Makefile": "all:\n\t-python slow.py",
    "probe.py": "import absent",
    "flaky.py": f"import os\nif not os.path.exists('tried'): open('tried', 'w'); 1/0\n{SAVE}",
    "segfault.py": "import ctypes; ctypes.string_at(0)",
    **FRAMEWORK,
}
HIDDEN = {
    "a pipe": "python t.py | tee log",
    "a pipe for both streams": "python t.py 2>&1 | tee log\necho finished",
    "no set -e": "python t.py\necho finished",
    "a configuration is no model": 'echo {} > "$SM_MODEL_DIR/config.json"\npython t.py\nls',
    "after a probe": "python probe.py || true\npython t.py > log 2>&1\necho finished",
    "a module": "python -m t\ncp log /nowhere\ntrue",
    "a retry that never works": "for n in 1 2 3; do python t.py; done; echo finished",
    "a partial checkpoint is copied": 'python t.py\ntouch "$SM_MODEL_DIR/last.pt"',
    "a function that runs its arguments": 'run() { "$@"; }\nrun python t.py | tee log',
    "os.system": "import os\nos.system('python t.py')",
    "os.system with an f-string": "import os, sys\nos.system(f'{sys.executable} t.py --n {1}')\nprint()",
    "subprocess.run": "import subprocess\nsubprocess.run(['python', 'fit.py'])",
    "subprocess.call around a pipe": "import subprocess\nsubprocess.call('python fit.py | cat', shell=True)",
}
TOLERATED = {
    "a probe": "python -c 'import absent'\npython good.py",
    "a probe at the end": "python good.py\npython -c 'import absent'\ntrue",
    "a probe in a condition": "if python probe.py; then echo with it; fi",
    "a step with || true": "python good.py\npython t.py || true",
    "only a step with || true": "python t.py || true",
    "a fallback": "python t.py || python good.py",
    "a step before the work": "python t.py\npython good.py",
    "a step after the work": "python good.py\npython t.py\necho finished",
    "an optional step": 'optional() { "$@" || echo skipped; }\noptional python slow.py',
    "eval": 'command="python slow.py"\neval "$command" || true',
    "make's own way to say so": "make",
    "a step after a trainer that is no Python": 'touch "$SM_MODEL_DIR/xgb.json"; sleep 0.1\npython slow.py\ntrue',
    "a step before the model is copied": 'python quiet.py\npython slow.py\nsleep 1; touch "$SM_MODEL_DIR/a.pt"',
    "a monitor": "python t.py &\nwait\npython good.py",
    "a retry": "until python flaky.py; do :; done",
    "a blind retry": "python flaky.py\npython flaky.py",
    "a parent that looks": "import subprocess\nif subprocess.call(['python', 't.py']): print('skipped')",
    "a subprocess that does not train": "import subprocess\nsubprocess.run(['python', 't.py'])",
    "a parent that catches": """
        import subprocess
        try: subprocess.run(["python", "t.py"], check=True)
        except subprocess.CalledProcessError: pass
    """,
    "a parent that does the work": f"import os\nos.system('python t.py')\n{SAVE}",
}


def run(solo, script, **given):
    name = "main.py" if script.lstrip().startswith("import") else "run.sh"
    return solo({name: script, **FILES}, settings(**given)).run()


def report_of(job):
    return json.loads((job.base / "output/data/trainlaunch/algo-1.json").read_text())


@pytest.mark.parametrize("name", HIDDEN)
def test_a_crash_of_the_main_work_fails_the_job(solo, name):
    job = run(solo, HIDDEN[name])
    first, *_, last = job.failure.splitlines()
    assert (job.status, first) == (1, "algo-1: KeyError: 'label'")
    assert last.endswith("set sagemaker_launcher_trust_exit_status to true")
    assert report_of(job)["outcome"]["cause"]["kind"] == "exception"


def test_a_mistyped_name_behind_a_pipe(solo):
    job = run(solo, "python trian.py | tee log")
    assert (job.status, job.failure.splitlines()[0]) == (2, "algo-1: Python cannot open trian.py")


@pytest.mark.parametrize(
    "script, first, is_mentioned",
    [
        (
            "set -e\npython good.py\npython t.py | cat\ncp absent there",
            "run.sh exited with status 1",
            True,
        ),
        (
            "import subprocess\nsubprocess.run(['python', 't.py'])\nexit(1)",
            "main.py exited with status 1",
            True,
        ),
        ("import os\nos.system('python t.py')\nopen('absent')", "FileNotFoundError", True),
        (
            "import os\nif os.system('python t.py'): print()\nopen('absent')",
            "FileNotFoundError",
            False,
        ),
    ],
)
def test_a_crash_before_the_scripts_own_failure_comes_second(solo, script, first, is_mentioned):
    reason = run(solo, script).failure
    assert reason.startswith(f"algo-1: {first}")
    assert ("\nBefore that, a Python had failed: KeyError" in reason) == is_mentioned


def test_a_segfault_behind_a_pipe(solo):
    job = run(solo, "python segfault.py | tee log")
    assert job.failure.startswith("algo-1: segfault.py was killed by SIGSEGV in <module>")
    assert job.status == 139


@pytest.mark.parametrize("name", TOLERATED)
def test_another_crash_is_tolerated_and_reported(solo, name):
    job = run(solo, TOLERATED[name])
    assert job.status == 0, job.err.text
    (crash,) = report_of(job)["tolerated_crashes"]
    assert crash["summary"].startswith(("KeyError", "ModuleNotFoundError", "ZeroDivisionError"))
    assert f"had failed: {crash['summary']}" in job.err.text


def test_the_exit_status_alone_can_count(solo):
    job = run(solo, HIDDEN["a pipe"], trust_exit_status=True)
    assert job.status == 0
    assert report_of(job)["tolerated_crashes"][0]["summary"] == "KeyError: 'label' (t.py:2)"


def test_like_crashes_are_counted(solo):
    script = (
        f"import subprocess\nfor _ in range(3): print(subprocess.call(['python', 't.py']))\n{SAVE}"
    )
    (crash,) = report_of(run(solo, script))["tolerated_crashes"]
    assert (crash["name"], crash["count"]) == ("t.py", 3)


SAVER = """
    import signal
    def save(*_): raise OSError("the checkpoint cannot be written")
    signal.signal(15, save)
    print("underway")
    signal.pause()
"""


@pytest.mark.parametrize(
    "entry",
    [
        {"run.sh": "python t.py | tee log"},
        {"run.sh": "trap 'wait; exit 0' TERM; python t.py & wait"},
        {"main.py": "import os; os.system('python t.py')"},
    ],
    ids=["a pipe", "a trap", "os.system"],
)
def test_a_crash_while_saving_on_a_stop(solo, entry):
    job = solo({**entry, "t.py": SAVER}).start()
    job.out.wait_for("underway")
    job.process.terminate()
    assert job.wait().failure.startswith("algo-1: OSError: the checkpoint cannot be written")


def test_a_hidden_crash_on_one_host_ends_the_others(cluster):
    script = "[ $SM_CURRENT_HOST = algo-1 ] || exec sleep 200\npython t.py | tee log"
    job = cluster({"run.sh": script, **FILES}, settings(distribution="direct")).start()
    assert job.fails().startswith("algo-1 rank 1: KeyError: 'label'")
