"""Opens the files that `convert(optimize=True)` writes, of this revision or of any other."""

import onnx_ir as ir

from ortgrad.opset.core.operator import DOMAIN, INTERNAL_DOMAIN
from ortgrad.opset.core.revision import REVISION_DOMAIN, REVISION_PREFIX
from ortgrad.opset.core.table import operator_of

_KEPT = "ortgrad.kept_fused"


def detach_bodies(model: ir.Model, *, keep_fused: bool) -> bool:
    """Removes the function bodies of the nodes that will run on our kernels.

    Those are the public operators and, with `keep_fused`, the fused ones of this revision.
    Returns whether any fused node is left for its body to replace.
    """
    calls = [node for node in model.graph.all_nodes() if node.op_identifier() in model.functions]
    fused = [node for node in calls if node.domain.startswith(REVISION_PREFIX)]
    keep_fused = keep_fused and all(node.domain == REVISION_DOMAIN for node in fused)
    public = [node for node in calls if node.domain == DOMAIN and operator_of(node)]
    for node in (*public, *(fused if keep_fused else ())):
        if node.overload:
            model.functions.pop(node.op_identifier(), None)
            node.overload = ""
            if node.domain == REVISION_DOMAIN:
                node.domain, node.meta[_KEPT] = INTERNAL_DOMAIN, True
    return any(node.domain != INTERNAL_DOMAIN for node in fused)


def drop_revision_imports(model: ir.Model) -> None:
    used = {node.domain for node in model.graph.all_nodes()}
    for domain in set(model.opset_imports) - used:
        if domain.startswith(REVISION_PREFIX):
            del model.opset_imports[domain]


def is_optimized(model: ir.Model) -> bool:
    """Whether a loaded model has kept its fused nodes, so that the passes have nothing to do."""
    return any(_KEPT in node.meta for node in model.graph)
