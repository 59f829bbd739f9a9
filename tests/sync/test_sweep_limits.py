"""The deadlines of the last sweep, on a simulated clock: the longest is half an hour."""

import math

import pytest

from trainlaunch.sync import handle
from trainlaunch.sync.files import Notice, Target

pytestmark = pytest.mark.quick


class EndlessUpload:
    """Both the clock and the helper: time passes only while the launcher waits."""

    def __init__(self, progress_until):
        self.now, self.progress_until = 0, progress_until
        self.closed = False

    def monotonic(self):
        return self.now

    def start(self, target, reports_to):
        self.account = reports_to
        return self

    def sweep(self):
        pass

    def wait(self, seconds):
        self.now += math.ceil(seconds)
        assert self.now < 10_000, "the sweep never gave up"
        if self.now <= self.progress_until:
            self.account.enter(Notice.PROGRESS)
        return False

    def close(self):
        self.closed = True


@pytest.mark.parametrize(
    ("succeeded", "progress_until", "stopped_at", "limit", "reason"),
    [
        (True, 0, None, 60, "no upload succeeded for 60 s"),
        (True, 500, None, 560, "no upload succeeded for 60 s"),
        (True, math.inf, None, 1800, "the 1800 s for the last uploads ran out"),
        (False, 0, None, 20, "no upload succeeded for 20 s"),
        (False, math.inf, None, 600, "the 600 s for the last uploads ran out"),
        (True, math.inf, -100, 16, "the stop's time ran out"),
        (True, math.inf, -115, 5, "the stop's time ran out"),
    ],
)
def test_the_sweep_gives_up_and_lists_the_rest(
    tmp_path, monkeypatch, caplog, succeeded, progress_until, stopped_at, limit, reason
):
    upload = EndlessUpload(progress_until)
    monkeypatch.setattr(handle, "time", upload)
    monkeypatch.setattr(handle, "Uploader", upload.start)
    (tmp_path / "loss.png").write_text("x")

    sync = handle.Sync(Target(str(tmp_path), "s3://bucket/job", None, None))
    sync.finish(succeeded=succeeded, stopped_at=lambda: stopped_at, seconds_until_kill=120)

    assert upload.now == limit + 1
    assert upload.closed
    assert f"loss.png: {reason}" in caplog.messages[-1]
