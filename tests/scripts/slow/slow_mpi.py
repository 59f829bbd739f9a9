import itertools

import numpy
import slow_parts as parts
from mpi4py import MPI

world = MPI.COMM_WORLD


def save_checkpoint():
    parts.upload_weights()


def evaluate():
    parts.score_batch()


def run_as_a_pipeline():
    while True:
        if world.rank:
            world.recv(source=world.rank - 1)
        for _ in range(3 if world.rank in parts.CASE["victims"] else 1):
            parts.forward_pass()
        if world.rank < world.size - 1:
            world.send(0, dest=world.rank + 1)
        world.Barrier()


def main():
    parts.prepare_corpus()
    world.Barrier()
    if parts.has("pipeline"):
        run_as_a_pipeline()
    gradient, total = numpy.ones(1000), numpy.zeros(1000)
    for step in itertools.count(1):
        parts.forward_pass()
        world.Allreduce(gradient, total)
        parts.track_metrics(step)
        if not step % parts.SAVE_STEPS:
            save_checkpoint()
        if not step % parts.EVAL_STEPS:
            evaluate()


main()
