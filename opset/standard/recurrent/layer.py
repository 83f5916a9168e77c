"""What the attributes of an LSTM, a GRU or an RNN say, and the shapes that follow."""

import dataclasses
import enum
from collections.abc import Collection

from ortgrad.opset.core.errors import require
from ortgrad.opset.core.operator import Attributes
from ortgrad.opset.standard.recurrent.activations import Activation, parse_activations
from ortgrad.opset.standard.shape_rules import Inputs, Shapes

# The places of the inputs.
X, W, R, B, LENGTHS, INITIAL_H, INITIAL_C, P = range(8)

_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


class Cell(enum.Enum):
    """Each value holds the number of gates, and the default activations of one direction."""

    RNN = 1, ("Tanh",)
    GRU = 3, ("Sigmoid", "Tanh")
    LSTM = 4, ("Sigmoid", "Tanh", "Tanh")


@dataclasses.dataclass(frozen=True)
class Layer:
    cell: Cell
    backwards: tuple[bool, ...]  # For each direction, whether it starts at the last step.
    activations: list[list[Activation]]  # For each direction.
    batch_first: bool
    input_forget: bool
    linear_before_reset: bool

    @classmethod
    def of(cls, cell: Cell, attributes: Attributes) -> "Layer":
        direction = attributes.get("direction", "forward")
        require(direction in _BACKWARDS, f"direction must be one of {list(_BACKWARDS)}")
        backwards, defaults = _BACKWARDS[direction], cell.value[1]
        count = len(defaults) * len(backwards)
        names = attributes.get("activations") or defaults * len(backwards)
        require(len(names) >= count, f"it needs {count} activations, not {len(names)}")
        functions = parse_activations(names, attributes)
        each = [functions[at : at + len(defaults)] for at in range(0, count, len(defaults))]
        for own in each if cell is Cell.LSTM else ():
            own[2] = dataclasses.replace(own[2], clip=None)  # ORT clips the gates, not the cell.
        flags = ("layout", "input_forget", "linear_before_reset")
        return cls(cell, backwards, each, *(bool(attributes.get(name)) for name in flags))

    @property
    def gates(self) -> int:
        return self.cell.value[0]

    @property
    def initial_states(self) -> tuple[int, ...]:
        return (INITIAL_H, INITIAL_C) if self.cell is Cell.LSTM else (INITIAL_H,)


def shapes(attributes: Attributes, inputs: Inputs) -> Shapes:
    first, second, _ = inputs[X].shape
    directions = len(_BACKWARDS[attributes.get("direction", "forward")])
    units = attributes.get("hidden_size") or inputs[R].shape[2]
    if attributes.get("layout"):
        return [(first, second, directions, units), *[(first, directions, units)] * 2]
    return [(first, directions, second, units), *[(directions, second, units)] * 2]


def mixes(attributes: Attributes, inputs: Inputs, index: int) -> Collection[int]:
    """Mixes all but the batch, which the weights do not have."""
    axis = 0 if attributes.get("layout") else 1
    batch = {X: axis, LENGTHS: 0, INITIAL_H: axis, INITIAL_C: axis}.get(index)
    return [each for each in range(len(inputs[index].shape)) if each != batch]
