"""`train report` on a job that is running, was killed, or was begun again."""

import json
import re

import pytest

from harness import poll, settings, write_files
from local_run import LocalRun
from reports import save, stored, train_report
from trainlaunch.model.profile import StepCount
from trainlaunch.model.report import ReportedAttempt, Span
from trainlaunch.tools.local.metrics import Metric
from trainlaunch.tools.report.curves import Curves
from trainlaunch.tools.report.life import Stint, time_spent
from trainlaunch.tools.report.usage import MEASURES, Trace, Usage

RESUMING = """
    import glob, os, time
    folder = os.environ["SM_CHECKPOINT_DIR"]
    is_first = not glob.glob(folder + "/*")
    for step in range(1 if is_first else 11, 31):
        print(f"step {step} loss={1 / step}")
        if step == 10:
            open(folder + "/step-10.pt", "w").write("weights")
        time.sleep(0.1)
    while is_first and not os.path.exists(os.environ["GO"]):
        time.sleep(0.05)
    if is_first:
        print("kill me")
        time.sleep(600)
"""


def test_a_job_while_it_runs_once_it_is_killed_and_once_it_has_resumed(tmp_path):
    write_files(tmp_path, {"code/t.py": RESUMING})
    job = "code/t.py", "--metric", r"loss=loss=(\S+)", "--env", f"GO={tmp_path}/go"
    job += "--set", "stop_grace=7"
    killing = "--kill-host-on", "algo-1@kill me"
    run = LocalRun(tmp_path, *job, *killing, "--", "--note", "a b").wait_for("step 30")
    live = run.output / "algo-1/output/trainlaunch/algo-1.json"
    poll(lambda: live.exists() and '"number":30' in live.read_text(), lambda: run.text)
    text = train_report(run.output).stdout
    assert text.startswith("The job was running at its last sign of life")
    assert re.search(r"\nCommand: .* t.py --note 'a b'\nSettings: .*stop_grace=7", text)
    assert re.search(r"\nPackages: +python 3.*numpy \d.*\nLast saved: .*/step-10.pt, at ", text)

    (tmp_path / "go").touch()
    assert run.wait().status
    assert re.search(r"algo-1 +no result +\d", train_report(run.output).stdout)

    assert not LocalRun(tmp_path, *job).wait().status
    assert not list((run.output / "algo-1/output").glob("trainlaunch/*"))
    text = train_report(run.output).stdout
    assert text.startswith("The job succeeded after 1 interruption\n")
    assert re.search(r"to 30, and was killed\nFrom .* it ran for ", text)
    assert re.search(r"work done twice +(?!0.0)", text) and "Found at start:" in text
    assert text.endswith("the last of 50 values\n")

    assert not LocalRun(tmp_path, *job).wait().status
    assert train_report(run.output).stdout.startswith("The job succeeded\n")


def test_a_run_in_the_same_folder_keeps_the_report_of_the_killed_one(solo):
    script = "import os, time; print('underway'); time.sleep(600 * ('FIRST' in os.environ))"
    job = solo({"t.py": script}).start({"FIRST": "1"})
    poll((job.base / "output/trainlaunch/algo-1.json").exists, lambda: job.err.text)
    job.close()
    assert job.run().status == 0
    text = train_report(job.base / "output").stdout
    assert text.startswith("The job succeeded after 1 interruption\n")


def test_the_launchers_warnings_are_in_the_report(solo):
    job = solo({"t.py": ""}, settings(restart_on_hang=True)).run()
    assert job.status == 0
    _, _, warnings = train_report(job.base / "output").stdout.partition("The launcher's warnings:")
    assert "restart_on_hang has no effect without max_restarts" in warnings


def test_old_reports_without_a_result_are_no_success(tmp_path):
    reports = [{**stored(host), "outcome": None} for host in ("algo-1", "algo-2")]
    assert train_report(save(tmp_path, *reports)).stdout.startswith("The job has left no result")


def test_a_host_that_never_began_again_does_not_lend_its_earlier_result(tmp_path):
    success = {"succeeded": True, "stopped": True, "cause": None}
    first, second = ({**stored(host), "outcome": success} for host in ("algo-1", "algo-2"))
    later = {**first, "start": first["start"] + 100, "end": first["end"] + 100}
    write_files(save(tmp_path, later, second), {"trainlaunch/earlier/1.json": json.dumps(first)})
    assert train_report(tmp_path).stdout.startswith("The result is unknown.")


def stint(start, numbers, saves=()):
    """It starts for 10 s, and then prints a step each second."""
    steps = tuple(StepCount("step", n, start + 10 + i) for i, n in enumerate(numbers))
    end = start + 10 + len(numbers)
    attempt = ReportedAttempt(0, None, (Span("run", start, end),), (), (), start + 10, 0, steps)
    return Stint(start, end, "", attempt, saves)


@pytest.mark.parametrize(
    "first, second, twice",
    [
        (stint(0, range(1, 51)), range(51, 60), 0),
        (stint(0, range(1, 51)), range(31, 60), 21),
        (stint(0, range(100, 5001, 100)), range(3100, 6000, 100), 21),
        (stint(0, range(100, 5001, 100), saves=[59.5]), range(5100, 6000, 100), 0.5),
        (stint(0, range(1, 51)), [0, *range(31, 60)], 21),
        (stint(0, range(1, 51), saves=[50]), range(1, 60), 50),
        (stint(0, [*range(1, 26), *range(1, 26)], saves=[35]), range(1, 26), 25),
        (stint(0, [*range(1, 26), *range(1, 26)]), range(1, 26), None),
    ],
    ids=[
        "saved",
        "resumed",
        "every 100th",
        "saved between two",
        "a bar",
        "began anew",
        "counted by epoch",
        "nothing to tell by",
    ],
)
def test_work_done_twice(first, second, twice):
    stints = [first, stint(100, list(second))]
    spent = time_spent(stints)
    assert (spent.get("work done twice"), spent["waiting"], spent["starting"]) == (twice, 40, 20)
    assert sum(spent.values()) == stints[1].end


@pytest.mark.parametrize(
    "cores, spread",
    [
        ([0.3, 0.3, 1], "0.30 to 1.00 for each task"),
        ([0.3, 1], "0.30 to 1.00 for each task"),
        ([0.98, 0.99, 1, 1], "0.98 to 1.00 for each task"),
        ([0, 0.02, 0.02], "0.00 to 0.02 for each task"),
        ([1, 1], "1.00 for each task"),
        ([1, 0.3, 1], "median 1.00, lowest 0.30 (algo-1 rank 1)"),
        ([1, 0.3, 1, 0.31, 1], "median 1.00, lowest 0.30 (algo-1 rank 1, algo-1 rank 3)"),
    ],
)
def test_a_tie_names_no_rank(cores, spread):
    traces = [Trace("algo-1", f"rank {n}", (), (), figure) for n, figure in enumerate(cores)]
    assert Usage(MEASURES[0], traces).spread == spread


@pytest.mark.parametrize(
    "line",
    [
        "2026-01-02T03:04:05.500000+00:00 job/algo-1-1 loss=1",
        "2026-01-02T05:04:05.5+02:00 loss=1",
        "[2026-01-02 03:04:05,500] INFO loss=1",
        '1767323045500,"loss=1 "',
    ],
)
def test_a_saved_log_has_its_times(line):
    curves = Curves(Metric("loss", re.compile(r"loss=(\S+)")))
    curves.add_from("log", line, None)
    assert list(curves.times["log"]) == [1767323045.5]
