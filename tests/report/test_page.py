"""The page of `train report --html`, in a real browser that has no network."""

import pytest

from browser import CHROMIUM, DESKTOP, PHONE, chromium
from reports import STORED, large_job, save, stored, train_report

MARKUP = '"></pre></title><script>hit=1</script><img src="http://127.0.0.1:9/" onerror="hit=1">'


@pytest.fixture(scope="module")
def browser(program):
    program(CHROMIUM)
    with chromium() as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    def show(job, *arguments, **how):
        train_report(job, "--html", page := tmp_path / "page.html", *arguments)
        browser.open(page, **how)
        assert (browser.requests, browser.complaints) == ([page.as_uri()], [])
        assert all(browser.each("img", "e.naturalWidth > 0"))
        return browser

    return show


def assert_fits(page):
    for width in (PHONE, DESKTOP):
        page.resize(width)
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_hang_after_a_restart(show, tmp_path):
    (log := tmp_path / "job.log").write_text(
        "[rank 0] loss=2\n[rank 1] loss=nan\n[rank 0] loss=1\n"
    )
    page = show(STORED, "--log", log, "--metric", r"loss=loss=(\S+)")
    parts = ["cause", "stacks", "life", "timeline", "failures", "metrics", "usage", "hosts"]
    assert page.each("body > [id]", "e.id") == parts
    assert "rank 2 on algo-1 in load_batch (train.py:3)" in page.each("#cause .reason")[0]
    assert page.each("#timeline summary .blamed") == ["failed on algo-1 rank 3", "hung"]
    assert len(page.each("#timeline .lane")) == 4
    assert page.each("#metrics .legend li") == ["rank 0", "rank 1"]
    assert page.each("#metrics .note") == ["3 values, the last 1. Not drawn: 1 NaN or infinite."]
    assert page.each("#usage figcaption b") == ["Busy cores", "Memory", "GPU use", "GPU memory"]
    assert_fits(page)


def test_64_hosts_of_8_ranks_with_a_report_missing(show, tmp_path):
    page = show(save(tmp_path, *large_job()))
    assert page.each("#cause .reason") == ["algo-38 rank 299: train.py was killed by SIGKILL"]
    assert page.each(".warning")[0].startswith("There is no report from algo-50.")
    assert page.each("#stacks .group summary")[0] == "rank 100 on algo-13"
    assert (len(page.each("#timeline .lane")), page.each("#timeline .absent")) == (
        64,
        ["no report"],
    )
    assert "algo-38 rank 299 (highest, failed)" in page.each("#usage .legend li")
    assert page.each("#hosts .host[open] summary b") == ["algo-38"]
    names = page.each("#hosts th[scope=row]", "e.textContent")
    assert sum(name.startswith("rank ") for name in names) == 63 * 8
    # Four screens.
    assert page.evaluate("document.documentElement.scrollHeight") < 3600
    assert_fits(page)


def with_markup(value, key=None):
    if isinstance(value, dict):
        is_table = key in ("cores", "memory", "gpu_percent", "gpu_memory", "free")
        return {k + MARKUP * is_table: with_markup(v, k) for k, v in value.items()}
    if isinstance(value, list):
        return [with_markup(item) for item in value]
    return value + MARKUP if isinstance(value, str) else value


def test_the_scripts_text_stays_text(show, tmp_path):
    job = save(tmp_path, {**with_markup(stored("algo-1")), "host": "algo-1", "hosts": ["algo-1"]})
    (log := tmp_path / "job.log").write_text(f"loss=1\nloss={MARKUP}\n")
    page = show(job, "--log", log, "--metric", "<script>$x^$=loss=(.*)", obey_policy=False)
    assert page.evaluate("typeof hit") == "undefined"
    assert page.each("script, [onerror]") == []
    assert page.each("#cause .reason")[0].endswith(MARKUP)
    assert page.each("#metrics figcaption b") == ["<script>$x^$"]
    assert_fits(page)


def test_a_job_that_never_ran_its_script(show, tmp_path):
    page = show(save(tmp_path, {**stored("algo-1"), "attempts": [], "samples": [], "failures": []}))
    assert page.each("body > [id]", "e.id") == ["cause", "usage", "hosts"]
    assert page.each("#usage .note")[0].startswith("There are no samples.")
