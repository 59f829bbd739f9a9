"""The rules that say why a job is slow, on profiles that are written down here."""

import pickle

import pytest

from trainlaunch.cluster.messages import Profile
from trainlaunch.cluster.timekeeper import Timekeeper
from trainlaunch.diagnosis.spots import spots_of
from trainlaunch.diagnosis.steps import step_in
from trainlaunch.inject.control import StacksSampled
from trainlaunch.model.course import Course
from trainlaunch.model.profile import Doing, RankProfile, Spot, StepCount

pytestmark = pytest.mark.quick

DOINGS = {
    "backward": Doing.MEETING,
    "item": Doing.SYNCING,
    "recv": Doing.PASSING,
    "batches": Doing.LOADING,
    "save": Doing.SAVING,
    "evaluate": Doing.EVALUATING,
    "imports": Doing.STARTING,
}
USUAL = {"forward": 30, "decode": 3, "backward": 67}
SLOW = {"forward": 30, "decode": 60, "backward": 10}


def spots(percents):
    """A name such as "forward from sample" has come by another route."""
    made = []
    for name, percent in percents.items():
        name, _, route = name.partition(" from ")
        spot = Spot(DOINGS.get(name, Doing.WORKING), name, "t.py", len(name), percent / 20)
        made.append(spot.replace(visits=2, route=len(route)))
    return tuple(made)


def findings(ranks, *, per_host=1, windows=14, workers=None, memory=None, pace=None):
    """`ranks` has each rank's percentages, or is a function of the window that gives them."""
    keeper, said, step = Timekeeper(), [], 0
    for window in range(windows):
        now = ranks(window) if callable(ranks) else ranks
        step += round(5 / pace(window)) if pace else 0
        for first in range(0, len(now), per_host):
            own = tuple(
                RankProfile(rank, 5, spots(now[rank]), spots(workers or {}))
                for rank in range(first, first + per_host)
            )
            if memory and not first:
                own = (own[0].replace(memory=int(memory(window))), *own[1:])
            steps = (StepCount("step", step, 5.0 * window),) if pace and not first else ()
            said += keeper.hear(f"algo-{first // per_host + 1}", Profile(own, 10**9, steps))
    return [one.sentence for one in said]


def test_a_slow_rank_is_named_once_within_five_windows():
    sentence = (
        "rank 2 on algo-3 holds the others up: it spends 60% of its time in decode (t.py:6), "
        "where they spend 3%"
    )
    for windows in (5, 100):
        assert findings([USUAL, USUAL, SLOW, USUAL], windows=windows) == [sentence]


@pytest.mark.parametrize(
    "ranks, options, beginning",
    [
        ([SLOW, USUAL], {}, "rank 0 on algo-1 holds the others up"),
        ([USUAL, USUAL, SLOW, SLOW], {"per_host": 2}, "algo-2 holds the others up: rank 2 spends"),
        ([USUAL, SLOW, USUAL, SLOW, USUAL], {}, "ranks 1, 3 hold the others up"),
        (
            [{"forward": 30, "item": 65, "backward": 5}, {**SLOW, "item": 1}],
            {},
            "rank 1 on algo-2 holds the others up",
        ),
        (
            [{"batches": 70, "backward": 30}] * 2,
            {"workers": {"decode": 90, "collate": 10}},
            "the ranks wait for data 70% of their time. The loader's workers spend 90% of their "
            "working time in decode (t.py:6)",
        ),
        (
            [USUAL, {"forward": 25, "batches": 70, "backward": 5}],
            {"workers": {"decode": 90}},
            "rank 1 on algo-2 holds the others up: it waits for its data loader 70% of its time",
        ),
        (
            [{"forward": 30, "save": 60, "backward": 10}, USUAL],
            {},
            "training stands still for saving: rank 0 on algo-1 spends 60% of its time on it",
        ),
        ([{"evaluate": 50, "backward": 50}] * 2, {}, "training stands still for evaluating"),
        (
            [USUAL] * 2,
            {"memory": lambda window: 1e9 + 2e7 * window},
            "the memory of rank 0 on algo-1 grows steadily, by 240 MB a minute. If it goes on so, "
            "the host has none left in 4 min 10 s",
        ),
        (
            [{"forward": 40, "evaluate": 60}],
            {"pace": lambda window: 0.1},
            "training stands still for evaluating",
        ),
        (
            lambda window: [USUAL if window < 8 else SLOW] * 2,
            {"pace": lambda window: 0.1 if window < 8 else 0.5},
            "the job has become slower: a step takes 0.5 s, and took 0.1 s at first. Now rank 0",
        ),
    ],
)
def test_faults(ranks, options, beginning):
    (sentence,) = findings(ranks, **options)
    assert sentence.startswith(beginning)


@pytest.mark.parametrize(
    "ranks, options",
    [
        pytest.param([SLOW] * 3, {}, id="a tie"),
        pytest.param([SLOW, SLOW, SLOW, USUAL], {}, id="one is quicker"),
        pytest.param([USUAL, {"forward": 45, "decode": 3, "backward": 52}], {}, id="a small gap"),
        pytest.param([{"forward": 30, "log": 60, "backward": 10}, USUAL], {}, id="rank 0 logs"),
        pytest.param([{"forward": 30, "save": 30, "backward": 40}, USUAL], {}, id="rank 0 saves"),
        pytest.param([{"forward from sample": 90, "backward": 10}, USUAL], {}, id="rank 0 samples"),
        pytest.param([{"forward": 30, "evaluate": 70}], {"pace": lambda n: 2.5}, id="an evolution"),
        pytest.param([{"forward": 30, "recv": 60, "backward": 10}, SLOW], {}, id="a pipeline"),
        pytest.param([USUAL, {"generate": 80, "backward": 20}], {}, id="other work"),
        pytest.param([USUAL, {"imports": 60, "backward": 40}, {"imports": 100}], {}, id="a start"),
        pytest.param([{"batches": 100}] * 2, {}, id="a pass over the data"),
        pytest.param(lambda n: [USUAL, SLOW if n == 6 else USUAL], {}, id="one hiccup"),
        pytest.param(lambda n: [USUAL, SLOW][:: (-1) ** n], {}, id="by turns"),
        pytest.param([USUAL] * 2, {"memory": lambda n: 1e9 * (1 - 0.8**n)}, id="a cache"),
        pytest.param([USUAL] * 2, {"memory": lambda n: 1e9 * (n > 5)}, id="one allocation"),
        pytest.param([USUAL] * 2, {"memory": lambda n: 1e4 * n}, id="growth that does no harm"),
        pytest.param([USUAL] * 2, {"pace": lambda n: 5 if n == 9 else 0.1}, id="one pause"),
    ],
)
def test_healthy_jobs(ranks, options):
    assert findings(ranks, **options) == []


def test_the_leaders_memory_does_not_grow_with_the_jobs_length():
    keeper, sizes = Timekeeper(), []
    for window in range(4000):
        profile = RankProfile(0, 5, spots({**USUAL, f"once_{window}": 1}))
        keeper.hear("algo-1", Profile((profile,), 10**9, (StepCount("step", window, window),)))
        sizes += [len(pickle.dumps(keeper))] if window % 2000 == 1999 else []
    assert sizes[1] < 1.1 * sizes[0]


LIBRARY = "/lib/python3.11/site-packages/"


@pytest.mark.parametrize(
    "below, line, doing",
    [
        ([], "x = decode(y)", Doing.WORKING),
        ([], "world.Allreduce(a, b)", Doing.MEETING),
        ([], "world.recv(source=0)", Doing.PASSING),
        ([], "total += loss.item()", Doing.SYNCING),
        (["torch/_tensor.py backward"], "", Doing.MEETING),
        (["torch/utils/data/dataloader.py __next__"], "", Doing.LOADING),
        (["own/data.py get_batch"], "", Doing.LOADING),
        (["own/data.py get_batch"], "x.to(device)", Doing.SYNCING),
        (["torch/serialization.py save"], "", Doing.SAVING),
        (["transformers/trainer.py evaluate", "torch/c10d.py all_gather"], "", Doing.EVALUATING),
        (["optuna/study.py evaluate", "torch/_tensor.py backward"], "", Doing.MEETING),
        (["deepspeed/runtime/pipe/engine.py run", "torch/c10d.py broadcast"], "", Doing.PASSING),
        (["transformers/modeling_utils.py from_pretrained"], "", Doing.STARTING),
    ],
)
def test_what_a_stack_is_doing(below, line, doing):
    frames = [("7", "main", "/code/t.py")]
    frames += [("1", one.split()[1], LIBRARY + one.split()[0]) for one in below]
    text = "\0".join(part for frame in reversed(frames) for part in frame)
    (spot,) = spots_of(StacksSampled([text], "0 100 0 150", None), lambda *_: line)
    assert (spot.doing, spot.function, spot.line, spot.seconds) == (doing, "main", 7, 0.25)


@pytest.mark.parametrize(
    "line, number",
    [
        ("epoch 3 step 40 loss=0.1", 40),
        ("{'global_step': 12, 'loss': 1}", 12),
        ("Iter [250/9000]", 250),
        (" 8%|#  | 40/500 [00:10<02:00,  4.0it/s]", 40),
        ("Loading checkpoint shards:  50%|#| 1/2 [00:01<00:01]", None),
        ("Map: 10%|#| 100/1000 [00:01<00:09, 99 examples/s]", None),
        ("Epoch 1: 8%|#| 40/500 [00:10<02:00, 4.0it/s, mAP=0.41, 9 tokens/s]", 40),
        ("batch_size=32, steps=100", None),
    ],
)
def test_steps_in_the_output(line, number):
    assert getattr(step_in(line, 0), "number", None) == number


def test_the_counts_of_a_set_up_neither_begin_the_training_nor_hide_it():
    course = Course()
    for number in range(1, 13):
        course.note_step(StepCount(f"of {number}", 1, number))
    assert course.training_began is None
    for number in range(1, 13):
        course.note_step(StepCount("step", number, 100 + number))
    assert (course.training_began, course.steps[-1].number) == (101, 12)
