"""Starts a captured request on test hosts, as SageMaker would. See tests/support/submitting.py."""

import contextlib
import json
import re
import socket
import socketserver
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlparse

from harness import CACHE, ROOT, ClusterJob, FaultyHosts, Output, base_variables

#: An environment with AWS's toolkit and container packages, and no trainlaunch.
STOCK = CACHE / "tox" / "stock"
STAND_INS = ROOT / "tests" / "sdk" / "images"
HOOK = ROOT / "src/trainlaunch/platforms/hook.sh"

_COMPARED = r"SM_(?!RESTART_COUNT|CHECKPOINT_DIR|PYTHON_CMD)|NCCL_(?!SOCKET_IFNAME)|MASTER_|(LOCAL_)?(RANK|WORLD_SIZE)$"
_LISTEN = """
    import socket
    with socket.socket(socket.AF_UNIX) as test:
        test.connect({path!r})
        listener = socket.create_server(("127.0.0.1", {port}))
        socket.send_fds(test, [b"."], [listener.fileno()])
"""


@dataclass(frozen=True)
class Image:
    """What a test needs of an image: its programs, its ENTRYPOINT and its ENV."""

    #: Folders that come first on PATH.
    path: tuple = (Path(sys.executable).parent,)
    entrypoint: tuple = ()
    variables: dict = field(default_factory=dict)


def stand_in(kind, programs=STOCK / "bin"):
    """One of AWS's images. `programs` is the environment that has its Python and its `train`."""
    scripts = {
        "huggingface": (STAND_INS / "huggingface", STAND_INS / "pytorch"),
        "newest": (STAND_INS / "newest",),
        "pytorch": (STAND_INS / "pytorch",),
        "xgboost": (STOCK / "xgboost/bin",),
    }
    entrypoints = {
        "huggingface": (STAND_INS / "huggingface/entry.sh",),
        "newest": ("bash", "-m", "start_with_right_hostname.sh"),
        "pytorch": ("bash", "-m", "start_with_right_hostname.sh"),
        "tensorflow": ("bash", "-m", STAND_INS / "tensorflow/entry.sh"),
        "tensorflow218": ("python", STAND_INS / "tensorflow/entry.py"),
    }
    package = {"huggingface": "pytorch", "newest": "pytorch", "tensorflow218": "tensorflow"}
    package = package.get(kind, kind)
    variables = {
        "SAGEMAKER_TRAINING_MODULE": f"sagemaker_{package}_container.training:main",
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    return Image((*scripts.get(kind, ()), programs), entrypoints.get(kind, ()), variables)


def swapped(kind):
    """The same after docker/dlc.Dockerfile, with this environment's Python and `train`."""
    image = stand_in(kind)
    path = (*Image().path, *image.path[:-1])
    variables = {**image.variables, "BASH_ENV": HOOK, "PYTHONPATH": STAND_INS / "packages"}
    return Image(path, ("train",), variables)


def assert_same_as_under_the_sdk(service, submission, image):
    """The script's arguments, folder, import path and SM_* variables, on every host."""
    leave = {"THEN": "leave"}
    ours = service(submission, image, leave).start(argv=["train"]).succeeds()
    theirs = service(submission, image, leave)
    # The SDK's MPI driver appends to this file.
    private = 'touch /run/tmp/environment && mount --bind /run/tmp/environment /etc/environment && exec "$@"'
    theirs.start(argv=["sh", "-c", private, "sh", *theirs.entry_point])
    assert set(theirs.wait().values()) == {0}, theirs.logs

    def found(job, host):
        records = [
            {
                **{key: seen[key] for key in ("argv", "cwd", "path")},
                **{name: v for name, v in seen["variables"].items() if re.match(_COMPARED, name)},
            }
            for seen in job.seen(host)
        ]
        return sorted(records, key=lambda record: record.get("RANK", ""))

    for host in ours.names:
        assert found(ours, host) == found(theirs, host) != []


class ServiceJob(ClusterJob):
    """PID 1 of each host is what the request, or else the image, says."""

    def __init__(self, directory, submission, image, variables=None, s3=None):
        """A variable that is None is taken out. `s3` is the fixture, for code that is fetched."""
        self.request, self.image = submission.request, image
        count = self.request["ResourceConfig"]["InstanceCount"]
        self.names = [f"algo-{n}" for n in range(1, count + 1)]
        self.order = [*reversed(self.names[:2]), *self.names[2:]]
        self.cluster = FaultyHosts(str(directory), self.order)
        self.hosts, self.outputs, self._witnessed, self._relays = {}, {}, set(), []
        usual = base_variables()
        self.variables = {
            **usual,
            "PATH": ":".join([*map(str, image.path), usual["PATH"].partition(":")[2]]),
            **image.variables,
            **self.request.get("Environment", {}),
            "TRAINING_JOB_NAME": self.request.get("TrainingJobName", "step"),
            "TRAINING_JOB_ARN": "arn:aws:sagemaker:us-east-1:123456789012:training-job/test",
            **(variables or {}),
        }
        self.variables = {name: v for name, v in self.variables.items() if v is not None}
        hyperparameters = self.request.get("HyperParameters", {})
        channels = {c["ChannelName"]: c for c in self.request.get("InputDataConfig", ())}
        for name in self.names:
            self.cluster.lay_out(name, hyperparameters, list(channels))
            if "CheckpointConfig" in self.request:
                self.path(name, "input/config/checkpointconfig.json").write_text("{}")
            for channel, config in channels.items():
                uri = config["DataSource"]["S3DataSource"]["S3Uri"]
                submission.download(uri, self.path(name, "input/data", channel))
        source = hyperparameters.get("sagemaker_submit_directory", "").strip('"')
        if source.startswith("s3://"):
            self._serve(s3, source, submission)

    @property
    def entry_point(self):
        specification = self.request["AlgorithmSpecification"]
        return [
            *specification.get("ContainerEntrypoint", self.image.entrypoint),
            *specification.get("ContainerArguments", ["train"]),
        ]

    def start(self, *names, hostname=None, argv=None):
        argv = argv or self.entry_point
        for name in names or self.names:
            # The hosts' own wrappers are shells, and need the machine's programs.
            assignments = [f"{key}={value}" for key, value in self.variables.items()]
            self.cluster.hostnames[name] = hostname or self.hostname(name)
            host = self.hosts[name] = self.cluster.start(
                name,
                ["env", "-i", "TMPDIR=/run/tmp", *assignments, *map(str, argv)],
                base_variables(),
                output=subprocess.PIPE,
            )
            self.outputs[name] = Output(host.process.stdout)
        return self

    def seen(self, host):
        """What tests/sdk/code/job.py found, for each process of it on the host."""
        return [
            json.loads(p.read_text()) for p in sorted(self.path(host).glob("output/data/seen-*"))
        ]

    def close(self):
        super().close()
        for relay in self._relays:
            relay.shutdown()
            relay.server_close()

    def _serve(self, s3, uri, submission):
        """Puts the object into the S3 server, and makes that reachable on each host's loopback."""
        bucket, _, key = uri[len("s3://") :].partition("/")
        with contextlib.suppress(s3.exceptions.BucketAlreadyOwnedByYou):
            s3.create_bucket(Bucket=bucket)
        s3.upload_file(str(submission.s3 / bucket / key), bucket, key)
        self.variables.update(s3.variables)
        port = urlparse(s3.meta.endpoint_url).port
        path = str(Path(self.cluster.directory, "s3"))
        with socket.create_server(path, family=socket.AF_UNIX) as mailbox:
            for name in self.names:
                with self.run_on(name, _LISTEN.format(path=path, port=port)) as helper:
                    assert helper.wait() == 0
                with mailbox.accept()[0] as connection:
                    (descriptor,) = socket.recv_fds(connection, 1, 1)[1]
                self._relays.append(_Relay(socket.socket(fileno=descriptor)))


class _Relay(socketserver.ThreadingTCPServer):
    """Passes connections from a host's loopback to the same port of the machine's."""

    daemon_threads = True

    def __init__(self, listener):
        super().__init__(listener.getsockname(), None, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, client, _):
        def copy(source, target):
            with contextlib.suppress(OSError):
                while data := source.recv(1 << 16):
                    target.sendall(data)
                target.shutdown(socket.SHUT_WR)

        with socket.create_connection(self.server_address) as server:
            threading.Thread(target=copy, args=(client, server), daemon=True).start()
            copy(server, client)
