"""Turns a gather that takes every element in order into the reshape that it is.

Hugging Face's models index an attention mask by example and token. An export for one batch size
holds those indices as constants, which would otherwise tie the model to that size.
"""

import functools
import math

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.analysis import ShapeAnalysis
from ortgrad.graphs.ir.editing import constant, input_dependent, operand, substitute
from ortgrad.graphs.ir.folding import fold, fold_value
from ortgrad.graphs.reference.evaluate import Evaluator, NoReference
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.shapes import element_count
from ortgrad.opset.core.table import attributes_of, has_trait, record_of
from ortgrad.opset.core.traits import Trait


def reshape_whole_gathers(model: ir.Model) -> None:
    analysis, data, names = ShapeAnalysis(model), input_dependent(model.graph), Names(model)

    @functools.cache
    def contents(value: ir.Value) -> Array | None:
        """Folds the indices, which may be computed from the sizes that the file fixes."""
        node = value.producer()
        if (short := analysis.constant(value)) is not None or node is None:
            return constant(value) if short is None else short
        inputs = [None if each is None else contents(each) for each in node.inputs]
        if not inputs or any(each is None for each in inputs):
            return fold_value(value, 0)
        return fold(node.op_type, attributes_of(node), inputs)

    for node in [node for node in model.graph if _gathers(node, data)]:
        x, result = operand(node, 0), node.outputs[0]
        old, new = (analysis.shape(each) or (None,) for each in (x, result))
        sizes, target = ([size for size in each if isinstance(size, int)] for each in (old, new))
        if len(sizes) < len(old) or element_count(new) != math.prod(sizes):
            continue
        if (indices := contents(operand(node, 1))) is None:
            continue
        places = np.arange(math.prod(sizes))
        try:
            evaluator = Evaluator(model.opset_imports, {})
            (taken,) = evaluator.run_node(node, [places.reshape(sizes), indices])
        except NoReference:
            continue
        if np.array_equal(taken.ravel(), places):
            substitute(node, [Builder(node, names)("Reshape", x, target)])


def _gathers(node: ir.Node, data: set[ir.Value]) -> bool:
    """Whether a node takes elements of the data at indices that are the same in every run."""
    picks = has_trait(node, Trait.MOVES_DATA) and record_of(node).data == 1
    picks = picks and not has_trait(node, Trait.KEEPS_AXES | Trait.REARRANGES)
    return picks and [each in data for each in node.inputs] == [True, False]
