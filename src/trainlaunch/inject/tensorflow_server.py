"""Serves the task that TF_CONFIG names, until the launcher ends it."""

import json
import os

if __name__ == "__main__":
    import tensorflow as tf

    config = json.loads(os.environ["TF_CONFIG"])
    tf.distribute.Server(
        tf.train.ClusterSpec(config["cluster"]),
        job_name=config["task"]["type"],
        task_index=config["task"]["index"],
        protocol="grpc",
    ).join()
