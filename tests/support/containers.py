"""Builds images with buildah, and runs jobs in them with podman."""

import ipaddress
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness import CACHE, EXAMPLES, PATIENCE, ROOT, Output, encoded, write_files

STORE = CACHE / "images"
# The tools' defaults are above the hard limits of some machines.
_LIMITS = ("--ulimit", "nofile=20000:20000", "--ulimit", "nproc=4096:4096")
_APT_OPTIONS = ("Check-Date", "Check-Valid-Until", "http::Proxy")
_PIP_OPTIONS = ("cert", "default-timeout", "extra-index-url", "find-links", "index-url")


def _run(*argv, **options):
    done = subprocess.run(
        argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", **options
    )
    assert done.returncode == 0, f"{argv}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout.strip()


def _apt_settings():
    return _run("apt-config", "dump", *(f"Acquire::{name}" for name in _APT_OPTIONS))


def _base_tarball(apt_settings):
    """Debian with `python` and `pip` in /usr/local, as in the default base, and no compiler."""
    tarball = STORE / "bookworm-python.tar"
    if not tarball.exists():
        with tempfile.TemporaryDirectory(dir=STORE) as scratch:
            partial = Path(scratch, tarball.name)
            _run(
                *("nice", "mmdebstrap", "--variant=apt", "--include=python3,python3-venv"),
                f"--aptopt={apt_settings}",
                # As in Debian's slim images. Both make every later install faster.
                *("--dpkgopt=force-unsafe-io", "--dpkgopt=path-exclude=/usr/share/doc/*"),
                '--customize-hook=chroot "$1" /usr/bin/python3 -m venv /usr/local',
                *("bookworm", partial),
            )
            partial.rename(tarball)
    return tarball


class Engine:
    """buildah and podman on a store of their own, so every run builds afresh and leaves nothing."""

    def __init__(self):
        STORE.mkdir(parents=True, exist_ok=True)
        self._storage = Path(tempfile.mkdtemp(prefix="storage-", dir=STORE))
        # Apart from the storage, because podman limits the length of this path.
        self._state = Path(tempfile.mkdtemp(prefix="podman-", dir="/tmp"))
        self._built = {}
        settings = {
            "storage.conf": f"""
                [storage]
                driver = "overlay"
                graphroot = "{self._storage}"
                runroot = "{self._state}/run"
            """,
            "containers.conf": f"""
                [containers]
                log_driver = "k8s-file"
                [engine]
                cgroup_manager = "cgroupfs"
                events_logger = "none"
                lock_type = "file"
                runtime = "runc"
                tmp_dir = "{self._state}/tmp"
                [network]
                network_backend = "netavark"
                network_config_dir = "{self._state}/networks"
            """,
            "apt.conf": _apt_settings() + "\n",
        }
        write_files(self._state, settings)
        self._variables = {
            **os.environ,
            "CONTAINERS_CONF": str(self._state / "containers.conf"),
            "CONTAINERS_STORAGE_CONF": str(self._state / "storage.conf"),
        }
        # podman gets namespaces of its own, or it would turn on the machine's IP forwarding.
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", "echo ready && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline(), "cannot make namespaces"
        self._podman = ("nsenter", f"--target={self._holder.pid}", "--net", "--mount", "podman")

    def podman(self, *arguments):
        return _run(*self._podman, *arguments, env=self._variables)

    def run(self, image, program, *arguments):
        options = ("--rm", "--pull=never", "--network=none", *_LIMITS, "--entrypoint", program)
        return self.podman("run", *options, image, *arguments)

    def attach(self, container):
        """Starts the container. The process carries its output, and ends with its status."""
        return subprocess.Popen(
            [*self._podman, "start", "--attach", container],
            env=self._variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def import_base(self):
        path = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        self.podman(
            *("import", "--change", path, "--change", "ENV AWS_EC2_METADATA_DISABLED=true"),
            *(_base_tarball(self._state / "apt.conf"), "localhost/debian-python"),
        )

    def build(self, name, folder=ROOT / "docker", **arguments):
        """Builds NAME.Dockerfile once, and returns the image's name."""
        if name not in self._built:
            arguments = {"BASE": "localhost/debian-python", **arguments}
            _run(
                *("nice", "buildah", "bud", "--pull-never", "--isolation", "chroot", "--layers"),
                *_LIMITS,
                *(f"--volume={source}:{target}:ro" for source, target in self._package_sources()),
                *(f"--build-arg={key}={value}" for key, value in arguments.items()),
                *("--file", folder / f"{name}.Dockerfile", "--tag", f"localhost/{name}", ROOT),
                env=self._variables,
            )
            self._built[name] = f"localhost/{name}"
        return self._built[name]

    def _package_sources(self):
        """Mounts that lend a build this machine's settings for apt and pip, and their files."""
        mounts, lines = [], ["[global]"]
        for option in _PIP_OPTIONS:
            words = os.environ.get(f"PIP_{option.upper().replace('-', '_')}", "").split()
            for index, word in enumerate(words):
                if os.path.isabs(word) and os.path.exists(word):
                    words[index] = f"/run/pip-{option}-{index}"
                    mounts.append((word, words[index]))
            if words:
                lines.append(f"{option} = {' '.join(words)}")
        (self._state / "pip.conf").write_text("\n".join(lines))
        return [
            *mounts,
            (self._state / "pip.conf", "/etc/pip.conf"),
            (self._state / "apt.conf", "/etc/apt/apt.conf"),
        ]

    def inspect(self, image):
        return json.loads(self.podman("image", "inspect", image))[0]

    def find(self, image, *patterns):
        """The matching files of every layer, even those that a later layer deletes."""
        folders = self.inspect(image)["GraphDriver"]["Data"]
        layers = [Path(path) for path in (folders["UpperDir"], *folders["LowerDir"].split(":"))]
        return [path for layer in layers for pattern in patterns for path in layer.glob(pattern)]

    def close(self):
        self._holder.communicate()
        # The overlay driver mounts its folder on itself, and a failed build can leave that.
        subprocess.run(["umount", "--quiet", self._storage / "overlay"], capture_output=True)
        shutil.rmtree(self._storage)
        shutil.rmtree(self._state)


class ContainerJob:
    """A container for each host, started as SageMaker does, on a network with no way out."""

    def __init__(self, engine, directory, image, files, hyperparameters=None, hosts=2):
        self.engine, self.directory, self.image = engine, Path(directory), image
        self.names = [f"algo-{n}" for n in range(1, hosts + 1)]
        self.outputs, self._containers, self._clients, self._network = {}, {}, {}, None
        given = encoded({"sagemaker_program": next(iter(files)), **(hyperparameters or {})})
        for name in self.names:
            resources = {"hosts": self.names, "network_interface_name": "eth0"}
            configs = {
                "hyperparameters.json": given,
                "inputdataconfig.json": {"train": {"TrainingInputMode": "File"}},
                "resourceconfig.json": {"current_host": name, **resources},
            }
            write_files(
                self.path(name, "input/config"), {n: json.dumps(c) for n, c in configs.items()}
            )
            write_files(self.path(name, "code"), files)
            shutil.copytree(EXAMPLES / "data", self.path(name, "input/data/train"))
            for folder in ("checkpoints", "model", "output/data"):
                self.path(name, folder).mkdir(parents=True)

    def path(self, host, *parts):
        return self.directory.joinpath(host, *parts)

    def start(self, entrypoint=None, *arguments):
        command = (
            ("--entrypoint", entrypoint, self.image, *arguments)
            if entrypoint
            else (self.image, "train")
        )
        podman = self.engine.podman
        self._network = podman("network", "create", "--internal", "--disable-dns")
        (subnet,) = json.loads(podman("network", "inspect", self._network))[0]["subnets"]
        first = ipaddress.ip_network(subnet["subnet"])[2]
        addresses = {name: first + index for index, name in enumerate(self.names)}
        for name, address in addresses.items():
            self._containers[name] = podman(
                *("create", "--pull=never", *_LIMITS),
                *("--network", self._network, "--ip", str(address), "--dns", "none"),
                *(f"--add-host={host}:{ip}" for host, ip in addresses.items()),
                # SageMaker may give every container the same hostname.
                *("--hostname", "aws", "--volume", f"{self.path(name)}:/opt/ml"),
                *("--env", "AWS_EC2_METADATA_DISABLED=true", "--env", "TRAINING_JOB_NAME=test-job"),
                # Ends the container even if pytest is killed.
                *("--timeout", str(3 * PATIENCE), *command),
            )
            self._clients[name] = self.engine.attach(self._containers[name])
            self.outputs[name] = Output(self._clients[name].stdout)
        return self

    def wait_for(self, text, count=1):
        for output in self.outputs.values():
            output.wait_for(text, count)

    def stop(self, host, grace=PATIENCE):
        self.engine.podman("stop", "--time", str(grace), self._containers[host])

    def wait(self):
        statuses = {}
        for name, client in self._clients.items():
            try:
                statuses[name] = client.wait(PATIENCE)
            except subprocess.TimeoutExpired:
                raise AssertionError(f"{name} hangs\n{self.logs}") from None
            self.outputs[name].join()
        return statuses

    def succeeds(self):
        for name, status in self.wait().items():
            assert status == 0, self.logs
            assert self.path(name, "output/success").exists()
        return self

    @property
    def logs(self):
        return "\n".join(f"--- {n}\n{output.text[-5000:]}" for n, output in self.outputs.items())

    def close(self):
        if self._containers:
            self.engine.podman("rm", "--force", "--time", "0", *self._containers.values())
        self.wait()
        if self._network:
            self.engine.podman("network", "rm", self._network)
