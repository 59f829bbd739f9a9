"""Masking, hints and the wording of failures."""

import pytest

from trainlaunch.diagnosis.hints import Situation
from trainlaunch.diagnosis.masking import Masker, looks_secret
from trainlaunch.diagnosis.reasons import Evidence, explain
from trainlaunch.diagnosis.tracebacks import Raised, chain_of
from trainlaunch.model.outcome import CERTAIN, Failure
from trainlaunch.system.memory import oom_kills


def reported(status, text, frames=(("t.py", 1, "f"),)):
    return [Raised(status, chain_of([(text, frames)]))]


@pytest.mark.parametrize(
    "name",
    [
        "hf_token",
        "db_password",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "apiKey",
        "WANDB_API_KEY",
        "PGPASSWORD",
        "hf_token_write",
        "hftoken",
        "github_pat",
        "authorization",
        "token",
    ],
)
def test_secret_names(name):
    assert looks_secret(name)


@pytest.mark.parametrize(
    "name",
    [
        "max_tokens",
        "tokenizer",
        "pad_token",
        "token_dropout",
        "hf_tokenizer",
        "label_key",
        "secret_file",
        "PWD",
        "keyword",
    ],
)
def test_harmless_names(name):
    assert not looks_secret(name)


@pytest.mark.parametrize(
    "text, expected",
    [
        ("it said s3cr3t twice: s3cr3t", "it said ****** twice: ******"),
        ("postgres://me:p@ss@db/x", "postgres://******@db/x"),
        ("url=https://h/x?a=1&token=abc&b=2", "url=https://h/x?a=1&token=******&b=2"),
        ("--password x --max_tokens 5", "--password ****** --max_tokens 5"),
        ("{'api_key': 'abc', 'n': 'abc'}", "{'api_key': '******', 'n': 'abc'}"),
        ('{"a":{"password":"x"}}', '{"a":{"password":"******"}}'),
        ("postgres://u:pa/ss@h and https://h:80/a@b", "postgres://******@h and https://h:80/a@b"),
        ("InvalidToken: 'abc' is expired", "InvalidToken: 'abc' is expired"),
        ("use_auth_token is True", "use_auth_token is True"),
    ],
)
def test_masking(text, expected):
    assert (
        Masker({"nested": {"db": [{"password": "s3cr3t"}]}, "use_auth_token": "True"})(text)
        == expected
    )


def test_masking_copes_with_hostile_lengths():
    for text in ("a=" * 20000, "a" * 40000, "://" * 10000, "--" * 20000):
        assert Masker({})(text) == text


def test_a_secret_is_masked_before_the_reason_is_cut():
    secret = "hush" * 50
    evidence = Evidence("t.py", 1, raised=reported(1, "x" * 450 + secret, []))
    assert "hush" not in explain("host", evidence, Masker({"token": secret})).reason


@pytest.mark.parametrize(
    "summary, gpus, hint",
    [
        (
            "OSError: libcuda.so.1: cannot open shared object file",
            0,
            "Hint: This CUDA build found no GPU",
        ),
        ("OSError: libcuda.so.1: cannot open shared object file", 1, "  t.py"),
        ("OSError: [Errno 98] Address already in use", 0, "Hint: A port is taken"),
        ("KeyError: 'x'", 0, "  t.py"),
    ],
)
def test_a_hint_follows_the_cause(summary, gpus, hint):
    old_warning = "Could not load dynamic library 'libcudart.so.11.0'"
    evidence = Evidence("t.py", 1, raised=reported(1, summary), stderr=old_warning)
    first, second, *_ = explain("host", evidence, str, Situation(gpus)).reason.splitlines()
    assert (first, second[: len(hint)]) == (f"host: {summary}", hint)


def test_a_stack_inside_the_message_does_not_crowd_the_message_out():
    stack = '    File "/code/train.py", line 1, in step\n' * 50
    raised = reported(1, f"InvalidArgumentError: Graph execution error:\n\n{stack}Bad shape", [])
    reason = explain("host", Evidence("t.py", 1, raised=raised), str).reason
    assert reason == "host: InvalidArgumentError: Graph execution error:\nBad shape"


def test_echoes_rank_below_causes():
    def doubt(status, summary=None):
        raised = reported(status, summary) if summary else []
        return explain("host", Evidence("t.py", status, raised=raised, has_peers=True), str).doubt

    assert doubt(1, "ValueError: bad") == doubt(-11) == CERTAIN
    assert doubt(-11) < doubt(14) < doubt(1, "RuntimeError: Connection closed by peer")


@pytest.mark.parametrize("code, expected", [(0, 1), (256, 1), (-1, 255), (3, 3)])
def test_no_failure_exits_0(code, expected):
    assert Failure("host", "x", exit_code=code).exit_code == expected


def test_the_unified_cgroups_counter(tmp_path):
    (tmp_path / "membership").write_text("0::/\n")
    (tmp_path / "memory.events").write_text("oom 9\noom_kill 2\noom_group_kill 0\n")
    assert oom_kills(str(tmp_path), str(tmp_path / "membership")) == 2


@pytest.mark.parametrize(
    "seconds, summary", [(0.5, "OSError: no cache"), (60, "t.py exited with status 1")]
)
def test_a_printed_traceback_is_no_cause_once_the_script_has_gone_on(seconds, summary):
    printed = 'Traceback (most recent call last):\n  File "t.py", line 1, in f\nOSError: no cache\n'
    said = {"stderr": printed, "last_traceback": printed, "stdout": "accuracy too low\n"}
    failure = explain("a", Evidence("t.py", 1, seconds_since_traceback=seconds, **said), str)
    assert (failure.summary, failure.details.endswith("too low")) == (summary, seconds == 60)


@pytest.mark.parametrize("program, is_cause", [("-c", False), ("train.py", True)])
def test_an_old_probe_for_a_module_is_no_cause_of_a_shells_failure(program, is_cause):
    raised = [reported(1, "ImportError: flash")[0].replace(is_root=False, program=program)]
    failure = explain("a", Evidence("run.sh", 1, raised=raised, now=60, stderr="cp: no"), str)
    assert failure.summary == ("ImportError: flash" if is_cause else "run.sh exited with status 1")
    assert "Hint" not in failure.details or is_cause


def test_a_bare_status_after_a_stop_names_the_stop():
    failure = explain("a", Evidence("run.sh", 1, stop_signal=15), str, Situation())
    assert failure.summary == "run.sh exited with status 1 after the job was stopped by SIGTERM"
