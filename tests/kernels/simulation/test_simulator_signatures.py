"""What stands between a plan and a kernel: the check of its arguments, and `divisor`."""

import numpy as np
import pytest

from ortgrad.kernels.cuda.plan import Struct, divisor
from simulator import sass
from simulator.host_compiler import CompileError
from simulator.probes import Output, Probe

X, Y, COUNT = np.arange(32, dtype=np.float32), Output(32), np.int32(32)
FIELDS = {"factor": np.float32(2), "period": divisor(3), "offsets": np.array([100, 200])}
MISMATCH = "the launch does not match the parameters of its kernel"


def scaling(*names, **changes):
    return Struct("Scaling", **{name: (FIELDS | changes)[name] for name in names or FIELDS})


WRONG = {
    "a scalar's size": ((X, Y, scaling(), np.int64(32)), MISMATCH),
    "a scalar's kind": ((X, Y, scaling(), np.float32(32)), MISMATCH),
    "a scalar's sign": ((X, Y, scaling(), np.uint32(32)), MISMATCH),
    "a pointer's type": ((X.view(np.int32), Y, scaling(), COUNT), MISMATCH),
    "a number for a pointer": ((np.uint64(0), Y, scaling(), COUNT), MISMATCH),
    "too few arguments": ((X, Y, scaling()), MISMATCH),
    "too many arguments": ((X, Y, scaling(), COUNT, COUNT), MISMATCH),
    "another struct": ((X, Y, divisor(3), COUNT), MISMATCH),
    "a field's type": ((X, Y, scaling(factor=np.int32(2)), COUNT), "Exactly<int>"),
    "an array's type": ((X, Y, scaling(offsets=np.ones(2)), COUNT), "Array<double, 2>"),
    "an array's length": ((X, Y, scaling(offsets=np.ones(3, int)), COUNT), "sizeof|assertion"),
    "a field's name": (
        (X, Y, scaling("gain", "period", "offsets", gain=np.float32(2)), COUNT),
        "gain",
    ),
    "the order of fields": ((X, Y, scaling("period", "factor", "offsets"), COUNT), "out-of-order"),
    # The padding before `offsets` keeps the size the same.
    "a missing field": ((X, Y, scaling("period", "offsets"), COUNT), "binding"),
}


def test_the_right_arguments_arrive():
    probe = Probe("planted.cu", "scale", (X, Y, scaling(), COUNT))
    sass.compile_launch(probe.launch, "sm_90")
    assert np.array_equal(probe.run()[0], 2 * X + np.where(X // 3 % 2, 200, 100))


@pytest.mark.parametrize("mistake", WRONG)
def test_wrong_arguments_do_not_compile(mistake):
    from cupy.cuda.compiler import CompileException

    arguments, message = WRONG[mistake]
    probe = Probe("planted.cu", "scale", arguments)
    with pytest.raises(CompileException, match=message):
        sass.compile_launch(probe.launch, "sm_90")
    with pytest.raises(CompileError):
        probe.run()


def test_division_is_exact_at_its_extremes():
    limit = 2**31
    near_powers = {2**bits + step for bits in range(32) for step in (-1, 0, 1)}
    others = np.random.default_rng(0).integers(1, limit, 50).tolist()
    for value in sorted(each for each in {*near_powers, *others, *range(50)} if 0 < each < limit):
        multiples = [0, value, limit // 2 // value * value, (limit - 1) // value * value, limit]
        near = [each + step for each in multiples for step in (-1, 0, 1)]
        numbers = np.array([each for each in near if 0 <= each < limit], np.uint32)
        results = Output(numbers.size, np.uint32)
        arguments = (numbers, divisor(value), results, results)
        got = Probe("instructions.cu", "divide", arguments, block=(numbers.size,)).run()
        assert np.array_equal(got, np.divmod(numbers, value)), value
