"""Results that floats decide: a tie may go either way, and nothing else may."""

import numpy as np
import pytest

import ortgrad
from ortgrad.opset.standard import ties
from support.models import parse

pytestmark = pytest.mark.host_only


def floats(*values):
    return np.array(values, np.float32)


def verdict(model, **trace):
    report = ortgrad.validate(model, trace={name: np.asarray(each) for name, each in trace.items()})
    assert report.ok == all(node.verdict != "fail" for node in report.nodes) or not report.checked
    return report.nodes[-1].verdict


def top_k(attributes="", source="x"):
    nodes = "s = Mul(x, x)" if source == "s" else ""
    nodes += f" v, i = TopK{attributes}({source}, k)"
    return parse(f"(float[4] x) => (float[2] v, int64[2] i) {{ {nodes} }}", k=np.array([2]))


@pytest.mark.parametrize(
    ("indices", "expected"),
    [([1, 2], "pass"), ([1, 3], "pass"), ([2, 1], "fail"), ([1, 0], "fail"), ([1, 1], "fail")],
)
def test_top_k_may_take_either_of_two_equal_elements(indices, expected):
    x = floats(1, 5, 3, 3)
    assert verdict(top_k(), x=x, v=x[indices], i=indices) == expected


def test_top_k_must_give_the_values_at_its_indices():
    assert verdict(top_k(), x=floats(1, 5, 3, 2), v=floats(5, 2), i=[1, 2]) == "fail"
    assert verdict(top_k(), x=floats(1, 5, 3, 2), v=floats(5, 3), i=[1, 9]) == "fail"


def test_unsorted_top_k_may_come_in_any_order():
    model, x = top_k("<sorted=0, largest=0>"), floats(1, 5, 3, 4)
    assert verdict(model, x=x, v=floats(3, 1), i=[2, 0]) == "pass"
    assert verdict(model, x=x, v=floats(3, 1)) == "pass"
    assert verdict(model, x=x, v=floats(4, 1)) == "fail"


def test_an_order_that_is_free_does_not_fail_the_outputs_behind_it():
    model = parse(
        "(float[64] x) => (y) { v, i = TopK<sorted=0>(x, k) y = Neg(v) }", k=np.array([40])
    )
    report = ortgrad.validate(model)
    assert report.ok and {node.verdict for node in report.nodes} == {"pass"}


def test_an_unrecorded_input_ties_within_its_error():
    x = floats(0.1, 1.9, np.nextafter(np.float32(1.9), 2), 1.5)
    assert verdict(top_k(source="s"), x=x, v=(x * x)[[1, 2]], i=[1, 2]) == "pass"
    assert verdict(top_k(source="s"), x=x, v=(x * x)[[2, 3]], i=[2, 3]) == "fail"
    largest = parse("(float[4] x) => (int64[1] i) { s = Mul(x, x) i = ArgMax(s) }")
    assert [verdict(largest, x=x, i=[each]) for each in (1, 2, 3)] == ["pass", "pass", "fail"]


def test_an_index_in_doubt_is_not_followed():
    model = parse("(float[3] x) => (float[1] y) { s = Mul(x, x) i = ArgMax(s) y = Gather(x, i) }")
    assert verdict(model, x=floats(1.9, -1.9, 1), y=floats(-1.9)) == "unchecked"
    assert verdict(model, x=floats(1.9, -1.8, 1), y=floats(1.9)) == "pass"
    assert verdict(model, x=floats(1.9, -1.8, 1), y=floats(-1.8)) == "fail"


def test_a_rounded_integer_is_one_step_off_only_at_a_tie_and_only_towards_it():
    real, margin = np.array([2.5, 2.5, 2.4]), np.array(1e-6)
    assert ties.stepped(np.rint, real, margin, np.array([3, 1, 3])).value.tolist() == [3, 2, 2]
    assert ties.stepped(np.rint, real, margin, None).error.tolist() == [1, 1, 0]
