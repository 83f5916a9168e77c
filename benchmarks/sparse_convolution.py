"""Times math="fast" against direct sums on data with holes, which Winograd's algorithm cannot take.

Each figure is the time of math="strict" over that of math="fast", so above 1 is faster.
"""

import argparse
import dataclasses

import numpy as np

from ortgrad.graphs.runtime.runner import Runner, session_options
from ortgrad.opset.problems.strings import parse_problem
from ortgrad.tools.bench.instance import Instance
from ortgrad.tools.bench.standard import select
from ortgrad.tools.bench.timing import race, turn_of

HOLE = 4  # Cells along each axis.
SHARES = (0, 0.003, 0.01, 0.03, 0.1, 0.3, 0.9)  # Of the pixels that are in a hole.


def with_holes(array, share, random):
    """Zeroes all the channels of some blocks of pixels in a channels-last array."""
    blocks = [-(-size // HOLE) for size in array.shape[1:-1]]
    kept = random.random((len(array), *blocks, 1)) >= share
    for axis, size in enumerate(array.shape[1:-1], 1):
        kept = kept.take(np.arange(size) // HOLE, axis)
    return array * kept


def turn(instance, feeds, math):
    model = dataclasses.replace(instance, attributes={**instance.attributes, "math": math}).model()
    runner = Runner(model, session_options("cpu", 2))
    return turn_of(lambda: runner.run(None, feeds))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["res56", "res14", "down", "volume"])
    random = np.random.default_rng(0)
    print(f"{'share of holes':16}" + "".join(f"{share:7.1%}" for share in SHARES))
    for name, text in select(parser.parse_args().names, "fp32").items():
        instance = Instance.of(parse_problem(text)).in_layout(True)
        port, source = next(iter(instance.inputs.items()))
        ratios = []
        for share in SHARES:
            feeds = {**instance.inputs, port: with_holes(source, share, random)}
            times = race({math: turn(instance, feeds, math) for math in ("strict", "fast")}, 0.3)
            ratios.append(times["strict"] / times["fast"])
        print(f"{name:16}" + "".join(f"{ratio:7.2f}" for ratio in ratios), flush=True)


if __name__ == "__main__":
    main()
