"""`train report NAME` reads a job's log streams. moto stands in for CloudWatch."""

import re
import time

import pytest

import descriptions
from harness import write_files
from local_run import LocalRun
from reports import train_report
from trainlaunch.tools.local.logs import read_times
from trainlaunch.tools.report.transcript import Transcript

LOSS = {"MetricDefinitions": [{"Name": "loss", "Regex": r"loss=(\S+)"}]}
SLOW = "rank 1 on algo-2 holds the others up: it spends 60% of its time in decode (data.py:40)"


@pytest.fixture
def report(api, cloudwatch):
    def report(*arguments, status=0, hosts=1, variables=None):
        api.known["the-job"] = descriptions.job(
            hosts=hosts,
            algorithm=LOSS,
            TrainingJobStatus="InProgress",
            OutputDataConfig={"S3OutputPath": "s3://bucket"},
        )
        given = {**cloudwatch.variables, **cloudwatch.keys, "AWS_ENDPOINT_URL_SAGEMAKER": api.url}
        given.update(variables or {})
        return train_report("the-job", *arguments, status=status, variables=given)

    return report


def run_of(start, steps):
    """A log with 10 s of waiting, 20 of installing, 5 of starting, and one for each step."""
    return [
        (start, "trainlaunch: Version 0.3.0 on algo-1, one of 1 (algo-1): it leads under direct."),
        (start + 10, "trainlaunch: Installing requirements.txt"),
        (start + 30, "trainlaunch: task t.py: python t.py"),
        *((start + 35 + n, f"step {step} loss={1 / step}") for n, step in enumerate(steps)),
    ]


def test_a_running_job_shows_its_findings_and_metrics_over_many_pages(report, cloudwatch, tmp_path):
    start = time.time() - 30_000
    lines = run_of(start, range(1, 25_001))
    lines.insert(12_000, (lines[12_000][0], f"trainlaunch: Finding: {SLOW}"))
    cloudwatch.put("the-job/algo-1-100", lines)
    cloudwatch.put("the-job-2/algo-1-100", [(start, "loss=7")])
    text = report("--html", page := tmp_path / "page.html", hosts=2).stdout
    assert text.startswith("The job was running at its last sign of life")
    assert f"\nAt 3 h 20 min: {SLOW}\n" in text and "no report from algo-2." in text
    assert re.search(r"\nloss +4e-05 +the last of 25000 values\n", text)
    assert SLOW in page.read_text()


def test_an_interrupted_job_shows_where_its_time_went(report, cloudwatch):
    start = time.time() - 3000
    cloudwatch.put("the-job/algo-1-100", run_of(start, range(1, 102)))
    cloudwatch.put("the-job/algo-1-200", run_of(start + 200, range(61, 122)))
    text = report().stdout
    assert text.splitlines()[0].endswith("UTC, after 1 interruption")
    assert "it ran for 2 min 15 s, about steps 1 to 101, and was killed\n" in text
    assert re.findall(r"\n  ([a-z ]+?)  +(\d.* s)(?=\n)", text) == [
        ("waiting", "1 min 25 s"),
        ("installing", "40.0 s"),
        ("starting", "10.0 s"),
        ("training", "1 min 59 s"),
        ("saving", "0.0 s"),
        ("work done twice", "41.0 s"),
    ]


def test_the_launchers_real_log_is_understood(report, cloudwatch, tmp_path):
    script = """
        import os, time
        print("step 1 loss=0.5")
        time.sleep(600 * int(os.environ["RANK"]))
        raise KeyError("label")
    """
    write_files(tmp_path, {"code/t.py": script})
    given = "--hosts", 2, "--distribution", "direct", "--set", "max_restarts=1"
    run = LocalRun(tmp_path, "code/t.py", *given, "--set", "restart_on_hang=true").wait()
    for log in (run.output / "logs").glob("*.log"):
        times, lines = read_times(str(log)), list(enumerate(log.read_text().splitlines()))
        timed = [(times[max(n for n in times if n <= number)], line) for number, line in lines]
        cloudwatch.put(f"the-job/{log.stem}-100", timed)
    own, logged = train_report(run.output).stdout, report(hosts=2).stdout
    assert logged.splitlines()[0] == own.splitlines()[0]
    for line in ("First attempt failed: .*", "algo-1, algo-2: restart_on_hang has no .*"):
        assert re.search(line, logged)[0] == re.search(line, own)[0]
    assert "2 hosts (ml.c5.xlarge) under direct" in logged


def test_a_real_install_is_found_in_the_log(solo):
    job = solo({"t.py": "", "requirements.txt": "six"}).run()
    transcript = Transcript("job", "algo-1", ["algo-1"], "")
    for number, line in enumerate(job.err.text.splitlines()):
        transcript.add(line, number)
    (report,) = transcript.reports
    assert [span.activity for span in report.attempts[0].timeline] == ["wait", "install", "run"]
    assert report.result == "succeeded"


def test_a_refusal_names_the_permissions(report, api):
    refused = report(status=1, variables={"AWS_ENDPOINT_URL_CLOUDWATCH_LOGS": api.url})
    assert "logs:GetLogEvents" in refused.stderr and "Traceback" not in refused.stderr
