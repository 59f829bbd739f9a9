"""The end of a sync, and what it does when S3 or the uploader fails."""

import signal
import sys

import pytest

from harness import is_gone
from syncing import PART, library_call, until

pytestmark = pytest.mark.every_python


def test_a_dead_uploader_is_replaced_and_repeats_nothing(sync, proxy):
    job = sync("""
        write("early")
        pause()
        write("second")
        pause()
        write("meanwhile")
        pause()
        write("last")
    """).start(proxy.variables)
    job.arrives({"early": "x"}).resume().arrives({"second": "x"})
    first = job.uploader()
    first.suspend()
    job.resume().paused()
    first.kill()
    job.arrives({"meanwhile": "x"}).resume()
    job.loses_nothing(dict.fromkeys(["early", "second", "meanwhile", "last"], "x"))
    assert "Restarting the uploader of intermediate output: killed by signal 9" in job.log
    assert proxy.count(b"/early ") == 1


def test_an_uploader_that_cannot_start_leaves_a_list(sync):
    job = sync("write('a'); write('b/c')").start({"S3_ENDPOINT_URL": "not an address"}).ends()
    assert list(job.lost()) == ["a", "b/c"]
    assert job.lost()["a"].startswith("the uploader died: ValueError: Invalid endpoint")


def test_a_refusal_is_listed_without_waiting_for_a_deadline(sync):
    job = sync("write('a'); write('b\\nc')", bucket="missing").start().ends()
    assert list(job.lost()) == ["a", r"'b\nc'"]
    assert all("NoSuchBucket" in reason for reason in job.lost().values())
    assert "Giving up" not in job.log


def with_limit(stalled):
    """`train`, with another limit for a last sweep that makes no progress after a failure."""
    code = (
        "from trainlaunch import main; from trainlaunch.sync import handle\n"
        f"handle._OTHERWISE = handle._OTHERWISE.replace(stalled={stalled}); main()"
    )
    return sys.executable, "-c", code


@pytest.mark.parametrize("ending, status", [("", 0), ("sys.exit(3)", 3)])
def test_an_outage_is_ridden_out(sync, proxy, ending, status):
    proxy.admit = lambda request: proxy.count(b"/0 ") > 5
    job = sync(f"for n in range(3): write(str(n))\n{ending}").start(proxy.variables)
    job.loses_nothing({"0": "x", "1": "x", "2": "x"}, status)
    assert "warning: Cannot upload the intermediate file" in job.log


def test_a_broken_part_does_not_cost_those_already_sent(sync, proxy):
    proxy.admit = lambda request: b"partNumber=2" not in request or proxy.count(b"partNumber=2") > 3
    job = sync(f"write(base / 'large', 'a' * {PART + 1}); os.rename(base / 'large', 'large')")
    job.start(proxy.variables).loses_nothing({"large": "a" * (PART + 1)})
    assert proxy.count(b"partNumber=1") == 1


def test_a_file_that_never_arrives_is_given_up(sync, proxy):
    proxy.admit = lambda request: b"/lost " not in request
    job = sync("write('lost'); write('kept'); pause(); sys.exit(3)")
    job.start(proxy.variables, with_limit(2)).arrives({"kept": "x"}).resume()
    assert job.ends(3).stored() == {"kept": "x"}
    assert list(job.lost()) == ["lost"]
    assert "Giving up on intermediate output: no upload succeeded for 2 s" in job.log


def test_an_uploader_that_hangs_is_given_up(sync):
    job = sync("write('kept'); pause(); write('lost'); pause()").start(argv=with_limit(2))
    uploader = job.arrives({"kept": "x"}).uploader()
    uploader.suspend()
    job.resume().paused().job.process.terminate()
    job.job.wait()
    assert job.lost()["lost"] == "no upload succeeded for 2 s"
    assert is_gone(uploader.pid)


def test_the_sweep_ends_before_the_platform_kills_the_host(sync, proxy):
    proxy.admit = lambda request: False
    # The launcher is told that its stop came long ago.
    code = "import time; sync.finish(succeeded=True, stopped_at=lambda: time.monotonic() - 200, seconds_until_kill=120)"
    assert "the stop's time ran out" in library_call(sync(""), code, proxy.variables).ends().log


def test_join_waits_for_a_result_file_and_boto3_stays_out_of_the_launcher(sync):
    code = """
        sync.join(0)
        (output / "intermediate/b").write_text("x")
        (output / "success").touch()
        sync.join()
        sync.join()
        sync.finish(succeeded=True)
        assert not {"boto3", "botocore"} & set(sys.modules)
        os._exit(0)
    """
    library_call(sync(""), code).loses_nothing({"a": "x", "b": "x"})


def test_a_caller_that_never_joins_still_gets_the_sweep(sync):
    library_call(sync(""), "").loses_nothing({"a": "x"})


def test_the_uploader_dies_with_a_killed_launcher_even_in_mid_request(sync, proxy):
    proxy.hold()
    job = library_call(sync(""), "signal.pause()", proxy.variables)
    until(lambda: proxy.requests)
    uploader = job.uploader()
    job.job.process.kill()
    until(lambda: is_gone(uploader.pid))
    job.ends(-signal.SIGKILL)
