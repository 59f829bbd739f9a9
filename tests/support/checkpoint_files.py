"""Makes checkpoints as the frameworks lay them out, with no framework.

tests/frameworks/torch/test_real_layouts.py holds the same rules to the real ones.
"""

import io
import json
import pickle
import zipfile
from pathlib import Path


def torch_file(**content):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(content, 2))
        archive.writestr("archive/data/0", bytes(500))
    return packed.getvalue()


def safetensors_file():
    header = json.dumps({"w": {"dtype": "F32", "shape": [25], "data_offsets": [0, 100]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(100)


def lightning_file(step):
    return torch_file(global_step=step, optimizer_states=[], **{"pytorch-lightning_version": "2"})


def trainer(ranks=3):
    return {
        "config.json": b"{}",
        "model.safetensors": safetensors_file(),
        "training_args.bin": torch_file(num_processes=ranks),
        "optimizer.pt": torch_file(),
        "scheduler.pt": torch_file(),
        **{f"rng_state_{rank}.pth": torch_file() for rank in range(ranks)},
        "trainer_state.json": b'{"global_step": 1}',
    }


def deepspeed():
    return {
        "mp_rank_00_model_states.pt": torch_file(param_shapes=[], dp_world_size=2),
        **{f"zero_pp_rank_{n}_mp_rank_00_optim_states.pt": torch_file() for n in range(2)},
    }


def distributed():
    shards = {f"__{rank}_0.distcp": torch_file() * 2 for rank in range(2)}
    return {".metadata": pickle.dumps(list(shards)), **shards}


def changed(files, **changes):
    """A change's name begins that of a file. None removes it, and a number cuts it to that size."""
    files = dict(files)
    for start, change in changes.items():
        (name,) = (name for name in files if name.lstrip("._").startswith(start))
        files[name] = files[name][:change] if isinstance(change, int) else change
    return {name: content for name, content in files.items() if content is not None}


def put(folder, tree):
    """A value is a file's bytes, or another such tree."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, content in tree.items():
        path = Path(folder, name)
        put(path, content) if isinstance(content, dict) else path.write_bytes(content)


def tree_of(folder):
    def content(path):
        if path.is_symlink():
            return f"-> {path.resolve().name}"
        return tree_of(path) if path.is_dir() else path.read_bytes()

    return {path.name: content(path) for path in Path(folder).iterdir()}
