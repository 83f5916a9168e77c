"""The record that holds all that ortgrad knows of one standard operator."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.bounds import Bound
from ortgrad.opset.standard.call import Gradients, Node, Reference
from ortgrad.opset.standard.folds import Fold
from ortgrad.opset.standard.mixing import MixingRule
from ortgrad.opset.standard.shape_rules import ShapeRule

# A gradient rule gets a GradientBuilder, a Node, and for each output its gradient or None.
# Nodes that turn out to be unused are removed, so a rule need not ask what is wanted.
GradientRule = Callable[..., Gradients]


@dataclasses.dataclass(frozen=True)
class Record:
    """An operator without a record still runs, on ONNX Runtime's kernel. See docs/extending.md."""

    name: str
    traits: Trait = Trait.NONE
    _: dataclasses.KW_ONLY
    domain: str = ""
    # The role of each input that holds a layer's parameter or running statistic, by its index.
    parameters: Mapping[int, str] = dataclasses.field(default_factory=dict)
    # How many of the first inputs are data. The rest are settings, such as axes. None means all.
    data: int | None = None
    # How many of the first inputs have their elements read. The rest lend a shape or a type.
    reads: int | None = None
    # The input that can make the result arbitrarily large by coming close to zero.
    pole: int | None = None
    # The inputs that hold the codes and the zero point of each weight that it multiplies as 8-bit
    # integers.
    integer_weights: tuple[tuple[int, int], ...] = ()
    # The built-in loss that applies this activation itself, and so takes it off a model's end.
    loss: str | None = None
    # Without a shape rule, an elementwise operator broadcasts, and any other gets ONNX's inference.
    shape_rule: ShapeRule | None = None
    # Computes the operator as the model loads, if its inputs are constants or lists of sizes.
    fold: Fold | None = None
    # Tells the axes that it mixes. Without this, the traits may; else it is taken to mix them all.
    mixes: MixingRule | None = None
    # Writes the operator as simpler standard ones, whose rules serve for any of the next that it
    # lacks, except the reference. It returns its first output or several, or raises Declined.
    decomposition: Callable[[Builder, Node], ir.Value | Sequence[ir.Value]] | None = None
    gradient: GradientRule | None = None
    # Writes it with our operators and with steps of programs, or raises Declined.
    fast: Callable[[Builder, Node], ir.Value] | None = None
    # Evaluates it in float64, sharing nothing with the other rules. The default is onnx.reference.
    reference: Reference | None = None
    # An operator that only moves, selects or casts values needs none: it is exact.
    bound: Bound | None = None
    # The attributes and inputs, by name, that the tests cannot derive for an example node. As an
    # input, a tuple is the shape of a random tensor, and a list or an array is a constant.
    example: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def decompose(self, op: Builder, node: Node) -> Sequence[ir.Value]:
        assert self.decomposition is not None
        with op.arithmetic():
            results = self.decomposition(op, node)
        return [results] if isinstance(results, ir.Value) else results


def kind(shared: Trait, **fields: Any) -> Callable[..., Record]:
    """Returns a constructor for the records that share some traits and fields."""
    return lambda name, traits=Trait.NONE, **own: Record(name, shared | traits, **fields, **own)
