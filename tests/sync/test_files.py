"""Which intermediate files reach S3, however they are made."""

from pathlib import Path

import pytest

from syncing import under_limit

pytestmark = pytest.mark.every_python


@pytest.mark.parametrize("means", ["inotify", "none", "too few watches"])
def test_files_arrive_while_the_job_runs_however_they_are_made(sync, no_inotify, means):
    job = sync("""
        write("first")
        pause()
        write("a/b/c/deep", "deep")
        write("empty", "")
        write("renamed.tmp", "renamed"); os.rename("renamed.tmp", "renamed")
        write(base / "outside", "moved in"); os.rename(base / "outside", "moved")
        write(base / "tree/sub/leaf", "leaf"); os.rename(base / "tree", "tree")
        write(base / "target", "linked"); os.symlink(base / "target", "soft"); os.link(base / "target", "hard")
        os.symlink(".", "circle"); os.symlink("nowhere", "dangling"); os.mkfifo("pipe")
        pause()
        os.rename("tree", "new")
        write("tree/sub/again", "again")
        pause()
        write("new/sub/later", "later")
        write("first", "y")
        pause()
    """)
    if means == "too few watches":
        job.start(argv=under_limit("max_inotify_watches", 2))
    else:
        job.start(no_inotify if means == "none" else None)
    made = {"a/b/c/deep": "deep", "empty": "", "renamed": "renamed", "moved": "moved in"}
    made.update({"tree/sub/leaf": "leaf", "soft": "linked", "hard": "linked"})
    renamed = {"new/sub/leaf": "leaf", "tree/sub/again": "again"}
    later = {"new/sub/later": "later", "first": "y"}
    for step in ({"first": "x"}, made, renamed, later):
        job.arrives(step).resume()
    stored = job.ends().stored()
    stored.pop("renamed.tmp", None)
    assert stored == {**made, **renamed, **later}
    assert ("Polling for intermediate output" in job.log) == (means != "inotify")
    assert "NOT UPLOADED" not in job.log


def test_with_no_inotify_instance_left_it_polls(sync):
    job = sync("write('a'); pause()").start(argv=under_limit("max_inotify_instances", 0))
    job.arrives({"a": "x"}).resume().loses_nothing({"a": "x"})
    assert "Polling for intermediate output, because inotify is not available" in job.log


@pytest.mark.parametrize("ending", ["success", "failure", "stop"])
def test_the_sweep_takes_the_last_versions_and_files_never_closed(sync, ending):
    job = sync(f"""
        def end(*_):
            for n in range(30):
                write(str(n), "x" * (n % 2))
                write("a/b/live", str(n))
            os.write(log, b" last")
            os._exit({3 if ending == "failure" else 0})
        signal.signal(signal.SIGTERM, end)
        log = os.open("log", os.O_WRONLY | os.O_CREAT)
        os.write(log, b"first")
        write("a/b/live", "first")
        pause()
        end()
    """).start()
    job.arrives({"a/b/live": "first"})
    # Open beyond the script's life, so that no close can announce it.
    with open(f"{job.folder}/held", "w") as held:
        print("held", end="", file=held, flush=True)
        if ending == "stop":
            job.paused().job.process.terminate()
        else:
            job.resume()
        expected = {str(n): "x" * (n % 2) for n in range(30)}
        expected.update({"a/b/live": "29", "log": "first last", "held": "held"})
        job.loses_nothing(expected, 3 if ending == "failure" else 0)


@pytest.mark.parametrize("polling", [False, True])
def test_a_rewrite_that_changes_neither_size_nor_times_wins(sync, no_inotify, polling):
    job = sync("""
        write("stamped", "old"); os.utime("stamped", (1, 1))
        write(base / "mapped", "...")
        with open(base / "mapped", "r+b") as file:
            # Only the first store into a clean page moves the file's times.
            memory = mmap.mmap(file.fileno(), 3)
        memory[:] = b"old"
        os.rename(base / "mapped", "mapped")
        pause()
        write("stamped", "new"); os.utime("stamped", (1, 1))
        memory[:] = b"new"
    """).start(no_inotify if polling else None)
    job.arrives({"stamped": "old", "mapped": "old"}).resume()
    job.loses_nothing({"stamped": "new", "mapped": "new"})


def test_odd_names_arrive_and_an_impossible_one_is_listed(sync):
    names = ["a b", "a+b", "a%20b", "?#&=", "é/名前", "line\nbreak", "-rf", ".hidden", "q\"'", "~"]
    too_long = "/".join(["n" * 250] * 5)
    job = sync(f"""
        for name in {names!a}:
            write(name, ascii(name))
        write(os.fsdecode(b"latin-\\xe9"))
        pause()
        write({too_long!r})
    """).start()
    expected = {"latin-%E9": "x", **{name: ascii(name) for name in names}}
    job.arrives(expected)
    assert job.resume().ends().stored() == expected
    assert list(job.lost()) == [too_long]


def test_an_overflow_of_the_event_queue_loses_nothing(sync):
    events = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    job = sync(f"""
        write("same", "old"); write("kept"); write("a"); write("b")
        pause()
        # The kernel merges equal neighbours, hence two names.
        for _ in range({events} // 2 + 1):
            os.close(os.open("a", os.O_WRONLY)); os.close(os.open("b", os.O_WRONLY))
        write("same", "new"); write("unseen/file")
        pause()
        write("unseen/later")
        pause()
    """).start()
    expected = {"same": "old", "kept": "x", "a": "x", "b": "x"}
    uploader = job.arrives(expected).uploader()
    uploader.suspend()
    job.resume().paused()
    uploader.resume()
    job.arrives({"same": "new", "unseen/file": "x"}).resume().arrives({"unseen/later": "x"})
    job.resume().loses_nothing({**expected, "same": "new", "unseen/file": "x", "unseen/later": "x"})


def test_the_folder_may_be_replaced_and_the_script_may_write_its_own_failure_file(sync):
    job = sync("""
        write("before")
        pause()
        write(base / "output/failure", "my reason")
        os.chdir(base); shutil.rmtree(folder)
        write(folder / "after")
        pause()
        write(folder / "last")
        sys.exit(1)
    """).start()
    job.arrives({"before": "x"}).resume().arrives({"after": "x"}).resume()
    job.loses_nothing({"before": "x", "after": "x", "last": "x"}, 1)


def test_a_folder_that_exists_is_left_to_the_platform(sync):
    job = sync("write('a')")
    job.folder.mkdir(parents=True)
    job.start().loses_nothing({})


def test_a_destination_outside_s3_is_a_warning(solo):
    script = "import os; open(os.environ['SM_OUTPUT_INTERMEDIATE_DIR'] + '/a', 'w').close()"
    job = solo({"t.py": script}, {"sagemaker_s3_output": "file:///out"}).run()
    assert job.status == 0, job.err.text
    assert "file:///out is not an S3 address" in job.err.text


def test_a_link_to_a_folder_elsewhere_is_listed(sync):
    job = sync(
        "write(base / 'logs/a'); os.symlink(base / 'logs', 'out'); write('d/a'); os.symlink('d', 'in')"
    )
    assert job.start().ends().lost() == {"out": "it is a link to a folder elsewhere"}
