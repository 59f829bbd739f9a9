"""Usage: kubernetes_daemons.py DIRECTORY CNI_FOLDER

PID 1 of a Kubernetes node's private namespaces: it sets them up and runs the daemons.
It ends when its stdin or a daemon does, and then the kernel ends all the rest.
DIRECTORY has image.tar, and gets the configuration and each daemon's log.
"""

import json
import os
import secrets
import subprocess
import sys
import threading
import time
from pathlib import Path

from child_cgroups import hierarchies

IMAGE = "localhost/trainlaunch-test:1"
READY = "The node is ready"

_NODE = "node"
_ADDRESS = "10.88.0.1"
_SOCKET = "/run/containerd/containerd.sock"
_CONTROLLERS = "job,endpoint,endpointslice,garbagecollector,nodelifecycle,podgc"

# No namespace covers these settings, and kubelet wants them so. It is shown private files, and
# protectKernelDefaults makes it give up on any other instead of writing it.
_SYSCTLS = {
    "kernel/keys/root_maxbytes": 25000000,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [_ADDRESS],
    "clusterDomain": "cluster.local",
    "containerLogMaxSize": "1Gi",
    "containerRuntimeEndpoint": f"unix://{_SOCKET}",
    "resolvConf": "",
    # What follows keeps kubelet from managing the machine.
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "0%"},
    "failCgroupV1": False,
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "maxOpenFiles": 20000,
    "oomScoreAdj": 0,
    "protectKernelDefaults": True,
    "volumePluginDir": "/var/lib/volume-plugins",
}
_CONTAINERD = """
version = 2
# It would make /opt/containerd.
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "native"
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{plugins}"
conf_dir = "/run/cni-config"
"""
_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "bridge",
    "bridge": "pods",
    "isDefaultGateway": True,
    "ipam": {"type": "host-local", "subnet": "10.88.0.0/16", "gateway": _ADDRESS},
}
# The cache is what makes names late and stale on real clusters. It keeps an answer for the five
# seconds that the answer allows. No other name exists, and no other server is asked.
_COREFILE = """
cluster.local in-addr.arpa ip6.arpa {
    kubernetes {
        kubeconfig kubeconfig test
        pods insecure
    }
    cache 30
}
. {
    template ANY ANY {
        rcode NXDOMAIN
    }
}
"""


def run(*argv):
    subprocess.run([str(word) for word in argv], check=True, stdout=sys.stderr)


def until(*argv):
    """Repeats a command until it succeeds. The node's owner decides when to give up."""
    while subprocess.run(argv, capture_output=True).returncode:
        time.sleep(0.1)


def hide_the_machine():
    """Covers all that the daemons write to, so that the machine gets none of it."""
    for folder in ("/run", "/var/lib", "/var/log"):
        run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", folder)
    os.mkdir("/run/tmp")
    os.environ["TMPDIR"] = "/run/tmp"
    for name, value in _SYSCTLS.items():
        private = Path("/run", name.replace("/", "."))
        private.write_text(f"{value}\n")
        run("mount", "--bind", private, f"/proc/sys/{name}")

    # Mounted anew, sysfs shows our network, and each hierarchy has our own cgroup as its root.
    mounted = hierarchies()
    run("umount", "--lazy", "/sys")
    run("mount", "-t", "sysfs", "-o", "ro", "sysfs", "/sys")
    if len(mounted) > 1:
        run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/sys/fs/cgroup")
    for each in mounted:
        each.mount_point.mkdir(exist_ok=True)
        run("mount", "-t", each.kind, "-o", each.options or "rw", each.kind, each.mount_point)


def make_network():
    """A bridge for the pods, and no way out."""
    run("hostname", _NODE)
    run("ip", "link", "set", "lo", "up")
    # Without a hardware address of its own, a bridge changes it as pods come and go.
    run("ip", "link", "add", "pods", "address", "02:00:00:00:00:01", "type", "bridge")
    run("ip", "address", "add", f"{_ADDRESS}/16", "dev", "pods")
    run("ip", "link", "set", "pods", "up")


def configure(plugins):
    token = secrets.token_hex()
    server = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    os.mkdir("/run/cni-config")
    for name, text in {
        "/run/cni-config/pods.conf": json.dumps(_NETWORK),
        "containerd.toml": _CONTAINERD.format(image=IMAGE, plugins=plugins),
        "Corefile": _COREFILE,
        "kubeconfig": json.dumps(kubeconfig),
        "kubelet.json": json.dumps(_KUBELET),
        "tokens.csv": f"{token},test,test,system:masters\n",
    }.items():
        Path(name).write_text(text)
    run("openssl", "genrsa", "-out", "accounts.key", "2048")


def start(name, *arguments):
    with open(f"{name}.log", "wb") as log:
        argv = [name, *arguments]
        daemon = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def report_end():
        daemon.wait()
        log = Path(f"{name}.log").read_text(errors="replace")
        end(f"{name} ended with status {daemon.returncode}:\n{log[-3000:]}")

    threading.Thread(target=report_end, daemon=True).start()


def start_daemons():
    start("etcd", "--data-dir=/var/lib/etcd")
    start("containerd", "--config=containerd.toml")
    start(
        "kube-apiserver",
        f"--advertise-address={_ADDRESS}",
        "--bind-address=127.0.0.1",
        "--cert-dir=/var/lib/kube-apiserver",
        "--disable-admission-plugins=ServiceAccount",
        "--etcd-servers=http://127.0.0.1:2379",
        "--kubelet-preferred-address-types=InternalIP",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        "--service-cluster-ip-range=10.96.0.0/16",
        "--token-auth-file=tokens.csv",
    )
    until("ctr", "version")
    run("ctr", "--namespace=k8s.io", "images", "import", "--snapshotter=native", "image.tar")
    kubectl = "kubectl", "--kubeconfig=kubeconfig", "--cache-dir=kubectl-cache"
    until(*kubectl, "get", "--raw=/readyz")

    alone = "--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"
    start("kube-controller-manager", *alone, f"--controllers={_CONTROLLERS}")
    start("kube-scheduler", *alone)
    start("kubelet", "--kubeconfig=kubeconfig", "--config=kubelet.json", f"--node-ip={_ADDRESS}")
    start("coredns", "-conf", "Corefile")
    until(*kubectl, "wait", "--for=condition=Ready", f"node/{_NODE}")
    # A node takes pods once the controller has removed its taints.
    has_no_taints = 'taints=$("$@") && [ -z "$taints" ]'
    until("sh", "-c", has_no_taints, "sh", *kubectl, "get", "node", _NODE, "-o=jsonpath={..taints}")
    until("busybox", "nslookup", "-type=a", "kubernetes.default.svc.cluster.local", _ADDRESS)


def end(reason):
    try:
        print(reason, file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def end_with_stdin():
    sys.stdin.read()
    end("The node was closed")


def run_node(directory, plugins):
    threading.Thread(target=end_with_stdin, daemon=True).start()
    os.chdir(directory)
    hide_the_machine()
    make_network()
    configure(plugins)
    start_daemons()
    print(READY, flush=True)
    threading.Event().wait()


def main(directory, plugins):
    if os.getpid() != 1:
        sys.exit("This would change the machine's mounts. Start it through kubernetes_node.Node")
    worker = os.fork()
    if not worker:
        try:
            run_node(directory, plugins)
        except Exception as error:
            end(f"Cannot start the node: {error}")
    # containerd leaves its shims to PID 1, which must reap them.
    while os.wait()[0] != worker:
        pass


if __name__ == "__main__":
    main(*sys.argv[1:])
