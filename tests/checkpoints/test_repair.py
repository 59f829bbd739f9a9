"""Which checkpoints are set aside at a start, and what a failed load's reason says."""

import pytest

from checkpoint_files import (
    changed,
    deepspeed,
    distributed,
    lightning_file,
    put,
    safetensors_file,
    torch_file,
    trainer,
    tree_of,
)
from harness import settings
from trainlaunch.checkpoints.repair import ASIDE, set_aside_incomplete

pytestmark = pytest.mark.quick

MARKERS = (".sagemaker-uploading", ".sagemaker-uploaded", ".sagemaker-ignore")
TORCH, TENSORS = torch_file(), safetensors_file()
SHARDED = {"model-00001-of-00002.safetensors": TENSORS}
INDEX = {
    "model.safetensors.index.json": b'{"weight_map": {"w": "model-00002-of-00002.safetensors"}}'
}


def repair(folder):
    return set_aside_incomplete(str(folder), MARKERS, may_be_written=False)


@pytest.mark.parametrize(
    "name, whole, newest, flaw",
    [
        ("checkpoint-{}", trainer(), changed(trainer(), trainer_state=None), "trainer_state.json"),
        ("checkpoint-{}", trainer(), changed(trainer(), trainer_state=5), "trainer_state.json"),
        ("checkpoint-{}", trainer(), changed(trainer(), rng_state_2=None), "lacks rng_state_2.pth"),
        ("checkpoint-{}", trainer(), changed(trainer(), model=None), "lacks its weights"),
        ("checkpoint-{}", trainer(), changed(trainer(), model=-1), "safetensors is truncated"),
        ("checkpoint-{}", trainer(), changed(trainer(), model=20), "safetensors is truncated"),
        ("checkpoint-{}", trainer(), changed(trainer(), optimizer=0), "optimizer.pt is truncated"),
        ("checkpoint-{}", trainer(), changed(trainer(), optimizer=None), "lacks optimizer.pt"),
        ("checkpoint-{}", trainer(), {**changed(trainer(), model=None), **SHARDED}, "the index"),
        ("checkpoint-{}", trainer(), {**trainer(), **SHARDED, **INDEX}, "lacks model-00002"),
        ("checkpoint-{}", trainer(), {"rng_state_1.pth": TORCH}, "trainer_state.json"),
        ("checkpoint-{}", trainer(), {"config.json": b"{}"}, "trainer_state.json"),
        ("checkpoint-{}", trainer(), {"model.safetensors.sagemaker-uploading": b""}, "is empty"),
        ("global_step{}", deepspeed(), changed(deepspeed(), zero_pp_rank_1=None), "of rank 1"),
        ("global_step{}", deepspeed(), changed(deepspeed(), mp_rank=None), "model_states.pt"),
        ("step_{}", distributed(), changed(distributed(), metadata=None), "lacks .metadata"),
        ("{}", distributed(), changed(distributed(), **{"1_0": None}), "lacks __1_0.distcp"),
        ("{}", distributed(), changed(distributed(), **{"1_0": -30}), "distcp is truncated"),
        ("epoch=0-step={}.ckpt", lightning_file(9), lightning_file(10)[:-1], "is truncated"),
        ("ckpt_{}.pt", TORCH, TORCH[:2], "is truncated"),
        ("model-epoch{}.safetensors", TENSORS, b"", "is truncated"),
        ("iter_{:07}", {"rank0": {"m.pt": TORCH}}, {"rank0": {"m.pt": TORCH[:99]}}, "is truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_incomplete_newest_is_set_aside_whole(tmp_path, caplog, name, whole, newest, flaw):
    put(tmp_path / "run", {name.format(9): whole, name.format(10): newest})
    repair(tmp_path)
    assert tree_of(tmp_path) == {
        "run": {name.format(9): whole},
        ASIDE: {"run": {f"{name.format(10)}.incomplete": newest}},
    }
    assert flaw in caplog.text and f"whole one is {tmp_path}/run/{name.format(9)}" in caplog.text


ONLY_MODEL = {"model.safetensors": TENSORS, "trainer_state.json": b"{}"}
MARKED = {**trainer(), "optimizer.pt.sagemaker-uploading": b"", "x.pt.sagemaker-uploaded": b""}


@pytest.mark.parametrize(
    "tree",
    [
        {"checkpoint-9": trainer(), "checkpoint-10": MARKED},
        {"checkpoint-9": trainer(4), "checkpoint-10": trainer(2)},
        {"checkpoint-9": trainer(), "checkpoint-10": ONLY_MODEL},
        {"checkpoint-9": trainer(), "checkpoint-10": {"random_states_0.pkl": b"accelerate"}},
        {"checkpoint-9": changed(trainer(), model=None), "checkpoint-10": trainer()},
        {"checkpoint-9": changed(trainer(), model=3), "checkpoint-10": {}},
        {"checkpoint-10": changed(trainer(), trainer_state=None)},
        {"checkpoint-9": {"m.safetensors": TENSORS}, "checkpoint-10": {"m.safetensors": TENSORS}},
        {"step_9": {"a.pt": TORCH, "b.pt": TORCH}, "step_10": {"a.pt": TORCH, "b.tmp.pt": b""}},
        {"step_9": distributed(), "step_10": {**distributed(), "__2_0.distcp": b""}},
        {"step_9": {"state.npz": b"PK whole"}, "step_10": {"state.npz": b"PK"}},
        {"ckpt-9.pt": TORCH, "ckpt-10.pt": b"\x80\x02 the format before zip"},
        {"ckpt-9.pt": TORCH, "ckpt-10.pt": TORCH[:9], "ckpt-10.json": b"may belong to it"},
        {"step_1": {"m.pt": TORCH}, "step_2": {"m.pt": TORCH, "done.pt": b""}},
        {"ckpt_1228_9.pt": TORCH, "ckpt_1229_12.pt": TORCH, "ckpt_1229_13.pt": TORCH[:9]},
        {"shard_1.pt": TORCH, "shard_2.pt": TORCH[:9]},
        {"ckpt_0.pt": TORCH, "ckpt_1.pt": TORCH[:9]},
        {"model-00001-of-00002.safetensors": TENSORS, "model-00002-of-00002.safetensors": b""},
        {"fold_1": {"m.pt": TORCH}, "fold_2": {"m.pt": TORCH[:9]}},
    ],
)
def test_what_could_be_whole_or_has_no_whole_one_before_it_is_left(tmp_path, tree):
    put(tmp_path, tree)
    assert (repair(tmp_path), tree_of(tmp_path)) == ({}, tree)


def test_several_go_and_nothing_is_overwritten(tmp_path):
    for _ in range(2):
        put(tmp_path, {"checkpoint-1": trainer(), "checkpoint-2": {}, "checkpoint-3": {}})
        repair(tmp_path)
    assert sorted(tree_of(tmp_path)) == [ASIDE, "checkpoint-1"]
    assert len(tree_of(tmp_path / ASIDE)) == 4


def test_the_files_of_one_step_go_together(tmp_path):
    earlier = {"model-10.pt": TORCH, "optim-10.pt": TORCH}
    put(tmp_path, {**earlier, "model-20.pt": TORCH, "optim-20.pt": TORCH[:9]})
    repair(tmp_path)
    assert tree_of(tmp_path).keys() == {*earlier, ASIDE}


@pytest.mark.parametrize("newest", [{"global_step8": changed(deepspeed(), mp_rank=9)}, {}])
def test_what_named_the_newest_names_the_whole_one(tmp_path, newest):
    put(tmp_path, {"global_step4": deepspeed(), **newest, "latest": b"global_step8"})
    (tmp_path / "current").symlink_to("global_step8" if newest else "global_step4")
    repair(tmp_path)
    found = tree_of(tmp_path)
    assert (found["latest"], found["current"]) == (b"global_step4", "-> global_step4")
    assert found[ASIDE]["latest.incomplete"] == b"global_step8"


def test_lightnings_last_becomes_the_newest_whole_one(tmp_path):
    others = {"best.ckpt": lightning_file(4), "other.ckpt": lightning_file(300)}
    put(tmp_path, {**others, "last.ckpt": lightning_file(301)[:200]})
    repair(tmp_path)
    assert tree_of(tmp_path)["last.ckpt"] == lightning_file(300)
    assert tree_of(tmp_path / ASIDE) == {"last.ckpt.incomplete": lightning_file(301)[:200]}


def test_a_checkpoint_that_another_host_is_writing_is_left(tmp_path, monkeypatch):
    put(tmp_path, {"checkpoint-1": trainer(), "checkpoint-2": {}})
    monkeypatch.setattr(
        "time.sleep", lambda _: put(tmp_path / "checkpoint-2", {"config.json": b""})
    )
    assert set_aside_incomplete(str(tmp_path), MARKERS, may_be_written=True) == {}
    assert set_aside_incomplete(str(tmp_path), MARKERS, may_be_written=True) != {}


LOADER = """
    import os, pathlib, zipfile
    def load(path):
        assert zipfile.ZipFile(path).read("archive/data/0")
    folder = pathlib.Path(os.environ[os.environ.get("FOLDER", "SM_CHECKPOINT_DIR")])
    load(newest := max(folder.glob("ckpt-*.pt")))
    print(f'"{newest.name}"')
"""


@pytest.mark.parametrize("folder, name", [("checkpoints", "CHECKPOINT"), ("model", "MODEL")])
def test_a_job_starts_from_the_whole_one(solo, folder, name):
    job = solo({"t.py": LOADER})
    put(job.base / folder, {"ckpt-3.pt": TORCH, "ckpt-4.pt": TORCH[:99]})
    assert job.run({"FOLDER": f"SM_{name}_DIR"}).printed() == "ckpt-3.pt"
    assert "An incomplete checkpoint is set aside" in job.err.text


@pytest.mark.parametrize(
    "checks, newest, problem",
    [
        (False, TORCH[:99], "is truncated"),
        (True, TORCH.replace(bytes(500), b"x" * 500), "could not be loaded"),
    ],
    ids=["setting off", "damaged inside"],
)
def test_a_failed_load_names_the_file_and_the_last_whole_one(solo, checks, newest, problem):
    job = solo({"t.py": LOADER}, settings(check_checkpoints=checks))
    put(folder := job.base / "checkpoints", {"ckpt-3.pt": TORCH, "ckpt-4.pt": newest})
    assert job.run().failure.startswith("algo-1: zipfile.BadZipFile")
    hint = f"Hint: {folder}/ckpt-4.pt {problem}. The last whole checkpoint is {folder}/ckpt-3.pt."
    assert hint in job.failure


@pytest.mark.parametrize(
    "script", ["raise KeyError", "import os; open(os.environ['SM_CHECKPOINT_DIR'] + '/a/b', 'w')"]
)
def test_other_errors_are_not_blamed_on_a_checkpoint(solo, script):
    job = solo({"t.py": script}, settings(check_checkpoints=False))
    put(job.base / "checkpoints", {"ckpt-3.pt": TORCH, "ckpt-4.pt": TORCH[:9]})
    assert "whole" not in job.run().failure
