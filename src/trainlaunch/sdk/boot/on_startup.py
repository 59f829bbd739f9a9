"""The bundle's ``sitecustomize``: replaces AWS's ``train`` with ours, as its Python starts.

PYTHONPATH brings it into every Python of the container, until the bundle has taken over.
"""

import os
import re
import signal
import sys

_SITE = os.path.dirname(__file__)
_BUNDLE = os.path.dirname(_SITE)
_SDK_FIRST_PROGRAM = "/sm_drivers/scripts/environment.py"
# The SDK's later programs, and the one that AWS's entry points run before `train`.
_AWS_PROGRAMS = r"/sm_drivers/|deep_learning_container"


def _take_over() -> None:
    # Before Python 3.8, there is no sys.argv yet.
    with open("/proc/self/cmdline", "rb") as file:
        words = os.fsdecode(file.read()).split("\0")[1:-1]
    while words and words[0].startswith("-"):
        del words[0]
    program = words[0] if words else ""
    if os.path.basename(program) == "train" and os.path.isfile(program):
        # Only now, because every Python of the container comes here.
        if __import__("_trainlaunch_takeover").owner_of(program):
            # PID 1 would lose a stop. Blocked, it waits for the launcher.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            os.execv(sys.executable, [sys.executable, _BUNDLE, *words[1:]])
        _say_what_is_lost(f"{program} is not AWS's `train`")
    elif program.endswith(_SDK_FIRST_PROGRAM):
        _say_what_is_lost("the SDK's entry point did not read the file that BASH_ENV names")
    elif os.getpid() == 1 and program != _BUNDLE:
        _say_what_is_lost("the image's entry point is not `train`")
    elif os.getppid() == 1 and program.endswith(".py") and not re.search(_AWS_PROGRAMS, program):
        _say_what_is_lost(f"the image's entry point starts {program}, and not `train`")


def _say_what_is_lost(why: str) -> None:
    print(
        f"trainlaunch: warning: Standing aside, because {why}. A stop may not reach the script, "
        "the failure reason may lack its error, and no setting applies.",
        file=sys.stderr,
    )
    os.environ["TRAINLAUNCH_TAKEOVER"] = "off"


if os.environ.get("TRAINLAUNCH_TAKEOVER", "").lower() not in ("off", "false", "no", "0"):
    _take_over()

sys.path[:] = [path for path in sys.path if path != _SITE]
_own = sys.modules.pop(__name__)
try:
    # The image's own, which this one has displaced.
    __import__(__name__)
except ImportError as _error:
    if _error.name != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _own)
