"""What a parent's source says that it does with the status of `python t.py --lr 1`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainlaunch.diagnosis.handling.python import PythonScript
from trainlaunch.diagnosis.handling.shell import ShellScript
from trainlaunch.model.facts import Handling, Process

pytestmark = pytest.mark.quick

CHILD = Process(2, 1, "python", "python", ("python", "t.py", "--lr", "1"))

SHELL = {
    Handling.PASSED_ON: [
        "python t.py",
        '#!/bin/bash\n# python t.py || true\nA=1 python -u "$DIR/t.py" \\\n  --lr 1 > log 2>&1\n\n',
        "set -euo pipefail\npython t.py | tee log\necho done",
        "set -o errexit\npython t.py\necho done",
        "cd code && python t.py && echo done",
        "python t.py || exit 3\necho done",
        'python t.py || { echo "it || failed"; exit 1; }\necho done',
        "python t.py\nexit $?",
        'python t.py\nrc=$?\nsync\nexit "${rc}"',
        "python t.py | tee log\nexit ${PIPESTATUS[0]}",
        "python t.py --check || true\npython t.py --lr 1",
        "python $SCRIPT",
        "set -e\nmain() {\n  python t.py\n  echo done\n}\nmain",
    ],
    Handling.IGNORED: [
        "python t.py | tee log",
        "set -e\npython t.py 2>&1 |& tee log",
        "python t.py; echo done",
        "set -e\nset +e\npython t.py\necho done",
        "set -e\npython t.py && echo good\necho done",
        'python t.py\necho "status $?"',
        "if [ -d data ]; then\n  python t.py | tee log\nfi",
        "(python t.py 2>&1) | tee log",
        "main() {\n  python t.py\n}\nmain | tee log",
        "set -e\nmain() {\n  python t.py\n}\nmain | tee log",
        'run() { echo "$*"; "$@"; }\nrun python t.py\necho done',
        "python t.py &\necho started\nwait",
        "echo python t.py || true\npython t.py\necho done",
    ],
    Handling.EXCUSED: [
        "python t.py || true",
        "set -e\npython t.py > /dev/null 2>&1 || :\nexit 1",
        "python t.py || python fallback.py",
        "python t.py && echo yes || echo no",
        "if python t.py; then echo yes; else exit 0; fi\nexit 1",
        "until python t.py; do sleep 1; done",
        "python t.py | grep -q cuda || echo cpu",
        "python t.py\nif [ $? != 0 ]; then echo without; fi",
        "(cd x; python t.py) || true",
    ],
    Handling.DETACHED: [
        "python t.py &\n./train",
        "python t.py &\n./train\nwait",
        "./train &\npython t.py &\nwait",
        "exec > >(python t.py)\n./train",
    ],
    Handling.UNKNOWN: [
        "if ! python t.py; then exit 1; fi",
        "x=$(python t.py)",
        'echo "$(python t.py)"',
        "step() { python t.py; }\nstep || true",
        "step() { python t.py; }\nset -e\nif step; then echo yes; fi",
        "die() { exit 1; }\npython t.py || die",
        "python t.py & pid=$!\nwait $pid",
        'optional() { "$@" || echo skipped; }\noptional python t.py',
        'optional() { if ! "$@"; then echo skipped; fi; }\noptional python t.py',
        'optional() { "$@"; echo "status $?"; }\noptional python t.py',
        'command="python t.py"\neval "$command" || true',
        "source other.sh",
        "",
    ],
}


def rows(table):
    return [(text, handling) for handling in table for text in table[handling]]


@pytest.mark.parametrize("text, expected", rows(SHELL))
def test_a_shell(text, expected):
    assert ShellScript(text).handling(CHILD) is expected


def test_a_shells_own_options_count():
    assert ShellScript("python t.py; ls", ["-e", "-c"]).handling(CHILD) is Handling.PASSED_ON


def test_a_chosen_status_before_an_and_is_an_answer():
    script = ShellScript("python t.py && echo I lead\necho done")
    assert script.handling(CHILD, has_crashed=False) is Handling.EXCUSED


PYTHON = {
    Handling.PASSED_ON: [
        "subprocess.run(['python', 't.py'], check=True)",
        "subprocess.check_call(command)",
        "sys.exit(os.system('python t.py'))",
        "assert os.system('python t.py') == 0",
        "p = subprocess.Popen(command)\nstatus = p.wait()\nif status: raise RuntimeError",
    ],
    Handling.IGNORED: [
        "os.system('python t.py')",
        "os.system('pip install x')\ncommand = f'python t.py {args}'\nos.system(command)\nos.system('ls')",
        "from os import system as run\nrun('python t.py')",
        "subprocess.run([sys.executable, 't.py'], check=False)",
    ],
    Handling.EXAMINED: [
        "if os.system('python t.py'): print('without it')",
        "try: subprocess.check_call(command)\nexcept Exception: pass",
        "subprocess.run(command, timeout=6)",
        "for lr in rates: os.system(f'python t.py --lr {lr}')",
        "subprocess.Popen(['python', 't.py'])",
        "os.system('nvidia-smi')\nutils.run_all()",
        "os.system('python other.py ' + args)",
        "def broken(:",
    ],
}


@pytest.mark.parametrize("text, expected", rows(PYTHON))
def test_a_python(text, expected):
    script = PythonScript(f"import os, subprocess, sys\n{text}")
    assert script.handling([CHILD], is_rank=False, trains=True) is expected


@pytest.mark.parametrize(
    "text, reacts",
    [
        ("if os.system('python t.py'): raise RuntimeError('x')", True),
        (
            "done = subprocess.run(command)\nif done.returncode != 0:\n    raise SystemExit('x')",
            True,
        ),
        ("with subprocess.Popen(command) as p: pass\nsys.exit(p.returncode)", True),
        ("if worker.exitcode: raise RuntimeError('x')", True),
        ("subprocess.run(command)\nraise RuntimeError('FAILED with exit status 1')", False),
        ("done = subprocess.run(command)\nif shape != 1: raise RuntimeError('dimension 1')", False),
        ("subprocess.run(['python', 't.py'])\nif os.system('cp a b'): raise OSError", False),
    ],
)
def test_an_exception_is_about_a_child_only_if_it_depends_on_its_status(text, reacts):
    source = f"import os, subprocess, sys\n{text}"
    assert PythonScript(source).reacts_to([CHILD], source.count("\n") + 1) == reacts


PIECES = [*"(){};&|\n'\"\\#`", " ", "||", "&&", "$(", "$?", "python t.py", "if ", "exit", "wait"]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_gets_an_answer(text):
    assert ShellScript(text).handling(CHILD) in Handling
