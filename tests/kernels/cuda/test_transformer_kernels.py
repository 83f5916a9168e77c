"""Layer norm, softmax, their gradients and batched products on the simulator."""

import dataclasses
import random

import numpy as np
import pytest
from variants import Problem, cases, count_opcodes, hollow, hopper_code, total

import simulator
from fuzz.seeds import valid_case
from support.data import BF16, F16, F32, floats, ints, normal

slow = pytest.mark.slow
ONE_MULTIPROCESSOR = dataclasses.replace(simulator.H100, multiprocessors=1)


def row_problems(x):
    scale, dy = normal(x.shape[-1:], seed=1), normal(x.shape, x.dtype, seed=2)
    return [
        Problem("LayerNorm", [x, scale, normal(scale.shape, seed=3)], {"epsilon": 1e-6}),
        Problem("LayerNormGrad", [dy, x, scale, normal(x.shape, x.dtype, seed=4)]),
        Problem("RowSoftmax", [x.astype(F32)]),
        Problem("RowSoftmaxGrad", [dy.astype(F32), x.astype(F32)]),
    ]


def product(a, b, a_axes=(0, 1, 2), b_axes=(0, 1, 2), y_axes=(0, 1, 2), **more):
    axes = {"a_axes": a_axes, "b_axes": b_axes, "y_axes": y_axes}
    return Problem("BatchedMatMul", [a, b], axes | more)


@cases("dtype", [BF16, pytest.param(F32, marks=slow)])
@cases(
    "shape",
    [
        *[(8,), (3, 70, 40), (9, 512), (0, 8), (3, 0)],
        *(pytest.param(each, marks=slow) for each in [(40, 49), (9, 197), (3, 3000), (3, 8201)]),
    ],
)
def test_rows_of_any_width(shape, dtype):
    for problem in row_problems((3 * normal(shape) + 50).astype(dtype)):
        if shape[-1]:
            problem.check(hardware=ONE_MULTIPROCESSOR)
        else:
            assert problem.launches() == {}


@slow
def test_rows_that_are_misaligned():
    for problem in row_problems(normal((5, 40))):
        problem.check(misalign=["X", "dY"])


def test_optional_ports_of_layer_norm():
    forward, gradient, *_ = row_problems(normal((5, 40), BF16))
    Problem("LayerNorm", forward.inputs[:2]).check()
    for outputs in (["dX"], ["dX", "dB"], ["dX", "dscale"]):
        Problem("LayerNormGrad", gradient.inputs[:3], outputs=outputs).check()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nan_or_an_infinity_stays_in_its_row(bad):
    x = normal((6, 24), BF16)
    x[2, 0] = bad
    for problem in row_problems(x):
        result, *_ = simulator.run(problem.op_type, {}, problem.inputs).outputs.values()
        finite = np.isfinite(result.astype(F32))
        assert not finite[2].any() and np.delete(finite, 2, 0).all()


def test_softmax_of_extreme_scores():
    result = Problem("RowSoftmax", [floats(1e30, -np.inf, 1e30, -1e30)]).check()
    assert result.outputs["Y"].tolist() == [0.5, 0, 0.5, 0]


def test_each_row_is_read_once_in_whole_sectors():
    x = normal((64, 128))
    for problem, tensors in zip(row_problems(x)[2:], (1, 2), strict=True):
        result = problem.check(count=True)
        assert total(result, "bytes_read") == tensors * total(result, "bytes_written")
        assert total(result, "bytes_written") == x.nbytes
        assert total(result, "global_sectors") == total(result, "ideal_sectors")


@cases(("rows", "depth", "columns"), [(70, 601, 49), (33, 16, 24), (1, 2, 2), (3, 0, 4)])
@cases("dtype", [BF16, *(pytest.param(each, marks=slow) for each in (F16, F32))])
def test_products_are_exact_on_integers(rows, depth, columns, dtype):
    a, b = ints((2, rows, depth), dtype), ints((1, columns, depth), dtype, seed=1)
    product(a, b, b_axes=[0, 2, 1], y_axes=[1, 0, 2], alpha=-0.5).check(exact=True)


def test_matrices_that_share_a_factor_share_their_tiles():
    problem = product(ints((7, 9, 16), BF16), ints((1, 24, 16), BF16), b_axes=[0, 2, 1])
    (launched,) = problem.check(exact=True).launches
    assert launched.launch.grid == (1,)


@slow
@pytest.mark.parametrize("seed", range(24))
def test_products_of_random_views(seed):
    case = valid_case(random.Random(seed), "BatchedMatMul")
    hardware = ONE_MULTIPROCESSOR if seed % 2 else simulator.H100
    Problem(case.op_type, case.inputs, case.attributes).check(hardware=hardware)


@slow
@cases("a_axes", [(0, 1, 2), (0, 2, 1)])
@cases("b_axes", [(0, 1, 2), (0, 2, 1)])
@cases("dtype", [BF16, F32])
def test_the_largest_tile_of_products(a_axes, b_axes, dtype):
    problem = product(*(ints((1, 128, 128), dtype, seed) for seed in (0, 1)), a_axes, b_axes)
    result = problem.check(exact=True, count=True, hardware=ONE_MULTIPROCESSOR)
    assert total(result, "global_sectors") == total(result, "ideal_sectors")
    assert total(result, "shared_wavefronts") < 1.15 * total(result, "ideal_wavefronts")
    (launch,) = problem.launches(ONE_MULTIPROCESSOR).values()
    assert launch.grid == (2,)
    loops = problem.hopper_codes(multiprocessors=1)[0].loops()
    if dtype == F32:
        assert max(count_opcodes(each, "FFMA") / len(each) for each in loops) > 0.8
    else:
        assert max(count_opcodes(each, "HMMA") for each in loops) == 32


@slow
@cases("dtype", [BF16, F16, F32])
def test_no_row_needs_spills(dtype):
    widths = [2**bits - odd for bits in range(3, 15) for odd in (0, 1)]
    problems = [each for width in widths for each in row_problems(hollow((8, width), dtype))]
    launches = [each for problem in problems for each in problem.launches().values()]
    for launch in {each.kernel: each for each in launches}.values():
        hopper_code(launch)


def test_the_kernel_that_holds_most_needs_no_spills():
    _, gradient, *_ = row_problems(hollow((8, 1024), F32))
    launch, _ = gradient.launches().values()
    assert "HeldRow<4, 4>" in launch.kernel.expression
    hopper_code(launch)
