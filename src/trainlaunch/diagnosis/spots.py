"""Reduces the samples of one Python's stack to a few spots, and says what it does in each."""

from __future__ import annotations

import functools
import os
import re
import zlib
from typing import Callable, Mapping, Sequence, Tuple

from trainlaunch.diagnosis.stacks import COLLECTIVE
from trainlaunch.inject.control import StacksSampled
from trainlaunch.model.facts import Frame, is_users
from trainlaunch.model.profile import Doing, Spot

_MOST_SPOTS, _ROUTE_FRAMES = 12, 4
# What an outer frame says holds for all below it. Each is tried on "path function".
_OUTER = {
    Doing.STARTING: r"^<frozen importlib|/torch/_(dynamo/convert_frame|inductor/compile_fx)\.py"
    r"| (from_pretrained|init_process_group|load_checkpoint|load_dataset|skip_first_batches)$",
    Doing.SAVING: r" _?(save[dz]?|(save|write|dump|store)_?"
    r"(model|checkpoint|ckpt|state|pretrained|weights|snapshot)\w*)$",
    Doing.EVALUATING: r"/loops/evaluation_loop\.py | _?(run_|do_)?"
    r"(eval|evaluate|evaluation|validate|validation|test)(_(model|loop|epoch|one_epoch))?$",
    Doing.LOADING: r"/data/dataloader\.py | iterator_get_next$|/lib/python[^ ]*/queues?\.py get$"
    r"| _?((load|next|get|read|fetch)_batch|(data|batch)_?(loader|generator|iterator))$"
    r"|^(?!.*(-packages/|/lib/python)).* __next__$",
}
_MEETING = COLLECTIVE + r"|^_?(gather|scatter|reduce)v?$|^quick_execute$"
_SYNCING = r"^(item|cpu|tolist|asnumpy|block_until_ready|wait_to_read)$"
_PASSING = r"(?i)^i?(send|recv)|_(send|recv)|p2p|^wait(all|any)?$"
_PIPELINE = r"-packages/.*/(pipe|pipelining|pipeline_parallel)/"
# These stand in every stack, and say nothing.
_PLUMBING = r"^[_<]|^(call|inner|wrap\w*|decorate\w*)$"

# What the rank does, and the function, file and line of the user's innermost frame.
_Key = Tuple[Doing, str, str, int]


class _SampledStack:
    """What follows from one stack's text."""

    def __init__(self, text: str) -> None:
        self._frames = _frames(text)
        self._depth = _own_depth(self._frames)
        self.route = _route(self._frames)
        #: The frames below the user's innermost, and their paths and functions.
        self.library = self._frames[self._depth :]
        self.functions = {(frame.path, frame.function) for frame in self.library}
        self._keys: dict[str, _Key] = {}

    def key(self, read_line: Callable[[str, int], str]) -> _Key | None:
        if not (frames := self._frames):
            return None
        # A call into C has no frame, so only the line's text names it.
        line = read_line(frames[-1].path, frames[-1].line)
        if line not in self._keys:
            calls = [*(frame.function for frame in self.library), *re.findall(r"(\w+)\(", line)]
            own, doing = frames[self._depth - 1], _doing(frames, calls)
            self._keys[line] = doing, own.function[:40], os.path.basename(own.path)[:40], own.line
        return self._keys[line]


# A loop comes back to the same stacks.
_stack = functools.lru_cache(maxsize=200)(_SampledStack)


def spots_of(sampled: StacksSampled, read_line: Callable[[str, int], str]) -> list[Spot]:
    """The largest spots first. ``read_line`` takes a path and a line's number."""
    stacks = list(map(_stack, sampled.stacks))
    keys = [stack.key(read_line) for stack in stacks]
    numbers = list(map(int, sampled.order.split()))
    weights: dict[_Key, dict[_SampledStack, int]] = {}
    visits: dict[_Key, int] = {}
    before = None
    for index, milliseconds in zip(numbers[::2], numbers[1::2]):
        if key := keys[index]:
            visits[key] = visits.get(key, 0) + (before not in (None, key[0]))
            before, own = key[0], weights.setdefault(key, {})
            own[stacks[index]] = own.get(stacks[index], 0) + milliseconds
    spots = [
        Spot(*key, sum(own.values()) / 1000, visits[key], _usual_function(own), _usual_route(own))
        for key, own in weights.items()
    ]
    return sorted((spot for spot in spots if spot.seconds), key=lambda spot: -spot.seconds)


def largest(spots: Sequence[Spot]) -> tuple[Spot, ...]:
    """Those that are worth sending. The meetings show that a loop turns, however short they are."""
    return tuple(sorted(spots, key=lambda spot: spot.doing is not Doing.MEETING)[:_MOST_SPOTS])


def _frames(text: str) -> tuple[Frame, ...]:
    """Innermost last. A fork's begin where it was made: those above are its parent's."""
    parts = text.split("\0")
    frames = []
    for frame in map(_frame, parts[::3], parts[1::3], parts[2::3]):
        if frame.function == "_bootstrap" and frame.path.endswith("multiprocessing/process.py"):
            break
        if not frame.path.endswith("/inject/watcher.py"):
            frames.append(frame)
    return tuple(reversed(frames))


@functools.lru_cache(maxsize=2000)
def _frame(line: str, function: str, path: str) -> Frame:
    return Frame(path, int(line), function)


@functools.lru_cache(maxsize=2000)
def _meaning(path: str, function: str) -> tuple[bool, Doing | None]:
    """Whether a function is the user's, and what it says of all that it calls."""
    found = (doing for doing, sign in _OUTER.items() if re.search(sign, f"{path} {function}"))
    # A comprehension or generated code has no name to find it by, and the frame around it has.
    is_own = is_users(path) and path != "<string>" and not function.endswith(("comp>", "genexpr>"))
    return is_own, next(found, None)


def _own_depth(frames: Sequence[Frame]) -> int:
    """How many frames there are down to the user's innermost. With none of those, it is all."""
    depths = range(len(frames), 0, -1)
    own = (n for n in depths if _meaning(frames[n - 1].path, frames[n - 1].function)[0])
    return next(own, len(frames))


def _route(frames: Sequence[Frame]) -> int:
    own = (frame for frame in frames if _meaning(frame.path, frame.function)[0])
    callers = list(own)[:-1][:_ROUTE_FRAMES]
    return zlib.crc32(ascii([(frame.function, frame.line) for frame in callers]).encode())


def _doing(frames: Sequence[Frame], calls: Sequence[str]) -> Doing:
    """``calls`` names the functions below the user's innermost."""
    outer = next(filter(None, (_meaning(f.path, f.function)[1] for f in frames)), None)
    # A copy to a GPU waits until that has done all its earlier work.
    if outer is Doing.LOADING and {"to", "cuda", "device_put"}.intersection(calls):
        return Doing.SYNCING
    # A search for hyperparameters may call its whole training an evaluation.
    if outer and not (outer is Doing.EVALUATING and "backward" in calls):
        return outer
    kinds = set(map(_kind_of_call, calls))
    if kinds & {Doing.MEETING, Doing.SYNCING} and any(map(_is_of_a_pipeline, frames)):
        return Doing.PASSING
    waits = (Doing.PASSING, Doing.MEETING, Doing.SYNCING)
    # A collective ends in a wait of its own.
    if Doing.MEETING in kinds and not any(re.search("(?i)send|recv", name) for name in calls):
        return Doing.MEETING
    return next((doing for doing in waits if doing in kinds), Doing.WORKING)


@functools.lru_cache(maxsize=2000)
def _kind_of_call(name: str) -> Doing:
    signs = {Doing.PASSING: _PASSING, Doing.MEETING: _MEETING, Doing.SYNCING: _SYNCING}
    return next((doing for doing, sign in signs.items() if re.search(sign, name)), Doing.WORKING)


@functools.lru_cache(maxsize=2000)
def _is_of_a_pipeline(frame: Frame) -> bool:
    return bool(re.search(_PIPELINE, frame.path) or re.search("(?i)send|recv|p2p", frame.function))


def _usual_route(weights: Mapping[_SampledStack, int]) -> int:
    routes: dict[int, int] = {}
    for stack, weight in weights.items():
        routes[stack.route] = routes.get(stack.route, 0) + weight
    return max(routes, key=routes.__getitem__)


def _usual_function(weights: Mapping[_SampledStack, int]) -> str:
    """The innermost function with a telling name that more than half of the samples are in."""
    half = sum(weights.values()) / 2
    for frame in reversed(max(weights, key=weights.__getitem__).library):
        function = frame.path, frame.function
        inside = sum(weight for stack, weight in weights.items() if function in stack.functions)
        if inside > half and not re.search(_PLUMBING, frame.function):
            return f"{frame.function[:40]} ({os.path.basename(frame.path)[:40]}:{frame.line})"
    return ""
