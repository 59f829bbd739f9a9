"""Runs what the manual tells its reader to type."""

import re
import shlex
import shutil
import subprocess
import textwrap

from harness import EXAMPLES, PATIENCE, ROOT, base_variables
from local_run import LocalRun

PAGES = {path.stem: path.read_text() for path in (ROOT / "README.rst", *ROOT.glob("docs/*.rst"))}
#: The tox environment that has what a page's commands need, where that is not `core`.
NEEDS = {"direct": "torch", "pytorch": "torch", "mxnet": "mxnet", "tensorflow": "tensorflow"}
#: Pages whose jobs are so costly that each framework's own test runs its command, to prove more.
REHEARSED = {"frameworks": ["huggingface", "lightning", "deepspeed", "fsdp"], "ray": ["ray"]}


def blocks(page, language):
    found = re.findall(rf"\.\. code-block:: {language}\n\n((?:   .*\n|\n)+)", PAGES[page])
    return list(map(textwrap.dedent, found))


def commands(page):
    return re.findall(r"(?m)^\$ (.*)", "".join(blocks(page, "console")).replace("\\\n", ""))


def run_commands(environment, directory):
    """A command is meant to succeed, unless its comment says that it fails."""
    shutil.copytree(EXAMPLES, directory / "examples")
    pages = [page for page in PAGES if NEEDS.get(page, "core") == environment]
    pages = [page for page in pages if page not in REHEARSED]
    typed = [c.replace(".venv/bin/", "") for page in pages for c in commands(page)]
    typed = [command for command in typed if command.startswith("train ")]
    assert typed
    for command in typed:
        done = subprocess.run(
            ["sh", "-c", f"exec {command}"],
            env={**base_variables(), "TMPDIR": str(directory)},
            cwd=directory,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        fails = command.endswith("# fails")
        assert (bool(done.returncode), "The job failed" in done.stderr) == (fails, fails), (
            command + done.stderr
        )


def rehearse(framework, directory, *more):
    """Runs the manual's command for that framework's example, with more arguments."""
    (page,) = (page for page in REHEARSED if framework in REHEARSED[page])
    (command,) = (c for c in commands(page) if f"examples/train_{framework}.py" in c)
    shutil.copytree(EXAMPLES, directory / "examples", dirs_exist_ok=True)
    words = [*shlex.split(command)[2:], *more]
    run = LocalRun(directory, *words).wait()
    assert run.status == 0, run.text
    return run
