"""The form that every pass has: a pattern, and a rewrite that may decline with a reason."""

import abc
import dataclasses
import re
from collections.abc import Iterable

import onnx_ir as ir

from ortgrad.graphs.passes.editor import Editor
from ortgrad.graphs.passes.emitter import Emitter
from ortgrad.opset.errors import Declined


@dataclasses.dataclass
class Outcome:
    """What one run of a pass did with the nodes that matched its pattern."""

    name: str
    rewritten: list[ir.Node] = dataclasses.field(default_factory=list)
    declined: list[tuple[ir.Node, str]] = dataclasses.field(default_factory=list)


class Pass(abc.ABC):
    """Walks the main graph once. An instance serves one walk, and may analyse the graph first."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor

    def order(self) -> Iterable[ir.Node]:
        """Returns the nodes to visit. Those that the pass adds are not among them."""
        return list(self.editor.graph)

    @abc.abstractmethod
    def matches(self, node: ir.Node) -> bool:
        """Whether the pattern applies to the node. This is asked of all, so it must be cheap."""

    @abc.abstractmethod
    def rewrite(self, node: ir.Node) -> None:
        """Rewrites a node that matches, or raises Declined before it changes what is computed."""

    def builder(self, node: ir.Node, *others: ir.Node) -> Emitter:
        """Returns a builder whose nodes go in front of `node`, and do its work and the others'."""
        return Emitter(self.editor, node, *others)

    def run(self) -> Outcome:
        outcome = Outcome(re.sub(r"\B([A-Z])", r"_\1", type(self).__name__).lower())
        for node in self.order():
            if node.graph is not None and self.matches(node):
                try:
                    self.rewrite(node)
                except Declined as reason:
                    outcome.declined.append((node, str(reason)))
                else:
                    outcome.rewritten.append(node)
        return outcome
