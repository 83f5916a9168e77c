"""Recomputation: s = f(x); y = g(x, s); …; h(x, s) → y = g(x, f(x)); …; h(x, f(x)).

A program that reads x anyway computes f(x) again, so that s is never stored. SiLU's gradient is
the usual case: it reads the input and its sigmoid.
"""

import onnx_ir as ir

from ortgrad.graphs.ir.editing import operands, set_input
from ortgrad.graphs.ir.editor import Editor
from ortgrad.graphs.ir.provenance import set_origins
from ortgrad.graphs.passes.base import Pass
from ortgrad.graphs.passes.fuse.elementwise import Group, connected_steps
from ortgrad.opset.pointwise.operations import STEP

# This is the longest chain of steps that is repeated. GELU's gate has three.
_MOST_DEPTH = 4


class Recomputation(Pass):
    """Matches the steps that read such a result of another program."""

    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._programs: dict[ir.Node, _Program] = {}
        for group in connected_steps(editor):
            self._programs |= dict.fromkeys(group, _Program(editor, group))

    def matches(self, node: ir.Node) -> bool:
        return node in self._programs and any(map(self._programs[node].spares, operands(node)))

    def rewrite(self, node: ir.Node) -> None:
        program = self._programs[node]
        spared = {i: each for i, each in enumerate(operands(node)) if program.spares(each)}
        for index, value in spared.items():
            set_input(node, index, program.copy(value, node))


class _Program:
    """A group of steps that will become one node."""

    def __init__(self, editor: Editor, steps: Group) -> None:
        self._editor, self._steps, self._shaped = editor, set(steps), steps[0].outputs[0]
        self._reads = {value for step in steps for value in operands(step)}
        self._copies: dict[ir.Value, ir.Value] = {}

    def spares(self, value: ir.Value) -> bool:
        """Whether the program can compute the value, and only steps would need it stored."""
        return self._computes(value) and all(user.domain == STEP for user in value.consumers())

    def copy(self, value: ir.Value, user: ir.Node) -> ir.Value:
        """Returns the program's own copy of a value. The first user must ask first."""
        if value not in self._copies:
            step = value.producer()
            assert step is not None
            inputs = [
                self.copy(each, user) if self._computes(each) else each for each in operands(step)
            ]
            copy = self._editor.builder(user).step(step.op_type, *inputs, dtype=value.dtype)
            producer, self._copies[value] = copy.producer(), copy
            assert producer is not None
            set_origins(producer, [step])
        return self._copies[value]

    def _computes(self, value: ir.Value, depth: int = _MOST_DEPTH) -> bool:
        """Whether another program makes the value, in a few steps, from what this one reads."""
        step = value.producer()
        if depth == 0 or step is None or step.domain != STEP or step in self._steps:
            return False
        return self._editor.same_shape(value, self._shaped) and all(
            each in self._reads
            or self._editor.number(each) is not None
            or self._computes(each, depth - 1)
            for each in operands(step)
        )
