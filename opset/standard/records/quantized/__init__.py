"""The records of quantised operators, ONNX's and ORT's. docs/quantization.md derives the bounds."""

from ortgrad.opset.standard.records.quantized import layers, linear, products, transformers, weights

_ALL = (
    *linear.RECORDS,
    *products.RECORDS,
    *layers.RECORDS,
    *weights.RECORDS,
    *transformers.RECORDS,
)

RECORDS = tuple(record for record in _ALL if not record.domain)
CONTRIB_RECORDS = tuple(record for record in _ALL if record.domain)
