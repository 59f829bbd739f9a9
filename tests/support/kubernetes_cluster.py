"""Runs a user's manifests on a real Kubernetes of one node, and watches what becomes of them.

with KubernetesCluster(directory) as kubernetes:
    kubernetes.apply(manifest)
    first = kubernetes.pod("my-job", 1)
    first.wait_for("epoch 2")
    kubernetes.evict(first)
    kubernetes.pod("my-job", 1, attempt=1).wait_for("resuming")
    assert kubernetes.wait("my-job").state == "Complete"
"""

import contextlib
import itertools
import json
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from harness import PATIENCE, Output
from kubernetes_manifests import adapt, pod_spec
from kubernetes_node import Node

_JOB_NAME = "batch.kubernetes.io/job-name"
_INDEX = "batch.kubernetes.io/job-completion-index"
_WEEK_IN_SECONDS = 7 * 24 * 3600


class Ending(NamedTuple):
    #: Complete or Failed.
    state: str
    #: Such as CompletionsReached, BackoffLimitExceeded or PodFailurePolicy.
    reason: str
    message: str


class Pod:
    """A pod as it was last seen, which outlasts the pod itself.

    The log and the ending are those of the first run of its first container.
    """

    def __init__(self, metadata, until):
        self.name = metadata["name"]
        self.job = metadata.get("labels", {}).get(_JOB_NAME)
        index = metadata.get("annotations", {}).get(_INDEX)
        self.index = index and int(index)
        #: The whole object, as the API last gave it.
        self.seen = None
        self.is_gone = False
        #: None until it has ended. `reason` is such as Completed, Error or OOMKilled.
        self.exit_code = self.reason = self.message = None
        self.output = None
        self._until = until

    def __repr__(self):
        return f"<Pod {self.name}: {self.seen['status']['phase']}, exit code {self.exit_code}>"

    @property
    def address(self):
        return self.seen["status"].get("podIP")

    @property
    def log(self):
        """Its stdout and stderr so far."""
        return self.output.text if self.output else ""

    @property
    def has_ended(self):
        return self.is_gone or self.seen["status"]["phase"] in ("Succeeded", "Failed")

    def wait_for(self, text, count=1):
        self._until(lambda: self.output or self.has_ended, f"{self.name} to start")
        assert self.output, f"{self.name} never ran: {self.seen['status']}"
        self.output.wait_for(text, count)

    def wait(self):
        """Until it has ended and its log is whole."""
        self._until(lambda: self.has_ended, f"{self.name} to end")
        if self.output:
            self.output.join()
        return self

    def update(self, seen, is_gone):
        """Returns the name of the container whose log is to be followed from now, if any."""
        self.seen, self.is_gone = seen, is_gone
        name = seen["spec"]["containers"][0]["name"]
        states = {each["name"]: each for each in seen["status"].get("containerStatuses", [])}
        state = states.get(name, {}).get("state", {})
        if "terminated" in state and self.exit_code is None:
            ended = state["terminated"]
            self.exit_code, self.reason = ended["exitCode"], ended.get("reason")
            self.message = ended.get("message", "")
        has_run = "running" in state or state.get("terminated", {}).get("containerID")
        return name if has_run and not self.output else None


class Namespace:
    """A namespace of Kubernetes, and the folder `shared` that its pods' volume claims get."""

    def __init__(self, node, name, directory):
        self.name = name
        self.shared = Path(directory, name, "shared")
        self.shared.mkdir(parents=True)
        self._node = node
        self._pods, self._jobs = {}, {}
        self._followers, self._watchers = [], []
        self._changed = threading.Condition()
        self.kubectl("create", "namespace", name)
        self._watch(f"/api/v1/namespaces/{name}/pods", self._see_pod)
        self._watch(f"/apis/batch/v1/namespaces/{name}/jobs", self._see_job)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def kubectl(self, *arguments, stdin=""):
        """Returns what it printed, and fails if it does."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with self._start_kubectl(*arguments, text=True, **pipes) as process:
            try:
                out, err = process.communicate(stdin, PATIENCE)
            finally:
                process.kill()
        assert process.returncode == 0, f"kubectl {' '.join(map(str, arguments))}: {err}"
        return out

    def parse(self, manifest):
        """The objects of a YAML text, which a test can change and then give to `apply`."""
        text = self.kubectl("create", "--dry-run=client", "-o=json", "-f=-", stdin=manifest)
        items = []
        while text:
            item, end = json.JSONDecoder().raw_decode(text)
            items.append(item)
            text = text[end:].lstrip()
        return items

    def apply(
        self,
        manifest,
        python=sys.executable,
        *,
        command=None,
        variables=None,
        read_only=None,
        claims=None,
        change=None,
    ):
        """Creates the objects of a YAML text, or a list of them, and returns them as created.

        `command` replaces the command and the arguments of each pod's first container.
        `read_only` maps paths in the pod to paths here, and `claims` the names of volume claims
        to other folders than `shared`. `change` is called with each object before it is adapted.
        """
        text = isinstance(manifest, str)
        items = self.parse(manifest) if text else json.loads(json.dumps(manifest))
        items = [item for item in items if item["kind"] != "PersistentVolumeClaim"]

        def folder_of_claim(name):
            return (claims or {}).get(name, self.shared)

        for item in items:
            spec = pod_spec(item)
            if spec and command:
                spec["containers"][0].update(command=[str(word) for word in command], args=[])
            if change:
                change(item)
            if spec:
                adapt(pod_spec(item), python, variables or {}, read_only or {}, folder_of_claim)
        listed = {"apiVersion": "v1", "kind": "List", "items": items}
        self.kubectl("apply", "-f=-", stdin=json.dumps(listed))
        return items

    def pods(self, job, index=None):
        """All that the Job has had so far, by index and then by age."""
        with self._changed:
            pods = [p for p in self._pods.values() if p.job == job and index in (None, p.index)]
        return sorted(pods, key=lambda pod: pod.index or 0)

    def pod(self, job, index=0, attempt=0):
        """Waits for it to exist. An index's first replacement is attempt 1."""
        what = f"attempt {attempt} of index {index} of {job}"
        self._until(lambda: len(self.pods(job, index)) > attempt, what)
        return self.pods(job, index)[attempt]

    def evict(self, pod):
        """As `kubectl drain` does it. It does not wait for the pod to end."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        path = f"/api/v1/namespaces/{self.name}/pods/{pod.name}/eviction"
        self.kubectl("create", f"--raw={path}", "-f=-", stdin=json.dumps(eviction))

    def wait(self, job):
        """Until the Job and all its pods have ended."""
        self._until(lambda: self._ending(job), f"{job} to end")
        for pod in self.pods(job):
            pod.wait()
        return self._ending(job)

    def close(self):
        """Kills its pods, so that they take no time from the next test."""
        try:
            self.kubectl("delete", "jobs,services", "--all", "--cascade=orphan", "--wait=false")
            self.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")
            self._until(lambda: all(p.has_ended for p in self._pods.values()), "the pods to end")
        finally:
            self._stop_watching()

    def _stop_watching(self):
        for process, thread in self._watchers:
            process.kill()
            process.wait()
            thread.join()
        for process, output in self._followers:
            process.kill()
            process.wait()
            output.join()

    def _start_kubectl(self, *arguments, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, **options}
        return self._node.start_kubectl(f"--namespace={self.name}", *arguments, **options)

    def _watch(self, path, see):
        url = f"{path}?watch=true&resourceVersion=0&timeoutSeconds={_WEEK_IN_SECONDS}"
        process = self._start_kubectl("get", f"--raw={url}", stderr=subprocess.DEVNULL)

        def read():
            with process.stdout:
                # The last line is cut short if kubectl is killed while it writes.
                for line in itertools.takewhile(lambda line: line[-1:] == b"\n", process.stdout):
                    event = json.loads(line)
                    with self._changed:
                        see(event["object"], event["type"] == "DELETED")
                        self._changed.notify_all()

        thread = threading.Thread(target=read, daemon=True)
        thread.start()
        self._watchers.append((process, thread))

    def _see_pod(self, seen, is_gone):
        metadata = seen["metadata"]
        pod = self._pods.setdefault(metadata["uid"], Pod(metadata, self._until))
        container = pod.update(seen, is_gone)
        if container:
            # Followed from the start, because an evicted pod takes its log with it.
            arguments = "logs", "--follow", pod.name, f"--container={container}"
            process = self._start_kubectl(*arguments, stderr=subprocess.STDOUT)
            pod.output = Output(process.stdout)
            self._followers.append((process, pod.output))

    def _see_job(self, seen, is_gone):
        self._jobs[seen["metadata"]["name"]] = seen

    def _ending(self, job):
        for condition in self._jobs.get(job, {}).get("status", {}).get("conditions", []):
            if condition["type"] in ("Complete", "Failed") and condition["status"] == "True":
                return Ending(condition["type"], condition["reason"], condition["message"])
        return None

    def _until(self, is_so, what):
        with self._changed:
            if self._changed.wait_for(is_so, PATIENCE):
                return
            logs = "".join(f"\n{pod}\n{pod.log[-2000:]}" for pod in self._pods.values())
        raise AssertionError(f"Gave up waiting for {what}\n{self.kubectl('events')[-3000:]}{logs}")


class KubernetesCluster(Namespace):
    """The node and a first namespace. Only root can start one."""

    def __init__(self, directory):
        self._directory = Path(directory).resolve()
        self._numbers = itertools.count(1)
        with contextlib.ExitStack() as on_failure:
            node = on_failure.enter_context(contextlib.closing(Node(self._directory / "node")))
            super().__init__(node, "test", self._directory)
            on_failure.pop_all()

    def namespace(self):
        """Another one, which the caller closes."""
        return Namespace(self._node, f"test-{next(self._numbers)}", self._directory)

    def close(self):
        try:
            self._stop_watching()
        finally:
            self._node.close()
