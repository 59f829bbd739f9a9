"""Where the ranks spend their time, by samples of their stacks, and how far they have come.

These records travel between hosts, so their annotations are evaluated, on Python 3.8 too.
"""

import enum
from dataclasses import dataclass
from typing import Optional, Tuple

from trainlaunch.model.record import Record

#: Each host sends a profile this often.
WINDOW_SECONDS = 5
#: "Step 2: download" is no training.
MOST_STEPS_OF_A_SET_UP = 9


class Doing(str, enum.Enum):
    """What a stack shows a rank to be doing. ``diagnosis/spots.py`` finds out."""

    #: It imports, compiles, or loads a model.
    STARTING = "starting"
    SAVING = "saving"
    EVALUATING = "evaluating"
    #: It waits for a data loader, or does a loader's work itself.
    LOADING = "loading"
    #: It is in a backward pass or a collective. A stack does not tell computing from waiting there.
    MEETING = "meeting"
    #: It waits for its device, and so perhaps for the other ranks.
    SYNCING = "syncing"
    #: It sends to one rank or receives from one, as a stage of a pipeline does.
    PASSING = "passing"
    WORKING = "working"


@dataclass(frozen=True)
class Spot(Record):
    """The samples with one and the same innermost line of the user's, and one activity."""

    doing: Doing
    function: str
    file: str
    line: int
    seconds: float
    #: How often the rank was seen to come here from another activity.
    visits: int = 0
    #: The library's function that most of them are in, as "function (file:line)".
    inner: str = ""
    #: Stands for the user's outermost lines by which most of them have come here.
    route: int = 0


@dataclass(frozen=True)
class RankProfile(Record):
    """One rank's window. A program that is no rank has one too."""

    rank: Optional[int]
    #: Of all its samples. Only the largest spots are listed.
    seconds: float
    spots: Tuple[Spot, ...]
    #: Where its data loader's workers were busy. They are sampled only while it waits for them.
    workers: Tuple[Spot, ...] = ()
    #: The bytes that it and its workers hold, without files that are mapped.
    memory: int = 0
    #: By how many steps the output has gone on. The coordinator fills this in.
    advances: int = 0


@dataclass(frozen=True)
class StepCount(Record):
    """A count that the script has printed, such as "step 40" or a progress bar's "40/500"."""

    #: Tells counts apart, such as those of training and of evaluation.
    counter: str
    number: int
    time: float
