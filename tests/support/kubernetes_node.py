"""Starts and ends a real Kubernetes node, in namespaces and cgroups of its own."""

import subprocess
import sys
from pathlib import Path

import psutil

import child_cgroups
import kubernetes_daemons
from harness import CACHE, PATIENCE, Output, base_variables
from kubernetes_image import write_image

_CONDA = CACHE / "programs" / "kubernetes"
_DEBIAN = CACHE / "programs" / "kubernetes-debian"
_FOLDERS = _CONDA / "bin", _DEBIAN / "usr/bin", _DEBIAN / "usr/sbin", _DEBIAN / "bin"
_UNSHARE = "unshare --cgroup --ipc --mount --net --pid --uts --fork --kill-child --mount-proc"

#: One program of each of the two sets that scripts/install-kubernetes installs.
PROGRAMS = _CONDA / "bin/kubelet", _DEBIAN / "usr/bin/containerd"


class Node:
    """It lives as long as a pipe from this process, and so never outlives it."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.directory.mkdir(mode=0o700, parents=True)
        write_image(self.directory / "image.tar", _DEBIAN / "bin/busybox")
        path = ":".join([*map(str, _FOLDERS), base_variables()["PATH"]])
        self._variables = {"PATH": path, "HOME": str(self.directory)}
        argv = [sys.executable, child_cgroups.__file__, *_UNSHARE.split(), sys.executable]
        argv += [kubernetes_daemons.__file__, str(self.directory), str(_DEBIAN / "usr/lib/cni")]
        self._log = self.directory / "node.log"
        with self._log.open("wb") as log:
            # In a session of its own, it is spared a Ctrl-C and can clean up after one.
            self._keeper = subprocess.Popen(
                argv,
                env=self._variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        try:
            self._wait_until_ready()
        except BaseException:
            self.close()
            raise

    def start_kubectl(self, *arguments, **options):
        """A Popen. It runs in the node's network, the only place where the API can be reached."""
        assert self._unshare.is_running(), self._problem("has ended")
        argv = ["nsenter", f"--target={self._unshare.pid}", "--net", "kubectl"]
        argv += [f"--kubeconfig={self.directory / 'kubeconfig'}", *map(str, arguments)]
        return subprocess.Popen(argv, env=self._variables, **options)

    def close(self):
        self._keeper.stdin.close()
        assert self._keeper.wait(PATIENCE) == 0, self._problem("did not end cleanly")

    def _wait_until_ready(self):
        try:
            Output(self._keeper.stdout).wait_for(kubernetes_daemons.READY)
        except AssertionError:
            raise AssertionError(self._problem("did not start")) from None
        (self._unshare,) = psutil.Process(self._keeper.pid).children()

    def _problem(self, what):
        return f"Kubernetes {what}. Its logs are in {self.directory}\n{self._log.read_text()}"
