"""The code that runs inside other programs.

Any Python may load this folder as a package of its own, so its modules import only each other,
relatively, and a few quick modules of the standard library.
"""

import os
import sys

DIRECTORY = os.path.dirname(os.path.abspath(__file__))
#: Holds the ``sitecustomize`` that is the watcher's passive part.
SITE_DIRECTORY = os.path.join(DIRECTORY, "site")

#: Set for every process of a job. It marks them as ours, and is the control socket's address.
JOB_VARIABLE = "TRAINLAUNCH_JOB"
#: Marks a training module's process, whose jobs the launcher runs. See ``job/launch_requests.py``.
MODULE_VARIABLE = "TRAINLAUNCH_MODULE"
#: Names the launcher's child from which a process descends.
CHILD_VARIABLE = "TRAINLAUNCH_CHILD"
#: Asks every Python to load the watcher. Its value is SITE_DIRECTORY.
WATCH_VARIABLE = "TRAINLAUNCH_SITE"
#: The launcher's process id, a space, and its ``procfs.sandbox()``.
LAUNCHER_VARIABLE = "TRAINLAUNCH_LAUNCHER"
#: What a Python must know of those above it. ``site/sitecustomize.py`` gives the format.
ABOVE_VARIABLE = "TRAINLAUNCH_ABOVE"
#: Marks what a script has started over SSH.
SESSION_VARIABLE = "TRAINLAUNCH_SESSION"
#: Asks ranks to tag their lines. Its value is the rank whose lines are tagged already, or "-".
TAG_VARIABLE = "TRAINLAUNCH_TAGGED"
#: Turns autosave on. Its value is JSON, with the fields of ``autosave.records.Places``.
AUTOSAVE_VARIABLE = "TRAINLAUNCH_AUTOSAVE"

#: Where launchers put a rank's number.
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "HOROVOD_RANK")
#: A change in one of these shows that a launcher has started a rank. RANK does not, because many
#: scripts set it for themselves, and their helpers inherit it.
LAUNCH_VARIABLES = (
    *RANK_VARIABLES[1:],
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_ERROR_FILE",
    "CROSS_RANK",
)

SHELLS = ("ash", "bash", "dash", "ksh", "sh", "zsh")

_RUN = (sys.executable, "-I", "-S", os.path.join(DIRECTORY, "run.py"))
RANK_PROXY = (*_RUN, "proxy")
MATCHER = (*_RUN, "match")
TAG_FILTER = (*_RUN, "tag_filter")
MENDER = (*_RUN, "mend")
