"""Descriptions of jobs, as SageMaker's API has them, and a stand-in that serves them."""

import contextlib
import http.server
import json
import threading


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


@contextlib.contextmanager
def api():
    """A stand-in for SageMaker's API, which notes every request and describes the jobs in `known`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(self.headers["X-Amz-Target"])
            found = server.known.get(asked.get("TrainingJobName"))
            refusal = {"__type": "ValidationException", "message": "Requested resource not found."}
            self.send_response(200 if found else 400)
            self.end_headers()
            self.wfile.write(json.dumps(found or refusal).encode())

        def send_error(self, code, *_):
            server.requests.append(self.requestline)
            super().send_error(403)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.known, server.requests = {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()
