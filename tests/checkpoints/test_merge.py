"""The rules by which the hosts' folders become one, on real folders in one process."""

import concurrent.futures
import os
import shutil
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoint_files import put, torch_file, tree_of
from trainlaunch import LaunchError
from trainlaunch.checkpoints.folder import SharedFolder
from trainlaunch.checkpoints.merge import FILE, FOLDER, Orders, Version, merge
from trainlaunch.checkpoints.sharing import Sharing
from trainlaunch.checkpoints.transport import SharingClient, SharingServer

pytestmark = pytest.mark.quick

MARKERS = (".uploaded", ".ignore")
LARGE = os.urandom(300_000)


class Hosts:
    def __init__(self, directory, start=None, names=("a", "b", "c")):
        self.paths = [Path(directory, name) for name in names]
        for path in self.paths:
            put(path, start or {})
        self.folders = [SharedFolder(str(path), MARKERS) for path in self.paths]
        self.begin()

    def begin(self):
        for folder in self.folders:
            folder.note_start({})

    def put(self, index, tree):
        """Returns once the file system's clock has moved on."""
        put(self.paths[index], tree)
        with tempfile.TemporaryFile() as first:
            while True:
                with tempfile.TemporaryFile() as later:
                    if os.stat(later.fileno()).st_ctime_ns > os.stat(first.fileno()).st_ctime_ns:
                        return

    def share(self):
        names = [str(index) for index in range(len(self.paths))]
        servers = [SharingServer("127.0.0.1", 20) for _ in names]

        def share(name, server, folder):
            try:
                Sharing(name, names, ("127.0.0.1", servers[0].port), server, "t").share(
                    {"f": folder}
                )
            finally:
                server.close()

        with concurrent.futures.ThreadPoolExecutor(len(names)) as pool:
            list(pool.map(share, names, servers, self.folders))
        self.begin()
        return [tree_of(path) for path in self.paths]


def test_all_files_the_newest_of_each_and_the_deletions(tmp_path):
    hosts = Hosts(tmp_path, {"kept": b"0", "last": b"0", "old": {"x": b"0"}, "used": {"x": b"0"}})
    hosts.put(2, {"last": b"2", "new": {"2": LARGE}, "used": {"2": b""}})
    hosts.put(1, {"last": b"1", "new": {"1": b"1", "a\n\udcff": b"odd"}})
    # A time that a program has set says nothing of which is the newest.
    os.utime(tmp_path / "b/last", (0, 0))
    (tmp_path / "a/link").symlink_to("new")
    for name in ("old", "used"):
        shutil.rmtree(tmp_path / "a" / name)
    expected = {
        "kept": b"0",
        "last": b"1",
        "link": "-> new",
        "new": {"1": b"1", "2": LARGE, "a\n\udcff": b"odd"},
        "used": {"2": b""},
    }
    assert hosts.share() == [expected] * 3


def test_only_what_differs_is_copied_and_all_agree_on_the_times(tmp_path):
    hosts = Hosts(tmp_path, {"restored": LARGE})
    for index in range(3):
        middle = LARGE[:150_000] + bytes([index // 2]) + LARGE[150_000:]
        hosts.put(index, {"same": LARGE, "middle": middle, f"step-{index}": {"x": b""}})

    def inodes(name):
        return [(path / name).stat().st_ino for path in hosts.paths]

    before = inodes("restored"), inodes("same")
    assert [tree["middle"] for tree in hosts.share()] == [middle] * 3
    assert (inodes("restored"), inodes("same")) == before
    for name in ("same", "middle", "step-0", "step-1", "step-2/x"):
        assert len({(path / name).stat().st_mtime_ns for path in hosts.paths}) == 1, name


def test_hosts_with_one_file_system_copy_nothing_between_them(tmp_path, monkeypatch):
    hosts = Hosts(tmp_path, names=("a", "b", "a"))
    hosts.put(1, {"x": b"1"})
    assert hosts.share() == [{"x": b"1"}] * 3
    monkeypatch.setattr(SharedFolder, "listing", None)
    hosts = Hosts(tmp_path, names=("a", "a"))
    hosts.put(0, {"y": b"2"})
    assert hosts.share() == [{"x": b"1", "y": b"2"}] * 2


@pytest.mark.parametrize(
    "name, is_new, keeps_whole",
    [("s.pt", True, True), ("s.ckpt", False, True), ("s.pt", False, False)],
)
def test_half_a_file_wins_only_where_the_whole_one_would_mix_two_steps(
    tmp_path, name, is_new, keeps_whole
):
    whole = torch_file()
    hosts = Hosts(tmp_path, {} if is_new else {name: whole}, "ab")
    hosts.put(0, {name: whole} if is_new else {})
    hosts.put(1, {name: whole[:99]})
    assert hosts.share() == [{name: whole if keeps_whole else whole[:99]}] * 2


def test_the_platforms_markers_stay_where_they_are_and_keep_no_folder_alive(tmp_path):
    hosts = Hosts(tmp_path, {"old": {"x": b"0", "x.uploaded": b""}}, "ab")
    shutil.rmtree(tmp_path / "a/old")
    hosts.put(0, {"y.uploaded": b"", "z.ignore": b""})
    assert hosts.share() == [{"y.uploaded": b"", "z.ignore": b""}, {}]


def test_copies_are_withdrawn_unless_changed_even_after_two_restarts(tmp_path):
    hosts = Hosts(tmp_path, names="ab")
    hosts.put(0, {"step": {"0": b"0"}, "only": {"x": b"0"}, "log": b"0"})
    hosts.put(1, {"step": {"1": b"1"}})
    hosts.share()
    hosts.put(0, {"only": {"x": b"again"}})
    hosts.share()
    hosts.put(1, {"log": b"its own now"})
    for folder in hosts.folders:
        folder.withdraw_copies(spared="/none")
    assert tree_of(tmp_path / "a") == {"step": {"0": b"0"}, "only": {"x": b"again"}, "log": b"0"}
    assert tree_of(tmp_path / "b") == {"step": {"1": b"1"}, "log": b"its own now"}


NAMES = st.sampled_from(["x", "y", "d/x", "d/y", "d/e/x"])
CHANGES = st.lists(st.tuples(st.integers(0, 2), NAMES, st.booleans()), max_size=5)


@settings(max_examples=20)
@given(st.lists(CHANGES, min_size=1, max_size=3))
def test_whatever_the_hosts_do_the_last_write_that_is_left_wins(attempts):
    with tempfile.TemporaryDirectory() as directory:
        hosts, expected, count = Hosts(directory), {}, 0
        for changes in attempts:
            written, deleted = {}, set()
            for index, name, is_write in changes:
                path, count = hosts.paths[index] / name, count + 1
                if is_write:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    hosts.put(index, {name: b"%d" % count})
                    written[index, name] = count
                elif path.exists():
                    path.unlink()
                    written.pop((index, name), None)
                    deleted.add(name)
            expected = {name: expected[name] for name in expected.keys() - deleted}
            expected.update(
                {name: n for (_, name), n in sorted(written.items(), key=lambda w: w[1])}
            )
            first, *others = hosts.share()
            assert others == [first] * 2
            files = (path for path in hosts.paths[0].rglob("*") if path.is_file())
            assert {
                str(p.relative_to(hosts.paths[0])): int(p.read_text()) for p in files
            } == expected


def test_a_file_does_not_replace_a_folder_that_holds_new_work():
    folder = {"x": Version(FOLDER, is_new=True), "x/y": Version(FILE, is_new=True)}
    with pytest.raises(LaunchError, match="x is a file on b, and a folder on a"):
        merge({"a": folder, "b": {"x": Version(FILE, written=1, is_new=True)}})


@pytest.mark.parametrize("name", ["../out/x", "/out/x", "link/x", "d/../../out/x", ""])
def test_nothing_lands_or_is_deleted_outside(tmp_path, name):
    put(tmp_path, {"in": {"d": {}}, "out": {"x": b"kept"}})
    (tmp_path / "in/link").symlink_to("../out")
    folder = SharedFolder(str(tmp_path / "in"), ())
    with pytest.raises(LaunchError, match="would lie outside"):
        folder.write(name, Version(FILE), [])
    with pytest.raises(LaunchError, match="would lie outside"):
        folder.make_ready(Orders(delete=[name]))
    assert tree_of(tmp_path / "out") == {"x": b"kept"}


def test_only_the_token_fetches_and_only_listed_files(tmp_path):
    put(tmp_path, {"in": {"x": b"weights"}, "secret": b"no"})
    (tmp_path / "in/link").symlink_to("../secret")
    folder, server = SharedFolder(str(tmp_path / "in"), ()), SharingServer("127.0.0.1", 20)
    folder.listing()
    server.open_file = lambda _, name: folder.open(name)
    server.admit("right")

    def fetch(token, name):
        files = SharingClient(token, 20).fetch("a", ("127.0.0.1", server.port), "f", {name: 7})
        return [b"".join(map(bytes, pieces)) for _, pieces in files]

    try:
        assert fetch("right", "x") == [b"weights"]
        for token, name in [("wrong", "x"), ("", "x"), ("right", "../secret"), ("right", "link")]:
            with pytest.raises(LaunchError, match=r"has refused this host|no file that has been"):
                fetch(token, name)
    finally:
        server.close()


def test_a_slow_listing_holds_no_script_up_and_misses_no_change(tmp_path, monkeypatch):
    hosts, walk, goes_on = Hosts(tmp_path, {"x": b"0"}, "ab"), SharedFolder._walk, threading.Event()
    monkeypatch.setattr("trainlaunch.checkpoints.folder._LISTING_SECONDS", 0)
    monkeypatch.setattr(SharedFolder, "_walk", lambda self: goes_on.wait() and walk(self))
    hosts.begin()
    # Twice, because the file system's clock lags behind the system's.
    for _ in range(2):
        hosts.put(1, {"x": b"1"})
    os.utime(tmp_path / "b/x", (0, 0))
    goes_on.set()
    assert hosts.share() == [{"x": b"1"}] * 2
