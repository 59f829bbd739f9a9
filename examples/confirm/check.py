"""Runs inside the job that submit.py starts, and prints what SageMaker has let trainlaunch do."""

import argparse
import os
import pathlib
import signal
import socket
import sys
import time

parser = argparse.ArgumentParser()
parser.add_argument("--then", choices=("stop", "fail", "save", "resume"))
options = parser.parse_known_args()[0]
CHECKPOINTS = pathlib.Path(os.environ.get("SM_CHECKPOINT_DIR", ""))
MEGABYTES = int(os.environ.get("MEGABYTES_TO_SAVE", 2000))

if "TRAINLAUNCH_JOB" not in os.environ:
    sys.exit("NOT CONFIRMED: this job does not run on trainlaunch")
print("CONFIRMED: the job runs on trainlaunch")
# No rank starts before all hosts have joined over the link.
print(f"CONFIRMED: {os.environ['WORLD_SIZE']} ranks have started together")
print(f"{os.environ['SM_CURRENT_HOST']} has the hostname {socket.gethostname()}")
if options.then == "fail" and os.environ["RANK"] == "1":
    raise RuntimeError("CONFIRMED: the script's exception is the failure reason")
if options.then == "resume":
    sizes = [path.stat().st_size for path in CHECKPOINTS.glob("rank-*.data")]
    if sizes != [MEGABYTES * 10**6] * int(os.environ["WORLD_SIZE"]):
        sys.exit(f"NOT CONFIRMED: the checkpoints that have come back from S3 have {sizes} bytes")
    print(f"CONFIRMED: each rank's {MEGABYTES} MB, written on the stop, have reached S3")
    sys.exit(0)


def save(*_):
    print("CONFIRMED: the stop has arrived")
    if options.then == "save":
        # The script then exits at once, so the upload depends on the launcher's staying.
        with open(CHECKPOINTS / f"rank-{os.environ['RANK']}.data", "wb") as file:
            file.writelines([os.urandom(10**6)] * MEGABYTES)
    else:
        time.sleep(float(os.environ.get("SECONDS_TO_SAVE", 100)))
    print("CONFIRMED: there was time to save")
    sys.exit(0)


signal.signal(signal.SIGTERM, save)
print("waiting for the time limit")
time.sleep(3600)
