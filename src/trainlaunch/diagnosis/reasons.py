"""Words a failure: the cause first, then what helps most, all within the failure file's limit."""

from __future__ import annotations

import itertools
import os
import re
import signal
from typing import Callable, NamedTuple, Sequence

from trainlaunch.diagnosis.hints import hint_for
from trainlaunch.model import outcome
from trainlaunch.model.outcome import REASON_LIMIT, Failure
from trainlaunch.system.relay import TRACEBACK

_SUMMARY_LIMIT = 500
_LINE_LIMIT = 300
# Open MPI explains itself between two rulers, and begins with what matters.
_NOTICE = r"(?s)-{70,}\n(.+?)\n-{70,}\n"

# What communication libraries say when it is a peer that has died.
_ECHO = (
    r"(?i)connection (closed|reset|refused|aborted|was (likely )?closed)|ConnectionResetError"
    r"|broken ?pipe|socket closed|reset by peer|remote process exited|ncclRemoteError"
    r"|NCCL communicator was aborted|HorovodInternalError|Horovod has been shut down"
    r"|DistNetworkError|UnavailableError|Collective ops is aborted|MPI_ERR_(PROC|OTHER|INTERN)"
    r"|Other MPI error|Fatal error in (internal_|P?MPI_)|gloo/transport|Failed to recv, got 0"
    r"|(task|tasks) (is|are) unhealthy|coordination service"
)


class Raised(NamedTuple):
    """An uncaught exception. A plain ``sys.exit(n)`` has no summary."""

    status: int
    summary: str
    frames: Sequence[tuple[str, int, str]]
    #: False if it may have been handled, by a shell or by the script.
    final: bool = True


class Evidence(NamedTuple):
    name: str
    #: As Popen gives it: negative for a signal.
    status: int
    rank: int | None = None
    phase: str = "run"
    #: Its working directory, from which a traceback's paths may be relative.
    directory: str = ""
    raised: Raised | None = None
    stdout: str = ""
    stderr: str = ""
    last_traceback: str = ""
    #: What the script wrote to the failure file.
    own_reason: str = ""
    out_of_memory: bool = False
    stop_signal: int | None = None
    #: Put the name first, because this is not the user's script.
    named: bool = False
    has_peers: bool = False
    #: Replaces what the status would say.
    verdict: str = ""
    doubt: int = outcome.CERTAIN


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def exit_code(status: int) -> int:
    return 128 - status if status < 0 else status


def explain(host: str, evidence: Evidence, mask: Callable[[str], str], gpus: int = 0) -> Failure:
    # Masking comes before any cutting, which could leave half a secret unrecognised.
    lines = _lines(mask(evidence.stderr if evidence.stderr.strip() else evidence.stdout))
    summary, details = _cause(evidence, lines, mask)
    # An exception speaks for itself; old warnings must not attract a hint or a doubt.
    telling = (
        summary if evidence.raised and evidence.raised.frames else summary + "\n".join(lines[-12:])
    )
    if evidence.own_reason:
        summary, details = mask(evidence.own_reason).strip(), [*details, _cut(summary, _LINE_LIMIT)]
    summary = _cut(summary, REASON_LIMIT if evidence.own_reason else _SUMMARY_LIMIT)
    hint = hint_for(telling, gpus)
    head = [f"Hint: {hint}"] if hint else []
    room = REASON_LIMIT - len(f"{host} rank {evidence.rank}: {summary}\n" + "\n".join(head))
    body = "\n".join(head + _last_that_fit(details, room))
    return Failure(
        host,
        summary,
        body,
        evidence.rank,
        exit_code(evidence.status),
        evidence.phase,
        _doubt(evidence, telling),
    )


def _cause(
    evidence: Evidence, lines: list[str], mask: Callable[[str], str]
) -> tuple[str, list[str]]:
    """The summary, and lines of detail of which the last matter most."""
    ending = f"{evidence.name} {evidence.verdict or _how_it_ended(evidence)}"
    if evidence.verdict or evidence.out_of_memory:
        return ending, lines
    if evidence.phase != "run":
        return f"{evidence.name} failed: {_pick_error_line(lines) or ending}", lines[:-1] and lines
    notices = re.findall(_NOTICE, evidence.stderr) if evidence.named else None
    if notices:
        return f"{ending}: {' '.join(mask(notices[-1]).split())}", []
    reported = evidence.raised and evidence.raised.summary
    raised = evidence.raised if reported else _traceback_that_ended_it(evidence, mask)
    if not raised:
        return ending, lines
    # TensorFlow puts a whole stack into its messages, ahead of what went wrong.
    said = _lines(mask(raised.summary))
    summary = "\n".join(line for line in said if not re.match(r' +File ".*", line \d', line))
    frames = [mask(_format_frame(evidence.directory, *frame)) for frame in raised.frames]
    if evidence.named:
        summary = f"{evidence.name} failed: {summary}"
    if raised.final:
        return summary, frames or lines
    # That it ended the script is a guess, so show what came after it too.
    later = itertools.takewhile(lambda line: line[:50] not in summary, reversed(lines[-3:]))
    return summary, frames + [*later][::-1]


def _how_it_ended(evidence: Evidence) -> str:
    code = exit_code(evidence.status)
    if evidence.out_of_memory:
        return (
            "ran out of memory: the kernel killed it (SIGKILL). Use more memory or smaller batches"
        )
    if evidence.stop_signal and code == 128 + evidence.stop_signal:
        return f"was stopped by {signal_name(evidence.stop_signal)} before it finished"
    if evidence.status < 0:
        return f"was killed by {signal_name(-evidence.status)}"
    # A shell reports its child's death by a signal this way.
    suffix = f" ({signal_name(code - 128)})" if 128 < code < 128 + 32 else ""
    return f"exited with status {code}{suffix}"


def _doubt(evidence: Evidence, telling: str) -> int:
    death = exit_code(evidence.status) - 128
    if not evidence.has_peers or "called MPI_Abort" in telling:
        return outcome.CERTAIN
    if evidence.doubt:
        return evidence.doubt
    if death in (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE):
        return outcome.CERTAIN
    if death == signal.SIGPIPE or re.search(_ECHO, telling):
        return outcome.VICTIM
    if (evidence.raised or evidence.named) and death != evidence.stop_signal:
        return outcome.CERTAIN
    # Libraries also exit or abort without a word when they lose a peer.
    return outcome.CIRCUMSTANCE


def _pick_error_line(lines: list[str]) -> str:
    """pip says what went wrong first, and ends with advice. uv goes on to the causes."""
    text = "\n".join(lines)
    if raised := re.findall(r"(?m)^ +([\w.]+(?:Error|Exception): .*)", text):
        # A build failed, and both quote its traceback.
        return str(raised[-1])
    if report := re.search(r"(?m)^(?: +\u00d7|error:) (.*(?:\n +\S.*){0,5})", text):
        return " ".join(re.sub(r"[\u2500-\u25ff]", "", report[1]).split())
    errors = (line for line in lines if line.lower().startswith("error"))
    # pip lists the versions that it skipped as an error too.
    return next((e for e in errors if "Ignored the following" not in e), lines[-1] if lines else "")


def _traceback_that_ended_it(evidence: Evidence, mask: Callable[[str], str]) -> Raised | None:
    """For Pythons that the watcher cannot reach, and scripts that print one and exit."""
    if not evidence.last_traceback or evidence.status < 0:
        return None
    frames = []
    lines = mask(evidence.last_traceback).splitlines()[1:]
    for index, line in enumerate(lines):
        if frame := re.search(r'File "(.+)", line (\d+)(?:, in (.+))?', line):
            frames.append((frame[1], int(frame[2]), frame[3] or "?"))
        elif line and not line[0].isspace():
            at_the_end = TRACEBACK.decode() in evidence.stderr and not any(lines[index + 1 :])
            # Python exits 1 after an uncaught exception, which a watched one would have reported.
            plausible = evidence.status == 1 and evidence.raised is None
            return Raised(evidence.status, line, frames, False) if at_the_end or plausible else None
    return None


def _format_frame(directory: str, path: str, line: int, function: str) -> str:
    import linecache

    file = os.path.join(directory, path)
    source = linecache.getline(file, line).strip() if os.path.isfile(file) else ""
    short = path.rpartition("-packages/")[2]
    return _cut(f"  {short}:{line} in {function}" + (f": {source}" if source else ""), 2000)


def _lines(text: str) -> list[str]:
    plain = re.sub(r"\x1b\[[0-9;]*[A-Za-z]|\0", "", text)
    # Rulers, such as Open MPI draws, would take a tenth of the room each.
    return [line.rstrip() for line in plain.splitlines() if line.strip(" \t-=*")]


def _last_that_fit(lines: list[str], room: int) -> list[str]:
    kept: list[str] = []
    for line in reversed(lines):
        line = _cut(line, _LINE_LIMIT)
        room -= len(line) + 1
        if room < 0:
            break
        kept.insert(0, line)
    return kept


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."
