"""Small networks, and what ORT's own quantizer makes of them in each of its formats."""

import functools
import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from support.models import parse

_CNN = """(float[{batch}, 3, 8, 8] x) => (float[{batch}, 3] y) {{
    a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
    r = Relu(a)
    p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
    c = Conv<pads = [1, 1, 1, 1]>(p, w2, b2)
    s = Add(c, p)
    k = Concat<axis = 1>(s, p)
    g = GlobalAveragePool(k)
    f = Flatten(g)
    {ending}
}}"""
_ATTENTION = """(int64[n, 5] x) => (float[n, 3] y) {
    e = Gather(table, x)
    n = LayerNormalization(e, gain, shift)
    a = MatMul(n, w1)
    b = Add(a, b1)
    t = Transpose<perm = [0, 2, 1]>(b)
    s = MatMul(b, t)
    p = Softmax(s)
    o = MatMul(p, b)
    f = Flatten(o)
    z = MatMul(f, w2)
    y = Add(z, b2)
}"""

_UNSIGNED = {"activation_type": QuantType.QUInt8}
_STATIC = {
    "qdq": {},
    "qdq per channel": {"per_channel": True, **_UNSIGNED},
    "qdq reduced": {"reduce_range": True, **_UNSIGNED},
    "qdq float weights": {"extra_options": {"AddQDQPairToWeight": True, "QuantizeBias": False}},
    "qdq int4": {"weight_type": QuantType.QInt4, "activation_type": QuantType.QUInt16},
    "operators": {"quant_format": QuantFormat.QOperator, "per_channel": True, **_UNSIGNED},
    "operators int8": {"quant_format": QuantFormat.QOperator},
}
_BLOCKS = {
    "4 bits": {"op_types_to_quantize": ("MatMul", "Gather")},
    "4 bits qdq": {"quant_format": QuantFormat.QDQ, "is_symmetric": True},
}


def _weights(**shapes):
    random = np.random.default_rng(0)
    fan_in = {
        name: np.prod(each[1:]) if len(each) > 2 else each[0] for name, each in shapes.items()
    }
    return {
        name: (random.standard_normal(shape) / np.sqrt(fan_in[name])).astype(np.float32)
        for name, shape in shapes.items()
    }


def network(kind, batch="n"):
    """`kind` is "attention", "cnn", or "cnn" and the activation that it ends in."""
    if kind == "attention":
        shapes = {"table": (20, 32), "gain": (32,), "shift": (32,), "w1": (32, 24), "b1": (24,)}
        return parse(_ATTENTION, **_weights(**shapes, w2=(120, 3), b2=(3,)))
    activation = kind.removeprefix("cnn").strip()
    ending = f"z = Gemm(f, w3, b3) y = {activation}(z)" if activation else "y = Gemm(f, w3, b3)"
    shapes = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 8, 3, 3), "b2": (8,)}
    text = _CNN.format(batch=batch, ending=ending)
    return parse(text, 17, **_weights(**shapes, w3=(16, 3), b3=(3,)))


def examples(kind, count=24):
    """The class is the first token, or the brightest channel."""
    random, labels = np.random.default_rng(1), np.arange(count) % 3
    if kind == "attention":
        return np.column_stack([labels, random.integers(3, 20, (count, 4))]), labels
    x = random.random((count, 3, 8, 8), np.float32) / 2
    x[np.arange(count), labels] += 0.5
    return x, labels


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, batches):
        self._batches = iter(batches)

    def get_next(self):
        return next(self._batches, None)


def quantize(model, form, batches=()):
    for index, node in enumerate(model.graph.node):
        node.name = node.name or f"{node.op_type}{index}"
    logging.disable(logging.WARNING)
    try:
        if form in _BLOCKS:
            quantizer = MatMulNBitsQuantizer(model, block_size=16, **_BLOCKS[form])
            quantizer.process()
            return quantizer.model.model
        with tempfile.TemporaryDirectory() as folder:
            source, target = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
            onnx.save(model, source)
            if form == "dynamic":
                quantization.quantize_dynamic(source, target, per_channel=True)
            else:
                quantization.quantize_static(source, target, _Calibration(batches), **_STATIC[form])
            return onnx.load(target)
    finally:
        logging.disable(logging.NOTSET)


@functools.cache
def _quantized(kind, form, batch):
    x, _ = examples(kind)
    batches = [{"x": each} for each in np.split(x, 1 if batch == "n" else len(x) // batch)]
    return quantize(network(kind, batch), form, batches).SerializeToString()


def quantized(kind, form, batch="n"):
    return onnx.load_from_string(_quantized(kind, form, batch))


def run_unfused(model, feeds):
    """Runs stock ORT on the nodes as the file has them."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
