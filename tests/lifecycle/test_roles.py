"""The process table's roles, and whom a stop reaches, for trees that are written as outlines.

Each line is a process: its command, indented below its parent, and after "|" what else is known.
After "=>" comes what is expected of it.
"""

import textwrap

import pytest

from trainlaunch import Command
from trainlaunch.host.savers import choose
from trainlaunch.host.table import ProcessTable
from trainlaunch.model.facts import NATIVE, UNSEEN, Process

pytestmark = pytest.mark.quick

TRAITS = {
    "waits": {"waits_for_child": True},
    "&": {"in_background": True},
    "daemon": {"is_daemon": True},
    "trains": {"trains": True},
    "joined": {"collective": "torch"},
    "ssh": {"over_ssh": True},
    "saves": {"handler": "train.py:7"},
    "saves-too": {"handler": "other.py:7"},
    "library": {"handler": "/site-packages/library.py:7"},
    "library-too": {"handler": "/site-packages/other.py:7"},
    "native": {"handler": NATIVE},
    "unseen": {"handler": UNSEEN},
    ">pipe": {"writes": frozenset("p")},
    "<pipe": {"reads": frozenset("p")},
}


def parse(outline, rank=None):
    """Gives the table, and each process with what is expected of it."""
    rows, above = [], {}
    for pid, line in enumerate(textwrap.dedent(outline).strip("\n").splitlines(), 1):
        depth = (len(line) - len(line.lstrip())) // 2
        described, _, expected = line.partition("=>")
        command, _, traits = described.partition("|")
        parent, argv = above.get(depth - 1), tuple(command.split())
        fields = {}
        if parent:
            fields = {"numbers": parent.numbers_now or parent.numbers, "rank": parent.rank}
        elif rank is not None:
            fields = {"numbers": f"RANK={rank}", "rank": rank}
        for name, _, number in (trait.partition("=") for trait in traits.split()):
            fields.update(
                {
                    "RANK": {"numbers": f"RANK={number} ID={parent and parent.pid}"},
                    "sets": {"numbers_now": f"RANK={number}"},
                    "spawn": {"spawn_index": int(number or 0)},
                    "rank": {},
                    **TRAITS,
                }[name]
            )
            fields.update({"rank": int(number)} if number else {})
        above[depth] = Process(pid, parent.pid if parent else 0, argv[0], argv[0], argv, **fields)
        rows.append((above[depth], expected.strip()))
    return ProcessTable((process for process, _ in rows), 1, rank), rows


ROLES = {
    "a lone script with a loader and helpers": """
        python train.py                       => program
          python train.py | daemon            => worker
          python -c probe                     => helper
          python monitor.py                   => helper
          nvidia-smi                          => helper
    """,
    "a shell with a filter and a monitor": """
        sh run.sh                             => wrapper
          python monitor.py | &               => helper
          python -u train.py | >pipe          => program
          tee log | <pipe                     => filter
    """,
    "a script in the background that the shell waits for": """
        bash run.sh                           => wrapper
          python train.py | &                 => program
          sleep 1                             => helper
    """,
    "what feeds a script is no reason to call it a filter": """
        sh run.sh                             => wrapper
          cat data | >pipe                    => helper
          python train.py | <pipe             => program
    """,
    "code on the command line is a probe until it trains": """
        sh run.sh                             => wrapper
          python -c probe                     => helper
          python -c train | trains            => program
    """,
    "stubs and native wrappers": """
        python main.py | waits                => wrapper
          sh -c command                       => wrapper
            uv run train.py                   => wrapper
              python -m train                 => program
    """,
    "a script that does not wait is no stub": """
        python sweep.py                       => program
          python trial.py | trains            => helper
    """,
    "the script's own torchrun": """
        sh run.sh                             => wrapper
          python torchrun                     => launcher
            python train.py | RANK=0          => rank 0
              python monitor.py               => helper 0
              python train.py | daemon        => worker 0
            python train.py | RANK=1 joined   => rank 1
    """,
    "a rank's wrapper below a launcher that no wrapper has started": """
        python sweep.py                       => program
          orted                               => launcher
            sh rank.sh | RANK=1               => wrapper 1
              python train.py                 => program 1
    """,
    "a rank with a child, whose launcher is not in the table": """
        sshd                                  => wrapper
        python train.py | RANK=1              => rank 1
          cat | <pipe                         => helper 1
    """,
    "a wrapper around each of mpirun's ranks": """
        mpirun                                => launcher
          sh rank.sh | RANK=0                 => wrapper 0
            python train.py | joined          => rank 0
          sh rank.sh | RANK=1                 => wrapper 1
            python train.py                   => program 1
    """,
    "rank 0 starts rank 1": """
        python train.py | joined rank=0       => rank 0
          python train.py | RANK=1            => rank 1
    """,
    "mp.spawn": """
        python train.py                       => launcher
          python -c spawn_main | spawn=0      => rank 0
            python -c spawn_main | daemon     => worker 0
          python -c spawn_main | spawn=1 daemon => rank 1
    """,
    "a number that a script has set for itself is only inherited": """
        python train.py | sets=3              => program
          python monitor.py                   => helper
    """,
    "a shell's variables go to its probes too": """
        sh run.sh                             => wrapper
          python -c probe | RANK=1            => helper 1
          python h.py | RANK=1                => program 1
    """,
}
OUR_RANKS = {
    "the rank's own Python": """
        python train.py                       => rank 5
          python generated.py                 => helper 5
    """,
    "only the one below that joins is the rank": """
        sh run.sh                             => wrapper 5
          python h.py                         => program 5
          python train.py | joined            => rank 5
    """,
}


@pytest.mark.parametrize("name", [*ROLES, *OUR_RANKS])
def test_roles(name):
    table, rows = parse({**ROLES, **OUR_RANKS}[name], 5 if name in OUR_RANKS else None)
    found = [f"{table.role(p).value} {table.rank_of(p)}".replace(" None", "") for p, _ in rows]
    assert found == [expected for _, expected in rows]


STOPS = {
    "nobody saves, so all but loaders and filters end": """
        sh run.sh                             => signalled
          python train.py | >pipe             => signalled
            python train.py | daemon native   => spared
          tee log | <pipe                     => spared
    """,
    "a shell is held until the save is over": """
        bash run.sh | native                  => suspended
          python train.py | saves >pipe       => signalled
            python train.py | daemon saves    => spared
          python filter.py | saves-too <pipe  => spared
    """,
    "a trap that can pass the signal on gets it": """
        sh run.sh | native                    => signalled
          python train.py | saves &           => merged
    """,
    "a trap alone may tell the trainer in its own way": """
        sh run.sh | native                    => signalled
          python train.py | &                 => spared
    """,
    "a stub and a launcher would cut the save short": """
        python main.py | waits                => spared
          python torchrun | library           => spared
            python train.py | RANK=0 saves    => signalled
            python train.py | RANK=1 saves    => signalled
    """,
    "so would timeout and uv": """
        timeout 9 | native                    => spared
          python train.py | unseen            => signalled
    """,
    "a wrapper with the user's handler may or may not pass the signal on": """
        python main.py | waits saves-too      => signalled
          python train.py | saves             => merged
    """,
    "rank 0 has started rank 1, and tells it nothing": """
        python train.py | joined rank=0 saves => signalled
          python train.py | RANK=1 saves      => signalled
    """,
    "the same, with a library's handler in both": """
        python train.py | joined rank=0 library => signalled
          python train.py | RANK=1 library    => signalled
    """,
    "a parent may pass it on to its ranks, or not": """
        python train.py | saves-too           => signalled
          python -c spawn_main | spawn=0 saves => merged
          python -c spawn_main | spawn=1 library-too => spared
    """,
    "a helper's handler does not make it a rank": """
        python train.py | sets=0 saves        => signalled
          python monitor.py | saves-too       => spared
    """,
}


def fate(choice, pid):
    if pid in choice.suspended:
        return "suspended"
    return (
        "merged"
        if pid in choice.forwarded
        else "signalled"
        if pid in choice.signalled
        else "spared"
    )


@pytest.mark.parametrize("name", STOPS)
def test_stops(name):
    table, rows = parse(STOPS[name])
    choice = choose(table, Command("script", ["script"]))
    assert [fate(choice, process.pid) for process, _ in rows] == [expected for _, expected in rows]


@pytest.mark.parametrize(
    "beside, is_whole",
    [("python monitor.py | &", True), ("tee log | <pipe", True), ("python other.py", False)],
)
def test_the_savers_speak_for_a_shell_only_if_no_other_work_is_cut_off(beside, is_whole):
    table, _ = parse(f"sh run.sh\n  python train.py | saves >pipe\n  {beside}")
    assert choose(table, Command("script", ["script"])).is_whole == is_whole


def test_below_sshd_only_ranks_that_save_are_stopped():
    table, rows = parse("""
        sshd | native                         => spared
          orted | native ssh                  => spared
            python train.py | RANK=2 saves    => signalled
            python train.py | RANK=3          => spared
          python upload.py | saves ssh        => spared
    """)
    choice = choose(table, Command("sshd", ["sshd"], hosts_ranks=True))
    assert [fate(choice, process.pid) for process, _ in rows] == [expected for _, expected in rows]


@pytest.mark.parametrize(
    "command, program",
    [
        ("python -u -W ignore -X dev -- train.py -c x", ("file", "train.py")),
        ("python -um pkg.train", ("module", "pkg.train")),
        ("python -mtrain", ("module", "train")),
        ("python -Ic pass", ("code", "pass")),
        ("python -", ("code", "-")),
        ("bash -e -o pipefail run.sh -c", ("file", "run.sh")),
        ("bash --login -ec true", ("code", "true")),
    ],
)
def test_what_an_interpreter_runs(command, program):
    argv = tuple(command.split())
    assert Process(1, 0, argv[0], argv[0], argv).program == program
