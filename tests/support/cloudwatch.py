"""CloudWatch Logs on loopback, as moto imitates it."""

import boto3
import requests
from moto.server import ThreadedMotoServer

GROUP = "/aws/sagemaker/TrainingJobs"
_KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}


class CloudWatch:
    def __init__(self):
        self._server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
        self._server.start()
        self._url = f"http://127.0.0.1:{self._server.get_host_and_port()[1]}"
        self.variables = {"AWS_ENDPOINT_URL_CLOUDWATCH_LOGS": self._url}
        self.keys = {**_KEYS, "AWS_REGION": "eu-north-1"}
        keys = {name.lower(): value for name, value in _KEYS.items()}
        self._client = boto3.client("logs", "eu-north-1", endpoint_url=self._url, **keys)

    def put(self, stream, lines):
        """`lines` are pairs of a time and a text. moto takes only those of the last two weeks."""
        if not self._client.describe_log_groups()["logGroups"]:
            self._client.create_log_group(logGroupName=GROUP)
        names = {"logGroupName": GROUP, "logStreamName": stream}
        self._client.create_log_stream(**names)
        events = [{"timestamp": int(1000 * time), "message": text} for time, text in lines if text]
        for first in range(0, len(events), 5000):
            self._client.put_log_events(**names, logEvents=events[first : first + 5000])

    def close(self):
        # All of moto's servers in one process share their state.
        requests.post(f"{self._url}/moto-api/reset")
        self._server.stop()
