"""Kubernetes as a Platform: an Indexed Job, a JobSet or Kubeflow's pods."""

from __future__ import annotations

import contextlib
import os
import socket
from typing import Callable, Mapping

from trainlaunch.model.errors import LaunchError
from trainlaunch.model.outcome import Outcome
from trainlaunch.model.platform import Option, Rendezvous
from trainlaunch.platforms.run.hosts import PlainHosts, result_in_words
from trainlaunch.platforms.run.membership import Membership, Signs
from trainlaunch.platforms.run.request import RunRequest
from trainlaunch.platforms.sagemaker.toolkit import SageMakerEnvironment

_INDEX = "JOB_COMPLETION_INDEX"
_TERMINATION_LOG = "/dev/termination-log"
# Of more, the kubelet keeps the end, and the cause comes first.
_LONGEST_MESSAGE = 4096


class Kubernetes(PlainHosts):
    """Runs ``train run`` once in each pod."""

    name = "kubernetes"

    @classmethod
    def is_present(cls, variables: Mapping[str, str]) -> bool:
        return "KUBERNETES_SERVICE_HOST" in variables or _INDEX in variables

    def load(self) -> SageMakerEnvironment:
        env = super().load()
        reach = "a headless Service is named as the pods' subdomain, and that they may meet"
        return env.replace(conventions=env.conventions.replace(open_firewall=reach))

    def signs(self) -> Signs:
        """An Indexed Job names its pods JOB-INDEX, and no variable gives their number."""
        signs, index = super().signs(), self.variables.get(_INDEX)
        if signs.index.value is not None or not index:
            return signs
        signs = signs.replace(index=Option(_INDEX, index))
        job, _, own = self.host_name().partition(".")[0].rpartition("-")
        request = RunRequest.read(self.variables)
        if own != index or signs.leader.value or request.leader:
            return signs
        # The kubelet has put the pod's full name into /etc/hosts, if the pod has a subdomain.
        domain = socket.getfqdn().partition(".")[2]
        if not domain and request.hosts not in ("", "1"):
            raise LaunchError(
                "Pod 0 has no name that the others can look up. Give the pods a subdomain and a "
                "headless Service of that name, or give --leader."
            )
        leader = Option("the name of pod 0", f"{job}-0.{domain}" if domain else None)
        return signs.replace(leader=leader, job=job, prefix=f"{job}-")

    def rendezvous(self, request: RunRequest, membership: Membership) -> Rendezvous:
        return super().rendezvous(request, membership).replace(replaces_hosts=True)

    def is_retry(self, request: RunRequest) -> bool:
        """Nothing tells a pod that it replaces another, so any may."""
        return True

    def finish(self, outcome: Outcome, host: str, mask: Callable[[str], str]) -> int:
        message = result_in_words(outcome).encode(errors="replace")[:_LONGEST_MESSAGE]
        if message and os.path.isfile(_TERMINATION_LOG):
            with contextlib.suppress(OSError), open(_TERMINATION_LOG, "wb") as file:
                file.write(message.decode(errors="ignore").encode())
        return super().finish(outcome, host, mask)
