"""The form that every pass has: a pattern, and a rewrite that may decline with a reason."""

import abc
import dataclasses
import re
from collections.abc import Callable, Iterable

import onnx_ir as ir

from ortgrad.graphs.ir.editor import Editor
from ortgrad.opset.core.errors import Declined


@dataclasses.dataclass
class Outcome:
    """What one run of a pass did with the nodes that matched its pattern."""

    name: str
    rewritten: list[ir.Node] = dataclasses.field(default_factory=list)
    declined: list[tuple[ir.Node, str]] = dataclasses.field(default_factory=list)


class Places(dict[ir.Node, int]):
    """Holds each node's place in the graph. A pass keeps it true for the nodes that it moves."""

    def __init__(self, graph: ir.Graph) -> None:
        super().__init__((node, place) for place, node in enumerate(graph))

    def of(self, value: ir.Value) -> int:
        """Returns the place of the node that makes the value, or -1 if it is there at the start."""
        producer = value.producer()
        return -1 if producer is None else self[producer]


class Pass(abc.ABC):
    """Walks the main graph once. An instance serves one walk, and may analyse the graph first."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self._outcome = Outcome(re.sub(r"\B([A-Z])", r"_\1", type(self).__name__).lower())

    def order(self) -> Iterable[ir.Node]:
        """Returns the nodes to visit. Those that the pass adds are not among them."""
        return list(self.editor.graph)

    @abc.abstractmethod
    def matches(self, node: ir.Node) -> bool:
        """Whether the pattern applies to the node. This is asked of all, so it must be cheap."""

    @abc.abstractmethod
    def rewrite(self, node: ir.Node) -> None:
        """Rewrites a node that matches, or raises Declined before it changes what is computed."""

    def run(self) -> Outcome:
        for node in self.order():
            if node.graph is not None and self.matches(node):
                self.attempt(self.rewrite, node)
        return self._outcome

    def attempt(self, rewrite: Callable[[ir.Node], None], node: ir.Node) -> None:
        """Applies a rewrite, and notes that it did or why it declined."""
        try:
            rewrite(node)
        except Declined as reason:
            self._outcome.declined.append((node, str(reason)))
        else:
            self._outcome.rewritten.append(node)
