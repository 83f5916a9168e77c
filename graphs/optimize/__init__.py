"""Rewrites a converted model for speed as a session loads. The result is never saved.

Only the main graph changes. Elementwise nodes are first split into steps, the single operations of
a program, so that the passes between see one small vocabulary. The last pass groups them again.
"""

import onnx_ir as ir

from ortgrad.graphs.mapping.apply import OLDEST_OPSET
from ortgrad.graphs.onnx_tools import is_well_formed, raise_opset, standard_opset
from ortgrad.graphs.optimize.batch_norm_folding import fold_batch_norm
from ortgrad.graphs.optimize.boundary import Boundary
from ortgrad.graphs.optimize.editor import Editor, is_host_arithmetic, origins
from ortgrad.graphs.optimize.epilogues import FuseEpilogues
from ortgrad.graphs.optimize.expansions import delay_expand, widen_expand
from ortgrad.graphs.optimize.gates import FuseGates, GateBeforePooling
from ortgrad.graphs.optimize.grouping import group_steps
from ortgrad.graphs.optimize.joins import convolve_parts
from ortgrad.graphs.optimize.layout import choose_layout
from ortgrad.graphs.optimize.narrowing import absorb_casts
from ortgrad.graphs.optimize.originals import original_tensors
from ortgrad.graphs.optimize.recomputation import recompute_broadcasts
from ortgrad.graphs.optimize.reductions import resolve_axes
from ortgrad.graphs.optimize.selection import MoveOntoOurs
from ortgrad.graphs.optimize.simplify import (
    RemoveDuplicates,
    fold_constants,
    remove_dead,
    remove_identities,
)
from ortgrad.graphs.optimize.size_lists import RebuildSizeLists
from ortgrad.graphs.optimize.upsampling import convolve_before_upsampling
from ortgrad.opset.operator import DOMAINS, VERSION
from ortgrad.opset.table import operator_of

__all__ = ["is_host_arithmetic", "optimize", "original_tensors", "origins"]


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
