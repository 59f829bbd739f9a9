"""The report's size, and the thinning of samples."""

import json

import pytest

from trainlaunch import Failure, Outcome
from trainlaunch.diagnosis.report import Knowledge, build_report, encode
from trainlaunch.model import events
from trainlaunch.model.samples import Sample, Series

pytestmark = pytest.mark.quick


def report_of(env, outcome, samples):
    known = Knowledge(outcome.events, outcome, samples, "mpi")
    built = build_report(env, known, memory_limit=1, now=0)
    text = encode(built, str)
    assert len(text) < 5_000_000
    return json.loads(text)


def test_a_month_of_samples_keeps_its_span_its_peak_and_its_end(load):
    series, ranks, count = Series(), [f"rank {n}" for n in range(8)], 31 * 24 * 60
    for minute in range(1, count + 1):
        memory = dict.fromkeys(ranks, 9e10 if minute == 12345 else 1e10)
        series.add(Sample(60.0 * minute, 60, dict.fromkeys(ranks, 1 / 3), memory))
    report = report_of(load(), Outcome(), series.samples)
    samples = report["samples"]
    assert 500 < len(samples) < 1100 and not report["shortened"]
    assert sum(sample["seconds"] for sample in samples) == pytest.approx(60 * count)
    assert max(sample["memory"]["rank 7"] for sample in samples) == 9e10
    assert {sample["cores"]["rank 0"] for sample in samples} == {0.333}
    assert [sample["seconds"] for sample in samples[-30:]] == [60] * 30


def test_of_thousands_of_attempts_the_first_and_last_stay(load):
    ends = [events.AttemptEnded(n, n, Failure("a", str(n), "x" * 900)) for n in range(2000)]
    report = report_of(load(), Outcome(ends[-1].cause, events=tuple(ends)), [])
    assert report["shortened"]
    assert [report["failures"][n]["summary"] for n in (0, -1)] == ["0", "1999"]
    assert [report["attempts"][n]["number"] for n in (0, -1)] == [0, 1999]
