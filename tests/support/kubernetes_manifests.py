"""Changes in a user's manifest only what cannot be real on the tests' node."""

from kubernetes_daemons import IMAGE
from kubernetes_image import borrowed_paths, image_variables


def pod_spec(item):
    """The spec of the pods that a Job or a Pod makes, or None for any other object."""
    if item["kind"] == "Job":
        return item["spec"]["template"]["spec"]
    return item["spec"] if item["kind"] == "Pod" else None


def adapt(spec, python, variables, read_only, folder_of_claim):
    """`read_only` maps more paths in the pod to paths of this machine."""
    volumes = spec.setdefault("volumes", [])
    for volume in volumes:
        claim = volume.pop("persistentVolumeClaim", None)
        if claim:
            folder = folder_of_claim(claim["claimName"])
            volume["hostPath"] = {"path": str(folder), "type": "Directory"}

    mounts = []
    sources = {**{path: path for path in borrowed_paths(python)}, **read_only}
    for number, (target, source) in enumerate(sources.items()):
        name = f"borrowed-{number}"
        volumes.append({"name": name, "hostPath": {"path": str(source)}})
        mounts.append({"name": name, "mountPath": str(target), "readOnly": True})

    for container in (*spec.get("initContainers", []), *spec["containers"]):
        container.update(image=IMAGE, imagePullPolicy="Never")
        container.setdefault("volumeMounts", []).extend(mounts)
        _set_variables(container, image_variables(python), variables)
        _shrink_resources(container)


def _set_variables(container, of_image, of_test):
    """The manifest's own override the image's, and the test's override both."""
    entries = {}
    for entry in (*_entries(of_image), *container.get("env", []), *_entries(of_test)):
        entries[entry["name"]] = entry
    container["env"] = list(entries.values())


def _entries(variables):
    return [{"name": name, "value": str(value)} for name, value in variables.items()]


def _shrink_resources(container):
    """Limits on processors and memory stay. Nothing is reserved, so that every pod fits."""
    limits = container.get("resources", {}).get("limits", {})
    kept = {name: limits[name] for name in ("cpu", "memory") if name in limits}
    container["resources"] = {"limits": kept, "requests": dict.fromkeys(kept, "0")}
