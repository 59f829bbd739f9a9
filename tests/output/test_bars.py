import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainlaunch.system.bars import Bars

pytestmark = pytest.mark.quick


def bar(percent, name="train"):
    return f"{name}: {percent:3}%|## | {percent}/100 [00:01<00:02, 5it/s]"


def thinned(*writes, interval=10):
    """One write a second."""
    bars, chunks = Bars(interval), [write.encode() for write in writes]
    lines = [bars.feed(chunk, True, now) for now, chunk in enumerate(chunks)]
    return b"".join([*lines, bars.feed(b"", False, len(chunks))]).decode().split("\n")[:-1]


def test_one_state_in_each_interval_and_the_last():
    assert thinned(*(f"\r{bar(n)}" for n in range(26)), "\n") == list(map(bar, (0, 10, 20, 25)))


@pytest.mark.parametrize(
    "writes, lines",
    [
        # Erased, as with leave=False, and then replaced by the next epoch's.
        (
            [f"\r{bar(n)}" for n in (0, 50, 100)] + ["\r    \r", f"\r{bar(0)}"],
            [bar(0), bar(100), bar(0)],
        ),
        ([f"\r{bar(1)}", f"\r{bar(2)}", "INFO [x] saved\n"], [bar(1), "INFO [x] saved", bar(2)]),
        ([f"\r{bar(1)}", f"\r{bar(2)}\r    \rnote\n\r{bar(2)}"], [bar(1), "note", bar(2)]),
        (
            [f"\r{bar(1)}", *(f"\n\r{bar(n, 'eval')}\x1b[A" for n in range(5))],
            [bar(1), bar(0, "eval"), bar(4, "eval")],
        ),
        (["\r1/3 [=>.]", "\b\b\r2/3 [==>]", "\b\b\r3/3 [===]\n"], ["1/3 [=>.]", "3/3 [===]"]),
        (["1 done\r", "2 done\r", "3 done\r", "bye\n"], ["1 done", "bye", "3 done"]),
        (
            [f"[rank {r}] {bar(n)}\r" for n in (1, 2, 3) for r in (0, 1)],
            [f"[rank {r}] {bar(n)}" for n in (1, 3) for r in (0, 1)],
        ),
    ],
    ids=["erased", "logging", "tqdm.write", "nested", "keras", "by hand", "two ranks"],
)
def test_real_shapes(writes, lines):
    assert thinned(*writes) == lines


def test_an_inner_bar_that_begins_anew_in_every_step_of_the_outer():
    inner = "".join(f"\n\r{bar(n, 'eval')}\x1b[A" for n in (0, 100)) + "\n\r    \x1b[A"
    lines = thinned(*(f"\r{bar(n)}{inner}" for n in range(100)), f"\r{bar(100)}\n", interval=1000)
    assert lines == [bar(0), bar(100, "eval"), bar(100)]


@given(st.lists(st.text("ab1% []", max_size=8)), st.integers(1, 9))
def test_other_lines_stay_whole_however_they_are_cut(lines, size):
    text = "".join(f"{line}\n" for line in lines)
    assert thinned(*(text[n : n + size] for n in range(0, len(text), size))) == lines


def test_windows_line_ends_are_no_redraws():
    assert thinned("one\r\ntwo\r\n", "three\r\r\n") == ["one", "two", "three"]
