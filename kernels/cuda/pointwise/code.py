"""Generates the C++ for a pointwise program.

Constants and scalars are launch arguments, so programs that differ only in them share a kernel.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ortgrad.kernels.cuda.plan import Buffer, ByValue, Request, Struct, null
from ortgrad.opset.pointwise.program import MOST_INPUTS, Program

_TEMPLATE = """\
struct Program {{
  using Scalars = Array<float, {scalars}>;
  Array<float, {constants}> constants;

  DEVICE void run(auto& ports, int i, const Scalars& scalars) const {{
    {body}
  }}
}};"""


@dataclasses.dataclass(frozen=True)
class Code:
    source: str
    inputs: list[Buffer]  # The first ports. The results follow them.
    arguments: tuple[Struct, ByValue]


def full_shape(request: Request) -> tuple[int, ...]:
    """Broadcasts the shapes of all inputs, even those that the program does not read.

    np.broadcast_shapes would stop at 32 axes.
    """
    tensors = (request.inputs.get(f"X{index}") for index in range(MOST_INPUTS))
    shapes = [tensor.shape for tensor in tensors if tensor]
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(max(sizes) if all(sizes) else 0 for sizes in zip(*padded, strict=True))


def generate(program: Program, results: Sequence[int], request: Request) -> Code:
    """Generates code for just the steps that `results` need."""
    needed = set(results)
    for place in reversed(range(len(program.steps))):
        if place in needed:
            needed.update(program.steps[place].operands)
    names = {place: f"v{number}" for number, place in enumerate(sorted(needed))}

    inputs: list[Buffer] = []
    constants: list[int] = []
    lines, scalar_count = [], 0
    for place, name in names.items():
        step = program.steps[place]
        if step.op == "Input":
            buffer = request.inputs[f"X{step.literal}"]
            inputs += [buffer] * (buffer not in inputs)
            value = f"ports[{inputs.index(buffer)}][i]"
        elif step.op == "Scalar":
            scalar_count = max(scalar_count, step.literal + 1)
            value = f"scalars[{step.literal}]"
        elif step.op == "Constant":
            constants.append(step.literal)
            value = f"constants[{len(constants) - 1}]"
        else:
            value = f"op::{step.op}({', '.join(names[each] for each in step.operands)})"
        lines.append(f"const float {name} = {value};")
    lines += [f"ports[{i}][i] = {names[place]};" for i, place in enumerate(results, len(inputs))]

    # C++ has no empty arrays.
    numbers = np.array(constants or [0], np.uint32).view(np.float32)
    scalars = request.inputs["scalars"] if scalar_count else null(np.float32)
    scalars = scalars.part(0, [scalar_count or 1])
    body = "\n    ".join(lines)
    source = _TEMPLATE.format(scalars=scalars.size, constants=numbers.size, body=body)
    return Code(source, inputs, (Struct("Program", constants=numbers), ByValue(scalars)))
