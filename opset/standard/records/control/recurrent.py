"""The recurrent layers. `opset/standard/recurrent/` holds their rules."""

import functools

from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.bounds import Bound
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.recurrent import bound, gradient, layer, reference
from ortgrad.opset.standard.recurrent.layer import Cell

_UNITS = 3


def _record(cell: Cell) -> Record:
    roles = {layer.W: "weight", layer.R: "weight", layer.B: "bias", layer.INITIAL_H: "state"}
    if cell is Cell.LSTM:
        roles |= {layer.INITIAL_C: "state", layer.P: "weight"}
    error, rows = functools.partial(bound.error, cell), cell.value[0] * _UNITS
    shapes = {"X": (5, 2, 4), "W": (1, rows, 4), "R": (1, rows, _UNITS), "B": (1, 2 * rows)}
    shapes["initial_h"] = (1, 2, _UNITS)
    if cell is Cell.LSTM:
        shapes |= {"initial_c": (1, 2, _UNITS), "P": (1, 3 * _UNITS)}
    return Record(
        cell.name,
        Trait.RECURRENT,
        parameters=roles,
        shape_rule=layer.shapes,
        mixes=layer.mixes,
        gradient=functools.partial(gradient.gradient, cell),
        reference=functools.partial(reference.evaluate, cell),
        bound=Bound(error, error),
        example={"hidden_size": _UNITS, **shapes},
    )


RECORDS = tuple(map(_record, Cell))
