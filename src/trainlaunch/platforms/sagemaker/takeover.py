"""Whether trainlaunch can take a job over from AWS's launcher, and if not, why.

Every way into a job asks here: ``hook.sh``, the bundle's two first programs, the .pth file,
``train`` and ``train doctor``. The bundle asks before it knows that the image's Python is new
enough for the rest of us. So this file has Python 3.6's syntax, and imports us only in functions.

As a program, it answers ``hook.sh``: it exits 0 if we can, and otherwise says why not.
"""

import importlib.util
import os
import re
import shutil
import sys
from typing import Dict, Mapping, Optional

#: The channel in which ``attach`` sends trainlaunch itself. The script is not told of it.
BUNDLE_CHANNEL = "trainlaunch_bundle"
#: Set if ``attach`` has had to set PYTHONPATH, and so has replaced any that the image has.
REPLACED_PATH_VARIABLE = "TRAINLAUNCH_REPLACED_PYTHONPATH"
#: Set if NCCL_SOCKET_IFNAME is known to be the job's own, and not the image's.
OWN_INTERFACES_VARIABLE = "TRAINLAUNCH_OWN_NCCL_SOCKET_IFNAME"
#: ``attach`` sets it for a job on spot instances, which nothing else in the container shows.
SPOT_VARIABLE = "TRAINLAUNCH_SPOT"

# No job starts without these. A job that needs one of the other three names it as it fails.
_REQUIRED = ("psutil", "retrying")
_REINSTALL = "pip install --force-reinstall --no-deps <the trainlaunch wheel or folder>"
_REMEDY = f"Run: pip uninstall -y sagemaker-training && {_REINSTALL}"
# What pip writes into `train` for each package. The one that it has installed last wins.
_OWNERS = {
    "sagemaker-training": rb"sagemaker_training\.cli\.train|entry_point\('sagemaker.training",
    "sagemaker-containers": rb"sagemaker_containers\.cli\.train|entry_point\('sagemaker.containers",
    "trainlaunch": rb"from trainlaunch\.cli import main",
}


def what_is_lacking() -> str:
    """Says why this Python cannot run the launcher, if it cannot."""
    if sys.version_info < (3, 8):  # noqa: UP036
        version = sys.version.split()[0]
        return (
            f"it needs Python 3.8 or later, and {sys.executable} is {version}. Use a newer image."
        )
    missing = " ".join(name for name in _REQUIRED if not importlib.util.find_spec(name))
    if missing:
        pip = "pip" if importlib.util.find_spec("pip") or not shutil.which("uv") else "uv pip"
        return (
            f"{sys.executable} lacks {missing}. Use an image with AWS's toolkit, or add this line "
            f"to the Dockerfile: RUN {pip} install {missing}"
        )
    return ""


def owner_of(command: str) -> Optional[str]:
    """The package for which pip has written a ``train``, if it is one that we know."""
    try:
        with open(command, "rb") as file:
            text = file.read(4096)
    except OSError:
        return None
    return next((name for name, pattern in _OWNERS.items() if re.search(pattern, text)), None)


def installation_problem() -> Optional[str]:
    """Says so if sagemaker-training, which has files of the same names, has damaged ours."""
    import trainlaunch
    from trainlaunch.system.programs import is_bundle

    if is_bundle():
        # It has no sagemaker_training: that name is the image's own.
        return None
    site = os.path.dirname(os.path.dirname(trainlaunch.__file__))
    if any(name.lower().startswith("sagemaker_training-") for name in os.listdir(site)):
        return f"sagemaker-training and trainlaunch are installed over each other. {_REMEDY}"
    if not os.path.exists(os.path.join(site, "sagemaker_training", "__init__.py")):
        return f"Uninstalling sagemaker-training has removed some of trainlaunch's files. {_REMEDY}"
    return None


def replaced(command: str) -> Optional[str]:
    """Says so, with the remedy, if this ``train`` is one of AWS's."""
    owner = owner_of(command)
    if owner in (None, "trainlaunch"):
        return None
    return installation_problem() or f"{command} belongs to {owner}. Run: {_REINSTALL}"


def warn_if_replaced() -> None:
    """Warns if this program is AWS's ``train``.

    trainlaunch-watch.pth calls this in any program named ``train``, which may not be ours.
    """
    found = replaced(sys.argv[0])
    if found:
        print(f"trainlaunch: warning: This is AWS's `train`. {found}", file=sys.stderr)


def without_bundle(variables: Mapping[str, str]) -> Dict[str, str]:
    """The job's variables as they were before ``attach`` added its ways in."""
    own, ours = dict(variables), f"/{BUNDLE_CHANNEL}/"
    paths = [path for path in own.pop("PYTHONPATH", ours).split(":") if ours not in path]
    if paths:
        own["PYTHONPATH"] = ":".join(paths)
    if ours in own.get("BASH_ENV", ""):
        del own["BASH_ENV"]
        before = own.pop("TRAINLAUNCH_BASH_ENV", "")
        if before:
            own["BASH_ENV"] = before
    return own


def obstacle() -> Optional[str]:
    """Says why ``train`` cannot run this job in place of SDK 3's own driver, if it cannot."""
    from trainlaunch.model.errors import LaunchError
    from trainlaunch.platforms.sagemaker import config_files, driver_files
    from trainlaunch.system.programs import is_bundle

    try:
        if driver_files.read(config_files.base_directory(os.environ)) is None:
            return f"The channel {driver_files.CHANNEL} has no sourcecode.json."
    except LaunchError as error:
        return str(error)
    if is_bundle():
        return None
    command = shutil.which("train")
    return replaced(command) if command else "No `train` is on PATH."


def main() -> int:
    found = obstacle()
    if found:
        print(f"trainlaunch: warning: {found}", file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
