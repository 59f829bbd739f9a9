"""The parts of a training job that can be slow. The frameworks' scripts beside it share them.

The job's hyperparameter `case` names a fault or a healthy habit. Work is mostly a sleep, so that
several jobs can share two cores, and with `burns` it is computed in Python.
"""

import json
import os
import random
import time

CASE = json.loads(os.environ["SM_HPS"])
RANK = int(os.environ.get("RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or 0)
STEP, FACTOR = CASE["step"], CASE["factor"]
LEAK, began = [], []


def has(name, *, only_the_victim=False):
    return CASE["case"] == name and not (only_the_victim and RANK not in CASE["victims"])


def age():
    """The seconds of training so far."""
    if not began:
        began.append(time.time())
        print(f"training from {began[0]}", flush=True)
    return time.time() - began[0]


def prepare_corpus():
    if has("long_start", only_the_victim=True):
        time.sleep(CASE["seconds"] * 0.7)


def decode_image(index, batch):
    seconds = STEP / 50
    if has("slow_loader") or has("one_slow_loader", only_the_victim=True):
        seconds = STEP * FACTOR * max(1, CASE["workers"])
    elif has("busy_loader"):
        seconds = STEP * CASE["workers"] * 0.7
    time.sleep(seconds / batch)
    return index


def run_layers():
    seconds = STEP * (FACTOR if has("slow_host", only_the_victim=True) else 1)
    if has("noisy"):
        seconds *= random.choice([0.5, 0.5, 1, 2.5])
    elif has("a_little_uneven", only_the_victim=True):
        seconds *= 1.15
    elif has("one_hiccup", only_the_victim=True) and age() > 12 and not LEAK:
        LEAK.append(seconds := 6)
    time.sleep(seconds)


def augment():
    end = time.monotonic() + STEP * (FACTOR - 1 if has("slow_rank", only_the_victim=True) else 0.04)
    while time.monotonic() < end:
        sum(range(20000)) if CASE["burns"] else time.sleep(0.005)


def look_up_history():
    if has("slower") and age() > CASE["seconds"] - 28:
        time.sleep(STEP * (FACTOR - 1))


def remember():
    if has("leak", only_the_victim=True) or (has("cache") and age() < 8):
        LEAK.append(b"x" * int(CASE["bytes_a_second"] * STEP))


def forward_pass():
    age()
    augment()
    run_layers()
    look_up_history()
    remember()


def track_metrics(step):
    if not RANK:
        print(f"step {step} loss={1 / step:.4f}", flush=True)
        time.sleep(STEP * 0.8 * has("rank_0_logs"))


def pause_every(name, light):
    """After how many steps the job pauses for that, and for how many seconds."""
    steps = max(2, round(1 / STEP))
    if has(name):
        return steps, steps * STEP * (FACTOR - 1)
    return (5 * steps, steps * STEP * 0.7) if has(light) else (10**9, 0)


SAVE_STEPS, SAVE_SECONDS = pause_every("slow_saves", "rank_0_saves")
EVAL_STEPS, EVAL_SECONDS = pause_every("slow_evaluation", "brief_evaluation")


def upload_weights():
    time.sleep(SAVE_SECONDS * (not RANK))


def score_batch(batches=1):
    time.sleep(EVAL_SECONDS / batches)
