"""Rank 2 decodes slowly, and the launcher says so. Use --hosts 3 --distribution mpi."""

import time

from mpi4py import MPI

import trainlaunch

world = MPI.COMM_WORLD


def decode_image():
    """Rank 2 has been given the large ones."""
    time.sleep(0.4 if world.rank == 2 else 0.04)


def forward_and_backward():
    time.sleep(0.1)


while not trainlaunch.should_stop():
    decode_image()
    forward_and_backward()
    world.allreduce(1)
