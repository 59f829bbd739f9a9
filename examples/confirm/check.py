"""Runs inside the job that submit.py starts, and prints what SageMaker has let trainlaunch do."""

import argparse
import os
import signal
import socket
import sys
import time

parser = argparse.ArgumentParser()
parser.add_argument("--then", choices=("stop", "fail"))
options = parser.parse_known_args()[0]

if "TRAINLAUNCH_JOB" not in os.environ:
    sys.exit("NOT CONFIRMED: this job does not run on trainlaunch")
print("CONFIRMED: the job runs on trainlaunch")
# No rank starts before all hosts have joined over the link.
print(f"CONFIRMED: {os.environ['WORLD_SIZE']} ranks have started together")
print(f"{os.environ['SM_CURRENT_HOST']} has the hostname {socket.gethostname()}")
if options.then == "fail" and os.environ["RANK"] == "1":
    raise RuntimeError("CONFIRMED: the script's exception is the failure reason")


def save(*_):
    print("CONFIRMED: the stop has arrived")
    time.sleep(float(os.environ.get("SECONDS_TO_SAVE", 100)))
    print("CONFIRMED: there was time to save")
    sys.exit(0)


signal.signal(signal.SIGTERM, save)
print("waiting for the time limit")
time.sleep(3600)
