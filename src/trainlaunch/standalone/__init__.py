"""What runs inside other programs.

Any Python may load this folder as a package of its own, so its modules import only each other,
relatively, and a few quick modules of the standard library.
"""

import os
import sys

DIRECTORY = os.path.dirname(os.path.abspath(__file__))
#: Holds the ``sitecustomize`` that starts the watcher.
SITE_DIRECTORY = os.path.join(DIRECTORY, "site")

#: Set for every process of a job. It marks them as ours, and is the control socket's address.
JOB_VARIABLE = "TRAINLAUNCH_JOB"
#: The same for the outermost job, when a training module runs a job inside ours.
ROOT_VARIABLE = "TRAINLAUNCH_ROOT"
#: Names the launcher's child from which a process descends.
CHILD_VARIABLE = "TRAINLAUNCH_CHILD"
#: Asks every Python to start the watcher. Its value is SITE_DIRECTORY.
WATCH_VARIABLE = "TRAINLAUNCH_SITE"
#: Marks what a script has started over SSH.
SESSION_VARIABLE = "TRAINLAUNCH_SESSION"
#: Asks ranks to tag their lines. Its value is the rank whose lines are tagged already, or "-".
TAG_VARIABLE = "TRAINLAUNCH_TAGGED"

#: Where launchers put a rank's number.
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "HOROVOD_RANK")

RANK_PROXY = (sys.executable, "-I", "-S", os.path.join(DIRECTORY, "rank.py"))
MENDER = (sys.executable, "-I", "-S", os.path.join(DIRECTORY, "mend.py"))
MATCHER = (sys.executable, "-I", "-S", os.path.join(DIRECTORY, "match.py"))
