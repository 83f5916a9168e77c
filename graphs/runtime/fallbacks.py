"""Lists the nodes of a GPU session that ORT has placed on the CPU."""

import dataclasses

import onnx_ir as ir
import onnxruntime

from ortgrad.graphs.ir.editor import is_host_arithmetic
from ortgrad.kernels.library import get_ep_name


@dataclasses.dataclass(frozen=True)
class CpuFallback:
    name: str
    op_type: str


def cpu_fallbacks(
    session: onnxruntime.InferenceSession, model: ir.Model
) -> tuple[CpuFallback, ...]:
    """Reads ORT's own record, and leaves out the shape arithmetic that belongs on the host."""
    if get_ep_name() not in session.get_providers():
        return ()
    expected = {node.name for node in model.graph if is_host_arithmetic(node)}
    return tuple(
        CpuFallback(node.name, node.op_type)
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name != get_ep_name()
        for node in part.get_nodes()
        if node.name not in expected
    )
