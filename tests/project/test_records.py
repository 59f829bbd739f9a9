import copy
import pickle

import pytest

from trainlaunch import Command, EntryPoint, Facts, Failure, Outcome, Plan

pytestmark = pytest.mark.quick


def test_records_compare_copy_and_pickle():
    failure = Failure("host", summary="why")
    assert failure.replace(rank=1) == Failure("host", "why", "", 1) != failure
    assert {pickle.loads(pickle.dumps(failure))} == {failure}
    assert Plan([Command("a", ["b"])]).tasks[0].argv == ("b",)


@pytest.mark.parametrize(
    "args, named",
    [
        (["a"], {}),
        (["a", ["b"]], {"name": "again"}),
        (["a", ["b"]], {"typo": 1}),
        (["a", "b c"], {}),
    ],
)
def test_wrong_arguments(args, named):
    with pytest.raises(TypeError):
        Command(*args, **named)


def test_repr_shows_no_secret(load):
    env = load({"hf_token": "hush"}, {"SAGEMAKER_LAUNCHER_SECRET": "hush"})
    assert "algo-1" in repr(env)
    assert "hush" not in repr(env) + repr(Command("a", ["b"], {"TOKEN": "hush"}))


def test_every_public_record_survives_pickling_and_deep_copying(load):
    groups = [{"instance_group_name": "all", "hosts": ["algo-2", "algo-1"]}]
    env = load({"lr": "0.10"}, {"TRAINLAUNCH_LOOPBACK": "100:/shared"}, instance_groups=groups)
    entry = EntryPoint("t.py", "script", "/code", ["python"], env={"A": "b"})
    for record in (env, entry, Plan([entry.command()]), Facts(), Outcome(Failure("a", "b"))):
        assert pickle.loads(pickle.dumps(record)) == copy.deepcopy(record) == record
    assert copy.deepcopy(env).port_on("algo-2", 7777) == 7887
