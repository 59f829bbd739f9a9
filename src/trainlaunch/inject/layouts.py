"""What is known of the frameworks' checkpoints: whether one is whole, and at which step it is.

The launcher and autosave both ask this. It imports no framework, and unpickles nothing. It calls a
checkpoint incomplete only if its own files prove that, and what it does not know is neither.
"""

from __future__ import annotations

import glob
import json
import os
import re
import zipfile
from typing import Iterator, Sequence

_TORCH_SUFFIXES = (".bin", ".ckpt", ".distcp", ".pt", ".pth", ".pth.tar")
TENSOR_SUFFIXES = (*_TORCH_SUFFIXES, ".safetensors")
_ZIP_START, _ZIP_END, _ZIP_END_SIZE = b"PK\x03\x04", b"PK\x05\x06", 22
_LARGEST_HEADER = 100_000_000
_DEEPEST = 3
# Files that say nothing by being cut short or empty.
_SCRATCH = r"(?i)(^|[-_.])(te?mp|part(ial)?|done|complete|finished|ready|success|marker)([-_.]|$)"
# All that Trainer writes before its trainer_state.json.
_TRAINER_FILE = (
    r".*\.(safetensors|json|jinja|md|model|py|tiktoken|txt)|\.tmp\w+|latest|global_step\d+"
    r"|(pytorch|adapter)_model.*|training_args\.bin|rng_state.*|optimizer.*|(scheduler|scaler)\.pt"
)
_TRAINER_WEIGHTS = r".*\.safetensors|.*model.*\.bin|pytorch_model_fsdp.*|global_step\d+"
# In a pickle, this may stand between a key and its value.
_MEMO = rb"(?:q.|r....|\x94)?"


class Condition:
    """What a checkpoint's files prove. It is whole, has a flaw, or is of an unknown kind."""

    def __init__(self, flaw: str = "", *, is_whole: bool = False) -> None:
        self.flaw, self.is_whole = flaw, is_whole


_WHOLE, _UNKNOWN = Condition(is_whole=True), Condition()


def condition_of(path: str, markers: Sequence[str] = ()) -> Condition:
    """Looks into a file or a folder. Names that end in one of ``markers`` are the platform's."""
    try:
        if not os.path.isdir(path):
            return _of_file(path)
        if not names_in(path, markers):
            return Condition(f"{path} is empty")
        return _of_folder(path, markers, _DEEPEST)
    except (OSError, zipfile.BadZipFile):
        return _UNKNOWN


def names_in(folder: str, markers: Sequence[str]) -> list[str]:
    return sorted(name for name in os.listdir(folder) if not name.endswith(tuple(markers)))


def step_in_name(name: str) -> tuple[str, int] | None:
    """The unit and the number by which a name says how far training had come.

    The unit is empty if the name gives none, as in ckpt-3. A rank's or a shard's number is no step.
    """
    for unit in ("step", "iter", "epoch"):
        if found := re.search(rf"(?i){unit}(?:ation)?s?[-_=. ]?([0-9]+)", name):
            return unit, int(found[1])
    kinds = "checkpoint|chkpt|ckpt|dcp|model|optim|optimizer|save|snapshot|state|weights"
    found = re.search(rf"(?i)(?:^|(?:{kinds})[-_=. ]?)([0-9]+)(?![0-9]|-of-)", name)
    return ("", int(found[1])) if found else None


def lightning_step(path: str) -> int | None:
    """The step of one of Lightning's checkpoints, if training can go on from it."""
    # FSDP's is a folder, and so is DeepSpeed's, whose optimizer is in other files.
    is_sharded = os.path.isdir(path)
    inside = ("meta.pt", "checkpoint/*_model_states.pt") if is_sharded else ()
    files = [file for name in inside for file in glob.glob(f"{glob.escape(path)}/{name}")]
    pickled = _pickle_in(min(files, default=path))
    if b"pytorch-lightning_version" in pickled and (is_sharded or b"optimizer_states" in pickled):
        return _number_in(pickled, "global_step")
    return None


def _of_file(path: str) -> Condition:
    if not path.endswith(TENSOR_SUFFIXES) or not os.path.isfile(path):
        return _UNKNOWN
    size, truncated = os.path.getsize(path), Condition(f"{path} is truncated")
    if not size:
        # A rank may have nothing to write, and a .bin may be anything.
        return _UNKNOWN if path.endswith((".bin", ".distcp")) else truncated
    with open(path, "rb") as file:
        start = file.read(9)
        if path.endswith(".safetensors"):
            length = int.from_bytes(start[:8], "little")
            if start[8:] not in (b"", b"{") or length > _LARGEST_HEADER:
                return _UNKNOWN
            if size < 8 + length:
                return truncated
            needed = _size_of_tensors(start[8:] + file.read(max(0, length - 1)))
            if needed is None:
                return _UNKNOWN
            return truncated if size < 8 + length + needed else _WHOLE
        if not _ZIP_START.startswith(start[:4]):
            return _UNKNOWN
        if path.endswith(".distcp"):
            # It is one archive after another, so the end of an earlier one proves nothing.
            file.seek(max(0, size - _ZIP_END_SIZE))
            return _WHOLE if file.read(4) == _ZIP_END else truncated
        return _WHOLE if zipfile.is_zipfile(file) else truncated


def _size_of_tensors(header: bytes) -> int | None:
    try:
        tensors = (value for key, value in json.loads(header).items() if key != "__metadata__")
        return max((int(tensor["data_offsets"][1]) for tensor in tensors), default=0)
    except (LookupError, TypeError, ValueError):
        return None


def _of_folder(folder: str, markers: Sequence[str], depth: int) -> Condition:
    names = names_in(folder, markers)
    if _is_trainers(folder, names):
        lacking = _lacked_by_trainer(folder, names)
    elif any(name.endswith(("_model_states.pt", "_optim_states.pt")) for name in names):
        lacking = _lacked_by_deepspeed(folder, names)
    elif ".metadata" in names or any(name.endswith(".distcp") for name in names):
        lacking = _lacked_by_distributed_checkpoint(folder, names)
    else:
        lacking = None
    is_known = lacking is not None
    for name in names:
        path, inner = os.path.join(folder, name), _UNKNOWN
        if os.path.isdir(path):
            inner = _of_folder(path, markers, depth - 1) if depth else _UNKNOWN
        elif not re.search(_SCRATCH, name):
            inner = _of_file(path)
        if inner.flaw:
            return inner
        is_known |= inner.is_whole
    if first := next(lacking or iter(()), None):
        return Condition(f"{folder} lacks {first}")
    return _WHOLE if is_known else _UNKNOWN


def _is_trainers(folder: str, names: Sequence[str]) -> bool:
    """Whether Hugging Face's Trainer has written it. Other programs use such names too."""
    if not re.fullmatch(r"checkpoint-[0-9]+", os.path.basename(folder)):
        return False
    if "trainer_state.json" in names:
        return True
    if not all(re.fullmatch(_TRAINER_FILE, name) for name in names):
        return False
    others = glob.iglob(f"{glob.escape(os.path.dirname(folder))}/checkpoint-*/trainer_state.json")
    return any(name.startswith("rng_state") for name in names) or any(others)


def _lacked_by_trainer(folder: str, names: Sequence[str]) -> Iterator[str]:
    def has(pattern: str) -> bool:
        return any(re.fullmatch(pattern, name) for name in names)

    if _json_in(folder, "trainer_state.json") is None:
        yield "a whole trainer_state.json"
    # Adapters other than the first have a folder each.
    if not (has(_TRAINER_WEIGHTS) or glob.glob(f"{glob.escape(folder)}/*/adapter_model.*")):
        yield "its weights"
    for name in names:
        if re.fullmatch(r".*model.*\.index\.json", name):
            shards = (_json_in(folder, name) or {}).get("weight_map") or {"": f"a whole {name}"}
            yield from sorted(set(shards.values()) - set(names))
    if has(r".*model-[0-9]+-of-[0-9]+\..*") and not has(r".*\.index\.json"):
        yield "the index of its weights"
    if has(r"rng_state_[0-9]+\.pth"):
        ranks = _number_in(_pickle_in(os.path.join(folder, "training_args.bin")), "num_processes")
        wanted = (f"rng_state_{rank}.pth" for rank in range(max(2, ranks or 0)))
        yield from (name for name in wanted if name not in names)
    # With save_only_model there is none of these. DeepSpeed keeps both in its own folder.
    if has(r"rng_state.*") and not has(r"global_step[0-9]+|rank[0-9]+-of-.*optimizer\.pt"):
        if not has(r"optimizer.*"):
            yield "optimizer.pt"
        if "scheduler.pt" not in names:
            yield "scheduler.pt"


def _lacked_by_deepspeed(folder: str, names: Sequence[str]) -> Iterator[str]:
    models = [name for name in names if re.search(r"mp_rank_[0-9]+_model_states\.pt$", name)]
    if not models:
        yield "its model_states.pt"
        return
    pickled = _pickle_in(os.path.join(folder, models[0]))
    # Only ZeRO lists the shapes, and only it has a file for each rank.
    if not re.search(rb"(?s)param_shapes" + _MEMO + rb"\]", pickled):
        return
    for rank in range(_number_in(pickled, "dp_world_size") or 0):
        own = [name for name in names if f"zero_pp_rank_{rank}_" in name]
        if not any(name.endswith("_optim_states.pt") for name in own):
            yield f"the optim_states.pt of rank {rank}"
        if models[0].startswith("zero_") and set(own).isdisjoint(models):
            yield f"the model_states.pt of rank {rank}"


def _lacked_by_distributed_checkpoint(folder: str, names: Sequence[str]) -> Iterator[str]:
    # Without collectives, each rank writes its own.
    if not any(name.endswith(".metadata") for name in names):
        yield ".metadata"
    elif ".metadata" in names:
        with open(os.path.join(folder, ".metadata"), "rb") as file:
            shards = set(re.findall(rb"__[0-9]+_[0-9]+\.distcp", file.read()))
        yield from sorted(set(map(os.fsdecode, shards)) - set(names))


def _json_in(folder: str, name: str) -> dict[str, dict[str, str]] | None:
    try:
        with open(os.path.join(folder, name), "rb") as file:
            content = json.load(file)
    except (FileNotFoundError, ValueError):
        return None
    return content if isinstance(content, dict) else None


def _pickle_in(path: str) -> bytes:
    """The pickle in a file of ``torch.save``, which holds all but the tensors' data."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            return archive.read(names[0]) if names else b""
    except (OSError, zipfile.BadZipFile):
        return b""


def _number_in(pickled: bytes, key: str) -> int | None:
    """The whole number that first follows that key."""
    text = len(key).to_bytes(4, "little") + key.encode()
    found = re.search(rb"(?s)" + re.escape(text) + _MEMO + rb"(K.|M..|J....)", pickled)
    return int.from_bytes(found[1][1:], "little") if found else None
