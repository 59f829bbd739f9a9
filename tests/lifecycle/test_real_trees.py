"""A few seeded process trees with real processes. `make chaos` runs 200."""

import pytest

import trees

pytestmark = pytest.mark.every_python


@pytest.mark.parametrize("event", trees.EVENTS)
def test_the_first_wrapped_tree_with(event):
    made = map(trees.Tree, range(1000))
    tree = next(tree for tree in made if tree.event == event and len(tree.wrappers) > 1)
    trees.check(tree.seed, trees.check_real)
