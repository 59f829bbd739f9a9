"""Descriptions of jobs, as SageMaker's API has them, for `train local --job`."""

import json


def channel(name, uri, source=None, **more):
    data = {"S3DataType": "S3Prefix", "S3Uri": uri, **(source or {})}
    return {"ChannelName": name, "DataSource": {"S3DataSource": data}, **more}


def group(name, count, instance_type="ml.c5.xlarge"):
    return {"InstanceGroupName": name, "InstanceCount": count, "InstanceType": instance_type}


def job(hyperparameters=None, hosts=1, algorithm=None, **more):
    return {
        "TrainingJobName": "the-job",
        "AlgorithmSpecification": {
            "TrainingImage": "123456789012.dkr.ecr.eu-north-1.amazonaws.com/own:1",
            "TrainingInputMode": "File",
            **(algorithm or {}),
        },
        "HyperParameters": {"sagemaker_program": '"t.py"', **(hyperparameters or {})},
        "ResourceConfig": {"InstanceType": "ml.c5.xlarge", "InstanceCount": hosts},
        **more,
    }


def save(directory, description):
    path = directory / "job.json"
    path.write_text(json.dumps(description, indent=2))
    return str(path)
