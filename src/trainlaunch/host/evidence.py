"""Gathers what explains an end: sources, output, the model's folder and the machine's state.

This runs beside the loop and under a deadline. If it fails or is late, the reason is only plainer.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterator, Sequence

from trainlaunch.checkpoints import is_in_use
from trainlaunch.diagnosis import ray_errors, tracebacks
from trainlaunch.diagnosis.hints import Situation, full_disk, hint_for, hints_with, memory_line
from trainlaunch.diagnosis.main_work import looks_like_a_model
from trainlaunch.diagnosis.signatures import doubt_of, signs_of
from trainlaunch.diagnosis.tracebacks import read_own_reason
from trainlaunch.diagnosis.wording import outline
from trainlaunch.host.exits import appraised, with_children
from trainlaunch.host.interface import Inquiry
from trainlaunch.host.sampler import Sampler, task_name
from trainlaunch.inject import SHELLS
from trainlaunch.inject.control import StepFailed
from trainlaunch.model.environment import Environment
from trainlaunch.model.facts import (
    ChildReport,
    Error,
    Exit,
    Fault,
    Frame,
    Handling,
    Process,
    Role,
    Task,
)
from trainlaunch.model.outcome import Sign, crash_signal, exit_code
from trainlaunch.model.plan import Plan
from trainlaunch.system.hardware import memory_limit

if TYPE_CHECKING:
    from trainlaunch.host.children import ChildProcess

# A script that still prints this long after a traceback has got over it.
_GONE_ON_SECONDS = 2
# Open MPI explains itself between two rulers, and begins with what matters.
_NOTICE = r"(?ms)^-{70,}\n(.+?)\n-{70,}$"
_CRASHED_RANK = r"noticed that process rank (\d+) with PID \d+ on node (\S+)"
# C++ prints a long stack between these and its abort.
_LAST_WORDS = r"^ *what\(\): |Watchdog caught |Check failed: "
# The loader says this for every program, if LD_PRELOAD names a file that is not there.
_NOISE = r"ERROR: ld\.so: object '[^'\n]{1,4096}' from \S{1,30} cannot be preloaded.*\n?"
_LARGEST_SOURCE = 1 << 20
_MOST_ENTRIES = 2000
#: Stands for the id of a process that only the output has told of.
_PRINTED = -1


def read_line(directory: str, frame: Frame) -> str:
    lines = _read_source(os.path.join(directory, frame.path)).split("\n")
    return lines[frame.line - 1].strip()[:2000] if 0 < frame.line <= len(lines) else ""


def _read_source(path: str) -> str:
    """A file's text. It is empty for what is no readable file, such as a FIFO that would block."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                return file.read(_LARGEST_SOURCE)
    return ""


class Examination:
    """One look into one child, and the exits below it."""

    def __init__(
        self,
        inquiry: Inquiry,
        child: ChildProcess,
        env: Environment,
        plan: Plan,
        sampler: Sampler,
        mask: Callable[[str], str],
        step_failure: StepFailed | None,
    ) -> None:
        self._step_failure = step_failure
        self._inquiry, self._child, self._env, self._plan = inquiry, child, env, plan
        self._sampler, self._mask = sampler, mask
        self._directory = child.command.cwd or env.code_dir
        self._read_program = functools.lru_cache(maxsize=None)(self._program_of)
        self._read_line = functools.lru_cache(maxsize=None)(read_line)
        out, err = child.stdout.evidence(), child.stderr.evidence()
        self._stdout, self._stderr = (mask(re.sub(_NOISE, "", text[0])) for text in (out, err))
        self._traceback, self._crash = mask(err[1] or out[1]), mask(err[2] or out[2])
        printed_at = (child.stderr if err[1] else child.stdout).traceback_at
        last_output = max(child.stdout.last_read, child.stderr.last_read)
        self._has_gone_on = bool(self._traceback) and last_output - printed_at > _GONE_ON_SECONDS
        self._printed_at = inquiry.now - (time.monotonic() - printed_at)

    def failures(self) -> list[Exit]:
        """The child's own exit first, if it has failed, and then the failures below it."""
        inquiry = self._inquiry
        below = appraised(
            inquiry.replace(exits=list(map(self._with_memory, inquiry.exits))),
            self._read_program,
            entry=self._entry_point(),
            saved_at=self._saved_at(),
            model_is_here=len(self._env.hosts) == 1,
        )
        below += self._printed_by_multiprocessing(below)
        found = [*([self._with_memory(inquiry.top)] if inquiry.top else []), *below]
        found = [with_children(one, below, self._read_program) for one in found]
        found = [self._with_output(one, one.task, below) if one.task else one for one in found]
        return [outline(self._with_context(one), self._mask) for one in found]

    def _program_of(self, process: Process) -> str:
        form, text = process.program
        if form != "file":
            return text if form == "code" else ""
        # It may have changed its directory since it opened the file.
        folders = self._directory, process.directory
        paths = (os.path.join(folder, text) for folder in folders)
        return next(filter(None, map(_read_source, paths)), "")

    def _entry_point(self) -> Process | None:
        """The script that runs on the leader, for the ranks that it has started over SSH."""
        session = self._plan.ssh and self._plan.ssh.session
        if not (session and self._child.command.hosts_ranks):
            return None
        argv = tuple(session.argv)
        if session.name.endswith(".sh"):
            argv = SHELLS[0], session.name
        name = os.path.basename(argv[0])
        return Process(0, 0, name, name, argv, session.cwd or "")

    def _saved_at(self) -> list[float]:
        """When each file that may be a model was written."""
        files = (
            os.path.join(folder, name)
            for folder, _, names in os.walk(self._env.model_dir)
            for name in names
        )
        times = []
        for path in itertools.islice(files, _MOST_ENTRIES):
            with contextlib.suppress(OSError):
                if looks_like_a_model(os.path.basename(path)):
                    times.append(os.stat(path).st_mtime)
        return times

    def _with_memory(self, ended: Exit) -> Exit:
        """Adds what is known of memory to the exit of a process that was killed.

        SIGKILL alone does not prove a lack of memory. The kernel's count does.
        """
        is_killed = ended.status is None or crash_signal(ended.status) == signal.SIGKILL
        has_lost_worker = any(Sign.KILLED_WORKER in signs_of(error.text) for error in ended.errors)
        has_lost_child = any(crash_signal(c.status) == signal.SIGKILL for c in ended.children)
        is_ours = ended.was_stuck or (ended.task and ended.task.fault is not Fault.ENDED)
        if is_ours or not (is_killed or has_lost_worker or has_lost_child):
            return ended
        name = task_name(self._child.command.name, ended.rank)
        return ended.replace(
            out_of_memory=self._sampler.has_counted_a_kill(self._inquiry.now - ended.time),
            memory=memory_line(
                self._sampler.samples, name, self._child.peak_memory, memory_limit()
            ),
        )

    def _printed_by_multiprocessing(self, reported: Sequence[Exit]) -> list[Exit]:
        """A ``multiprocessing.Process`` catches its own exception, and only prints it."""
        error = tracebacks.error_of_a_process(self._traceback)
        if not error:
            # The parent's own traceback may be the very next thing.
            before = self._stderr.rpartition(tracebacks.HEADER)[0].rstrip()
            error = tracebacks.error_of_a_process(before)
            error = error if error and before.endswith(error.text) else None
        known = [self._mask(one.errors[0].text) for one in reported if one.errors]
        if not error or any(text.startswith(error.text) for text in known):
            return []
        top = self._inquiry.top
        ended = Exit(self._env.current_host, "a process", _PRINTED, 1, Role.HELPER, errors=(error,))
        at = min(self._printed_at, top.time if top else self._inquiry.now)
        return [ended.replace(ancestors=(self._child.pid,), began=at, time=at)]

    def _with_output(self, top: Exit, task: Task, below: Sequence[Exit]) -> Exit:
        child = self._child
        if child.status_lost:
            task = task.replace(fault=Fault.STATUS_LOST)
        if child.command.hosts_ranks and task.fault is Fault.OVERDUE:
            return top
        lines = tracebacks.plain_lines(self._stderr if self._stderr.strip() else self._stdout)
        if self._has_gone_on and self._stderr.strip():
            # What is on stderr may all be old.
            lines += tracebacks.plain_lines(self._stdout)[-3:]
        task = task.replace(output=tuple(lines))
        if task.is_script:
            task = task.replace(own_reason=read_own_reason(self._env.conventions.failure_file))
        elif task.phase != "run":
            said = self._step_failure
            explanation = said.cause if said else "".join(lines[-1:])
            return top.replace(
                task=task.replace(explanation=explanation), hint=said.hint if said else ""
            )
        elif notices := re.findall(_NOTICE, self._stderr):
            task = task.replace(explanation=" ".join(notices[-1].split()))
        else:
            task = task.replace(explanation=ray_errors.dead_process(self._stdout))
        top = top.replace(task=task)
        if not (top.has_words or top.children) and task.fault is Fault.ENDED:
            top = self._with_printed_end(top, below)
        return top

    def _with_printed_end(self, top: Exit, below: Sequence[Exit]) -> Exit:
        """Reads the exception from the output, for a Python that no watcher has reported."""
        status = top.status or 0
        if crash_signal(status) and (noticed := re.findall(_CRASHED_RANK, self._stderr)):
            # A rank that dies as its Python starts is never heard of, unlike those killed after it.
            rank, node = int(noticed[-1][0]), noticed[-1][1]
            number = crash_signal(status) or 0
            report = ChildReport(-number, rank=rank, host=node if node in self._env.hosts else "")
            return top.replace(children=(report,))
        if exit_code(status) > 128:
            return top.replace(
                crash_frames=top.crash_frames or tracebacks.parse_crash(self._crash)[1]
            )
        chain = tracebacks.parse_output(self._traceback)
        # Anything may have printed it, such as a helper that the failed training has left behind.
        if not chain or not status or self._has_gone_on or any(map(_is_trainers_crash, below)):
            return top
        is_last = (self._stderr.strip() or self._stdout).rstrip().endswith(chain[0].text)
        # Python exits 1 after an uncaught exception, which a watched one would have reported.
        is_fatal = status == 1 and not (top.errors or below)
        is_reported = any(
            chain[0].text[:200] in self._mask(error.text)
            for one in self._inquiry.exits
            for error in one.errors
        ) or bool(tracebacks.error_of_a_process(self._traceback))
        return (
            top.replace(errors=tuple(chain)) if (is_last or is_fatal) and not is_reported else top
        )

    def _with_context(self, ended: Exit) -> Exit:
        """Adds the source lines, what the words mean, a hint, and a full disk."""
        errors = [
            inner
            for error in ended.errors
            if error.text
            for inner in ray_errors.unwrapped(error, ended.worker_errors)
        ]
        # A `finally` that talks to the peers can fail too, and hide the real error.
        errors = list(itertools.dropwhile(_is_echo, errors)) or errors
        lines = tracebacks.plain_lines(self._stderr[-8000:] or self._stdout[-8000:])
        last_words = _last_words(lines) if crash_signal(ended.status) == signal.SIGABRT else []
        if errors:
            said, frames = errors[0].text[:4000], errors[0].frames
        else:
            # Old warnings must not attract a hint or a doubt, and nor must another rank's error.
            said, frames = "\n".join([*last_words, *(lines[-12:] if ended.task else [])]), ()
        signs = signs_of(said, frames)
        is_step = ended.task and ended.task.phase != "run"
        causes = "".join(f"\nCaused by {error.text[:1000]}" for error in errors[1:][-1:])
        directory = ended.lineage[0].directory if ended.lineage else self._directory
        hint = hint_for(said + causes, self._situation, hints_with(self._env.conventions))
        is_suspected = Sign.NO_ROOM in signs or crash_signal(ended.status) == signal.SIGBUS
        return ended.replace(
            errors=tuple(e.replace(frames=self._with_source(e.frames, directory)) for e in errors)
            or ended.errors[:1],
            crash_frames=self._with_source(ended.crash_frames, directory),
            last_words=tuple(last_words),
            signs=() if is_step else signs,
            hint=ended.hint if is_step else hint or self._failed_load(said, ended, directory),
            full_disk=full_disk(self._sampler.samples, self._disks, is_suspected=is_suspected),
        )

    def _failed_load(self, error: str, ended: Exit, directory: str) -> str:
        env = self._env
        folders = list(filter(is_in_use, (env.checkpoint_dir, env.model_dir)))
        if not (error and folders):
            return ""
        from trainlaunch.checkpoints.failed_loads import hint_for_load

        paths = [os.path.normpath(os.path.join(directory, path)) for path in ended.loaded_paths]
        return hint_for_load(error, paths, folders, env.conventions.checkpoint_markers)

    def _with_source(self, frames: Sequence[Frame], directory: str) -> tuple[Frame, ...]:
        # Only the innermost frames, and the user's innermost, can be shown.
        shown = {*frames[-12:], *[frame for frame in frames if frame.is_users][-1:]}
        return tuple(
            frame.replace(source=self._read_line(directory, frame)) if frame in shown else frame
            for frame in frames
        )

    @functools.cached_property
    def _disks(self) -> dict[str, tuple[int, int]]:
        return self._sampler.disks()

    @functools.cached_property
    def _situation(self) -> Situation:
        env, names = self._env, []
        with contextlib.suppress(OSError), os.scandir(env.code_dir) as entries:
            found = (entry.name for entry in itertools.islice(entries, _MOST_ENTRIES))
            names = [name for name in found if not name.startswith((".", "__"))]
        return Situation(
            env.devices.gpus,
            sorted(env.channels),
            [str(word) for _, command in self._plan.commands() for word in command.argv],
            env.conventions,
            env.settings.requirements,
            functools.lru_cache(maxsize=None)(self._skipped_requirements),
            [os.path.splitext(name)[0] for name in names],
            names[0] if names == [env.program] else "",
        )

    def _skipped_requirements(self) -> str:
        """Looks only near the top, and not for long, because the code may be large."""
        code = Path(self._env.code_dir)
        nearest = itertools.islice(_folders(code), _MOST_ENTRIES)
        deeper = (inner for folder in _folders(code) for inner in _folders(folder))
        for folder in (code, *nearest, *itertools.islice(deeper, _MOST_ENTRIES)):
            name = str(folder.relative_to(code) / "requirements.txt")
            if name != self._env.settings.requirements and os.path.isfile(code / name):
                return name
        return ""


def _folders(parent: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError), os.scandir(parent) as entries:
        found = (Path(e.path) for e in itertools.islice(entries, _MOST_ENTRIES) if e.is_dir())
        yield from sorted(found)


def _is_trainers_crash(ended: Exit) -> bool:
    """Whether a rank or a trainer has crashed, and the script has not dealt with that."""
    is_excused = {Handling.DETACHED, Handling.EXCUSED} & set(ended.handlings)
    is_trainer = ended.speaks_for_a_rank or (ended.trains and ended.role is Role.PROGRAM)
    return is_trainer and ended.has_crashed and not (ended.is_overcome or is_excused)


def _is_echo(error: Error) -> bool:
    return bool(doubt_of(signs_of(error.text[:4000], error.frames)))


def _last_words(lines: Sequence[str]) -> list[str]:
    """A library that aborts says why just before."""
    before = list(itertools.takewhile(lambda line: tracebacks.CRASH_HEADER not in line, lines))
    return [line.strip() for line in before if re.search(_LAST_WORDS, line)][-1:] or before[-3:]
