"""What the entry points of AWS's images do to a job, for better and for worse."""

from __future__ import annotations

import os
import signal
from pathlib import Path

from trainlaunch.inject import SHELLS
from trainlaunch.model.environment import Environment
from trainlaunch.runners import remote
from trainlaunch.system.programs import find_program, probe

# The PyTorch and Hugging Face images start with the first. The latter also source the second.
_HOSTNAME_SCRIPT = "start_with_right_hostname.sh"
_DEFAULTS_SCRIPT = "hf_optimizations.sh"
_LIST_VARIABLES = 'env -0 && . "$0" >/dev/null && printf "\\0" && env -0'


def entry_point_variables(env: Environment) -> dict[str, str]:
    """What the image's entry point would have set, had ``train`` not replaced it."""
    variables = _tuning_defaults(env)
    is_pytorch = (env.training_module or "").startswith("sagemaker_pytorch_container.")
    # Hosts that share a machine are not known by their names.
    if (is_pytorch or find_program(_HOSTNAME_SCRIPT, env.variables)) and not env.network.shared_dir:
        variables.update(remote.hostname_variables(env, remote.probe_hostname(env)))
    return variables


def _tuning_defaults(env: Environment) -> dict[str, str]:
    """The script differs between images, and has switches of its own. So it is run."""
    script = find_program(_DEFAULTS_SCRIPT, env.variables)
    if not script:
        return {}
    argv = ["bash", "-c", _LIST_VARIABLES, script]
    listings = probe(argv, env.variables, env.settings.probe_timeout) or ""
    before, _, after = listings.partition("\0\0")
    changed = set(after.split("\0")) - {"", *before.split("\0")}
    return dict(entry.partition("=")[::2] for entry in sorted(changed))


def swallowed_stop() -> str | None:
    """A warning, if PID 1 is a shell with no trap for SIGTERM. The kernel then drops the signal."""
    try:
        program = os.path.basename(Path("/proc/1/cmdline").read_bytes().partition(b"\0")[0])
        status = Path("/proc/1/status").read_text(errors="replace")
    except OSError:
        return None
    shell = os.fsdecode(program).lstrip("-")
    caught = int(status.partition("SigCgt:")[2].partition("\n")[0] or "0", 16)
    if shell not in SHELLS or caught & 1 << (signal.SIGTERM - 1):
        return None
    return (
        f"PID 1 is {shell}, which passes no signal on. A stop will not reach the script, and the "
        "job will be killed without a checkpoint. End the entry point with `exec train`."
    )
