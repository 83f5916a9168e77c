"""ORT's Attention and EmbedLayerNormalization with quantised weights. Both give floats."""

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.call import Call, Node, Reference, defaults
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.records.quantized.linear import dequantized
from ortgrad.opset.standard.reference.contrib import attention, normalization
from ortgrad.opset.standard.reference.quantized.linear import Ports
from ortgrad.opset.standard.schemas import MICROSOFT


@dataclasses.dataclass(frozen=True)
class _FloatForm:
    """Names the float operator. `inputs` tells where each of its inputs is in the quantised one."""

    name: str
    evaluate: Reference
    inputs: Sequence[Ports | int]

    def decompose(self, op: Builder, node: Node) -> list[ir.Value]:
        inputs = [
            node.optional(each)
            if isinstance(each, int)
            else node.optional(each.codes) and dequantized(op, node, each)
            for each in self.inputs
        ]
        count = max(
            index + 1 for index, value in enumerate(node.outputs) if value.name or not index
        )
        return op.several(count, self.name, *inputs, domain=MICROSOFT, **node.attributes)

    def reference(self, call: Call) -> Sequence[Array]:
        def real(ports: Ports) -> Array | None:
            return None if call.optional(ports.codes) is None else ports.real(call)

        inputs = [call.optional(at) if isinstance(at, int) else real(at) for at in self.inputs]
        attributes = {**defaults(self.name, call.opset, MICROSOFT), **call.attributes}
        return self.evaluate(dataclasses.replace(call, attributes=attributes, inputs=inputs))


_ATTENTION = _FloatForm("Attention", attention.attention, [Ports(0, 3, 6), Ports(1, 4, 7), 2, 5, 8])
_EMBEDDING = _FloatForm(
    "EmbedLayerNormalization",
    normalization.embed_layer_norm,
    [0, 1, *(Ports(index, index + 6, index + 11) for index in range(2, 7)), 7],
)

RECORDS = (
    Record(
        "QAttention",
        Trait.QUANTIZED,
        domain=MICROSOFT,
        integer_weights=((1, 7),),
        decomposition=_ATTENTION.decompose,
        reference=_ATTENTION.reference,
    ),
    Record(
        "QEmbedLayerNormalization",
        Trait.QUANTIZED,
        domain=MICROSOFT,
        decomposition=_EMBEDDING.decompose,
        reference=_EMBEDDING.reference,
    ),
    # It quantises its state anew at every step, so one tie changes all that follows.
    Record(
        "DynamicQuantizeLSTM",
        Trait.QUANTIZED | Trait.NO_REFERENCE,
        domain=MICROSOFT,
        integer_weights=((1, 9), (2, 11)),
    ),
)
