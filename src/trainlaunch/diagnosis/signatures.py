"""The words of libraries that mean something for the choice of a cause, in one table.

A signature is tried on an exception's text, or on a process's last lines. It is never tried on the
user's source lines or on anything that trainlaunch has worded.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Sequence

from trainlaunch.model.facts import Frame
from trainlaunch.model.outcome import Doubt, Sign

_CONNECTION = (
    r"connection (closed|reset|refused|aborted|was (likely )?closed)|ConnectionResetError"
    r"|broken ?pipe|socket closed|reset by peer|UnavailableError"
)
_TIMEOUT = (
    r"timed out|timeout ?(error|exception)|\btimeout\b(?!=)|deadline.?exceeded"
    r"|failed to pass monitoredBarrier"
)
_COLLECTIVE = (
    r"\bgloo\b|\bnccl|WorkNCCL|\bc10d\b|\bDist[A-Za-z]{1,20}Error|\bMPI_|\bhorovod\b"
    r"|\bcollective(?!\.py)|monitoredBarrier|/torch/distributed/|/mpi4py/"
)
_CLIENT = (
    r"\b(aiohttp|botocore|httpx|requests|s3transfer|urllib3?)[./]|/(ftplib|http/client|ssl)\.py"
)


@dataclass(frozen=True)
class Signature:
    """One kind of message. ``needs`` and ``unless`` are also tried on the libraries' frames."""

    sign: Sign
    #: NONE for a root, and more for what may be the echo of another rank's failure.
    doubt: Doubt
    pattern: str
    needs: str = ""
    #: What it must not be taken to mean.
    unless: str = ""


SIGNATURES = (
    Signature(
        Sign.LOST_PEER,
        Doubt.ECHO,
        r"closed by peer|remote process exited|ncclRemoteError|NCCL communicator was aborted"
        r"|HorovodInternalError|Horovod has been shut down|Horovod detected that one or more"
        r"|DistNetworkError|Collective ops is aborted|MPI_ERR_(PROC|OTHER|INTERN)|Other MPI error"
        r"|Fatal error in (internal_|P?MPI_)|Failed to recv, got 0|tasks? (is|are) unhealthy"
        r"|coordination service|NodeDiedError|LocalRayletDiedError|ActorUnavailableError"
        r"|because its node has died",
        unless=rf"{_CLIENT}|address already in use|EADDRINUSE|timed out",
    ),
    Signature(Sign.LOST_PEER, Doubt.ECHO, _CONNECTION, needs=_COLLECTIVE, unless=_CLIENT),
    Signature(Sign.LOST_CONNECTION, Doubt.POSSIBLE_ECHO, _CONNECTION, unless=_CLIENT),
    Signature(
        Sign.COLLECTIVE_TIMEOUT, Doubt.POSSIBLE_ECHO, _TIMEOUT, needs=_COLLECTIVE, unless=_CLIENT
    ),
    Signature(Sign.TIMEOUT, Doubt.NONE, _TIMEOUT),
    Signature(Sign.MPI_ABORT, Doubt.NONE, r"called MPI_Abort"),
    Signature(
        Sign.KILLED_WORKER,
        Doubt.NONE,
        r"is killed by signal: Killed|\) exited unexpectedly|BrokenProcessPool"
        r"|TerminatedWorkerError|WorkerCrashedError",
    ),
    Signature(
        Sign.NO_ROOM,
        Doubt.NONE,
        r"no space left|ENOSPC|disk quota|bus error|shared memory|\bshm\b",
    ),
    Signature(
        Sign.HARDWARE,
        Doubt.NONE,
        r"uncorrectable (ECC|NVLink)|ECCUncorrectable|(un)?contained (ECC )?error|\bXid\b"
        r"|fallen off the bus|GPU is lost|GPU requires reset|hardware error|double.bit ECC",
        needs=r"cuda|gpu|nccl|nvrm",
    ),
)


def signs_of(text: str, frames: Sequence[Frame] = ()) -> tuple[Sign, ...]:
    # Only the libraries that were called from the user's innermost frame have raised it.
    last_own = max((n for n, frame in enumerate(frames) if frame.is_users), default=-1)
    context = "\n".join([text, *(frame.path for frame in frames[last_own + 1 :])])
    found = (
        signature.sign
        for signature in SIGNATURES
        if re.search(signature.pattern, text, re.IGNORECASE)
        and re.search(signature.needs, context, re.IGNORECASE)
        and not (signature.unless and re.search(signature.unless, context, re.IGNORECASE))
    )
    return tuple(dict.fromkeys(found))


def doubt_of(signs: Sequence[Sign]) -> Doubt:
    return max((s.doubt for s in SIGNATURES if s.sign in signs), default=Doubt.NONE)
