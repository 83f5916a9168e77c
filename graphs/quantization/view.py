"""Shows a quantised model as the float one that it came from, for questions about its structure."""

import onnx_ir as ir

from ortgrad.graphs.files.models import copy_model
from ortgrad.graphs.ir.editing import is_standard, operand, remove_dead
from ortgrad.graphs.ir.folding import fold_value
from ortgrad.graphs.ir.parameters import trainable
from ortgrad.graphs.quantization.simulate import is_quantized, simulate
from ortgrad.opset.core.marks import is_quantizer
from ortgrad.opset.core.table import has_trait
from ortgrad.opset.core.traits import Trait


def without_rounding(model: ir.Model) -> ir.Model:
    """Returns a copy without the rounding, quantised or simulated. A float model is returned as is.

    Weights and outputs keep their names. The copy is only for reading, since its types may not fit.
    """
    if is_quantized(model):
        model = simulate(copy_model(model))
    elif any(map(is_quantizer, model.graph)):
        model = copy_model(model)
    else:
        return model
    for node in model.graph:
        if not is_quantizer(node) or not node.inputs:
            continue
        is_relu = _stands_for_relu(node)
        if is_relu or node.outputs[0].is_graph_output():
            node.op_type = "Relu" if is_relu else "Identity"
            node.resize_inputs(1)
            node.attributes.clear()
            node.metadata_props.clear()
        else:
            node.outputs[0].replace_all_uses_with(operand(node, 0))
    remove_dead(model.graph)
    return model


def trainable_names(model: ir.Model) -> list[str]:
    """Returns the parameters of a model that may be quantised or simulated."""
    return [value.name or "" for value in trainable(without_rounding(model))]


def _stands_for_relu(node: ir.Node) -> bool:
    """Quantisers drop the Relu behind a convolution, and leave no codes below its zero point."""
    if not is_standard(node, "Clip") or not has_trait(operand(node, 0).producer(), Trait.WINDOWED):
        return False
    low = fold_value(operand(node, 1))
    return low is not None and bool(low > -1)
