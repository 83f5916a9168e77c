"""Finds a node's error bound: its operator's own, or one that follows from its decomposition."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from ortgrad.graphs.reference.evaluate import Evaluator, NoReference, is_float_array
from ortgrad.opset.batch_norm.operators import BATCH_NORM_MIXED
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.errors import Declined
from ortgrad.opset.core.numerics import (
    DATA_TYPES,
    FLOAT32,
    NARROW_TYPES,
    Array,
    is_float,
    rounding_error,
    widen,
)
from ortgrad.opset.core.operator import DOMAIN, Operator
from ortgrad.opset.core.shapes import ValueInfo
from ortgrad.opset.core.table import describe, has_trait, operator_of, record_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.resize.nearest import NEAREST_INTERP
from ortgrad.opset.standard import bounds
from ortgrad.opset.standard.bounds import EXACT, Bound, Errors, Evaluation, Observed, Outcome
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.norm_bounds import batch_norm_spread
from ortgrad.opset.standard.reference.spatial.resize import nearest_outcome
from ortgrad.tools.validate.replay.decisions import outcomes

_SPREADS = {Trait.CONTRACTS: bounds.by_products, Trait.RESIZES: bounds.of_data}
_FLOATS = (*DATA_TYPES, ir.DataType.DOUBLE)


def bound_for(node: ir.Node, opset: int) -> Bound | None:
    if operator_of(node) is NEAREST_INTERP:
        return Bound(decide=nearest_outcome)
    if operator := operator_of(node):
        spread = next((each for trait, each in _SPREADS.items() if trait in operator.traits), None)
        spread = batch_norm_spread if operator is BATCH_NORM_MIXED else spread
        arithmetic = functools.partial(_own_arithmetic, operator)
        return Bound(arithmetic, spread if operator.domain == DOMAIN else None)
    record = record_of(node)
    bound = record.bound
    if bound := bound.by_node(Node.of(node, opset)) if bound and bound.by_node else bound:
        return bound
    if has_trait(node, Trait.CASTS | Trait.MOVES_DATA | Trait.SELECTS):
        return EXACT
    if record.decomposition is None:
        return None
    through_parts = functools.partial(_through_parts, Node.of(node, opset))
    # An elementwise operator is bounded at the corners of its inputs' error intervals. That is
    # tighter than going through its parts, whose errors are not independent.
    if has_trait(node, Trait.ELEMENTWISE):
        return Bound(through_parts)
    if all(value.dtype is None or value.dtype in _FLOATS for value in node.outputs):
        return Bound(through_parts, through_parts)
    return Bound(decide=functools.partial(_decided_by_parts, Node.of(node, opset)))


def _own_arithmetic(operator: Operator, node: Evaluation) -> Sequence[Array]:
    return operator.arithmetic_errors(node.attributes, node.inputs)


def _through_parts(node: Node, whole: Evaluation, errors: Errors | None = None) -> list[Array]:
    """Returns how far these errors spread or, without any, the error of the parts' arithmetic."""
    return _running_errors(node, whole, errors or {}, rounds=errors is None)


def _decided_by_parts(
    node: Node, whole: Evaluation, errors: Errors, observed: Observed
) -> list[Outcome]:
    """Carries both kinds of error at once, since only their sum may reach a tie."""
    if not errors and not any(map(is_float_array, whole.inputs)):
        return list(map(Outcome, whole.outputs))
    return list(map(Outcome, whole.outputs, _running_errors(node, whole, errors, rounds=True)))


def _running_errors(node: Node, whole: Evaluation, errors: Errors, *, rounds: bool) -> list[Array]:
    inside = rounds and has_trait(node.source, Trait.ROUNDS_INSIDE) and node.y.dtype in NARROW_TYPES
    op = _RunningError(rounds=rounds, narrow=node.y.dtype if inside else None)
    inputs = [
        None if array is None else op.given(array, errors.get(index))
        for index, array in enumerate(whole.inputs)
    ]
    try:
        view = Node(node.attributes, inputs, node.source, node.opset)
        results = record_of(node.source).decompose(op, view)
    except Declined as reason:
        raise NoReference(f"{describe(node.source)} has no error bound, as {reason}") from reason
    found = [op.errors.get(value, np.zeros(())) for value in results]
    return (found + [np.array(np.inf)] * len(whole.outputs))[: len(whole.outputs)]


class _RunningError(Builder):
    """Evaluates each node as it is added, in float64 and with a bound on its error.

    With a `narrow` type, each result that is computed may also be rounded to that.
    """

    def __init__(self, *, rounds: bool, narrow: ir.DataType | None = None) -> None:
        graph = ir.Graph([], [], nodes=[])
        super().__init__(graph, Names(ir.Model(graph, ir_version=onnx.IR_VERSION)), stem="part")
        self.float_type, self._rounds, self._narrow = ir.DataType.DOUBLE, rounds, narrow
        self.errors: dict[ir.Value | None, Array] = {}
        self._arrays: dict[ir.Value | None, Array] = {}
        self._evaluator = Evaluator({"": onnx.defs.onnx_opset_version()}, {})

    def given(self, array: Array, error: Array | None = None) -> ir.Value:
        value = ir.Value(name=self._names.fresh("given"))
        self._note(value, widen(array) if is_float(array.dtype) else array, error)
        return value

    def known(self, value: ir.Value) -> ValueInfo:
        return ValueInfo(value.dtype, self._arrays[value].shape)

    def contents(self, value: ir.Value) -> Array | None:
        return self._arrays[value]

    def add_constant(self, array: Array) -> ir.Value:
        if not (self._rounds and is_float(array.dtype)):
            return self.given(array)
        return self.given(array, np.abs(array.astype((self._narrow or FLOAT32).numpy()) - array))

    def add_node(self, node: ir.Node) -> None:
        def run(arrays: Sequence[Array | None]) -> Sequence[Array]:
            return self._evaluator.run_node(node, list(arrays))

        inputs = list(map(self._arrays.get, node.inputs))
        part = Evaluation.of(node, self._evaluator.opset, inputs, run)
        errors = {
            i: self.errors[value] for i, value in enumerate(node.inputs) if value in self.errors
        }
        for value, array in zip(node.outputs, part.outputs, strict=True):
            self._note(value, array, None)
        bound = bound_for(node, self._evaluator.opset)
        if any(map(is_float_array, part.outputs)) and (bound is None or bound.spread is None):
            raise NoReference(f"its part {node.op_type} has no error bound")
        if bound is not None and not self._rounds:
            bound = dataclasses.replace(bound, arithmetic=None)
        for value, found in zip(node.outputs, outcomes(node, bound, part, errors), strict=False):
            error = found.error
            if self._narrow and error is not None and bound and bound.arithmetic:
                error = error + rounding_error(np.abs(found.value) + error, self._narrow.numpy())
            self._note(value, found.value, error)

    def _note(self, value: ir.Value, array: Array, error: Array | None) -> None:
        self._arrays[value], value.dtype = array, ir.DataType.from_numpy(array.dtype)
        if error is not None and is_float_array(array) and np.isinf(array).any():
            error = np.where(np.isinf(array), 0, error)  # A mask stays what it is.
        if error is not None and error.any():
            self.errors[value] = error
