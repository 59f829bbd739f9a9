"""The platforms of ``train run``: plain hosts, Slurm and Kubernetes. Start at ``hosts.py``."""

#: Holds the ``RunRequest``, for the launcher and then for scripts that load their job.
RUN_VARIABLE = "TRAINLAUNCH_RUN"
