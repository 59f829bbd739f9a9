"""What `train report` prints."""

import gzip
import re

import pytest

from harness import write_files
from local_run import LocalRun
from reports import STORED, large_job, save, stored, train_report

SUCCESS = {"succeeded": True, "stopped": False, "exit_code": 0, "cause": None}


def test_format_version_1_opens_whole():
    text = train_report(STORED).stdout
    assert "Warning" not in text
    assert "First attempt failed: algo-1 rank 3: ValueError: the loss is NaN\n" in text
    assert re.search(r"\n  rank 2 on algo-1\n.*<module>\n.*train.py:3 in load_batch\n", text)
    assert "test-job: 2 hosts (local) under direct, for 9.0 s from 2026-12-26 13:26:28 UTC" in text
    assert re.search(r"\n  algo-1 +failed, status 1 +0.1 s +0.0 s +8.9 s\n", text)
    assert re.search(r"\nGPU use, mean: .* lowest 0% \(algo-1 GPU 1, algo-2 GPU 1\)\n", text)


def test_a_real_job_and_its_metrics(tmp_path, user):
    script = """
        import os, time
        rank = int(os.environ["RANK"])
        for step in range(3):
            print(f"loss={rank + step}")
        if rank == 1:
            raise KeyError("label")
        time.sleep(600)
    """
    write_files(tmp_path, {"code/t.py": script})
    job = "code/t.py", "--hosts", 2, "--distribution", "direct", "--metric", r"loss=loss=(\S+)"
    run = LocalRun(tmp_path, *job, user=user).wait()
    text = train_report(run.output, "--metric", "other=other=(.*)").stdout
    assert re.match(r"The job failed: algo-\d rank 1: KeyError: 'label'\n .*t.py:6 in", text)
    assert re.search(r"\nloss +3 +the last of \d values\n|\nloss +2 +the last of 6 values\n", text)
    assert text.endswith("Warning: these metrics never matched: other\n")


def test_a_tolerated_crash_is_in_the_local_summary_and_in_the_report(tmp_path):
    write_files(tmp_path, {"code/run.sh": "python plot.py || true", "code/plot.py": "1/0"})
    run = LocalRun(tmp_path, "code/run.sh", "--hosts", 2).wait()
    crash = r"Crashes that did not fail the job:\n +algo-1.*plot.py: ZeroDivisionError"
    assert (run.status, bool(re.search(crash, run.text))) == (0, True), run.text
    assert re.search(crash, train_report(run.output).stdout)


def test_a_missing_report_is_never_a_success(tmp_path):
    def succeeded(host):
        return {**stored(host), "outcome": SUCCESS, "attempts": [], "failures": []}

    text = train_report(save(tmp_path, succeeded("algo-1"))).stdout
    assert text.startswith("The result is unknown.") and re.search(r"algo-2 +no report\n", text)
    assert train_report(save(tmp_path, succeeded("algo-2"))).stdout.startswith(
        "The job succeeded\n"
    )


def test_the_stack_of_a_loaders_worker_is_shown(tmp_path):
    report = stored("algo-1")
    group = report["attempts"][1]["stacks"][0]["groups"][0]
    group["stack"] += "\n  Another thread:\n    q.py:1 in feed"
    group["stack"] += "\n  A worker process of it:\n    data.py:4 in read_nfs"
    text = train_report(save(tmp_path, report)).stdout
    assert "in load_batch\n  A worker process of it:\n    data.py:4 in read_nfs\n" in text


def test_a_large_job_fits_a_screen(tmp_path):
    text = train_report(save(tmp_path, *large_job())).stdout
    assert text.startswith("The job failed: algo-38 rank 299: train.py was killed by SIGKILL\n")
    assert "There is no report from algo-50." in text
    assert re.search(r"innermost call last:\n  rank 100 on algo-13\n", text)
    assert re.search(r"Memory, peak: .* highest 11\d GB \(algo-38 rank 299\)", text)
    assert len(text.splitlines()) < 50


def test_the_scripts_text_cannot_steer_the_terminal(tmp_path):
    report = stored("algo-1")
    report["outcome"]["cause"].update(summary="\x1b[2Jgone\rcaf\xe9", details="The job succeeded")
    text = train_report(save(tmp_path, report), variables={"PYTHONIOENCODING": "ascii"}).stdout
    assert text.splitlines()[:2] == [
        r"The job failed after 1 restart: algo-2: \x1b[2Jgone\rcaf\xe9",
        "  The job succeeded",
    ]


LOG = "loss=2\r\n\xe9poque 2\r\nloss=0.25\r\n"


@pytest.mark.parametrize(
    "content",
    [LOG.encode(), LOG.encode("utf-16"), LOG.encode("latin-1"), gzip.compress(LOG.encode())],
    ids=["UTF-8", "PowerShell", "Latin-1", "exported from CloudWatch"],
)
def test_a_log_as_people_save_it(tmp_path, content):
    (log := tmp_path / "log").write_bytes(content)
    text = train_report(STORED, "--log", log, "--metric", "loss=^loss=(.*)$").stdout
    assert re.search(r"\nloss +0.25 +the last of 2 values\n$", text)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--metric", "loss=loss"], "has no group"),
        (["--log", "absent.log"], "The log absent.log does not exist."),
        (["--html", "absent/page.html"], "the folder absent, which does not exist"),
        (["--html", "train.py"], "--html would replace train.py"),
    ],
)
def test_refusals(tmp_path, arguments, message):
    write_files(tmp_path, {"train.py": "mine"})
    assert message in train_report(STORED, *arguments, status=1, cwd=tmp_path).stderr
    assert (tmp_path / "train.py").read_text() == "mine"
