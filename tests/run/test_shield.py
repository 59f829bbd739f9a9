"""The library that hides a scheduler's signals. Here the test's own process is the scheduler."""

import os
import signal
import subprocess
import sys

import pytest

from harness import PATIENCE, base_variables
from trainlaunch.inject import procfs
from trainlaunch.runners.probes import preloadable

pytestmark = [pytest.mark.quick]

SHIELDED = [
    getattr(signal, f"SIG{name}") for name in ("HUP", "INT", "QUIT", "USR1", "USR2", "TERM")
]
ECHO = "import sys\nfor line in sys.stdin: print(line, end='', flush=True)"
HANDLER = "import os, signal\nsignal.signal(15, lambda *_: os._exit(7))\n"


def start(*argv):
    variables = {"LD_PRELOAD": preloadable("shield"), "TRAINLAUNCH_SHIELD": str(os.getpid())}
    return subprocess.Popen(
        argv,
        env={**base_variables(), **variables},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    )


def echoes(process):
    process.stdin.write(b"alive\n")
    return process.stdout.readline() == b"alive\n"


@pytest.mark.parametrize(
    ("argv", "catches", "status"),
    [
        (["cat"], False, -15),
        ([sys.executable, "-c", ECHO], False, -15),
        ([sys.executable, "-c", HANDLER + ECHO], True, 7),
        ([sys.executable, "-c", f"{HANDLER}signal.signal(15, signal.SIG_DFL)\n{ECHO}"], False, -15),
        # The child of a vfork resets its handlers, in its parent's memory.
        (
            [sys.executable, "-c", f"{HANDLER}import subprocess\nsubprocess.run('true')\n{ECHO}"],
            True,
            7,
        ),
        ([sys.executable, "-c", f"{HANDLER}os.execlp('cat', 'cat')"], False, -15),
        (["sh", "-c", "while read line; do echo $line; done"], False, -15),
        (["bash", "-c", "trap 'exit 7' TERM; while read line; do echo $line; done"], True, 7),
        (
            [
                "perl",
                "-e",
                "$| = 1; $SIG{TERM} = sub { exit 7 }; while (1) { print scalar <STDIN> }",
            ],
            True,
            7,
        ),
    ],
    ids=["cat", "python", "handler", "handler undone", "vfork", "exec", "sh", "trap", "perl"],
)
def test_only_the_schedulers_signals_are_hidden(argv, catches, status):
    with start(*argv) as process:
        try:
            assert echoes(process)
            for number in SHIELDED:
                process.send_signal(number)
                assert echoes(process), number
            assert (signal.SIGTERM in procfs.describe(process.pid)["caught"]) == catches
            subprocess.run(["sh", "-c", f"kill {process.pid}"], check=True)
            assert process.wait(PATIENCE) == status
        finally:
            process.kill()


def test_a_program_sees_the_dispositions_that_it_would_without():
    code = "import signal; print(*(signal.getsignal(n) for n in (1, 2, 15)))"
    argv = "sh", "-c", "trap '' HUP; exec \"$@\"", "-", sys.executable, "-c", code
    with start(*argv) as process:
        assert process.stdout.read() == subprocess.check_output(argv)
