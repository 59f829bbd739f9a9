"""Stands in for the scikit-learn image's package, which is not on PyPI."""

from sagemaker_training import entry_point, environment


def main():
    job = environment.Environment()
    print("the scikit-learn container is running")
    entry_point.run(job.module_dir, job.user_entry_point, job.to_cmd_args(), job.to_env_vars())
