"""The image of the tests' pods, and what a pod borrows from this machine to complete it.

No registry can be reached, and an image with Python and a framework would take minutes to build.
"""

import functools
import hashlib
import io
import json
import os
import platform
import subprocess
import tarfile
from pathlib import Path

from harness import base_variables
from kubernetes_daemons import IMAGE

_FOLDERS = {"etc": 0o755, "root": 0o700, "run": 0o755, "tmp": 0o1777, "var": 0o755}
_FILES = {
    "etc/group": "root:x:0:\nuser:x:1000:\nnogroup:x:65534:\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "etc/passwd": (
        "root:x:0:0::/root:/bin/bash\n"
        "sshd:x:100:65534::/run/sshd:/usr/sbin/nologin\n"
        "user:x:1000:1000::/tmp:/bin/bash\n"
        "nobody:x:65534:65534::/nonexistent:/usr/sbin/nologin\n"
    ),
}
# On most machines these are links into /usr.
_BESIDE_USR = "/bin", "/lib", "/lib64", "/sbin"
_SYSTEM = (
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/etc/openmpi",
    "/etc/protocols",
    "/etc/services",
    "/usr",
)
_PYTHON_FOLDERS = "import sys; print(sys.prefix, sys.base_prefix, *sys.path, sep='\\n')"


def write_image(path, busybox):
    """An archive as `docker save` writes it. Its command sleeps, as a pod's sandbox must."""
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        for name, mode in _FOLDERS.items():
            _add(archive, name, type=tarfile.DIRTYPE, mode=mode)
        for name, text in _FILES.items():
            _add(archive, name, text.encode())
        links = {name[1:]: os.readlink(name) for name in _BESIDE_USR if os.path.islink(name)}
        for name, target in {**links, "var/run": "/run", "var/tmp": "/tmp"}.items():
            _add(archive, name, type=tarfile.SYMTYPE, linkname=target)
        _add(archive, "busybox", busybox.read_bytes(), mode=0o755)
    digest = hashlib.sha256(layer.getvalue()).hexdigest()
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Cmd": ["/busybox", "sleep", "1000d"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    with tarfile.open(path, "w") as archive:
        _add(archive, "layer.tar", layer.getvalue())
        _add(archive, "config.json", json.dumps(config).encode())
        _add(archive, "manifest.json", json.dumps(manifest).encode())


@functools.lru_cache(maxsize=None)
def borrowed_paths(python):
    """What a pod mounts, each at its own path, to have our programs and that Python."""
    argv = [str(python), "-I", "-c", _PYTHON_FOLDERS]
    listed = subprocess.check_output(argv, env=base_variables(python), text=True).splitlines()
    folders = [name for name in _BESIDE_USR if not os.path.islink(name)]
    paths = {Path(name) for name in (*_SYSTEM, *folders, *listed) if os.path.exists(name)}
    return tuple(sorted(str(path) for path in paths if paths.isdisjoint(path.parents)))


def image_variables(python):
    """What the image's ENV lines would set."""
    variables = base_variables(python)
    # One is this machine's, and the other SageMaker's.
    for name in ("HOME", "TRAINING_JOB_NAME"):
        variables.pop(name, None)
    return variables


def _add(archive, name, content=b"", **attributes):
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    for attribute, value in attributes.items():
        setattr(entry, attribute, value)
    archive.addfile(entry, io.BytesIO(content))
