"""Words a failure: the cause first, then what helps most, all within the failure file's limit."""

from __future__ import annotations

import itertools
import linecache
import os
import re
import signal
from dataclasses import dataclass
from typing import Callable, Sequence

from trainlaunch.diagnosis import culprit, ray_errors, tracebacks
from trainlaunch.diagnosis.hints import Situation, hint_for
from trainlaunch.diagnosis.installs import install_cause
from trainlaunch.diagnosis.statuses import exit_code, in_words, signal_name
from trainlaunch.diagnosis.tracebacks import Error, Frame, Raised
from trainlaunch.model import outcome
from trainlaunch.model.outcome import REASON_LIMIT, Failure
from trainlaunch.model.record import Record

Mask = Callable[[str], str]

_SUMMARY_LIMIT = 500
_LINE_LIMIT = 300
# A script that still prints this long after a traceback has got over it.
_GONE_ON_SECONDS = 2
_EARLIER = "Before that, a Python had failed: "
# Open MPI explains itself between two rulers, and begins with what matters.
_NOTICE = r"(?s)-{70,}\n(.+?)\n-{70,}\n"
# tqdm's, Keras's and rich's.
_PROGRESS_BAR = (
    r"^.*(\d+%\|.*\|.*?\]|\[\d+:\d+[<,].*?(it/s|s/it|B/s).*?\]|\[[=>.]{10,}\].*|[━█]{5,}.*)"
)
# C++ prints a long stack between these and its abort.
_LAST_WORDS = r"^ *what\(\): |Watchdog caught |Check failed: "
_CRASHES = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


@dataclass(frozen=True)
class Evidence(Record):
    name: str
    #: Negative for a signal.
    status: int
    rank: int | None = None
    phase: str = "run"
    #: Its working directory, from which a traceback's paths may be relative.
    directory: str = ""
    #: What the Pythons in its tree have reported, and the time now.
    raised: Sequence[Raised] = ()
    now: float = 0
    stdout: str = ""
    stderr: str = ""
    #: The output from the last traceback or crash dump on, however much has followed.
    last_traceback: str = ""
    last_crash: str = ""
    seconds_since_traceback: float = 0
    seconds_since_output: float = 0
    #: What the script wrote to the failure file.
    own_reason: str = ""
    out_of_memory: bool = False
    #: What the samples say of its memory and of the disks.
    resources: Sequence[str] = ()
    stop_signal: int | None = None
    #: False for a step, an engine or a service, whose name then comes first.
    is_script: bool = True
    has_peers: bool = False
    #: Replaces what the status would say.
    verdict: str = ""
    doubt: int = outcome.CERTAIN


@dataclass(frozen=True)
class _Cause(Record):
    summary: str
    #: Lines that stay whatever else is cut.
    essentials: Sequence[str] = ()
    #: Of these, the last matter most.
    details: Sequence[str] = ()
    #: One of the details that stays too.
    pinned: str = ""
    rank: int | None = None
    #: An exception that the watcher reported, which speaks for itself.
    is_reported: bool = False
    status: int | None = None


def explain(
    host: str, evidence: Evidence, mask: Mask, situation: Situation | None = None
) -> Failure:
    # Masking comes before any cutting, which could leave half a secret unrecognised.
    lines = _lines(mask(evidence.stderr if evidence.stderr.strip() else evidence.stdout))
    if evidence.last_traceback and evidence.stderr.strip() and _has_gone_on(evidence):
        # What is on stderr may all be old.
        lines += _lines(mask(evidence.stdout))[-3:]
    cause = _cause(evidence, lines, mask)
    summary, details = cause.summary, list(cause.details)
    # Old warnings must not attract a hint or a doubt.
    telling = summary if cause.is_reported else "\n".join([summary, *lines[-12:]])
    if evidence.own_reason:
        summary, details = mask(evidence.own_reason).strip(), [*details, _cut(summary, _LINE_LIMIT)]
    summary = _cut(summary, REASON_LIMIT if evidence.own_reason else _SUMMARY_LIMIT)
    causes = [line for line in cause.essentials if not line.startswith(_EARLIER)]
    hint = hint_for("\n".join([telling, *causes]), situation or Situation())
    head = [_cut(line, 200) for line in (*cause.essentials, *evidence.resources)]
    head += [f"Hint: {hint}"] if hint else []
    rank = evidence.rank if cause.rank is None else cause.rank
    room = REASON_LIMIT - len("\n".join([f"{host} rank {rank}: {summary}", *head]))
    body = "\n".join(head + _last_that_fit(details, cause.pinned, room))
    doubt = _doubt(evidence, cause, telling)
    return Failure(host, summary, body, rank, exit_code(evidence.status), evidence.phase, doubt)


def swallowed_crash(raised: Sequence[Raised], last_crash: str) -> str:
    """The exception or crash that a script has exited 0 in spite of; empty if there was none."""
    errors = [r.chain[0] for r in raised if r.chain and not culprit.is_about_a_child(r.text)]
    if errors:
        error = next((e for e in reversed(errors) if not culprit.is_echo(e.text)), errors[-1])
    elif frames := tracebacks.parse_crash(last_crash):
        error = Error(last_crash.partition("\n")[0], frames)
    else:
        return ""
    place = (_users_frames(error.frames) or error.frames)[-1:]
    where = "".join(f" ({os.path.basename(frame.path)}:{frame.line})" for frame in place)
    return _message(error, str)[:2000] + where


def _cause(evidence: Evidence, lines: list[str], mask: Mask) -> _Cause:
    ending = f"{evidence.name} {evidence.verdict or _how_it_ended(evidence)}"
    if evidence.verdict or evidence.out_of_memory:
        return _Cause(ending, details=lines)
    if evidence.phase != "run":
        summary = f"{evidence.name} failed: {install_cause(lines) or ending}"
        return _Cause(summary, details=lines if len(lines) > 1 else [])
    if not evidence.is_script and (notices := re.findall(_NOTICE, evidence.stderr)):
        return _Cause(f"{ending}: {' '.join(mask(notices[-1]).split())}")
    if not evidence.is_script and (dead := ray_errors.dead_process(evidence.stdout)):
        return _Cause(f"{ending}: {dead}", details=_lines(mask(evidence.stdout)))
    printed_at = evidence.now - evidence.seconds_since_traceback
    forked = tracebacks.of_a_process(mask(evidence.last_traceback), printed_at)
    forked = forked or tracebacks.of_a_process_just_before(mask(evidence.stderr), printed_at)
    raised = sorted([*evidence.raised, *forked], key=lambda one: one.time)
    reported = culprit.find_culprit(raised, exit_code(evidence.status), evidence.now)
    killed = reported and culprit.killed_rank(reported)
    if killed and -killed[1] == evidence.stop_signal:
        # The wrapper got the stop a moment after its child.
        return _Cause(f"{evidence.name} {_stopped_by(-killed[1])}")
    if reported and killed:
        rank, status = killed
        who = f"a child process of {evidence.name}" if rank is None else "a rank"
        crash = _crash(f"{who} {in_words(status)}", evidence, [], mask)
        details = crash.details or _message(reported.chain[0], mask).splitlines()[:1]
        return _Cause(crash.summary, (), details, crash.pinned, rank, True, status)
    if reported and reported.chain:
        return _exception(reported, evidence, lines, mask)
    if printed := _traceback_that_ended_it(evidence, mask):
        return _exception(Raised(evidence.status, printed, is_root=False), evidence, lines, mask)
    cause = _crash(ending, evidence, lines, mask)
    if not evidence.stop_signal and (earlier := swallowed_crash(raised, "")):
        return cause.replace(essentials=[mask(_EARLIER + earlier)])
    return cause


def _exception(raised: Raised, evidence: Evidence, lines: list[str], mask: Mask) -> _Cause:
    # A `finally` that talks to the peers can fail too, and hide the real error.
    chain = list(itertools.dropwhile(lambda error: culprit.is_echo(error.text), raised.chain))
    error, *causes = chain or raised.chain
    summary = _message(error, mask)
    essentials = [mask(f"Raised in {error.origin}")] if error.origin else []
    if causes and causes[-1].text != error.text:
        essentials.append(f"Caused by {_message(causes[-1], mask).splitlines()[0]}")
        essentials += _frame_lines(_users_frames(causes[-1].frames)[-1:], evidence, mask)
    # A pool raises its worker's error again, with the first as its cause.
    frames = [frame for e in (error, *causes) if e.text == error.text for frame in e.frames]
    details = _frame_lines(frames, evidence, mask)
    if not raised.is_root and raised.rank is None and not any(r.is_root for r in evidence.raised):
        # That it ended the shell is a guess, so show what came after it too.
        later = itertools.takewhile(lambda line: line[:50] not in summary, reversed(lines[-3:]))
        details += reversed(list(later))
    return _Cause(
        summary if evidence.is_script else f"{evidence.name} failed: {summary}",
        essentials,
        details or lines,
        "".join(_frame_lines(_users_frames(frames)[-1:], evidence, mask)),
        raised.rank,
        is_reported=raised in evidence.raised and bool(frames),
    )


def _crash(ending: str, evidence: Evidence, lines: list[str], mask: Mask) -> _Cause:
    frames = tracebacks.parse_crash(evidence.last_crash)
    if not frames or (exit_code(evidence.status) < 128 and lines):
        return _Cause(ending, details=lines)
    place = (_users_frames(frames) or frames)[-1]
    # A library that aborts says why just before.
    before = list(itertools.takewhile(lambda line: "Fatal Python error" not in line, lines))
    said = [line.strip() for line in before if re.search(_LAST_WORDS, line)][-1:] or before[-3:]
    return _Cause(
        f"{ending} in {place.function} ({os.path.basename(place.path)}:{place.line})",
        details=[*_frame_lines(frames, evidence, mask), *(said if "ABRT" in ending else [])],
        pinned=_frame_lines([place], evidence, mask)[0],
    )


def _message(error: Error, mask: Mask) -> str:
    # TensorFlow puts a whole stack into its messages, ahead of what went wrong.
    said = _lines(mask(error.text)) or [mask(error.text)]
    return "\n".join(line for line in said if not re.match(r' +File ".*", line \d| +[~^]+$', line))


def _how_it_ended(evidence: Evidence) -> str:
    if evidence.out_of_memory:
        return (
            "ran out of memory: the kernel killed it (SIGKILL). Use more memory or smaller batches"
        )
    if evidence.stop_signal and exit_code(evidence.status) == 128 + evidence.stop_signal:
        return _stopped_by(evidence.stop_signal)
    if evidence.stop_signal and 0 < evidence.status < 128:
        stop = signal_name(evidence.stop_signal)
        return f"{in_words(evidence.status)} after the job was stopped by {stop}"
    return in_words(evidence.status)


def _stopped_by(number: int) -> str:
    return f"was stopped by {signal_name(number)} before it finished"


def _doubt(evidence: Evidence, cause: _Cause, telling: str) -> int:
    death = exit_code(cause.status or evidence.status) - 128
    if not evidence.has_peers or "called MPI_Abort" in telling:
        return outcome.CERTAIN
    if evidence.doubt:
        return evidence.doubt
    if death in _CRASHES:
        return outcome.CERTAIN
    if death == signal.SIGPIPE or culprit.is_echo(telling):
        return outcome.VICTIM
    if cause.status or culprit.is_about_a_child(cause.summary) or death == evidence.stop_signal:
        return outcome.CIRCUMSTANCE
    if cause.is_reported or not evidence.is_script or any(r.is_root for r in evidence.raised):
        return outcome.CERTAIN
    # Libraries also exit or abort without a word when they lose a peer.
    return outcome.CIRCUMSTANCE


def _traceback_that_ended_it(evidence: Evidence, mask: Mask) -> list[Error]:
    """For Pythons that the watcher cannot reach, and scripts that print one and exit."""
    chain = tracebacks.parse_printed(mask(evidence.last_traceback))
    if not chain or evidence.status < 0:
        return []
    # A message's further lines cannot be told from later output.
    chain[0] = chain[0].replace(text=chain[0].text.splitlines()[0])
    is_last = mask(evidence.stderr.strip() or evidence.stdout).rstrip().endswith(chain[0].text)
    # Python exits 1 after an uncaught exception, which a watched one would have reported.
    is_fatal = evidence.status == 1 and not evidence.raised
    return chain if (is_last or is_fatal) and not _has_gone_on(evidence) else []


def _has_gone_on(evidence: Evidence) -> bool:
    return evidence.seconds_since_traceback - evidence.seconds_since_output > _GONE_ON_SECONDS


def _users_frames(frames: Sequence[Frame]) -> list[Frame]:
    return [frame for frame in frames if tracebacks.is_users(frame.path)]


def _frame_lines(frames: Sequence[Frame], evidence: Evidence, mask: Mask) -> list[str]:
    lines = []
    for frame in frames:
        file = os.path.join(evidence.directory, frame.path)
        source = linecache.getline(file, frame.line).strip() if os.path.isfile(file) else ""
        place = f"  {frame.path.rpartition('-packages/')[2]}:{frame.line} in {frame.function}"
        lines.append(mask(f"{place}: {source[:2000]}" if source else place))
    return lines


def _lines(text: str) -> list[str]:
    plain = re.sub(r"\x1b\[[0-9;]*[A-Za-z]|[\0\b]", "", text)
    lines = (re.sub(_PROGRESS_BAR, "", line[:2000]).rstrip() for line in plain.splitlines())
    # Rulers, such as Open MPI draws, would take a tenth of the room each.
    return [line for line in lines if line.strip(" \t-=*")]


def _last_that_fit(lines: Sequence[str], pinned: str, room: int) -> list[str]:
    """The last lines, after the pinned one if that is not among them."""
    lines, pinned = [_cut(line, _LINE_LIMIT) for line in lines], _cut(pinned, _LINE_LIMIT)
    kept: list[str] = []
    for start in reversed(range(len(lines))):
        more = lines[start:] if not pinned or pinned in lines[start:] else [pinned, *lines[start:]]
        if sum(len(line) + 1 for line in more) > room:
            break
        kept = more
    return kept or ([pinned] if pinned else [])


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."
