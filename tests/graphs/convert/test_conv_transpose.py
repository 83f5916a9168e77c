"""ConvTranspose with random attributes, against stock ORT."""

from hypothesis import assume, given
from hypothesis import strategies as st
from onnx import helper

from ortgrad.graphs.convert.api import convert_model
from support.data import ints
from support.mapping import assert_means_the_same
from support.models import bare_session, declare, model_of
from support.strategies import lists


@given(st.data())
def test_conv_transpose_means_what_it_does_in_ort(data):
    rank, groups = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 2))

    def axes(least, most, count=rank):
        return data.draw(lists(st.integers(least, most), count))

    x, w = ints([2, 2 * groups, *axes(3, 5)]), ints([2 * groups, 3, *axes(1, 4)])
    attributes = {"strides": axes(1, 3), "dilations": axes(1, 2), "group": groups}
    attributes["output_padding"] = [data.draw(st.integers(0, s - 1)) for s in attributes["strides"]]
    kind = data.draw(st.sampled_from(["pads", "output_shape", "SAME_UPPER", "SAME_LOWER", "VALID"]))
    if kind == "pads":
        attributes["pads"] = axes(0, 1, 2 * rank)
    elif kind == "output_shape":
        steps = zip(x.shape[2:], attributes["strides"], axes(1, 3), strict=True)
        attributes["output_shape"] = [(size - 1) * stride + more for size, stride, more in steps]
    else:
        attributes["auto_pad"] = kind
    node = helper.make_node("ConvTranspose", ["x", "w", "b"], ["y"], **attributes)
    dynamic = [0] if kind == "output_shape" else [0, *range(2, rank + 2)]
    model = model_of(node, [declare("x", x, dynamic)], w=w, b=ints([3 * groups]))
    assume(not convert_model(model).left_to_ort)
    try:
        bare_session(model).run(None, {"x": x})
    except Exception:
        assume(False)  # ORT refuses some output shapes that we can express.
    assert_means_the_same(model, {"x": x})
