"""Words a cause: the real one first, then what helps most, all within the failure file's limit.

Pure. Hosts mask their facts with ``outline`` before anything is cut, because a cut could leave
half a secret unrecognised.
"""

from __future__ import annotations

import os
import re
import signal
from dataclasses import dataclass, field
from typing import Callable, Mapping, Sequence

from trainlaunch.diagnosis.cause import Cause, choose_cause, phase_of
from trainlaunch.diagnosis.places import Place, where_others_were
from trainlaunch.diagnosis.tracebacks import plain_lines
from trainlaunch.model.errors import setting_key
from trainlaunch.model.facts import (
    Error,
    Exit,
    Fact,
    Fault,
    Frame,
    Handling,
    Role,
    Task,
    innermost_own,
)
from trainlaunch.model.outcome import (
    LONGEST_REASON,
    Doubt,
    Failure,
    Kind,
    Sign,
    crash_signal,
    exit_code,
    in_words,
    signal_name,
)

Mask = Callable[[str], str]

_SUMMARY_LIMIT, _LINE_LIMIT, _NOTE_LIMIT = 500, 300, 200
# No reason has room for more.
_MOST_FRAMES, _MOST_LINES = 12, 20
_MEMORY_REMEDY = "Use more memory or smaller batches"


@dataclass
class _Draft:
    """A reason whose lines have not yet been fitted into the limit."""

    kind: Kind
    summary: str
    #: These two stay, whatever else is cut.
    opening: list[str] = field(default_factory=list)
    closing: list[str] = field(default_factory=list)
    #: Of these, the last matter most.
    details: list[str] = field(default_factory=list)
    #: One of the details that stays too.
    pinned: str = ""


def explain(
    facts: Sequence[Fact],
    *,
    places: Mapping[str, Sequence[Place]] | None = None,
    earlier: Failure | None = None,
    limit: int = LONGEST_REASON,
) -> tuple[Failure, tuple[Fact, ...]]:
    """Gives the job's failure, and the facts that it rests on. It never raises.

    ``places`` says where the ranks were, and ``earlier`` is a failure from before a restart.
    The least telling lines are left out until the reason has at most ``limit`` characters.
    """
    try:
        cause = choose_cause(facts)
        return word(cause, places=places, earlier=earlier, limit=limit), cause.facts
    except Exception:
        # A fault of ours must only make the reason plainer.
        fact = next(fact for fact in facts if isinstance(fact, Failure) or fact.task)
        if isinstance(fact, Exit):
            status, phase = fact.status or 1, phase_of(fact)
            summary = fact.errors[0].text if fact.has_words else f"{fact.name} {in_words(status)}"
            fact = Failure(fact.host, summary, "", fact.rank, exit_code(status), phase, Kind.EXIT)
        return fact, (fact,)


def word(
    cause: Cause,
    *,
    places: Mapping[str, Sequence[Place]] | None = None,
    earlier: Failure | None = None,
    limit: int = LONGEST_REASON,
) -> Failure:
    fact = cause.fact
    if isinstance(fact, Failure):
        failure, draft = fact, _Draft(fact.kind, fact.summary, opening=fact.details.splitlines())
    else:
        draft = _draft(cause, fact)
        failure = Failure(
            fact.host, "", "", _rank(cause, fact), _status(cause, fact), phase_of(cause.top)
        )
        failure = failure.replace(signs=_signs(fact))
    if cause.left:
        draft.opening.insert(0, who_had_left(cause.left))
    if places and not failure.has_places:
        frames = fact.errors[0].frames if isinstance(fact, Exit) and fact.errors else ()
        if sentence := where_others_were(places, frames):
            draft.opening.insert(0, sentence)
            failure = failure.replace(has_places=True)
    if consequence := cause.echo or _outer_exception(cause):
        draft.closing.append(_cut(f"Then {_in_brief(consequence)}", _NOTE_LIMIT))
    if earlier and (earlier.host, earlier.summary) != (fact.host, draft.summary):
        draft.closing.append(_cut(f"Before a restart, {_in_brief(earlier)}", _LINE_LIMIT))
    failure = failure.replace(summary=draft.summary, kind=draft.kind, doubt=cause.doubt)
    return failure.replace(details=_fitted(draft, limit - len(failure.headline)))


def word_alone(ended: Exit) -> Failure:
    """Words the failure of one process, whether or not it has ended the job."""
    return word(Cause(ended, Doubt.NONE))


def without_restart(cause: Failure, obstacle: Failure) -> Failure:
    """The failure that a restart was to mend, with why there is none."""
    why = _cut(f"No restart: {_in_brief(obstacle)}", _SUMMARY_LIMIT)
    return cause.replace(details=f"{why}\n{cause.details}".rstrip())


def who_had_left(left: Exit) -> str:
    who = left.host if left.rank is None else f"rank {left.rank} on {left.host}"
    return f"Before that, {who} had left: {left.name} exited with status 0"


def one_line(ended: Exit) -> str:
    """An exception's first line, or how a process ended, and the place in the user's code."""
    error = next((error for error in ended.errors if error.text), None)
    frames = error.frames if error else ended.crash_frames
    text = error.text.strip().partition("\n")[0] if error else _how_it_ended(ended, Task())
    return f"{text} ({_short_place(innermost_own(frames))})" if frames else text


def outline(ended: Exit, mask: Mask) -> Exit:
    """Masks an exit, and cuts it down to what a reason can show, so that it can travel."""

    def cut(text: str, limit: int = _LINE_LIMIT) -> str:
        return _cut(mask(text), limit)

    def few(frames: Sequence[Frame]) -> tuple[Frame, ...]:
        kept = list(frames[-_MOST_FRAMES:])
        if frames and innermost_own(frames) not in kept:
            kept[0] = innermost_own(frames)
        return tuple(f.replace(path=cut(f.path), source=cut(f.source)) for f in kept)

    errors = [error for error in ended.errors if error.text] or ended.errors[:1]
    task = ended.task and ended.task.replace(
        output=tuple(map(cut, ended.task.output[-_MOST_LINES:])),
        explanation=cut(ended.task.explanation, _SUMMARY_LIMIT),
        own_reason=cut(ended.task.own_reason, LONGEST_REASON),
    )
    return ended.replace(
        errors=tuple(
            Error(
                _cut(_message(mask(error.text)), _SUMMARY_LIMIT),
                few(error.frames),
                cut(error.origin),
            )
            for error in (*errors[:1], *errors[1:][-1:])
        ),
        name=cut(ended.name),
        crash_frames=few(ended.crash_frames),
        last_words=tuple(map(cut, ended.last_words)),
        hint=cut(ended.hint),
        task=task,
    )


def _draft(cause: Cause, ended: Exit) -> _Draft:
    top = cause.top if isinstance(cause.top, Exit) else ended
    task = top.task or Task()
    if not ended.has_failed and not ended.task:
        return _Draft(
            Kind.EARLY_EXIT, f"{ended.name} exited with status 0 while the others still needed it"
        )
    if task.stop_signal and ended.status == -task.stop_signal:
        # The wrapper got the stop a moment after its child.
        ended = ended.replace(name=top.name)
    is_plain = task.fault is Fault.ENDED and task.phase == "run"
    draft = _exception(ended, task) if ended.has_words and is_plain else _ending(ended, task)
    _add_machines_state(draft, ended, top)
    if hint := ended.hint or (top.hint if not ended.has_words else ""):
        draft.opening.append(f"Hint: {hint}")
    if cause.earlier:
        earlier = f"Before that, a Python had failed: {one_line(cause.earlier)}"
        draft.opening.insert(0, _cut(earlier, _NOTE_LIMIT))
    if cause.trail and not top.has_failed:
        remedy = f"To let that status count, set {setting_key('trust_exit_status')} to true"
        draft.closing.append(f"{top.name} then exited 0. {remedy}")
    elif _is_a_guess(ended, top):
        draft.details += _printed_after(draft.summary, task.output)
    if task.own_reason:
        _add_own_reason(draft, task.own_reason.strip(), ended)
    return draft


def _exception(ended: Exit, task: Task) -> _Draft:
    error, *causes = (error for error in ended.errors if error.text)
    draft = _Draft(
        Kind.EXCEPTION, error.text if task.is_script else f"{ended.name} failed: {error.text}"
    )
    draft.kind = Kind.EXCEPTION if task.is_script else Kind.SERVICE
    if error.origin:
        draft.opening.append(f"Raised in {error.origin}")
    if causes and causes[-1].text != error.text:
        draft.opening.append(_cut(f"Caused by {causes[-1].text.splitlines()[0]}", _NOTE_LIMIT))
        own = [frame for frame in causes[-1].frames if frame.is_users]
        draft.opening += [_cut(_frame_line(frame), _NOTE_LIMIT) for frame in own[-1:]]
    # A pool raises its worker's error again, with the first as its cause.
    frames = [frame for one in (error, *causes) if one.text == error.text for frame in one.frames]
    draft.details = list(map(_frame_line, frames)) or list(task.output)
    if any(frame.is_users for frame in frames):
        draft.pinned = _frame_line(innermost_own(frames))
    return draft


def _ending(ended: Exit, task: Task) -> _Draft:
    """Words the end of a process that has ended with no exception."""
    ending, output = _how_it_ended(ended, task), list(task.output)
    if task.phase != "run" and task.fault is Fault.ENDED and not ended.out_of_memory:
        summary = f"{ended.name} failed: {task.explanation or ending}"
        return _Draft(Kind.STEP, summary, details=output if len(output) > 1 else [])
    if task.explanation:
        return _Draft(Kind.SERVICE, f"{ending}: {task.explanation}")
    draft = _Draft(_kind_of_ending(ended, task), ending, details=output)
    if ended.crash_frames and task.fault is Fault.ENDED:
        place = innermost_own(ended.crash_frames)
        draft.summary += f" in {place.function} ({_short_place(place)})"
        draft.details = [*map(_frame_line, ended.crash_frames), *ended.last_words]
        draft.pinned = _frame_line(place)
    return draft


def _how_it_ended(ended: Exit, task: Task) -> str:
    name, status, stop = ended.name, ended.status, task.stop_signal
    if task.fault is Fault.OVERDUE:
        return f"{name} was killed {task.stop_grace:g} s after the stop (stop_grace)"
    if task.fault is Fault.ABANDONED:
        return f"{name} was given up by its engine: a rank aborted, or did not finalize"
    if task.fault is Fault.NO_RANKS:
        return f"{name} exited with status 0 without starting this host's ranks"
    if task.fault is Fault.STATUS_LOST:
        return f"{name} ended, but its status is lost: the caller ignores SIGCHLD"
    if ended.out_of_memory:
        # A Python that has chosen its status has only passed the kill on.
        name = f"a child process of {name}" if ended.errors else name
        return f"{name} ran out of memory: the kernel killed it (SIGKILL). {_MEMORY_REMEDY}"
    if status is None:
        return f"{name} ended without an error of its own, as when it is killed"
    if stop and exit_code(status) == 128 + stop:
        return f"{name} was stopped by {signal_name(stop)} before it finished"
    if stop and 0 < status < 128:
        return f"{name} {in_words(status)} after the job was stopped by {signal_name(stop)}"
    return f"{name} {in_words(status)}"


def _kind_of_ending(ended: Exit, task: Task) -> Kind:
    if task.fault is Fault.OVERDUE:
        return Kind.STOP_OVERDUE
    if ended.out_of_memory:
        return Kind.OUT_OF_MEMORY
    if not task.is_script:
        return Kind.SERVICE
    if task.stop_signal and exit_code(ended.status or 0) == 128 + task.stop_signal:
        return Kind.STOP
    return Kind.EXIT if 0 <= (ended.status or -1) <= 128 else Kind.SIGNAL


def _add_machines_state(draft: _Draft, ended: Exit, top: Exit) -> None:
    """An error often hides that memory or a disk has run out, so that goes in the first line."""
    states = [ended.full_disk or top.full_disk]
    if ended.out_of_memory and ended.has_words:
        draft.kind = Kind.OUT_OF_MEMORY
        states.insert(0, "the host ran out of memory, and the kernel killed a process (SIGKILL)")
    if state := "; ".join(filter(None, states)):
        line, newline, rest = draft.summary.partition("\n")
        draft.summary = f"{_cut(line, _LINE_LIMIT)} ({state}){newline}{rest}"
    if ended.out_of_memory or crash_signal(ended.status) == signal.SIGKILL:
        draft.opening += filter(None, [ended.memory or top.memory])


def _add_own_reason(draft: _Draft, own: str, ended: Exit) -> None:
    """The script's words come first, but never hide a crash that they do not mention."""
    line, _, rest = own.partition("\n")
    found = draft.summary.partition("\n")[0]
    message = found.partition(": ")[2] or found
    if not ended.has_crashed or (ended.has_words and message[:80] in line and not ended.full_disk):
        draft.closing.append(_cut(draft.summary, _LINE_LIMIT))
        draft.kind, draft.summary = Kind.OWN_REASON, own
    else:
        colon = "" if line.endswith((".", ":", "!", "?")) else ":"
        draft.summary = f"{_cut(line, _NOTE_LIMIT)}{colon} {draft.summary}"
        draft.opening[:0] = [_cut(rest, _LINE_LIMIT)] if rest else []


def _is_a_guess(ended: Exit, top: Exit) -> bool:
    """Whether a shell may have gone on after the exception, and failed for another reason."""
    is_sure = set(ended.handlings) == {Handling.PASSED_ON} or ended.role is Role.RANK
    return ended.has_words and ended is not top and not (top.errors or is_sure)


def _printed_after(summary: str, output: Sequence[str]) -> list[str]:
    lines: list[str] = []
    for line in reversed(output[-3:]):
        if line[:50] in summary:
            break
        lines.insert(0, line)
    return lines


def _outer_exception(cause: Cause) -> Exit | None:
    """The script's own exception, where a child's error has gone before it."""
    said = cause.fact.errors[0].text if isinstance(cause.fact, Exit) and cause.fact.errors else ""
    for outer in cause.trail:
        # A launcher's exception only lists its ranks.
        is_listing = any(report.rank is not None for report in outer.children)
        if outer.has_words and not is_listing and outer.errors[0].text != said:
            return outer
    return None


def _in_brief(fact: Fact) -> str:
    if isinstance(fact, Failure):
        return fact.headline.partition("\n")[0]
    place = fact.host if fact.rank is None else f"{fact.host} rank {fact.rank}"
    return f"{place}: {one_line(fact)}"


def _rank(cause: Cause, ended: Exit) -> int | None:
    return next((one.rank for one in (ended, *cause.trail[::-1]) if one.rank is not None), None)


def _status(cause: Cause, ended: Exit) -> int:
    """The task's own status, unless that hides the cause's."""
    top = cause.echo if not ended.has_failed and cause.echo else cause.top
    if isinstance(top, Failure):
        return top.exit_code
    is_telling = (top.status or 0) > 0 and not ended.was_stuck
    if ended.status and not is_telling:
        return exit_code(ended.status)
    number = crash_signal(top.status) if cause.trail and (ended.status or 0) < 0 else None
    return 128 + number if number else exit_code(top.status or 1)


def _signs(ended: Exit) -> tuple[Sign, ...]:
    # NCCL's watchdog aborts the process.
    is_abort = crash_signal(ended.status) == signal.SIGABRT and Sign.TIMEOUT not in ended.signs
    return (*ended.signs, Sign.TIMEOUT) if is_abort else ended.signs


def _message(text: str) -> str:
    # TensorFlow puts a whole stack into its messages, ahead of what went wrong.
    lines = plain_lines(text) or [text]
    return "\n".join(line for line in lines if not re.match(r' +(File ".*", line \d|[~^]+$)', line))


def _short_place(frame: Frame) -> str:
    return f"{os.path.basename(frame.path)}:{frame.line}"


def _frame_line(frame: Frame) -> str:
    place = f"  {frame.path.rpartition('-packages/')[2]}:{frame.line} in {frame.function}"
    return f"{place}: {frame.source}" if frame.source else place


def _fitted(draft: _Draft, room: int) -> str:
    """The opening, as many of the last details as there is room for, and the closing."""
    room -= sum(len(line) + 1 for line in draft.closing)
    opening = "\n".join(draft.opening)[: max(0, room - 1)].splitlines()
    room -= sum(len(line) + 1 for line in opening)
    lines, pinned = (
        [_cut(line, _LINE_LIMIT) for line in draft.details],
        _cut(draft.pinned, _LINE_LIMIT),
    )
    kept = [pinned] if pinned and len(pinned) < room else []
    for start in reversed(range(len(lines))):
        more = lines[start:] if not pinned or pinned in lines[start:] else [pinned, *lines[start:]]
        if sum(len(line) + 1 for line in more) > room:
            break
        kept = more
    return "\n".join([*opening, *kept, *draft.closing])


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."
