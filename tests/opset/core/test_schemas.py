"""The onnx package checks our nodes and infers their types and shapes."""

import onnx
import pytest
from hypothesis import given

import ortgrad
from ortgrad.opset.core.table import OPERATORS
from support import strategies
from support.data import floats, ints, sizes
from support.models import declare, model_of, parse
from support.nodes import conv_nodes

pytestmark = pytest.mark.host_only

ortgrad.register_schemas()


def inferred(model):
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True).graph
    return {
        value.name: onnx.helper.printable_type(value.type)
        for value in (*graph.value_info, *graph.output)
    }


def test_registering_again_is_harmless():
    ortgrad.register_schemas()
    ours = {schema.name for schema in onnx.defs.get_all_schemas() if schema.domain == "ai.ortgrad"}
    assert ours == set(OPERATORS) and len(ours) == 7
    assert not any(onnx.defs.has(name) for name in ours)


def test_a_training_chain_keeps_its_symbolic_batch():
    types = inferred(
        parse(
            """(bfloat16[N, 3, 8, 8] x) => (bfloat16[?, ?, ?, ?] dx) {
                y = ai.ortgrad.ConvFprop<strides=[2, 2], pads=[1, 1, 1, 1]>(x, w)
                n, m, v, mu, r = ai.ortgrad.BatchNormMixed(y, five, five, five, five)
                up = ai.ortgrad.NearestInterp(n, scales)
                fixed = ai.ortgrad.NearestInterp(n, , sizes)
                n_shape = Shape(n)
                dn = ai.ortgrad.NearestInterpGrad(up, n_shape, scales)
                dy, dscale = ai.ortgrad.BatchNormMixedGrad(dn, y, five, mu, r)
                x_shape = Shape(x)
                dx = ai.ortgrad.ConvDgrad<strides=[2, 2], pads=[1, 1, 1, 1]>(dy, w, x_shape)
                dw, db = ai.ortgrad.ConvWgrad<
                    kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(dy, x)
            }""",
            w=ints((5, 3, 3, 3)),
            five=ints((5,)),
            scales=floats(1, 1, 1.5, 2),
            sizes=sizes(1, 2, 3, 4),
        )
    )
    assert {types[name] for name in ("y", "n", "dn", "dy")} == {"BFLOAT16, Nx5x4x4"}
    assert {types[name] for name in ("m", "v", "mu", "r", "dscale", "db")} == {"FLOAT, 5"}
    assert (types["up"], types["fixed"]) == ("BFLOAT16, Nx5x6x8", "BFLOAT16, 1x2x3x4")
    assert (types["dx"], types["dw"]) == ("BFLOAT16, Nx3x8x8", "FLOAT, 5x3x3x3")


@given(strategies.convolutions())
def test_inferred_convolution_shape_is_the_standard_operators(problem):
    x_shape, w_shape, attributes = problem
    if attributes.pop("channels_last"):
        x_shape, w_shape = ([shape[0], shape[-1], *shape[1:-1]] for shape in (x_shape, w_shape))
    del attributes["mode"], attributes["auto_pad" if any(attributes["pads"]) else "pads"]
    inputs = [declare("x", ints(x_shape)), declare("w", ints(w_shape))]
    ours, standard = (
        model_of(onnx.helper.make_node(*op, ["x", "w"], ["y"], domain=domain, **attributes), inputs)
        for *op, domain in (("ConvFprop", "ai.ortgrad"), ("Conv", ""))
    )
    assert inferred(ours) == inferred(standard)


def test_the_checker_finds_a_wrong_channel_count():
    model = parse(
        "(float[1, 2, 4] x) => (float[?, ?, ?] y) {y = ai.ortgrad.ConvFprop(x, w)}",
        w=ints((1, 3, 1)),
    )
    with pytest.raises(onnx.shape_inference.InferenceError, match="2 channels"):
        onnx.checker.check_model(model, full_check=True)


def test_the_checker_finds_an_unknown_attribute():
    model = conv_nodes(ints((1, 1, 2)), ints((1, 1, 1)))[0].model()
    onnx.checker.check_model(model, full_check=True)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("stride", 2))
    with pytest.raises(onnx.checker.ValidationError, match="stride"):
        onnx.checker.check_model(model)
