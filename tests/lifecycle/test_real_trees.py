"""A few seeded process trees with real processes. `make chaos` runs 200."""

import pytest

import trees

pytestmark = pytest.mark.every_python


@pytest.mark.parametrize("event", trees.EVENTS)
def test_the_first_wrapped_tree_with(event):
    made = map(trees.Tree, range(1000))
    tree = next(tree for tree in made if tree.event == event and len(tree.wrappers) > 1)
    trees.check(tree.seed, trees.check_real)


@pytest.mark.parametrize("ranks", [0, 2])
@pytest.mark.parametrize("event", ["raise", "segfault"])
@pytest.mark.parametrize(
    "wrapper",
    ["{}\nstatus=$?\npython -S probe.py\nexit $status", "{} || {{ python -S probe.py; exit 1; }}"],
)
def test_a_traceback_that_is_only_printed_does_not_displace_the_crash(wrapper, event, ranks):
    made = map(trees.Tree, range(1000))
    tree = next(tree for tree in made if (tree.event, tree.ranks) == (event, ranks))
    # With -S it has no watcher, like a helper that is killed before it can report.
    tree.files = {"w.sh": wrapper.format(f"python {tree.innermost}"), **trees.FILES}
    trees.check_real(tree)
