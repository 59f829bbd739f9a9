"""`train run` on a real Kubernetes, with the guide's manifest."""

import json
import re
import shutil

from harness import EXAMPLES, write_files
from interruptions import OFFLINE, files_of, reference
from running import LOOP, assert_model, copy_example, records, saved_steps

MANIFEST = (EXAMPLES / "schedulers/job.yaml").read_text()
RUN = "train", "run", "--output", "results"
PAIR = "--hosts", "2"


def apply(kubernetes, *words, name="trainer", variables=None):
    """The manifest as it is, or with another name and other words for `train run`."""
    kubernetes.kubectl("create", "secret", "generic", name, f"--from-literal=secret={name}'s own")
    shutil.copy(LOOP, kubernetes.shared)
    command = {"command": [*RUN, *map(str, words)]} if words else {}
    manifest = MANIFEST.replace("trainer", name)
    kubernetes.apply(manifest, **command, variables={**OFFLINE, **(variables or {})})
    return [kubernetes.pod(name, index) for index in (0, 1)]


def assert_complete(kubernetes, name="trainer"):
    ending = kubernetes.wait(name)
    assert ending.state == "Complete", [ending, *(pod.log for pod in kubernetes.pods(name))]


def test_two_jobs_at_once_train_on_every_shard_under_torchrun_and_mpi(kubernetes):
    copy_example("train_ddp.py", kubernetes.shared)
    shutil.copy(EXAMPLES / "train_mpi.py", kubernetes.shared)
    both = *PAIR, "--channel", "train=data", "--distribution"
    torchrun = "--set", "torchrun_options=--monitor-interval=0.1"
    apply(kubernetes, "train.py", *both, "torch_distributed", *torchrun)
    apply(kubernetes, "train_mpi.py", *both, "mpi", "--output", "mpi", name="other")
    for name, output in {"trainer": "results", "other": "mpi"}.items():
        assert_complete(kubernetes, name)
        assert_model(kubernetes.shared / output, 2)


def test_the_guides_job_is_autosaved_across_an_eviction(kubernetes):
    files = files_of("trainer")
    write_files(kubernetes.shared, {**files, "train.py": files["with_trainer.py"], "data/x": ""})
    pods = apply(kubernetes, variables={"STEP_SECONDS": "0.3"})
    pods[0].wait_for("did step 5.")
    kubernetes.evict(pods[1])
    assert_complete(kubernetes)
    assert [pod.exit_code for pod in pods] == [143, 143]
    assert "has 115 s to save" in pods[0].log
    steps = re.findall(
        r"did step (\d+)\.", "".join(pod.log for pod in kubernetes.pods("trainer", 0))
    )
    assert list(map(int, steps)) == list(range(1, 31))
    weights = json.loads((kubernetes.shared / "results/model/weights.json").read_text())
    assert weights == reference("trainer")


def test_all_save_when_the_leader_is_evicted_and_the_job_is_retried(kubernetes):
    pods = apply(kubernetes, "loop.py", *PAIR, "--distribution", "mpi")
    for pod in pods:
        pod.wait_for("underway")
    kubernetes.evict(pods[0])
    assert_complete(kubernetes)
    assert [pod.exit_code for pod in pods] == [143, 143]
    assert pods[1].message == "stopped by SIGTERM, and the script has ended well"
    assert "has 27 s to save" in pods[1].log
    first, second = saved_steps(kubernetes.shared / "results/checkpoints")
    assert f"resumes from step {first}" in kubernetes.pod("trainer", 1, attempt=1).log
    assert first == second


def test_a_ranks_failure_fails_the_job_with_its_cause_in_the_termination_message(kubernetes):
    pods = apply(kubernetes, "loop.py", *PAIR, "--distribution", "direct", "--", "fail")
    assert kubernetes.wait("trainer")[:2] == ("Failed", "PodFailurePolicy")
    for pod in pods:
        pod.wait()
        assert pod.message.startswith("trainer-1 rank 1: ValueError: the loss is not a number")
    assert len(kubernetes.pods("trainer")) == 2


def test_an_index_with_no_count_is_refused(kubernetes):
    pods = apply(kubernetes, "loop.py", "--distribution", "direct")
    assert kubernetes.wait("trainer").state == "Failed"
    assert any("Give their number with --hosts" in (pod.message or "") for pod in pods)


def test_pods_with_no_subdomain_are_refused(kubernetes):
    objects = kubernetes.parse(MANIFEST.replace("subdomain: trainer", ""))
    objects[1]["spec"]["template"]["spec"]["containers"][0]["env"] = []
    kubernetes.apply(objects)
    assert kubernetes.wait("trainer").state == "Failed"
    assert any(
        "Give the pods a subdomain" in (pod.message or "") for pod in kubernetes.pods("trainer")
    )


def test_kubeflows_variables_and_a_cpu_limit(kubernetes):
    """An Indexed Job stands in for the pods, because Kubeflow's controller cannot run here."""
    script = "import json, os; print('RECORD', json.dumps([os.environ[n] for n in ('RANK', 'WORLD_SIZE', 'SM_NUM_CPUS')]))"
    write_files(kubernetes.shared, {"t.py": script})
    index = {
        "fieldRef": {
            "fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"
        }
    }
    objects = kubernetes.parse(MANIFEST)
    (container,) = objects[1]["spec"]["template"]["spec"]["containers"]
    container.update(
        env=[{"name": "PET_NODE_RANK", "valueFrom": index}], resources={"limits": {"cpu": "900m"}}
    )
    given = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "2", "PET_MASTER_ADDR": "trainer-0.trainer"}
    kubernetes.apply(
        objects, command=[*RUN, "t.py", "--distribution", "torch_distributed"], variables=given
    )
    assert_complete(kubernetes)
    seen = records(*(pod.log for pod in kubernetes.pods("trainer")))
    assert sorted(seen) == [[str(rank), "4", "1"] for rank in range(4)]
