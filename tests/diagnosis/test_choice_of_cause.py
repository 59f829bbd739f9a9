"""`choose_cause`, the signatures and the crash of a task's main work, as tables of facts."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import ROOT
from trainlaunch.diagnosis import wording
from trainlaunch.diagnosis.cause import choose_cause
from trainlaunch.diagnosis.main_work import looks_like_a_model, with_verdicts
from trainlaunch.diagnosis.signatures import signs_of
from trainlaunch.diagnosis.wording import explain
from trainlaunch.model.facts import ChildReport, Error, Exit, Frame, Handling, Role, Task
from trainlaunch.model.outcome import Doubt, Failure, Kind, Sign

pytestmark = pytest.mark.quick

PASSED, IGNORED, EXCUSED = Handling.PASSED_ON, Handling.IGNORED, Handling.EXCUSED
ECHO, RESET = "RuntimeError: Connection closed by peer", "ConnectionResetError: reset"
TIMEOUT = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc] Timed out waiting"


def ended(name, pid, status, text="", time=100, host="a", **more):
    errors = (Error(text),) if text else ()
    return Exit(host, name, pid, status, time=time, errors=errors, signs=signs_of(text), **more)


def task(status, text="", name="main", remote=False, **more):
    return ended(name, 1, status, text, task=Task(has_peers=True, has_remote_ranks=remote), **more)


def child(text, how=Handling.EXAMINED, status=1, pid=2, **more):
    return ended("t.py", pid, status, text, ancestors=(1,), handlings=(how,), **more)


def rank(number, status, text="", **more):
    return child(text, PASSED, status, 10 + number, role=Role.RANK, rank=number, **more)


def left(number, host="b"):
    return ended("t.py", 0, 0, host=host, role=Role.RANK, rank=number, time=0)


CAUSES = {
    "the script's own exception, whatever its words": (
        [task(1, "RuntimeError: FAILED with exit status 1"), child("KeyError")],
        "a: RuntimeError: FAILED with exit status 1",
    ),
    "a child that the exception is about goes first, and both show": (
        [task(1, "RuntimeError: failed", children=(ChildReport(pid=2),)), child("KeyError")],
        "a: KeyError\nThen a: RuntimeError: failed",
    ),
    "a child that nobody has heard of": (
        [task(1, "CalledProcessError", children=(ChildReport(-11),))],
        "a: a child process of main was killed by SIGSEGV\nThen a: CalledProcessError",
    ),
    "an excused probe is only mentioned": (
        [task(1), child("ImportError", EXCUSED)],
        "a: main exited with status 1\nBefore that, a Python had failed: ImportError",
    ),
    "and so is a helper that the shell has passed over": (
        [task(1), child("ImportError", IGNORED, role=Role.HELPER)],
        "a: main exited with status 1\nBefore that, a Python had failed: ImportError",
    ),
    "a status that is passed on, even after a long clean-up": (
        [task(2), child("KeyError", PASSED, time=0)],
        "a: KeyError",
    ),
    "the main work, and not what failed for want of its model": (
        [task(1), child("KeyError", IGNORED, is_main_work=True), child("OSError", PASSED, pid=3)],
        "a: KeyError",
    ),
    "a hidden crash": (
        [task(0, children=(ChildReport(pid=2),)), child("KeyError", IGNORED)],
        "a: KeyError\nmain then exited 0. To let that status count, set "
        "sagemaker_launcher_trust_exit_status to true",
    ),
    "rank 0 has only lost the rank that it started": (
        [task(1, ECHO, rank=0), rank(1, 1, "KeyError")],
        f"a rank 1: KeyError\nThen a rank 0: {ECHO}",
    ),
    "rank 0 has killed itself for it, as Lightning's does": (
        [task(-9), rank(1, 1, "KeyError")],
        "a rank 1: KeyError",
    ),
    "a victim that its launcher reports does not win": (
        [
            task(1, "ChildFailedError", children=(ChildReport(1, 10, 0),)),
            rank(0, 1, ECHO, time=98),
            rank(1, 1, "KeyError", time=99),
        ],
        "a rank 1: KeyError",
    ),
    "nor does a rank that the launcher has killed later": (
        [
            task(1, "ChildFailedError", children=(ChildReport(1, 10, 0), ChildReport(-9, 11, 1))),
            rank(0, 1, TIMEOUT, time=70),
            rank(1, None),
        ],
        f"a rank 0: {TIMEOUT}",
    ),
    "a parent may name only the victim": (
        [task(1, children=(ChildReport(pid=10),)), rank(1, 1, "KeyError"), rank(0, 1, ECHO)],
        "a rank 1: KeyError",
    ),
    "status 247 is a Python's way to pass SIGKILL on": (
        [task(247), rank(0, None, time=100), rank(1, None, time=99)],
        "a rank 1: t.py was killed by SIGKILL",
    ),
    "a rank that has gone without a word may have ended well": (
        [task(1), rank(0, None)],
        "a: main exited with status 1",
    ),
    "unless a collective has missed it": (
        [task(1, ECHO, rank=0), rank(1, None, host="b")],
        f"b rank 1: t.py ended without an error of its own, as when it is killed\nThen a rank 0: {ECHO}",
    ),
    "a reset of any other connection blames no rank": (
        [task(1, RESET, rank=0), rank(1, None, host="b"), left(2)],
        f"a rank 0: {RESET}\nBefore that, rank 2 on b had left: t.py exited with status 0",
    ),
    "and comes before the echoes that it causes": (
        [task(1, ECHO, rank=1, host="b"), task(1, RESET, rank=0)],
        f"a rank 0: {RESET}",
    ),
    "a rank that has left early": (
        [task(1, ECHO, rank=0), left(1)],
        f"b rank 1: t.py exited with status 0 while the others still needed it\nThen a rank 0: {ECHO}",
    ),
    "a rank that the script has started on another host": (
        [task(1, remote=True), rank(1, 1, "KeyError", host="b")],
        "b rank 1: KeyError",
    ),
    "but not one that failed long ago": (
        [task(1, remote=True), rank(1, 1, "KeyError", host="b", time=50)],
        "a: main exited with status 1",
    ),
    "mpirun knows best which rank has crashed": (
        [
            task(139, remote=True, children=(ChildReport(-11, rank=1, host="b"),)),
            rank(2, None, host="c"),
        ],
        "b rank 1: a rank was killed by SIGSEGV",
    ),
    "a lost host comes before its echo": (
        [task(1, ECHO), Failure("b", "lost this host", phase="link")],
        "b: lost this host",
    ),
    "the machine's state is in the first line": (
        [
            task(
                1,
                "BrokenProcessPool: it died\nmore",
                out_of_memory=True,
                full_disk="the disk had filled",
            )
        ],
        "a: BrokenProcessPool: it died (the host ran out of memory, and the kernel killed a process (SIGKILL); the disk had filled)\nmore",
    ),
}


@pytest.mark.parametrize("name", CAUSES)
def test_the_cause(name):
    facts, reason = CAUSES[name]
    failure, kept = explain(facts)
    assert failure.reason == reason
    # A host sends only these, and the coordinator must come to the same choice.
    assert explain(kept)[0].reason == reason


@pytest.mark.parametrize(
    "fact, kind, doubt",
    [
        (task(1, "KeyError"), Kind.EXCEPTION, Doubt.NONE),
        (task(-11), Kind.SIGNAL, Doubt.NONE),
        (task(-9, out_of_memory=True), Kind.OUT_OF_MEMORY, Doubt.NONE),
        (task(3), Kind.EXIT, Doubt.UNEXPLAINED),
        (task(1, RESET), Kind.EXCEPTION, Doubt.POSSIBLE_ECHO),
        (task(1, ECHO), Kind.EXCEPTION, Doubt.ECHO),
        (task(-15).replace(task=Task(stop_signal=15)), Kind.STOP, Doubt.UNEXPLAINED),
        (task(1).replace(task=Task(phase="requirements", is_script=False)), Kind.STEP, Doubt.NONE),
        (task(1).replace(task=Task(is_script=False, is_engine=True)), Kind.SERVICE, Doubt.ENGINE),
    ],
)
def test_kinds_and_doubts(fact, kind, doubt):
    failure = explain([fact])[0]
    assert (failure.kind, failure.doubt) == (kind, doubt)


def test_a_rank_on_another_host_may_turn_out_to_have_gone_first():
    kept = explain([task(137, remote=True), rank(0, None, time=99)])[1]
    reason = explain([rank(1, None, host="b", time=98), *kept])[0].reason
    assert reason == "b rank 1: t.py was killed by SIGKILL"


ENDS = st.sampled_from(
    [(None, ""), (-11, ""), (-9, ""), (1, ""), (1, "KeyError"), (1, ECHO), (1, RESET)]
)
RANKS = st.lists(
    st.tuples(ENDS, st.sampled_from("ab"), st.sampled_from([50, 96, 99, 100])), max_size=4
)


@settings(max_examples=500)
@given(
    st.sampled_from([1, 137, 139]), st.sampled_from(["", ECHO]), st.booleans(), st.booleans(), RANKS
)
def test_the_facts_that_are_kept_lead_to_the_same_cause(status, text, remote, has_left, ranks):
    facts = [rank(n, *end, host=host, time=time) for n, (end, host, time) in enumerate(ranks)]
    cause = choose_cause([task(status, text, remote=remote), *facts, *[left(9)] * has_left])
    assert choose_cause(cause.facts).fact == cause.fact


def test_the_manual_lists_every_kind():
    manual = (ROOT / "docs/report.rst").read_text()
    assert [kind for kind in Kind if f"``{kind.value}``" not in manual] == []


def test_the_first_failure_shows_after_restarts():
    reason = explain([task(1, "OSError")], earlier=Failure("b", "KeyError\nmore", rank=3))[0].reason
    assert reason == "a: OSError\nBefore a restart, b rank 3: KeyError"


def test_a_fault_in_the_choice_only_makes_the_reason_plainer(monkeypatch):
    monkeypatch.setattr(wording, "choose_cause", lambda facts: 1 / 0)
    failure = explain([child("KeyError"), task(3)])[0]
    assert (failure.reason, failure.exit_code) == ("a: main exited with status 3", 3)


OWN, TORCH = Frame("train.py", 1, "compile_and_upload"), "/site-packages/torch/distributed/"


@pytest.mark.parametrize(
    "text, paths, signs",
    [
        (
            "[gloo/transport/tcp/pair.cc:534] Connection closed by peer",
            [],
            "lost_peer lost_connection",
        ),
        (
            "RuntimeError: Connection reset by peer",
            [OWN.path, f"{TORCH}c10d.py"],
            "lost_peer lost_connection",
        ),
        (
            "ConnectionResetError in compile_and_upload",
            [f"{TORCH}elastic/errors.py", OWN.path],
            "lost_connection",
        ),
        ("ConnectionResetError", [OWN.path, "/site-packages/urllib3/response.py"], ""),
        ("botocore.exceptions.ReadTimeoutError: Read timeout", [], "timeout"),
        (TIMEOUT, [], "collective_timeout timeout"),
        ("DistNetworkError: The server socket has failed to listen. EADDRINUSE", [], ""),
        ("[gloo/transport/tcp/pair.cc:446] op.preamble.length <= op.nbytes", [], ""),
        ("KeyError: 'timeout_s'", [], ""),
        ("CUDA error: uncorrectable ECC error encountered", [], "hardware"),
        ("NCCL WARN: GPU has fallen off the bus", [], "hardware"),
        ("CUDA error: uncorrectable NVLink error detected during the execution", [], "hardware"),
        ("torch.OutOfMemoryError: CUDA out of memory", [], ""),
        ("KeyError: 'xid'", [], ""),
        ("DataLoader worker (pid 7) is killed by signal: Killed.", [], "killed_worker"),
    ],
)
def test_signatures(text, paths, signs):
    frames = [Frame(path, 1, "f") for path in paths]
    assert signs_of(text, frames) == tuple(map(Sign, signs.split()))


def run(name, began, time, how=None, **more):
    """A program below a shell. With a handling it has crashed, and without one it has succeeded."""
    one = child(
        "KeyError" if how else "",
        how or PASSED,
        int(bool(how)),
        hash((name, began)),
        time=time,
        began=began,
    )
    return one.replace(name=name, **more)


MAIN_WORK = {
    "behind a pipe, at once": ([run("train", 0, 0.1, IGNORED)], 0.1, [], "train"),
    "after a brief preparation": (
        [run("prepare", 0, 1), run("train", 1, 1.1, IGNORED)],
        1.1,
        [],
        "train",
    ),
    "after a long one that loaded no framework": (
        [run("prepare", 0, 900), run("train", 900, 910, IGNORED, trains=True)],
        910,
        [],
        "train",
    ),
    "before an upload": (
        [run("train", 0, 900, IGNORED), run("upload", 900, 920)],
        920,
        [],
        "train",
    ),
    "with checkpoints of its own, which the shell then copies": (
        [run("train", 0, 900, IGNORED)],
        905,
        [400, 903],
        "train",
    ),
    "excused, but all that the job did": ([run("train", 0, 900, EXCUSED)], 900, [], "train"),
    "a short excused step": ([run("step", 0, 9, EXCUSED)], 9, [], None),
    "a long one with a fallback": (
        [run("train", 0, 900, EXCUSED), run("safe", 900, 910)],
        910,
        [],
        None,
    ),
    "a probe before a program": (
        [run("probe", 0, 0.1, IGNORED), run("train", 0.1, 0.2)],
        0.2,
        [],
        None,
    ),
    "a probe before other work": ([run("probe", 0, 3, IGNORED)], 900, [], None),
    "a plot after the training": (
        [run("train", 0, 900), run("plot", 900, 905, IGNORED)],
        905,
        [],
        None,
    ),
    "the same, all at once, with a model": (
        [run("train", 0, 0.1), run("plot", 0.1, 0.2, IGNORED)],
        0.2,
        [0.05],
        None,
    ),
    "a retry that has worked": (
        [run("train", 0, 900, IGNORED), run("train", 900, 901)],
        901,
        [],
        None,
    ),
    "the last trial of a sweep": ([run("trial", 0, 1), run("trial", 1, 2, IGNORED)], 2, [], None),
    "a monitor": ([run("monitor", 0, 900, Handling.DETACHED)], 900, [], None),
    "a child that its parent has looked at": (
        [run("train", 0, 900, Handling.EXAMINED)],
        900,
        [],
        None,
    ),
    "a helper": ([run("generated", 0, 900, IGNORED, role=Role.HELPER)], 900, [], None),
    "an interruption": (
        [run("train", 0, 900, IGNORED, errors=(Error("KeyboardInterrupt"),))],
        900,
        [],
        None,
    ),
    "an end without a word": (
        [run("train", 0, 900, IGNORED, status=None, errors=())],
        900,
        [],
        None,
    ),
    "the same, when memory ran out": (
        [run("train", 0, 900, IGNORED, status=None, errors=(), out_of_memory=True)],
        900,
        [],
        "train",
    ),
}


@pytest.mark.parametrize("name", MAIN_WORK)
def test_main_work(name):
    exits, end, saved_at, expected = MAIN_WORK[name]
    judged = with_verdicts(exits, 0, end, saved_at)
    assert next((one.name for one in judged if one.is_main_work), None) == expected


def test_what_may_be_a_model():
    names = [
        "model.json",
        "weights",
        "pytorch_model.bin",
        "config.json",
        "train.log",
        "log",
        "args.yaml",
    ]
    assert list(filter(looks_like_a_model, names)) == names[:3]
