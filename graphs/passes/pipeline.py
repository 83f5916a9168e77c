"""Rewrites a converted model for speed as a session loads. The result is never saved.

Only the main graph changes. Elementwise nodes are first split into steps, the single operations of
a program, so that the passes between see one small vocabulary. The last pass groups them again.
"""

import onnx_ir as ir

from ortgrad.graphs.mapping.apply import OLDEST_OPSET
from ortgrad.graphs.onnx_tools import is_well_formed, raise_opset, standard_opset
from ortgrad.graphs.passes.boundary import Boundary
from ortgrad.graphs.passes.canonicalize.expand import delay_expand, widen_expand
from ortgrad.graphs.passes.canonicalize.simplify import (
    RemoveDuplicates,
    fold_constants,
    remove_dead,
    remove_identities,
)
from ortgrad.graphs.passes.canonicalize.size_lists import RebuildSizeLists
from ortgrad.graphs.passes.editor import Editor
from ortgrad.graphs.passes.fuse.batch_norm import fold_batch_norm
from ortgrad.graphs.passes.fuse.casts import absorb_casts
from ortgrad.graphs.passes.fuse.concat import convolve_parts
from ortgrad.graphs.passes.fuse.elementwise import group_steps
from ortgrad.graphs.passes.fuse.epilogues import FuseEpilogues
from ortgrad.graphs.passes.fuse.masks import FuseGates, GateBeforePooling
from ortgrad.graphs.passes.fuse.rematerialization import recompute_broadcasts
from ortgrad.graphs.passes.fuse.upsampling import convolve_before_upsampling
from ortgrad.graphs.passes.layout.channels_last import choose_layout
from ortgrad.graphs.passes.select.reductions import resolve_axes
from ortgrad.graphs.passes.select.selection import MoveOntoOurs
from ortgrad.opset.operator import DOMAINS, VERSION
from ortgrad.opset.table import operator_of


def optimize(model: ir.Model, *, gpu: bool, training: bool = False) -> ir.Model:
    """The same function, with the same inputs and outputs. The argument is used up."""
    everything, opset = gpu or training, standard_opset(model)
    if opset < OLDEST_OPSET or not (everything or any(map(operator_of, model.graph))):
        return model
    if not all(is_well_formed(node, opset) for node in model.graph if node.domain == ""):
        return model  # ORT will say what is wrong with it.
    model = raise_opset(model, opset)
    model.opset_imports.update(dict.fromkeys(DOMAINS, VERSION))
    editor = Editor(model)
    boundary = Boundary(editor)
    _run_passes(editor, everything)
    boundary.close()
    editor.mark_host_arithmetic()
    return model


def _run_passes(editor: Editor, everything: bool) -> None:
    remove_dead(editor)
    select = MoveOntoOurs(everything=everything)
    editor.apply(fold_constants, remove_identities, RemoveDuplicates(), resolve_axes, select)
    remove_dead(editor)
    editor.apply(delay_expand)
    editor.apply(absorb_casts)
    editor.apply(RebuildSizeLists(editor))
    editor.apply(fold_batch_norm)
    editor.apply(convolve_parts)
    editor.apply(convolve_before_upsampling)
    choose_layout(editor)
    remove_dead(editor)
    editor.apply(RebuildSizeLists(editor), remove_identities, widen_expand)
    editor.apply(FuseEpilogues(editor))
    editor.apply(GateBeforePooling())
    editor.apply(FuseGates(editor))
    recompute_broadcasts(editor)
    group_steps(editor)
    editor.apply(remove_identities, RemoveDuplicates())
