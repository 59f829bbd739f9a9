"""Which of the exceptions in a task's tree of processes made the task fail."""

from __future__ import annotations

import os
import re
import signal
from typing import Sequence

from trainlaunch.diagnosis.statuses import in_words
from trainlaunch.diagnosis.tracebacks import Error, Raised, parse_printed
from trainlaunch.model.outcome import VICTIM, Failure

# What communication libraries say when it is a peer that has died.
_ECHO = (
    r"(?i)connection (closed|reset|refused|aborted|was (likely )?closed)|ConnectionResetError"
    r"|broken ?pipe|socket closed|reset by peer|remote process exited|ncclRemoteError"
    r"|NCCL communicator was aborted|HorovodInternalError|Horovod has been shut down"
    r"|DistNetworkError|UnavailableError|Collective ops is aborted|MPI_ERR_(PROC|OTHER|INTERN)"
    r"|Other MPI error|Fatal error in (internal_|P?MPI_)|gloo/transport|Failed to recv, got 0"
    r"|(task|tasks) (is|are) unhealthy|coordination service"
    r"|NodeDiedError|LocalRayletDiedError|ActorUnavailableError|because its node has died"
)
# Without one of these, a lost connection may have been to anything, such as S3.
_COLLECTIVES = r"(?i)gloo|nccl|mpi|horovod|c10d|Dist\w+Error|collective|coordination|closed by peer"
# These say only that another process failed.
_ABOUT_A_CHILD = (
    r"[\w.]*(CalledProcessError|ChildFailedError|ProcessExitedException|ExecuteUserScriptError)\b"
)
# These may say the same in the user's own words, if they come at once.
_VAGUE = r"(AssertionError|Exception|RuntimeError|ValueError)\b|(?![\w.]+(:|$))"
_TIMEOUT = (
    r"(?i)timed out|timeout ?(error|exception)|\btimeout\b(?!=)|deadline.?exceeded"
    r"|failed to pass monitoredBarrier"
)
_HARDWARE_FAULT = (
    r"(?i)uncorrectable (ECC|NVLink)|ECCUncorrectable|(un)?contained (ECC )?error|\bXid\b"
    r"|fallen off the bus|GPU is lost|GPU requires reset|hardware error|double.bit ECC"
)
_MPIRUN_NOTICE = r"noticed that process rank (\d+) with PID \d+ on node (\S+)"
_AT_ONCE_SECONDS = 3
# torchrun gives the other ranks 30 s before it reports a failure.
_LAUNCHER_SECONDS = 40


def is_echo(text: str) -> bool:
    return bool(re.search(_ECHO, text))


def is_about_a_child(text: str) -> bool:
    return bool(re.match(_ABOUT_A_CHILD, text))


def may_be_timeout(failure: Failure) -> bool:
    """Then the rank that failed may only have been waiting for another."""
    # NCCL's watchdog aborts the process.
    is_abort = failure.exit_code == 128 + signal.SIGABRT
    return failure.phase == "run" and (is_abort or bool(re.search(_TIMEOUT, _said(failure))))


def is_collective_timeout(failure: Failure) -> bool:
    return all(re.search(pattern, _said(failure)) for pattern in (_TIMEOUT, _COLLECTIVES))


def is_hardware_fault(failure: Failure) -> bool:
    said = _said(failure)
    return bool(re.search(_HARDWARE_FAULT, said) and re.search(r"(?i)cuda|gpu|nccl|nvrm", said))


def _said(failure: Failure) -> str:
    """Without the frames, which quote the script's own code."""
    lines = [line for line in failure.details.splitlines() if not line.startswith("  ")]
    return "\n".join([failure.summary, *lines])


def likeliest_chain(chain: Sequence[Error], siblings: Sequence[str]) -> Sequence[Error]:
    """The chain, unless it is only an echo of one of the other ranks' printed tracebacks."""
    chains = (chain, *map(parse_printed, siblings))
    return next((c for c in chains if not all(is_echo(error.text) for error in c)), chain)


def find_culprit(raised: Sequence[Raised], exit_code: int, now: float) -> Raised | None:
    """None if no exception explains the status."""
    root = next((r for r in reversed(raised) if r.is_root), None)
    others = [r for r in raised if r.chain and not r.is_root]
    if root and not (root.text == "" or is_about_a_child(root.text) or re.match(_VAGUE, root.text)):
        return root
    end = root.time if root else now
    ranks = [r for r in others if r.rank is not None and end - r.time < _LAUNCHER_SECONDS]
    causes = [r for r in ranks if not (is_echo(r.text) or is_about_a_child(r.text))]
    if causes and exit_code < 128 and not _has_own_words(root, ranks[-1]):
        return causes[0]
    # Follow the wrappers inwards, for as long as each only passes another's failure on.
    culprit = root if root and root.chain else None
    for inner in reversed(others):
        outer = culprit or root
        if outer is None:
            # As in `python -c "import flash_attn" || echo "going on without it"`.
            is_old_probe = inner.program == "-c" and now - inner.time > _AT_ONCE_SECONDS
            leads_here = inner.status == exit_code and not is_old_probe
        elif is_about_a_child(outer.text):
            leads_here = inner.rank is None and _may_have_run(outer.text, inner.program)
        else:
            is_vague = outer is root and re.match(_VAGUE, outer.text)
            leads_here = bool(is_vague) and outer.time - inner.time < _AT_ONCE_SECONDS
            leads_here = leads_here and not _has_own_words(outer, inner)
        if not leads_here:
            break
        culprit = inner
    # A launcher knows better than a victim if a rank was killed.
    if ranks and (culprit is None or (is_about_a_child(culprit.text) and not killed_rank(culprit))):
        return ranks[0] if exit_code < 128 else culprit
    return culprit


def after_early_exit(
    failure: Failure, host: str, name: str, rank: int | None, seconds_ago: float
) -> Failure:
    """Says who had exited 0, if the failure looks like the loss of a peer."""
    if failure.doubt < VICTIM or failure.phase != "run":
        return failure
    if failure.doubt > VICTIM and seconds_ago > _LAUNCHER_SECONDS:
        return failure
    if failure.doubt == VICTIM and not re.search(_COLLECTIVES, failure.summary + failure.details):
        return with_early_exit(failure, host, name, rank)
    summary = f"{name} exited with status 0 while the others still needed it"
    return Failure(host, summary, f"Then {failure.reason}", rank, failure.exit_code)


def with_early_exit(failure: Failure, host: str, name: str, rank: int | None) -> Failure:
    who = host if rank is None else f"rank {rank} on {host}"
    note = f"Before that, {who} had left: {name} exited with status 0"
    return failure.replace(details=f"{note}\n{failure.details}")


def after_vanishing(
    failure: Failure, host: str, name: str, rank: int | None, hosts: Sequence[str]
) -> Failure:
    """Names the first rank to go without a word, if the failure looks like a launcher's report."""
    if failure.rank is None and failure.exit_code > 128:
        summary = f"{name} {in_words(128 - failure.exit_code)}"
        # A rank that dies as its Python starts is never heard of, unlike those killed after it.
        noticed = re.findall(_MPIRUN_NOTICE, failure.details)
        if noticed and int(noticed[-1][0]) != rank:
            rank, node = int(noticed[-1][0]), noticed[-1][1]
            # mpirun calls its own host by its hostname.
            host = node if node in hosts else failure.host
    elif failure.doubt == VICTIM and (failure.host, failure.rank) != (host, rank):
        summary = f"{name} ended without an error of its own, as when it is killed"
    else:
        return failure
    return failure.replace(host=host, rank=rank, summary=summary, details=f"Then {failure.reason}")


def killed_rank(raised: Raised) -> tuple[int | None, int] | None:
    """The rank, if known, and its status, from a launcher's report of a death without a word."""
    if not is_about_a_child(raised.text):
        return None
    report = raised.text.rpartition("Root Cause")[2]
    if found := re.search(r"(?s)rank +: (\d+) .*?exitcode +: (-\d+)", report):
        return int(found[1]), int(found[2])
    # As subprocess and mp.spawn put it.
    if found := re.search(r"(?:died with <Signals\.|terminated with signal )(SIG[A-Z]+)", report):
        return None, -getattr(signal, found[1], signal.SIGKILL)
    return None


def _has_own_words(outer: Raised | None, inner: Raised) -> bool:
    """Whether a script's error is more likely its own than a report of the other's."""
    if outer is None or not outer.text or is_about_a_child(outer.text):
        return False
    reports_a_failure = r"(?i)AssertionError$|fail|exit|status|return ?code|non-?zero|\b(1|256)\b"
    return outer.time - inner.time > _LAUNCHER_SECONDS or not re.search(
        reports_a_failure, outer.text
    )


def _may_have_run(text: str, program: str) -> bool:
    """``CalledProcessError`` quotes its command, which may be no Python at all."""
    if "CalledProcessError" not in text:
        return True
    return bool(re.search(r"python|\.py\b|\b(ba)?sh\b", text)) or os.path.basename(program) in text
