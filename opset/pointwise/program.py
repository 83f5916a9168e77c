"""The straight-line programs of Pointwise and Reduce.

Every value is a float32. A boolean is 0 or 1, and anything but 0 counts as true.

    build = ProgramBuilder()
    total = build("Add", build.input(0), build("Mul", build.scalar(0), build.input(1)))
    program = build.finish([build("Max", total, build.constant(0))], [ir.DataType.BFLOAT16])
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import DATA_TYPES, FLOAT32
from ortgrad.opset.core.operator import Attribute, Attributes
from ortgrad.opset.pointwise.operations import OPERATIONS

MOST_INPUTS = 12
MOST_RESULTS = 6
MOST_STEPS = 256
RESULT_TYPES = (*DATA_TYPES, ir.DataType.BOOL)

LEAVES = ("Input", "Scalar", "Constant")
# A step's opcode is its place here. kernels/problem/program.h has the same order.
OPCODES = (*LEAVES, *OPERATIONS)

PROGRAM_ATTRIBUTES = tuple(
    Attribute(name, ir.AttributeType.INTS, least=0, required=True)
    for name in ("steps", "results", "types")
)


@dataclasses.dataclass(frozen=True)
class Step:
    """An operation on earlier steps, given by their places, or a leaf."""

    op: str
    operands: tuple[int, ...] = ()
    # This is the index of an Input or a Scalar, or the bits of a Constant. As bits, NaN equals
    # itself and -0 differs from 0.
    literal: int = 0

    @classmethod
    def input(cls, index: int) -> "Step":
        return cls("Input", literal=index)

    @classmethod
    def scalar(cls, index: int) -> "Step":
        return cls("Scalar", literal=index)

    @classmethod
    def constant(cls, value: float) -> "Step":
        with np.errstate(over="ignore"):
            return cls("Constant", literal=int(np.float32(value).view(np.uint32)))

    @property
    def value(self) -> float:
        """Returns the number that a Constant holds."""
        return float(np.uint32(self.literal).view(np.float32))


@dataclasses.dataclass(frozen=True)
class Program:
    """A checked list of steps. Output i is step `results[i]`, rounded to `types[i]`."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]
    types: tuple[ir.DataType, ...]

    def __post_init__(self) -> None:
        count = len(self.steps)
        require(count <= MOST_STEPS, f"a program has at most {MOST_STEPS} steps, not {count}")
        for place, step in enumerate(self.steps):
            _check_step(place, step)
        require(
            1 <= len(self.results) <= MOST_RESULTS,
            f"a program has 1 to {MOST_RESULTS} results, not {len(self.results)}",
        )
        require(len(self.types) == len(self.results), "types must have one item for each result")
        for result, dtype in zip(self.results, self.types, strict=True):
            require(0 <= result < count, f"results names step {result}, but there are {count}")
            _result_type(dtype)

    @classmethod
    def identity(cls, dtype: ir.DataType = FLOAT32) -> "Program":
        return cls((Step.input(0),), (0,), (dtype,))

    @classmethod
    def of(cls, attributes: Attributes) -> "Program":
        numbers, steps = list(attributes["steps"]), list[Step]()
        while numbers:
            code = numbers[0]
            require(0 <= code < len(OPCODES), f"step {len(steps)} has the unknown opcode {code}")
            op = OPCODES[code]
            end = 2 if op in LEAVES else 1 + OPERATIONS[op].arity
            require(end <= len(numbers), f"steps ends in the middle of step {len(steps)}")
            rest, numbers = tuple(numbers[1:end]), numbers[end:]
            steps.append(Step(op, literal=rest[0]) if op in LEAVES else Step(op, rest))
        types = tuple(map(_result_type, attributes["types"]))
        return cls(tuple(steps), tuple(attributes["results"]), types)

    def attributes(self) -> dict[str, tuple[int, ...]]:
        """Encodes the program. In `steps`, an opcode is followed by its operands or literal."""
        numbers = (
            number
            for step in self.steps
            for number in (OPCODES.index(step.op), *(step.operands or [step.literal]))
        )
        types = tuple(map(int, self.types))
        return {"steps": tuple(numbers), "results": tuple(self.results), "types": types}

    def reads(self, leaf: str) -> set[int]:
        """Returns the indices that its leaves of one kind, "Input" or "Scalar", read."""
        return {step.literal for step in self.steps if step.op == leaf}


class ProgramBuilder:
    """Collects a program's steps, and returns the place of each. Equal steps are made once."""

    def __init__(self) -> None:
        self._places: dict[Step, int] = {}

    def __call__(self, op: str, *operands: int) -> int:
        return self.add(Step(op, operands))

    def add(self, step: Step) -> int:
        return self._places.setdefault(step, len(self._places))

    def input(self, index: int) -> int:
        return self.add(Step.input(index))

    def scalar(self, index: int) -> int:
        return self.add(Step.scalar(index))

    def constant(self, value: float) -> int:
        return self.add(Step.constant(value))

    def finish(self, results: Sequence[int], types: Sequence[ir.DataType]) -> Program:
        return Program(tuple(self._places), tuple(results), tuple(types))


def _check_step(place: int, step: Step) -> None:
    require(step.op in OPCODES, f"step {place} has the unknown operation {step.op!r}")
    arity = 0 if step.op in LEAVES else OPERATIONS[step.op].arity
    subject = f"step {place} ({step.op})"
    require(len(step.operands) == arity, f"{subject} takes {arity} operands")
    for operand in step.operands:
        require(0 <= operand < place, f"{subject} reads step {operand}, which is not before it")
    limit = MOST_INPUTS if step.op == "Input" else 2**32
    require(0 <= step.literal < limit, f"{subject} needs a number below {limit}")


def _result_type(code: int) -> ir.DataType:
    known = code in RESULT_TYPES
    require(known, f"a result is float32, bfloat16, float16 or bool, not ONNX type {int(code)}")
    return ir.DataType(code)
