"""Which standard nodes become ours, and that they still mean the same."""

import numpy as np
import onnx
import pytest
from onnx import helper

import ortgrad
from support.data import BF16, F32, flat, floats, ints, line, sizes
from support.mapping import assert_means_the_same, run_mapped
from support.models import bare_session, declare, model_of, parse, unmapped


@pytest.mark.parametrize(
    ("auto_pad", "y"), [("SAME_UPPER", [1, 10, 102, 20]), ("SAME_LOWER", [10, 102, 20, 200])]
)
def test_conv_transpose_crops_for_auto_pad(auto_pad, y):
    node = helper.make_node("ConvTranspose", ["x", "w"], ["y"], strides=[2], auto_pad=auto_pad)
    model = model_of(node, [declare("x", line(1, 2), dynamic=[2])], w=line(1, 10, 100))
    assert flat(run_mapped(model, {"x": line(1, 2)})[0]) == y


def test_output_padding_may_exceed_the_stride_under_dilation():
    attributes = {"dilations": [2], "output_padding": [1], "pads": [0, 1]}
    node = helper.make_node("ConvTranspose", ["x", "w"], ["y"], **attributes)
    model = model_of(node, [declare("x", line(1, 2))], w=line(1, 10))
    assert flat(run_mapped(model, {"x": line(1, 2)})[0]) == [1, 2, 10, 20]


STATISTICS = {"s": floats(1), "b": floats(0), "m": floats(0), "v": floats(1)}
BATCH = floats(1, 2, 3, 6).reshape(2, 1, 2)


@pytest.mark.parametrize("opset", [9, 13, 14, 15])
def test_batch_norm_with_one_output_is_inference(opset):
    node = helper.make_node("BatchNormalization", ["x", *STATISTICS], ["y"])
    model = model_of(node, [declare("x", BATCH)], opset, **STATISTICS)
    np.testing.assert_allclose(run_mapped(model, {"x": BATCH})[0], BATCH / np.sqrt(1 + 1e-5), 1e-6)


def test_old_batch_norm_with_more_outputs_is_training():
    text = """(float[2, 1, 2] x) => (float[2, 1, 2] y, float[1] mean, float[1] var) {
        y, mean, var, saved_mean, saved_var = BatchNormalization(x, s, b, m, v)
    }"""
    y, mean, var = run_mapped(parse(text, 9, **STATISTICS), {"x": BATCH})
    assert [y.flat[0], *mean, *var] == pytest.approx([-1.0690, 0.3, 1.25], abs=1e-4)


def test_bf16_batch_norm_parameters_and_outputs_keep_their_type():
    text = """(bfloat16[2, 1, 2] x) => (bfloat16[2, 1, 2] y, bfloat16[1] mean, bfloat16[1] var) {
        y, mean, var = BatchNormalization<training_mode=1>(x, s, b, m, v)
    }"""
    model = parse(text, **{name: array.astype(BF16) for name, array in STATISTICS.items()})
    _, mean, var = ortgrad.InferenceSession(model).run(None, {"x": BATCH.astype(BF16)})
    assert mean.dtype == BF16 and mean == BF16.type(0.3) and var == 1.25


IMAGE = np.arange(35, dtype=F32).reshape(1, 1, 5, 7)


def resize_model(opset, body, **initializers):
    return parse(
        f"(float[N, 1, H, W] x) => (float[?, ?, ?, ?] y) {{{body}}}", opset, **initializers
    )


@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize(
    ("opset", "body", "initializers"),
    [
        (9, "y = Upsample(x, s)", {"s": floats(1, 1, 1.5, 2.6)}),
        (10, "y = Resize(x, s)", {"s": floats(1, 1, 1.5, 2.6)}),
        (10, "y = Resize(x, s)", {"s": floats(1, 1, 0.6, 0.7)}),
        (10, "s = Concat<axis=0>(a, b) y = Resize(x, s)", {"a": floats(1, 1), "b": floats(2, 3)}),
        (11, "y = Resize(x, e, e, n)", {"e": floats(), "n": sizes(1, 1, 9, 4)}),
        (
            11,
            'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, e, s)',
            {"e": floats(), "s": floats(1, 1, 1.5, 0.8)},
        ),
        (13, "y = Resize(x, , s)", {"s": floats(1, 2, 0.5, 1.3)}),
        (18, "y = Resize<axes=[3, 2]>(x, , s)", {"s": floats(1.5, 2)}),
        (18, "y = Resize<axes=[-1]>(x, , , n)", {"n": sizes(11)}),
    ],
)
def test_nearest_resize_of_every_opset(opset, body, initializers, precision):
    assert_means_the_same(
        resize_model(opset, body, **initializers), {"x": IMAGE}, precision=precision
    )


@pytest.mark.parametrize(("opset", "op_type"), [(9, "Upsample"), (10, "Resize")])
def test_raising_the_opset_keeps_an_old_linear_resize_as_it_was(opset, op_type):
    body = f'c = Conv(x, w) y = {op_type}<mode="linear">(c, s)'
    model = resize_model(opset, body, w=np.ones((1, 1, 1, 1), F32), s=floats(1, 1, 2, 2))
    (expected,) = bare_session(model).run(None, {"x": IMAGE})
    with pytest.warns(ortgrad.ConversionWarning):
        converted = ortgrad.convert(model, precision="bf16")
    assert np.array_equal(ortgrad.InferenceSession(converted).run(None, {"x": IMAGE})[0], expected)


@pytest.mark.parametrize(
    ("opset", "body", "initializers", "reason"),
    [
        (13, 'y = Resize<mode="linear">(x, , s)', {"s": floats(1, 1, 2, 2)}, "mode is linear"),
        (
            13,
            'y = Resize<coordinate_transformation_mode="tf_crop_and_resize">(x, r, , n)',
            {"r": floats(0, 0, 0.2, 0.2, 1, 1, 0.8, 0.8), "n": sizes(1, 1, 3, 3)},
            "tf_crop_and_resize",
        ),
        (10, "y = Resize(x, s)", {"s": floats(1, 1, 0.6, 2)}, "round in different ways"),
        (8, "y = Conv(x, w)", {"w": ints((1, 1, 2, 2))}, "opset 8 is too old"),
        (
            13,
            "i = Cast<to=6>(x) j = Resize(i, , s) y = Cast<to=1>(j)",
            {"s": floats(1, 1, 2, 2)},
            "its input is int32",
        ),
        (
            13,
            "y = ConvTranspose<strides=[2, 2], output_shape=[10, 14]>(x, w)",
            {"w": ints((1, 1, 3, 3))},
            "dynamic size",
        ),
    ],
)
def test_what_cannot_be_expressed_is_left_to_ort_with_a_reason(opset, body, initializers, reason):
    model = resize_model(opset, body, **initializers)
    with pytest.warns(ortgrad.ConversionWarning, match=f"node '.+' is left to .*{reason}"):
        ortgrad.convert(model)
    session = ortgrad.InferenceSession(model)
    assert [reason in node.reason for node in session.left_to_ort] == [True]
    feeds = {"x": IMAGE}
    assert np.array_equal(session.run(None, feeds)[0], bare_session(model).run(None, feeds)[0])


def test_an_old_resize_that_no_later_opset_can_express_is_not_changed_silently():
    body = "c = Conv(x, w) [odd] y = Resize(c, s)"
    model = resize_model(10, body, w=ints((1, 1, 1, 1)), s=floats(1, 1, 0.6, 2))
    with pytest.raises(ortgrad.InputError, match="'odd': no later opset"):
        ortgrad.InferenceSession(model, precision="bf16")


@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize(("condition", "y"), [(True, 6), (False, 3)])
def test_a_branch_reads_weights_from_the_outer_graph(condition, y, opset, precision):
    text = """(float[1, 1, 1] x, bool c) => (float[1, 1, 1] y) {
        y = If(c) <
            then_branch = yes () => (float[1, 1, 1] a) { a = Conv(x, w) },
            else_branch = no () => (float[1, 1, 1] b) { b = Identity(x) }>
    }"""
    feeds = {"x": line(3), "c": np.array(condition)}
    assert flat(run_mapped(parse(text, opset, w=line(2)), feeds, precision=precision)[0]) == [y]


@pytest.mark.parametrize(("condition", "dw"), [(True, 3), (False, 0)])
def test_a_gradient_runs_inside_a_branch(condition, dw):
    text = """(float[1, 1, 1] x, bool c) => (float[1, 1, 1] dw) {
        dw = If(c) <
            then_branch = yes () => (float[1, 1, 1] a) {
                a = ai.ortgrad.ConvWgrad<kernel_shape=[1]>(dy, x)
            },
            else_branch = no () => (float[1, 1, 1] b) { b = Sub(x, x) }>
    }"""
    feeds = {"x": line(3), "c": np.array(condition)}
    assert flat(run_mapped(parse(text, dy=line(1)), feeds)[0]) == [dw]


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_loop_carries_values_through_our_nodes(precision):
    text = """(float[1, 1, 1] x) => (float[1, 1, 1] y, float[3, 1, 1, 1] steps) {
        first = Conv(x, w)
        y, steps = Loop(count, , first) <
            body = step (int64 i, bool go, float[1, 1, 1] h)
                => (bool more, float[1, 1, 1] next, float[1, 1, 1] seen) {
                more = Identity(go)
                twice = Conv(h, w)
                next = Add(twice, first)
                seen = Identity(twice)
            }>
    }"""
    model = parse(text, w=line(2), count=np.array(3))
    assert_means_the_same(model, {"x": line(1)}, precision=precision)


def test_nodes_inside_functions_are_mapped():
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21, "local": 1]>
        test (float[1, 1, 4] x, float[1, 1, 1] w) => (float[1, 1, 2] y) {
            y = local.Layer<step=[2]>(x, w)
        }
        <domain: "local", opset_import: ["": 21]>
        Layer <step> (a, b) => (c) { c = Conv<strides: ints = @step>(a, b) }"""
    )
    assert_means_the_same(model, {"x": line(1, 2, 3, 4), "w": line(2)})


def test_a_convolution_after_an_operator_unknown_to_onnx_is_mapped():
    body = "g = com.microsoft.Trilu(x) c = Conv(g, w) r = Relu(c) y = Resize(r, , s)"
    model = resize_model(21, body, w=np.ones((1, 1, 1, 1), F32), s=floats(1, 1, 2, 2))
    assert not unmapped(ortgrad.convert(model))
    feeds = {"x": IMAGE + 10}  # bf16 holds every value.
    (y,) = ortgrad.InferenceSession(model, precision="bf16").run(None, feeds)
    assert np.array_equal(y, bare_session(model).run(None, feeds)[0])


def test_unsorted_nodes_and_clashing_names_are_accepted():
    body = "[node_Relu_0] c = Conv(x, w) y = Relu(c)"
    model = resize_model(21, body, w=ints((1, 1, 2, 2)))
    model.graph.node.reverse()
    assert_means_the_same(model, {"x": IMAGE})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Conv<strides=[0, 1]>(x, w)", "strides must be at least 1"),
        ("y = Conv<stride=[2, 2]>(x, w)", "unknown attribute 'stride'"),
        ("y = Conv<group=2>(x, w)", "1 channels"),
        ("y = Conv(x)", "missing"),
        ("y = Conv(x, nothing)", "nothing produces its input 'nothing'"),
        ("y = ConvTranspose<output_padding=[1]>(x, w)", "output_padding"),
        ("y = Resize(x)", "scales and sizes"),
    ],
)
def test_a_malformed_standard_node_is_named(body, cause):
    with pytest.raises(ortgrad.InputError, match=f"node 'bad'.*{cause}"):
        ortgrad.InferenceSession(resize_model(21, f"[bad] {body}", w=ints((2, 1, 2, 2))))
