"""Tells the crash of a task's main work from the crashes that a healthy script lives with. Pure.

A crash is that of the main work if nothing has dealt with it, and nothing else that the task did
outweighs it. Where the evidence is unclear, it is not.
"""

from __future__ import annotations

import re
from typing import Sequence

from trainlaunch.model.facts import Exit, Handling, Role

#: Runs that are shorter than this tell nothing by their length.
BRIEF_SECONDS = 2
#: A step that may be optional, as with ``|| true``, is main work only if it has run this long.
LONG_SECONDS = 60
# A launcher takes a few seconds to end its other ranks.
_LAUNCHER_SECONDS = 8
_WORK = (Role.RANK, Role.PROGRAM, Role.LAUNCHER, Role.WRAPPER)
# Someone else has ended it, as `timeout -s INT` and `| head` do.
_INTERRUPTED = r"KeyboardInterrupt|BrokenPipeError"
# XGBoost and others save their models as JSON.
_NO_MODEL = (
    r"^log|\.(cfg|csv|jsonl|log|md|out|py|sh|toml|txt|ya?ml)$"
    r"|(args|conf|env|history|info|label|meta|metric|param|result|setting|stat|token|vocab).*\.json$"
)


def looks_like_a_model(name: str) -> bool:
    """Whether a file of that name may be a model.

    False for the configuration, logs and code that scripts put beside a model.
    """
    return bool(re.match(r"(model|weights)\.", name)) or not re.search(_NO_MODEL, name.lower())


def with_verdicts(
    exits: Sequence[Exit],
    began: float,
    ended: float,
    saved_at: Sequence[float] = (),
    *,
    model_is_here: bool = False,
) -> list[Exit]:
    """The failures among a task's exits, marked with ``is_overcome`` and ``is_main_work``.

    ``saved_at`` has the times of the model's files on this host. With ``model_is_here``, no other
    host can have saved any.
    """
    successes = [one for one in exits if not one.has_failed and one.role in _WORK]
    failures = [
        one.replace(is_overcome=one.is_overcome or _is_overcome(one, successes))
        for one in exits
        if one.has_failed
    ]
    lacks_model = model_is_here and not saved_at
    saved_here = [time for time in saved_at if time > began - BRIEF_SECONDS]

    def is_main_work(failure: Exit) -> bool:
        if not _counts(failure) or any(_has_saved(one, failure, saved_at) for one in successes):
            return False
        dominates = _dominates(failure, successes, ended - began)
        # Whatever has saved these, it may be a trainer that we cannot see, or `cp` after one.
        if any(time <= failure.began for time in saved_here):
            return dominates and _is_trainer(failure)
        if successes and not _is_trainer(failure) and any(t > failure.time for t in saved_here):
            return False
        return dominates or _is_last(failure, exits, ended, lacks_model)

    candidates = filter(is_main_work, failures)
    main = max(candidates, key=lambda one: (_length(one), -len(one.ancestors)), default=None)
    return [
        one.replace(is_main_work=True)
        if one is main
        else one.replace(is_overcome=one.is_overcome or _has_gone_on(one, successes))
        for one in failures
    ]


def _is_overcome(failure: Exit, successes: Sequence[Exit]) -> bool:
    """Whether a retry has worked, or a parent that knew of the failure has succeeded."""
    blind = (Handling.IGNORED, Handling.UNKNOWN)
    knowing = {pid for pid, how in zip(failure.ancestors, failure.handlings) if how not in blind}
    return any(
        success.pid in knowing or (_is_same_work(success, failure) and _follows(success, failure))
        for success in successes
    )


def _has_gone_on(failure: Exit, successes: Sequence[Exit]) -> bool:
    """What a script does on its way out, such as an EXIT trap, does not count."""
    is_passed_on = set(failure.handlings) == {Handling.PASSED_ON}
    return not is_passed_on and any(_follows(success, failure) for success in successes)


def _is_same_work(one: Exit, other: Exit) -> bool:
    """Whether two processes did the same work.

    A launcher's name is not enough: ``torchrun train.py`` is not ``torchrun test.py``.
    """
    scripts = [
        [word for process in ended.lineage[:1] for word in process.argv if word.endswith(".py")]
        for ended in (one, other)
    ]
    return (one.name, one.rank) == (other.name, other.rank) and scripts[0][:1] == scripts[1][:1]


def _follows(later: Exit, earlier: Exit) -> bool:
    return later.time > earlier.time and later.began > earlier.began and later.pid != earlier.pid


def _counts(failure: Exit) -> bool:
    if failure.is_overcome or failure.role not in _WORK or not failure.handlings:
        return False
    if failure.status is None and not failure.out_of_memory:
        return False
    if any(re.match(_INTERRUPTED, error.text) for error in failure.errors[:1]):
        return False
    return not {Handling.DETACHED, Handling.EXAMINED} & set(failure.handlings)


def _is_trainer(failure: Exit) -> bool:
    return failure.trains or failure.role in (Role.RANK, Role.LAUNCHER)


def _may_be_optional(failure: Exit) -> bool:
    """Whether the script may mean to go on without this process.

    It is excused; or we cannot see where its status was lost, and it may not be a trainer.
    """
    handlings = set(failure.handlings)
    is_unclear = Handling.UNKNOWN in handlings or Handling.IGNORED not in handlings
    return Handling.EXCUSED in handlings or (is_unclear and not _is_trainer(failure))


def _has_saved(success: Exit, failure: Exit, saved_at: Sequence[float]) -> bool:
    """Whether a program that succeeded has saved a model, and not merely waited for the failure."""
    if success.pid in failure.ancestors:
        end = failure.finished or failure.time
        saved_at = [time for time in saved_at if not failure.began < time <= end]
    return any(success.began <= time <= success.time for time in saved_at)


def _dominates(failure: Exit, successes: Sequence[Exit], seconds: float) -> bool:
    """Whether it has taken most of the task's time, and nothing beside it has taken as much."""
    length = failure.time - failure.began
    shortest = LONG_SECONDS if _may_be_optional(failure) else BRIEF_SECONDS
    rivals = [one for one in successes if one.pid not in failure.ancestors]
    if Handling.EXCUSED in failure.handlings and any(_follows(one, failure) for one in rivals):
        # That was the script's fallback.
        return False
    # The other ranks of a collective do not stand in for the one that has crashed.
    longest = max((one.time - one.began for one in rivals), default=0)
    is_rivalled = longest > length / 2 and failure.role is not Role.RANK
    return length >= shortest and length > seconds / 2 and not is_rivalled


def _is_last(failure: Exit, exits: Sequence[Exit], ended: float, lacks_model: bool) -> bool:
    """Whether the task has ended with it, unawares, and had done nothing weightier before."""
    if _may_be_optional(failure) or Handling.UNKNOWN in failure.handlings:
        return False
    patience = _LAUNCHER_SECONDS if failure.role is Role.RANK or failure.was_stuck else 0
    if ended - failure.time > max(_length(failure), patience):
        return False
    for other in exits:
        is_kin = other.pid == failure.pid or failure.pid in other.ancestors
        is_peer = None not in (other.rank, failure.rank) and other.rank != failure.rank
        if is_kin or (is_peer and other.pid not in failure.ancestors) or other.role not in _WORK:
            continue
        if other.pid in failure.ancestors:
            # A stub's own work is what it did before it started this.
            other = other.replace(time=failure.began)
        elif other.time > failure.time or (_is_same_work(other, failure) and not other.has_failed):
            return False
        is_preparation = failure.trains and (lacks_model or not other.trains)
        if not other.has_failed and _length(other) > _length(failure) and not is_preparation:
            return False
    return True


def _length(one: Exit) -> float:
    return max(one.time - one.began, BRIEF_SECONDS)
