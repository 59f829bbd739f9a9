"""Whatever an archive holds, and however it is damaged."""

import io
import os
import stat
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from trainlaunch import LaunchError
from trainlaunch.staging import folder as folder_module
from trainlaunch.staging.fetch import fetch

pytestmark = pytest.mark.quick

FILE, FOLDER, LINK, HARD = tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


def tar_bytes(members, mode="w"):
    """Each file's content is its own number."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=mode) as tar:
        for number, (name, kind, target) in enumerate(members):
            member, content = tarfile.TarInfo(name), b"%d" % number * (kind == FILE)
            member.type, member.linkname, member.size = kind, target, len(content)
            tar.addfile(member, io.BytesIO(content))
    return data.getvalue()


def zip_bytes(members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for number, (name, kind, target) in enumerate(members):
            member = zipfile.ZipInfo(name + "/" * (kind == FOLDER))
            member.external_attr = (stat.S_IFLNK if kind == LINK else stat.S_IFREG) << 16
            archive.NameToInfo.clear()
            if kind in (FILE, FOLDER, LINK):
                archive.writestr(member, target if kind == LINK else str(number))
    return data.getvalue()


def unpacked(top, data):
    (top / "a.tar").write_bytes(data)
    fetch(str(top / "a.tar"), str(top / "in/code"))
    return top / "in/code"


steps = st.lists(st.sampled_from(["a", "b", "code", ".", "..", "secret"]), min_size=1, max_size=3)
paths = st.builds(str.__add__, st.sampled_from(["", "", "", "/", "TOP/"]), steps.map("/".join))
kinds = st.sampled_from([FILE, FILE, FOLDER, LINK, LINK, HARD, tarfile.FIFOTYPE])


@settings(max_examples=400)
@given(
    st.lists(st.tuples(paths, kinds, paths), max_size=6), st.sampled_from([tar_bytes, zip_bytes])
)
@example([("a", FILE, ""), ("../a", FILE, ""), ("/a", FILE, ""), ("a", LINK, "b")], tar_bytes)
@example([("/a", FILE, ""), ("a/b", FILE, "")], tar_bytes)
@example([("a", LINK, ".."), ("a/secret", FILE, "")], tar_bytes)
@example([("a", LINK, "b/../secret"), ("b", LINK, ".")], tar_bytes)
@example([("a", LINK, "../code/b"), ("b", HARD, "../secret")], tar_bytes)
def test_nothing_leaves_the_folder_or_replaces_a_real_member(members, pack):
    with tempfile.TemporaryDirectory() as name:
        top = Path(name).resolve()
        (top / "in").mkdir()
        (top / "in/secret").write_text("kept")
        members = [(n.replace("TOP", name), k, t.replace("TOP", name)) for n, k, t in members]
        code = unpacked(top, pack(members))
        assert sorted(os.listdir(top)) == ["a.tar", "in"]
        assert sorted(os.listdir(top / "in")) == ["code", "secret"]
        assert ((top / "in/secret").read_text(), (top / "in/secret").stat().st_nlink) == ("kept", 1)
        for folder, folders, files in os.walk(code):
            for entry in (*folders, *files):
                assert f"{os.path.realpath(f'{folder}/{entry}')}/".startswith(f"{code}/")
        real = [(os.path.normpath(n), k, at) for at, (n, k, _) in enumerate(members) if n[0] != "/"]
        real = [member for member in real if member[0].split("/")[0] not in (".", "..")]
        last = {path: at for path, kind, at in real if kind == FILE}
        for path, at in last.items():
            # Members that need one name for both a file and a folder cannot all be there.
            rivals = [
                other
                for other, kind, _ in real
                if (kind != LINK and (other.startswith(path + "/") or path.startswith(other + "/")))
                or (other, kind) == (path, FOLDER)
            ]
            if not rivals:
                assert not (code / path).is_symlink()
                assert (code / path).read_text() == str(at)


def test_links_inside_the_code_and_absolute_names_are_kept(tmp_path):
    members = [("l", LINK, "d/f"), ("./d/f", FILE, ""), ("h", HARD, "./d/f"), ("/abs", FILE, "")]
    code = unpacked(tmp_path, tar_bytes(members))
    assert [(code / name).read_text() for name in ("l", "h", "abs")] == ["1", "1", "3"]


def test_a_tar_that_ends_with_a_zip_is_a_tar(tmp_path):
    (tmp_path / "model.pt").write_bytes(zip_bytes([("weights", FILE, "")]))
    with tarfile.open(tmp_path / "packed", "w") as tar:
        tar.add(tmp_path / "model.pt", "model.pt")
    assert os.listdir(unpacked(tmp_path, (tmp_path / "packed").read_bytes())) == ["model.pt"]


@pytest.mark.parametrize(
    "system, stored",
    [(3, "d/é.py".encode()), (0, "d\\é.py".encode("cp437")), (3, None), (0, None)],
    ids=["macOS", "Windows", "marked as UTF-8", "marked on Windows"],
)
def test_the_names_in_a_zip(tmp_path, system, stored):
    """zipfile marks every name that is not ASCII, so the others are put in afterwards."""
    data, member = io.BytesIO(), zipfile.ZipInfo("?" * len(stored) if stored else "d/é.py")
    member.create_system = system
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr(member, "text")
    packed = data.getvalue().replace(b"?" * len(stored), stored) if stored else data.getvalue()
    assert (unpacked(tmp_path, packed) / "d/é.py").read_text() == "text"


THREE = [(name, FILE, "") for name in "abc"]


@given(st.sampled_from(["w", "w:gz", "w:bz2", "zip"]), st.floats(0, 1), st.booleans())
def test_damage_gives_an_error_and_no_files_or_else_every_file(mode, where, cut):
    data = bytearray(zip_bytes(THREE) if mode == "zip" else tar_bytes(THREE, mode))
    at = int(where * (len(data) - 1))
    # A plain tar file has no checksum of its contents, nor a zip of its table.
    if cut or mode in ("w", "zip"):
        del data[at:]
    else:
        data[at] ^= 0x55
    with tempfile.TemporaryDirectory() as name:
        try:
            unpacked(Path(name), data)
            expected = {"a": "0", "b": "1", "c": "2"}
        except LaunchError as error:
            assert "cut short or damaged" in str(error)
            expected = {}
        assert {p.name: p.read_text() for p in Path(name, "in/code").iterdir()} == expected


@pytest.mark.parametrize("pack", [tar_bytes, zip_bytes])
def test_too_many_members(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(folder_module, "MOST_FILES", 2)
    with pytest.raises(LaunchError, match="more than 2 files"):
        unpacked(tmp_path, pack(THREE))
    assert os.listdir(tmp_path / "in/code") == []


def test_a_header_cannot_claim_the_memory(tmp_path):
    header = tarfile.TarInfo("x")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 4 * 10**9
    with pytest.raises(LaunchError, match="cut short or damaged"):
        unpacked(tmp_path, header.tobuf(tarfile.GNU_FORMAT) + bytes(4096))
