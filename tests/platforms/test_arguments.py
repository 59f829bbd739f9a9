"""Each arg_style, read back by the parser that it is meant for."""

import argparse
import json
import re
import shlex
import warnings

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from planning import script_arguments, script_variables
from trainlaunch import LaunchError
from trainlaunch.platforms.sagemaker.arguments import to_arguments

pytestmark = pytest.mark.quick

STYLE, ARGS = "sagemaker_launcher_arg_style", "sagemaker_launcher_args"
HYPHENS, DROP = "sagemaker_launcher_arg_hyphens", "sagemaker_launcher_drop_args"
GIVEN = {"a": "true", "b": "False", "c": "null", "list": '[1, "x y"]', "n": "3.10", "text": '"p q"'}

names = st.from_regex(r"[a-z]{2,5}", fullmatch=True)
text = st.text("ab \\'\"$,:=[]{}é*", max_size=6)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=4,
)


@pytest.mark.parametrize(
    "style, expected",
    [
        ("pairs", """-a True -b False -c '' --list "[1, 'x y']" -n 3.10 --text 'p q'"""),
        ("equals", """-a=True -b=False -c= "--list=[1, 'x y']" -n=3.10 '--text=p q'"""),
        ("flags", "-a --list 1 'x y' -n 3.10 --text 'p q'"),
        ("json", """-a true -b False -c null --list '[1, "x y"]' -n 3.10 --text 'p q'"""),
        ("hydra", """a=true b=false c=null "list=[1,'x y']" n=3.10 "text='p q'" """),
        ("split", "-a True -b False -c --list [1, 'x y]' -n 3.10 --text p q"),
        ("none", ""),
    ],
)
def test_each_style(load, style, expected):
    env = load({**GIVEN, STYLE: style, ARGS: '["fit", "a b", 1.10]'})
    expected = [*shlex.split(expected), "fit", "a b", "1.10"]
    assert script_arguments(env) == expected
    assert json.loads(script_variables(env)["SM_USER_ARGS"]) == expected


@given(
    st.dictionaries(
        names.filter(lambda n: n != "help"), st.booleans() | st.lists(text, min_size=1)
    ),
    st.booleans(),
)
def test_argparse_reads_flags(given, as_python):
    parser = argparse.ArgumentParser()
    for name, value in given.items():
        parser.add_argument(
            f"--{name}", **({"nargs": "+"} if isinstance(value, list) else {"action": "store_true"})
        )
    sent = {name: str(value) for name, value in given.items()} if as_python else given
    assert vars(parser.parse_args(to_arguments(sent, "flags"))) == given


@given(names, values)
def test_json_reads_json(name, value):
    option, word = to_arguments({name: value}, "json")
    assert (option, word if isinstance(value, str) else json.loads(word)) == (f"--{name}", value)


@given(names, values)
def test_hydra_reads_hydra(name, value):
    assume(not (isinstance(value, str) and re.fullmatch(r"\[.*\]|\{.*\}", value)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from hydra.core.override_parser.overrides_parser import OverridesParser

    (override,) = OverridesParser.create().parse_overrides(to_arguments({name: value}, "hydra"))
    assert (override.key_or_group, override.value()) == (name, value)
    assert not override.is_sweep_override()


@given(names, st.lists(text))
def test_split_gives_a_shells_words_and_expands_nothing(name, words):
    assert to_arguments({name: shlex.join(words)}, "split") == [f"--{name}", *words]


@pytest.mark.parametrize(
    "given, message",
    [
        ({"key": '"a\\u0000"'}, "hyperparameter key cannot be an argument: it holds a NUL"),
        ({"key": '"\\ud800"'}, "hyperparameter key cannot be an argument"),
        ({"key": "x" * 140_000}, "hyperparameter key cannot .* longer than 128 KiB"),
        ({f"k{n}": "x" * (100_000 + n) for n in range(99)}, "The largest is k98"),
        ({"key": "it's", STYLE: "split"}, "hyperparameter key cannot be split"),
        ({"a_b": "1", "a-b": "2", HYPHENS: "true"}, "a_b and a-b are the same argument"),
        ({DROP: "True"}, "drop_args is 'True'. Set it to names"),
        ({DROP: '{"model_dir": true}'}, "Set it to names"),
        ({STYLE: "flag"}, "Did you mean flags"),
        ({ARGS: "--a b"}, "Set it to a JSON list"),
    ],
)
def test_what_cannot_be_passed_is_named(load, given, message):
    with pytest.raises(LaunchError, match=message):
        script_arguments(load(given))


def test_pythons_spellings_are_understood():
    sent = {"ids": "['x', 1]", "map": "{'k': True}", "none": "None", "text": "[x]"}
    assert to_arguments(sent, "hydra") == ["ids=['x',1]", "map={k:true}", "none=null", "text='[x]'"]
    assert to_arguments(sent, "flags") == ["--ids", "x", "1", "--map", "k=True", "--text", "[x]"]


@given(
    st.from_regex(r"[a-g]{1,3}", fullmatch=True),
    st.from_regex(r"-?[a1e =.][a1e =.-]*", fullmatch=True),
)
def test_argparse_reads_equals_whatever_the_value_begins_with(name, value):
    parser = argparse.ArgumentParser()
    parser.add_argument(f"--{name}" if len(name) > 1 else f"-{name}")
    assert vars(parser.parse_args(to_arguments({name: value}, "equals"))) == {name: value}


def test_an_object_in_the_default_style():
    sent = {"optimizer": {"name": "adam", "betas": [0.9, 0.99], "decay": {"rate": 1}}}
    assert to_arguments(sent) == ["--optimizer", "betas=[0.9, 0.99],decay={'rate': 1},name=adam"]


@pytest.mark.parametrize(
    "style, expected",
    [
        ("pairs", "--_own-key 1 --batch-size a_b"),
        ("equals", "--_own-key=1 --batch-size=a_b"),
        ("flags", "--_own-key 1 --batch-size a_b"),
    ],
)
def test_hyphens_change_only_the_arguments_names(load, style, expected):
    given = {"batch_size": "a_b", "_own_key": "1", "model_dir": "x", DROP: "model_dir"}
    env = load({**given, STYLE: style, HYPHENS: "True", ARGS: '["--as_typed"]'})
    assert script_arguments(env) == [*expected.split(), "--as_typed"]
    assert script_variables(env)["SM_HP_BATCH_SIZE"] == "a_b"


@pytest.mark.parametrize(
    "typed",
    [
        "model_dir,big",
        " model_dir, big absent\r\n",
        '"model_dir,big"',
        '["model_dir", "big"]',
        "['model_dir', 'big']",
        json.dumps('["model_dir", "big"]'),
    ],
)
def test_dropped_hyperparameters_stay_in_the_variables(load, typed):
    env = load({"model_dir": "s3://b/m", "big": "x" * 140_000, "model": "m", DROP: typed})
    variables = script_variables(env)
    assert script_arguments(env) == json.loads(variables["SM_USER_ARGS"]) == ["--model", "m"]
    assert (
        json.loads(variables["SM_HPS"])["model_dir"] == variables["SM_HP_MODEL_DIR"] == "s3://b/m"
    )
