"""What is known of the job's processes, and of how they ended, before any of it is put in words.

Most of these records travel between hosts, so their annotations are evaluated, on Python 3.8 too.
"""

import enum
import os
import re
from dataclasses import dataclass, field
from typing import FrozenSet, Mapping, Optional, Sequence, Tuple, Union

from trainlaunch.inject import SHELLS
from trainlaunch.model.outcome import Failure, Sign
from trainlaunch.model.record import Record

#: Values of ``Process.handler``, for one that is set in C, and for one of an unwatched Python.
NATIVE, UNSEEN = "<native>", "<unseen>"
#: Its value for a process that calls ``should_stop`` or autosaves. It counts as the user's.
COUNTING = "should_stop"
#: The same, for one that the signal would kill, as when it calls from a thread.
COUNTING_UNSHIELDED = "should_stop, unshielded"


class Role(str, enum.Enum):
    """What a process is to the job. ``host/table.py`` gives each process one."""

    #: A member of the job's collective.
    RANK = "rank"
    #: The user's own Python, reached from the entry point through wrappers.
    PROGRAM = "program"
    #: It has started ranks, as torchrun does.
    LAUNCHER = "launcher"
    #: It only waits for another process, as a shell does.
    WRAPPER = "wrapper"
    #: A data loader's or a pool's.
    WORKER = "worker"
    #: It passes another's output on, as tee does.
    FILTER = "filter"
    #: Anything else. It is its parent's business.
    HELPER = "helper"


class Handling(str, enum.Enum):
    """What a process does with its child's exit status. ``diagnosis/handling`` finds out."""

    #: It fails if the child does.
    PASSED_ON = "passed on"
    #: It never looks.
    IGNORED = "ignored"
    #: It means to go on, as with ``|| true``.
    EXCUSED = "excused"
    #: A Python looks, and may do anything.
    EXAMINED = "examined"
    #: It has left the child running in the background.
    DETACHED = "detached"
    UNKNOWN = "unknown"


class Fault(str, enum.Enum):
    """Why one of the launcher's own children counts as failed."""

    #: It has exited badly, or raised.
    ENDED = "ended"
    #: It has outlasted the stop's grace.
    OVERDUE = "overdue"
    #: The engine has given it up.
    ABANDONED = "abandoned"
    #: An engine has claimed success without starting its ranks.
    NO_RANKS = "no ranks"
    #: Someone else has collected its status.
    STATUS_LOST = "status lost"


@dataclass(frozen=True)
class Frame(Record):
    """One call in a stack."""

    path: str
    line: int
    function: str
    #: The line's text, once it has been looked up.
    source: str = ""

    @property
    def is_users(self) -> bool:
        return is_users(self.path)


def is_users(path: str) -> bool:
    """Whether a file is the user's, and not a library's or Python's own."""
    return not re.search(
        r"^<(?!string|stdin)|-packages/|/lib(64)?/python\d|/trainlaunch/inject/", path
    )


def innermost_own(frames: Sequence[Frame]) -> Frame:
    """The innermost frame of the user's code, or else the innermost of all."""
    # A comprehension has no name to find it by, and the frame around it has.
    own = [f for f in frames if f.is_users and not f.function.endswith("comp>")]
    return (own or frames)[-1]


@dataclass(frozen=True)
class Error(Record):
    """One exception."""

    #: Its class and message. A plain ``sys.exit(3)`` has none.
    text: str
    #: Innermost last.
    frames: Tuple[Frame, ...] = ()
    #: Where it was raised, if that may be on another host than the one that reports it.
    origin: str = ""


@dataclass(frozen=True)
class Process(Record):
    """One process on this host, as /proc and its watcher describe it."""

    pid: int
    parent: int
    name: str
    executable: str = ""
    argv: Tuple[str, ...] = ()
    directory: str = ""
    #: The launcher's child in whose tree it is.
    child: int = 0
    #: The rank variables that it started with, and those that its children would inherit now.
    numbers: str = ""
    numbers_now: str = ""
    #: Its rank in the collective that it has joined, or else by its variables.
    rank: Optional[int] = None
    #: The collective of several ranks that it has joined: "mpi", "kvstore", "torch" or "jax".
    collective: str = ""
    #: Its number among the processes of one ``mp.spawn``.
    spawn_index: Optional[int] = None
    is_watched: bool = False
    #: It has imported a training framework.
    trains: bool = False
    #: ``multiprocessing`` ends it together with its parent.
    is_daemon: bool = False
    #: A shell has started it with ``&``.
    in_background: bool = False
    waits_for_child: bool = False
    over_ssh: bool = False
    #: The signals that it has handlers for, and those that it blocks.
    caught: Tuple[int, ...] = ()
    blocked: Tuple[int, ...] = ()
    #: For the stop's signal: empty, NATIVE, UNSEEN, or the file and line of a Python function.
    handler: str = ""
    #: The signals for which the user's own Python code has set a handler, as far as it has said.
    own_signals: Tuple[int, ...] = ()
    #: The pipes that it reads, and those that are its stdout and stderr.
    reads: FrozenSet[str] = frozenset()
    writes: FrozenSet[str] = frozenset()
    #: The stack of each thread, if it has given them. The main thread is last.
    threads: Tuple[Tuple[Frame, ...], ...] = ()

    @property
    def is_shell(self) -> bool:
        return self.name in SHELLS or self.executable in SHELLS

    @property
    def is_python(self) -> bool:
        return self.is_watched or (self.executable or self.name).startswith(("python", "pt_"))

    @property
    def has_users_handler(self) -> bool:
        return bool(self.handler) and is_users(self.handler)

    @property
    def program(self) -> Tuple[str, str]:
        """What a Python or a shell runs: "file", "module" or "code", and its name or text."""
        words, has_code = iter(self.argv[1:]), False
        for word in words:
            is_option = len(word) > 1 and word[0] in "-+"
            letters = word[1:] if is_option and not word.startswith("--") else ""
            if not is_option:
                return ("code", word) if has_code or word == "-" else ("file", word)
            if self.is_shell:
                has_code |= "c" in letters
                if letters.endswith(("o", "O")):
                    next(words, "")
            elif found := re.match("[^WXcm]*([WXcm])(.*)", letters, re.DOTALL):
                value = found[2] or next(words, "")
                if found[1] in "cm":
                    return "code" if found[1] == "c" else "module", value
        return "code", ""

    @property
    def title(self) -> str:
        """Its name in a failure reason."""
        form, text = self.program
        is_interpreter = self.is_python or self.is_shell
        return os.path.basename(text) if is_interpreter and form != "code" else self.name


@dataclass(frozen=True)
class ChildReport(Record):
    """What a parent says of a child that has failed, as in torchrun's or subprocess's exception."""

    #: Negative for a signal. None if the parent gives none.
    status: Optional[int] = None
    #: 0 if it is not known.
    pid: int = 0
    rank: Optional[int] = None
    host: str = ""
    command: str = field(default="", compare=False)


@dataclass(frozen=True)
class Task(Record):
    """What is known only of the launcher's own children."""

    fault: Fault = Fault.ENDED
    #: As in ``Failure``.
    phase: str = "run"
    #: False for a step, an engine or a service.
    is_script: bool = True
    is_engine: bool = False
    #: The engine has killed its proxy.
    is_abandoned: bool = False
    #: Its failure may be the consequence of another task's.
    has_peers: bool = False
    #: The script's own launcher starts ranks on other hosts too.
    has_remote_ranks: bool = False
    stop_signal: Optional[int] = None
    stop_grace: float = 0
    #: Its last lines, without progress bars.
    output: Tuple[str, ...] = ()
    #: What a step, an engine or a service has said of its own end.
    explanation: str = ""
    #: What the script has written to the failure file.
    own_reason: str = ""


@dataclass(frozen=True)
class Exit(Record):
    """How one process, or the program in it, has ended."""

    host: str
    name: str
    pid: int
    #: Negative for a signal. None if it has gone without a word, and nobody has seen its status.
    status: Optional[int]
    role: Role = Role.PROGRAM
    #: The rank that it is, or that it works for.
    rank: Optional[int] = None
    #: Its parent first, and the launcher's child last.
    ancestors: Tuple[int, ...] = ()
    #: What each of those does with the status that comes from below.
    handlings: Tuple[Handling, ...] = ()
    #: When it started, when its program ended by its own account, and when others could notice.
    began: float = 0
    finished: Optional[float] = field(default=None, compare=False, repr=False)
    time: float = 0
    #: The exception, and then its causes.
    errors: Tuple[Error, ...] = ()
    #: Where it was when a signal ended it, and what a library had printed just before.
    crash_frames: Tuple[Frame, ...] = ()
    last_words: Tuple[str, ...] = ()
    #: Its status is only what its parent's suggests.
    is_status_inferred: bool = field(default=False, compare=False, repr=False)
    #: The children that its end is about.
    children: Tuple[ChildReport, ...] = ()
    #: It has imported a training framework.
    trains: bool = False
    #: It is the crash of its task's main work.
    is_main_work: bool = False
    #: The task has got over it, by a retry or because its parent went on and succeeded.
    is_overcome: bool = False
    #: It could not exit, so the launcher has killed it.
    was_stuck: bool = False
    signs: Tuple[Sign, ...] = ()
    hint: str = ""
    #: The kernel has counted a kill for want of memory at about that time.
    out_of_memory: bool = False
    #: What the samples say of its memory, and of a disk that is full.
    memory: str = ""
    full_disk: str = ""
    task: Optional[Task] = None
    #: These stay on its host: itself and its ancestors, and two fields of ``PythonFinished``.
    lineage: Tuple[Process, ...] = field(default=(), compare=False, repr=False)
    worker_errors: Mapping[int, str] = field(default_factory=dict, compare=False, repr=False)
    loaded_paths: Sequence[str] = field(default=(), compare=False, repr=False)

    def shifted(self, seconds: float) -> "Exit":
        """The same on another clock. Hosts' clocks differ, so times travel as seconds from now."""
        return self.replace(began=self.began + seconds, time=self.time + seconds)

    @property
    def has_failed(self) -> bool:
        return self.status != 0

    @property
    def has_words(self) -> bool:
        return any(error.text for error in self.errors)

    @property
    def has_crashed(self) -> bool:
        """Whether it has raised or has been killed, as opposed to choosing its status."""
        return self.has_words or (self.status or 0) < 0 or self.out_of_memory

    @property
    def speaks_for_a_rank(self) -> bool:
        """Whether it is a rank or the program behind a rank's wrapper, and no probe there."""
        is_judged = {Handling.DETACHED, Handling.EXAMINED, Handling.EXCUSED} & set(self.handlings)
        is_behind_wrapper = self.role is Role.PROGRAM and self.rank is not None and not is_judged
        return self.role is Role.RANK or is_behind_wrapper


#: A ``Failure`` is what the launcher has found out by itself, such as a lost host.
Fact = Union[Exit, Failure]
