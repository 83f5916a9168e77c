"""The operators on sequences and optional values, and those that run subgraphs.

`graphs/reference/control_flow.py` runs the subgraphs, and `graphs/autodiff/` differentiates them.
"""

from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.bounds import EXACT
from ortgrad.opset.standard.record import Record, kind
from ortgrad.opset.standard.reference import sequences

_container = kind(Trait.CONTAINER, bound=EXACT)

RECORDS = (
    Record("If", Trait.BRANCHES),
    Record("Loop", Trait.REPEATS),
    Record("Scan", Trait.REPEATS),
    Record("SequenceMap", Trait.REPEATS),
    _container("ConcatFromSequence", reference=sequences.concat),
    _container("SequenceAt", data=1, reference=sequences.at),
    _container("SequenceConstruct", reference=lambda call: [call.operands()]),
    _container("SequenceEmpty", reference=lambda call: [[]]),
    _container("SequenceErase", data=1, reference=sequences.erase),
    _container("SequenceInsert", data=2, reference=sequences.insert),
    _container("SequenceLength", data=0, reference=sequences.length),
    _container("SplitToSequence", data=1, reference=sequences.split),
    _container("Optional", reference=sequences.optional),
    _container("OptionalGetElement", reference=sequences.element),
    _container("OptionalHasElement", data=0, reference=sequences.has_element),
)
