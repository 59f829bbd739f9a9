"""The rules of what is whole, on the checkpoints that the real frameworks write on two hosts."""

import shutil

import pytest

from harness import settings
from interruptions import OFFLINE, Bucket, files_of
from trainlaunch.inject.layouts import TENSOR_SUFFIXES, condition_of

# A checkpoint can be loaded without these.
OPTIONAL = ("config.json", "generation_config.json", "training_args.bin")


@pytest.mark.parametrize(
    "framework, name",
    [
        ("trainer", "checkpoint-8"),
        ("lightning", "last.ckpt"),
        ("deepspeed", "global_step8"),
        ("fsdp", "step-8"),
    ],
)
def test_any_file_that_is_missing_or_cut_is_noticed(cluster, tmp_path, framework, name):
    job = cluster(files_of(framework), settings(distribution="direct"), {**OFFLINE, "STEPS": "8"})
    (bucket := Bucket(tmp_path / "bucket")).upload(job.start().succeeds())
    checkpoint = bucket.folder / name
    assert condition_of(str(checkpoint)).is_whole
    for path in list(checkpoint.iterdir()) if checkpoint.is_dir() else [checkpoint]:
        shutil.move(path, tmp_path / "kept")
        if checkpoint.is_dir() and path.name not in OPTIONAL:
            assert condition_of(str(checkpoint)).flaw, path
        content = (tmp_path / "kept").read_bytes()
        for size in (3, len(content) // 2, len(content) - 1) * path.name.endswith(TENSOR_SUFFIXES):
            path.write_bytes(content[:size])
            assert condition_of(str(checkpoint)).flaw == f"{path} is truncated"
        shutil.move(tmp_path / "kept", path)
