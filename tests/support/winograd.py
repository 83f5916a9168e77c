"""What the tests of math="fast" share."""

import numpy as np

from ortgrad.tools.compare import compare
from support.nodes import Node

PROMISE = 1e-5


def direct_sum(node):
    return Node(node.op_type, node.inputs, node.attributes | {"math": "strict"}).ours()[0]


def is_a_direct_sum(node, got):
    return np.array_equal(got, direct_sum(node), equal_nan=True)


def passes(node, got):
    """Whether the validator would accept this result."""
    expected = node.operator.reference(node.attributes, node.inputs)
    bound = node.operator.bounds(node.attributes, node.inputs, expected)[0]
    return compare(got, expected[0], bound).ok
