"""Small models with If, Loop, Scan and sequences, each with its feeds."""

import numpy as np
import onnx_ir as ir

from support.data import F32, normal
from support.models import parse

BACKWARDS = "scan_input_directions = [1, 0], scan_output_directions = [1], scan_output_axes = [-1],"


def weights(*shape, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) / np.sqrt(shape[0])).astype(F32)


def narrowed(model, feeds, dtype):
    """The same model and feeds, with bf16 or fp16 in place of float32."""
    model = ir.from_proto(model)
    model.opset_imports[""] = 22
    for graph in model.graphs():
        for value in (*graph.inputs, *graph.outputs, *graph.initializers.values()):
            if value.dtype == ir.DataType.FLOAT:
                value.dtype = ir.DataType.from_numpy(dtype)
                if value.const_value is not None:
                    value.const_value = ir.Tensor(value.const_value.numpy().astype(dtype))
    narrow = {name: a.astype(dtype) if a.dtype == F32 else a for name, a in feeds.items()}
    return ir.to_proto(model), narrow


def nested_if(outer, inner):
    """The branches read weights and a computed value from outside, and hold one of their own."""
    text = """(float[n, 3] x, bool outer, bool inner) => (float[n, 3] y) {
        a = Tanh(x)
        [choice] b = If(outer) <
            then_branch = yes () => (float[n, 3] r) <float[3] gain = {0.513, 1.477, -2.091}> {
                [product] p = MatMul(a, w)
                [nested] r = If(inner) <
                    then_branch = deep () => (float[n, 3] s) { [scaled] s = Mul(p, gain) },
                    else_branch = flat () => (float[n, 3] s) { [squared] s = Mul(p, a) }>
            },
            else_branch = no () => (float[n, 3] r) <float[3] gain = {0.137, -0.219, 0.353}> {
                [shifted] q = Add(a, gain)
                [other] r = Sigmoid(q)
            }>
        y = Add(b, a)
    }"""
    feeds = {"x": normal((2, 3)), "outer": np.array(outer), "inner": np.array(inner)}
    return parse(text, w=weights(3, 3)), feeds


def scan(steps=5, units=3, attributes=""):
    """An RNN with a running sum. Time is the second axis of `x`, and the first of `u`."""
    text = f"""(float[2, {units}] h, float[2, t, {units}] x, float[t, 2, {units}] u)
        => (float[2, {units}] last, float[2, {units}] total, y) {{
        [scan] last, total, y = Scan(h, h, x, u) <num_scan_inputs = 2, scan_input_axes = [-2, 0],
            {attributes} body = step (old, sum, a, b) => (new, more, out) {{
            p = MatMul(old, w)
            q = Add(p, a)
            new = Tanh(q)
            out = Mul(new, b)
            more = Add(sum, out)
        }}>
    }}"""
    x = normal((2, steps, units))
    feeds = {"h": normal((2, units)), "x": x, "u": np.cos(3 * x.swapaxes(0, 1))}
    return parse(text, w=weights(units, units)), feeds


def loop(trips):
    """It carries a tensor that grows and one that does not, and holds an If."""
    text = """(float[2, 3] x, int64 trips) => (float[2, 3] last, float[m, 3] all, y) {
        [loop] last, all, y = Loop(trips, , x, x) <body = step (
            int64 i, bool on, float[2, 3] old, float[k, 3] rows
        ) => (bool go, float[2, 3] new, float[l, 3] longer, float[2, 3] out) {
            go = Identity(on)
            p = MatMul(old, w)
            first = Equal(i, zero)
            new = If(first) <
                then_branch = yes () => (float[2, 3] a) { a = Add(p, x) },
                else_branch = no () => (float[2, 3] b) { b = Tanh(p) }>
            longer = Concat<axis = 0>(rows, new)
            out = Mul(new, old)
        }>
    }"""
    feeds = {"x": normal((2, 3)), "trips": np.array(trips)}
    return parse(text, w=weights(3, 3), zero=np.array(0)), feeds


def appending(trips=30, join="axis = 0, new_axis = 1", more=""):
    """TorchScript writes a list that a loop appends to like this."""
    text = f"""(float[2, 16] x) => (y) {{
        empty = SequenceEmpty()
        [loop] list, last = Loop(trips, , empty, x) <body = step (
            int64 i, bool on, seq(float[]) items, float[2, 16] old
        ) => (bool go, seq(float[]) more, float[2, 16] new) {{
            go = Identity(on)
            p = MatMul(old, w)
            q = Add(p, x)
            new = Tanh(q)
            more = SequenceInsert(items, new{more})
        }}>
        y = ConcatFromSequence<{join}>(list)
    }}"""
    constants = {"trips": np.array(trips), "zero": np.array(0)}
    return parse(text, w=weights(16, 16), **constants), {"x": normal((2, 16))}
