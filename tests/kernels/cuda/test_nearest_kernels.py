"""Every nearest kernel: its results, its traffic, its machine code and its limits."""

import math

import numpy as np
import pytest
from variants import (
    Problem,
    assert_strides_are_64_bit,
    cases,
    count_opcodes,
    families,
    family,
    hollow,
    hopper_code,
    loads_in_flight,
    total,
)

from ortgrad.kernels.cuda.include.streaming import wide_divisor
from ortgrad.kernels.cuda.resample import nearest
from support.data import BF16, F32, TYPES, ints, normal, sizes

FLOOR = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def forward(x_shape, y_shape, dtype, make=normal):
    return Problem("NearestInterp", [make(x_shape, dtype), None, sizes(*y_shape)], FLOOR)


def gradient(x_shape, y_shape, dtype, make=ints):
    return Problem("NearestInterpGrad", [make(y_shape, dtype), sizes(*x_shape)], FLOOR)


both_directions = cases("direction", [forward, gradient])

# The shapes of X and Y, and the first kernel of the forward and of the gradient.
EXAMPLES = [
    ((5, 5, 6, 16), (5, 10, 9, 16), "gather_cells", "sum_taps"),
    ((2, 9, 7, 8), (2, 4, 12, 8), "gather_cells", "sum_taps"),
    ((3, 8), (3, 8), "gather_cells", "sum_taps"),
    ((3, 7, 16, 16), (3, 7, 32, 32), "gather_elements", "sum_pairs"),
    ((3, 3, 5, 12), (3, 7, 4, 24), "gather_elements", "sum_pairs"),
    ((2, 1100), (2, 2200), "gather_elements", "sum_pairs"),
    ((1, 11, 64, 48), (1, 11, 96, 72), "gather_elements", "sum_bands"),
    ((8, 33, 7, 7), (8, 33, 11, 13), "gather_elements", "sum_bands"),
    ((8, 130, 30), (8, 3, 7), "gather_elements", "sum_bands"),
    ((8, 30, 30, 3), (8, 45, 61, 3), "gather_elements", "sum_bands"),
    ((5, 3, 4, 5), (5, 5, 7, 9), "gather_elements", "sum_taps"),
    ((2, 3, 2, 3, 2, 3), (3, 3, 5, 2, 3, 3), "gather_elements", "sum_taps"),
    ((2, 1, 2, 8), (2, 70, 50, 8), "gather_cells", "sum_taps"),
    ((3, 1, 1), (3, 193, 193), "gather_elements", "sum_taps"),
]
VARIANTS = {
    expression: launch
    for x_shape, y_shape, *_ in EXAMPLES
    for dtype in TYPES
    for direction in (forward, gradient)
    for expression, launch in direction(x_shape, y_shape, dtype, hollow).launches().items()
}


@cases("dtype", TYPES)
@cases(("x_shape", "y_shape", "gather", "first_sum"), EXAMPLES)
def test_variant_matches_the_reference(x_shape, y_shape, gather, first_sum, dtype):
    assert families(forward(x_shape, y_shape, dtype).check(exact=True)) == [gather]
    assert families(gradient(x_shape, y_shape, dtype).check(exact=True))[0] == first_sum


@both_directions
@cases("dtype", TYPES)
@cases("y_shape", [(2, 16, 16, 8), (2, 8, 16, 16), (2, 80, 80, 8)])
def test_misaligned_tensors(y_shape, dtype, direction):
    direction((2, 8, 8, 8), y_shape, dtype).check(exact=True, misalign=True)


def random_shapes(random, lengths):
    x_shape = random.choice(lengths, random.integers(1, 5))
    scales = random.choice([1, 1, 1, 2, 2, 1.5, 0.4, 11], len(x_shape))
    return tuple(x_shape.tolist()), tuple(np.ceil(x_shape * scales).astype(int).tolist())


def test_no_other_variant_is_ever_chosen():
    random, chosen = np.random.default_rng(0), set()
    for _ in range(600):
        shapes, dtype = random_shapes(random, [1, 3, 7, 8, 16]), TYPES[random.integers(3)]
        for direction in (forward, gradient):
            chosen |= direction(*shapes, dtype, hollow).launches().keys()
    assert chosen == VARIANTS.keys()


def test_the_table_chooses_the_fast_path_and_not_the_sizes():
    problem = gradient((2, 8), (2, 16), F32)
    problem.attributes = FLOOR | {"nearest_mode": "ceil"}
    assert families(problem.check(exact=True)) == ["sum_bands"]


@cases("expression", sorted(name for name in VARIANTS if "nearest" in VARIANTS[name].kernel.file))
def test_machine_code(expression):
    """The other kernels are those of test_tap_kernels.py."""
    code = hopper_code(VARIANTS[expression]).instructions
    name = family(expression)
    if name in ("gather_cells", "sum_pairs"):
        assert loads_in_flight(code) >= 4
    if name.startswith("gather"):
        assert count_opcodes(code, r"STG.*128") >= 4
    if name == "sum_bands":
        assert count_opcodes(code, r"LDGSTS.*128")
    assert not count_opcodes(code, r"MUFU\.RCP|CALL")  # What a division would compile to.


@cases("dtype", [F32, BF16])
@cases(
    ("x_shape", "y_shape"),
    [
        ((2, 32, 16, 16), (2, 32, 32, 32)),
        ((2, 32, 32, 32), (2, 32, 48, 48)),
        ((4, 8, 8, 256), (4, 16, 16, 256)),
        ((4, 8, 8, 256), (4, 12, 12, 256)),
    ],
)
def test_gradient_moves_each_byte_once(x_shape, y_shape, dtype):
    problem = gradient(x_shape, y_shape, dtype)
    result = problem.check(exact=True, count=True)
    assert 1 <= total(result, "bytes_read") / problem.inputs[0].nbytes <= 1.25  # With the tables.
    assert total(result, "bytes_written") == result.outputs["dX"].nbytes
    assert total(result, "global_sectors") <= 1.06 * total(result, "ideal_sectors")
    assert total(result, "shared_wavefronts") <= 1.3 * total(result, "ideal_wavefronts")


@cases("dtype", [F32, BF16])
@cases(("y_shape", "waste"), [((8, 16, 16, 64), 1.0), ((8, 8, 16, 128), 2.3)])
def test_forward_writes_each_byte_once(y_shape, waste, dtype):
    """Single elements are gathered at a stride, so L1 serves each sector several times."""
    result = forward((8, 8, 8, 64), y_shape, dtype).check(exact=True, count=True)
    assert total(result, "bytes_written") == result.outputs["Y"].nbytes
    assert total(result, "global_sectors") <= waste * total(result, "ideal_sectors")


@cases("y_shape", [(1, 700, 700), (1, 1, 500001)])
def test_long_sums_stay_accurate(y_shape):
    problem = gradient((1, 1, 1), y_shape, F32, lambda shape, dtype: np.full(shape, 0.1, dtype))
    expected = math.prod(y_shape) * float(np.float32(0.1))
    assert problem.check().outputs["dX"].item() == pytest.approx(expected, rel=1e-6)


def test_grid_limits(monkeypatch):
    monkeypatch.setattr(nearest, "LARGEST_GRID", (2**31 - 1, 20, 2))
    many_planes = gradient((101, 16, 16), (101, 32, 32), F32).check(exact=True)
    assert families(many_planes) == ["sum_pairs"] and many_planes.launches[0].launch.grid[2] == 2
    assert families(gradient((21, 16), (42, 32), F32).check(exact=True)) == ["sum_bands"]


@both_directions
@cases(
    ("x_shape", "y_shape"),
    [
        ((1, 2049, 128, 128), (1, 2049, 1024, 1024)),
        ((1, 128, 128, 2049), (1, 1024, 1024, 2049)),
        ((1, 1024, 1024, 2056), (1, 2048, 2048, 2056)),
        ((4096, 1024, 16, 16), (4096, 1024, 32, 32)),
    ],
)
def test_huge_tensors_are_planned_as_one_launch(x_shape, y_shape, direction):
    assert len(direction(x_shape, y_shape, BF16, hollow).launches()) == 1


@both_directions
@cases(
    ("x_shape", "y_shape"),
    [((6, 3, 8), (6, 5, 8)), ((6, 8), (6, 16)), ((6, 16), (6, 24)), ((6, 2, 2, 8), (6, 3, 3, 9))],
)
def test_offsets_past_32_bits(x_shape, y_shape, direction, tmp_path):
    problem = direction(x_shape, y_shape, BF16)
    (first,) = problem.launches().values()
    field = "x_plane" if first.arguments[0].name == "Resampling" else "y_plane"
    assert_strides_are_64_bit(problem, 6, field, tmp_path)


@cases("value", [1, 2, 3, 49, 2**31 - 1, 2**32 + 1, 2**56 - 3])
def test_wide_divisors_are_exact_to_63_bits(value):
    fields = {name: int(field) for name, field in wide_divisor(value).fields.items()}
    last_multiple = (2**63 - 1) // value * value
    for n in (0, value - 1, value, 2**32, last_multiple - 1, last_multiple, 2**63 - 1):
        assert ((n * fields["multiplier"] >> 64) + n) >> fields["shift"] == n // value
