"""Measures how training scales over the processes of an MPI job, and models it for a cluster.

    mpiexec -n 2 python benchmarks/scaling.py

Each process has one thread and its own examples. A round times three steps in turn, so that a
machine's changes of speed touch all alike: the first process alone, all of them apart, and all
together. The second shows what sharing a machine costs even without MPI.
"""

import argparse
import math
import time

import numpy as np
from mpi4py import MPI

import ortgrad
from ortgrad.graphs.training.parallel.group import group_of
from ortgrad.tools.models.resnet import resnet18

WARM_UP = 2
MACHINES, GIGABITS = (8, 64), (10, 100)
LATENCY = 50e-6  # This is assumed for one message over TCP.
MEETINGS = 3  # A step has so many, and each is two all-gathers.


def timed(group, work):
    """Returns the seconds that the slowest process took. Those that wait leave their cores idle."""
    group.meet("timing")
    start = time.perf_counter()
    work()
    return max(group.meet("timing", time.perf_counter() - start))


def wire_time(size, machines, gigabits):
    """Each machine sends, and at the same time receives, all but its own part of the sum twice."""
    latency = (2 * MEETINGS * math.log2(machines) + 2 * (machines - 1)) * LATENCY
    return 2 * (machines - 1) / machines * size * 8 / (gigabits * 1e9) + latency


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a classifier of 224x224; by default ResNet-18")
    parser.add_argument("--examples", type=int, default=16, help="for each process")
    parser.add_argument("--rounds", type=int, default=15)
    flags = parser.parse_args()
    group, model = group_of(MPI.COMM_WORLD), flags.model or resnet18()
    plain, shared = (
        ortgrad.Trainer(model, device="cpu", threads=1, comm=comm)
        for comm in (None, MPI.COMM_WORLD)
    )
    random = np.random.default_rng(group.rank)
    batch = random.random((flags.examples, 3, 224, 224), "f4"), np.arange(flags.examples) % 2
    weights = shared.weights()
    gradients = np.zeros(sum(weights[name].size for name in shared.trained), np.float32)

    def add_up():
        with group.meeting("timing"):
            group.add_up(gradients)

    works = {
        "alone": lambda: group.is_first and plain.step(*batch),
        "apart": lambda: plain.step(*batch),
        "together": lambda: shared.step(*batch),
        "the sum": add_up,
    }
    rounds = [[timed(group, w) for w in works.values()] for _ in range(WARM_UP + flags.rounds)]
    if group.is_first:
        report(dict(zip(works, np.array(rounds[WARM_UP:]).T, strict=True)), group.size, gradients)


def report(times, processes, gradients):
    for name, seconds in times.items():
        low, median, high = np.percentile(processes * times["alone"] / seconds, [25, 50, 75])
        speed = f"{median:.2f} times the examples a second ({low:.2f} to {high:.2f})"
        remark = {"alone": "", "the sum": f"of {gradients.nbytes / 1e6:.1f} MB"}.get(name, speed)
        print(f"{name:10}{np.median(seconds) * 1e3:6.0f} ms  {remark}")

    # The extra work is the separate update and the copying that a sum takes even on a fast link.
    compute, extra = np.median(times["alone"]), np.median(times["together"] - times["apart"])
    print(
        f"\nA model, from {compute * 1e3:.0f} ms of compute and {extra * 1e3:.0f} ms of extra work"
    )
    print("machines  Gbit/s  wire, ms  efficiency  if the wire were hidden")
    for machines in MACHINES:
        for gigabits in GIGABITS:
            wire = wire_time(gradients.nbytes, machines, gigabits)
            shares = compute / (compute + extra + wire), compute / (compute + extra)
            print(f"{machines:8}{gigabits:8}{wire * 1e3:10.0f}{shares[0]:12.0%}{shares[1]:25.0%}")


if __name__ == "__main__":
    main()
