"""The platforms of ``train run``: plain hosts, Slurm and Kubernetes. Start at ``hosts.py``."""

#: Holds the ``RunRequest``, for the launcher and then for scripts that load their job.
RUN_VARIABLE = "TRAINLAUNCH_RUN"
#: Names a file in its place, if the request is too large for a variable.
RUN_FILE_VARIABLE = f"{RUN_VARIABLE}_FILE"
