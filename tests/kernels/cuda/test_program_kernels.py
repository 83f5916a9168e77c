"""The generated kernels, Noise and the strided copy: machine code, traffic and limits."""

import math

import numpy as np
from variants import (
    Problem,
    cases,
    count_opcodes,
    families,
    hollow,
    hopper_code,
    loads_in_flight,
    total,
)

import simulator
from ortgrad.kernels.cuda.include import axes
from ortgrad.kernels.cuda.movement import Move
from ortgrad.kernels.cuda.planners import MOVES, Layout, plan_node
from ortgrad.opset.pointwise.operations import OPERATIONS
from ortgrad.opset.pointwise.program import MOST_INPUTS, MOST_RESULTS
from simulator.memory import Allocation, Pointer
from simulator.plans import execute
from support.data import BF16, F16, F32, floats, ints, normal, sizes
from support.programs import adamw, pointwise, reduction


def problem_of(node):
    results = len(node.attributes["results"])
    outputs = [port.name for port in node.operator.outputs[:results]]
    return Problem(node.op_type, node.inputs, node.attributes, outputs)


def gate(*shapes, make=ints):
    """A product of bf16 tensors, as in squeeze-and-excite."""
    tensors = [make(shape, BF16) for shape in shapes]
    return problem_of(pointwise(lambda op, x, y: [op("Mul", x, y)], *tensors, types=[BF16]))


def update(size):
    return problem_of(pointwise(adamw, *[np.abs(normal((size,)))] * 4, scalars=floats(1e-3, 0.1)))


def summed(shape, over, dtype=BF16, make=ints, kind="sum"):
    return problem_of(reduction(make(shape, dtype), axes=over, kind=kind))


def every_operation(build, *inputs):
    values = list(inputs)
    for name, each in OPERATIONS.items():
        values.append(build(name, values[-1], *values[-MOST_INPUTS:][: each.arity - 1]))
    return values[-MOST_RESULTS:]


def largest():
    """Every port, type and operation."""
    types = [F32, BF16, F16, np.bool_, np.int32, np.int64] * 2
    tensors = [hollow((1 + i % 2, 64), dtype) for i, dtype in enumerate(types)]
    return problem_of(pointwise(every_operation, *tensors, types=types[:4] + types[:2]))


class Transposition:
    def __init__(self, shape, order, dtype):
        self.shape, self.order, self.dtype = shape, order, np.dtype(dtype)

    def plan(self, aligned=True):
        turned = [self.shape[axis] for axis in self.order]
        before, after = (
            [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            for shape in (self.shape, turned)
        )
        move = Move(0, 1, turned, 0, [before[axis] for axis in self.order], 0, after)
        layouts = [Layout(self.dtype, tuple(shape), aligned) for shape in (self.shape, turned)]
        return plan_node(simulator.H100, MOVES, {"moves": [move], "filler": 0}, layouts)

    def launches(self):
        return {step.kernel.expression: step for step in self.plan().steps}

    def check(self, *, count=False, misalign=False):
        x = np.random.default_rng(0).integers(0, 256, self.shape).astype(self.dtype)
        source, target = (Allocation(name, x.nbytes, misalign * x.itemsize) for name in "xy")
        Pointer(source).write(x)
        plan = self.plan(not misalign)
        launches = execute(plan, {0: source, 1: target}, count)
        assert Pointer(target).read(x.nbytes).tobytes() == x.transpose(self.order).tobytes()
        return simulator.Result({}, plan, launches)


HUGE = (3, 2**16, 2**15)
# A problem for each form of kernel, and the 128-bit loads that a thread must have in flight.
FORMS = {
    "cast": (problem_of(pointwise(lambda _, x: [x], hollow((64,), F32), types=[BF16])), 4),
    "gate": (gate((2, 9, 64), (2, 1, 64)), 4),
    "gate by elements": (gate((2, 5, 49), (5, 1)), 0),
    "huge gate": (gate(HUGE, (3, 1, 2**15), make=hollow), 4),
    "update": (update(64), 4),
    "largest": (largest(), 0),
    "full sum": (summed((2**20,), [0], F32, hollow), 4),
    "channel sums": (summed((2, 49, 64), [1]), 4),
    "row maxima": (summed((4, 3, 64), [0, 2], kind="max"), 3),
    "huge sums": (summed(HUGE, [1], make=hollow), 4),
    "noise": (Problem("Noise", [sizes(1, 2), sizes(9)]), 0),
    "copy": (Transposition((3, 5, 8), (1, 0, 2), F32), 4),
    "copy by elements": (Transposition((3, 5), (1, 0), BF16), 0),
    "tiles": (Transposition((2, 40, 50), (0, 2, 1), F32), 0),
    "huge tiles": (Transposition(HUGE, (0, 2, 1), BF16), 0),
}


@cases("form", FORMS)
def test_machine_code(form):
    problem, loads = FORMS[form]
    first, *_ = [hopper_code(each) for each in problem.launches().values()]
    assert loads_in_flight(first.instructions) >= loads
    assert not count_opcodes(first.instructions, "ATOM|RED")
    if loads:
        assert not count_opcodes(first.instructions, r"LDG(?!.*128)")
    if loads and form not in ("cast", "full sum", "row maxima"):
        stores = count_opcodes(first.instructions, "STG")
        assert count_opcodes(first.instructions, r"STG.*128") == stores > 0


# A problem, and its budget of sectors against the ideal.
TRAFFIC = {
    "gate": (gate((2, 256, 64), (2, 1, 64)), 1.0),
    "gate by elements": (gate((2, 64, 49), (64, 1)), 1.1),
    "update": (update(8192), 1.0),
    "full sum": (summed((2**17,), [0], F32), 1.01),
    "pooling": (summed((8, 49, 256), [1]), 1.05),
    "bias gradient": (summed((8192, 64), [0]), 1.05),
    "copy": (Transposition((16, 16, 64), (1, 0, 2), F32), 1.0),
    "square tiles": (Transposition((2, 128, 192), (0, 2, 1), F32), 1.0),
    "bf16 tiles": (Transposition((2, 128, 192), (0, 2, 1), BF16), 1.0),
    "images in": (Transposition((2, 3, 1024), (0, 2, 1), F32), 1.0),
    "images out": (Transposition((2, 1024, 3), (0, 2, 1), F32), 1.0),
    "sixteen channels": (Transposition((2, 1024, 16), (0, 2, 1), F32), 1.0),
}


@cases("name", TRAFFIC)
def test_accesses_are_coalesced_and_free_of_bank_conflicts(name):
    problem, budget = TRAFFIC[name]
    result = problem.check(count=True)
    assert total(result, "global_sectors") <= budget * total(result, "ideal_sectors")
    assert total(result, "shared_wavefronts") == total(result, "ideal_wavefronts")


@cases("name", ["gate", "bias gradient", "copy", "square tiles"])
def test_misaligned_tensors(name):
    TRAFFIC[name][0].check(misalign=True)


def test_noise_fills_a_misaligned_tensor():
    Problem("Noise", [sizes(1, 2), sizes(5001)]).check(exact=True, misalign=True)


@cases("name", ["gate", "pooling", "copy", "bf16 tiles"])
def test_the_kernels_for_huge_tensors_on_small_ones(name, monkeypatch):
    monkeypatch.setattr(axes, "NARROW_LIMIT", 0)
    (launched,) = TRAFFIC[name][0].check().launches
    assert "Axes<i64" in launched.launch.kernel.expression


@cases("form", [form for form in FORMS if form.startswith("huge")])
def test_huge_tensors_get_64_bit_indices(form):
    assert "Axes<i64" in next(iter(FORMS[form][0].launches()))


def test_only_a_long_reduction_takes_a_second_launch():
    assert families(summed((2**15,), [0], F32).check(exact=True)) == ["reduce_runs"]
    assert families(summed((2**17,), [0], F32).check(exact=True)) == ["reduce_runs"] * 2


def test_sizes_and_constants_do_not_make_new_kernels():
    def kernels(size, factor):
        node = pointwise(lambda op, x: [op("Mul", x, op.constant(factor))], hollow((size,), F32))
        return [launch.kernel for launch in problem_of(node).launches().values()]

    assert kernels(8, 2) == kernels(2**20, 0.3)
