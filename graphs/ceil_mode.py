"""Pools that round up. Before opset 22, ONNX's inference counts a last window that starts in the
padding, which no runtime computes.
"""

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

from ortgrad.opset.table import attributes_of

_POOLS = ("AveragePool", "LpPool", "MaxPool")


def overcounted_pools(model: ir.Model) -> dict[ir.Node, list[int]]:
    """Each with the pads that give its true size when rounding down."""
    pools = (n for n in model.graph.all_nodes() if n.domain == "" and n.op_type in _POOLS)
    return {node: pads for node in pools if (pads := _pads_rounding_down(node))}


@contextlib.contextmanager
def pools_rounding_down(model: ir.Model) -> Iterator[None]:
    """Inside, the model has the right shapes but not the right values."""
    pools = overcounted_pools(model)
    originals = {node: dict(node.attributes) for node in pools}
    try:
        for node, pads in pools.items():
            del node.attributes["ceil_mode"]
            node.attributes.add(ir.AttrInt64s("pads", pads))
        yield
    finally:
        for node, attributes in originals.items():
            node.attributes.clear()
            node.attributes.update(attributes)


def _pads_rounding_down(node: ir.Node) -> list[int] | None:
    given = attributes_of(node)
    if not given.get("ceil_mode") or given.get("auto_pad", "NOTSET") not in ("", "NOTSET"):
        return None
    try:
        rank = len(kernel := given["kernel_shape"])
        strides, gaps = (given.get(name) or [1] * rank for name in ("strides", "dilations"))
        pads = list(given.get("pads") or [0] * 2 * rank)
        counted = [pad + stride - 1 for pad, stride in zip(pads[rank:], strides, strict=True)]
        true = [min(n, (k - 1) * gap) for n, k, gap in zip(counted, kernel, gaps, strict=True)]
    except (KeyError, TypeError, ValueError):  # ORT will say what is wrong with the node.
        return None
    return None if true == counted else pads[:rank] + true
