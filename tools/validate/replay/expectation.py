"""The verdict on one node's recorded outputs."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.lower import lower_model
from ortgrad.graphs.runner import Runner, session_options
from ortgrad.graphs.single_node import by_port, single_node_model
from ortgrad.opset.errors import InputError
from ortgrad.opset.numerics import Array, is_float, widen
from ortgrad.opset.operator import Operator, Role
from ortgrad.opset.shapes import Known
from ortgrad.opset.table import attributes_of
from ortgrad.tools.compare import Comparison, compare
from ortgrad.tools.validate.replay.estimate import Estimate


@dataclasses.dataclass(frozen=True)
class Expectation:
    """For one output: the reference, its bound, and which elements cannot be held to them."""

    value: Array
    bound: Array
    reached: Array | None = None  # Marks what depends on a NaN or Inf in the node's inputs.
    unbounded: str | None = None  # Why the bound means nothing, if that is so.

    def judged(self, got: Array) -> Array | None:
        """Marks the elements that count. None stands for all of them."""
        if got.shape != self.value.shape or (self.reached is None and not self.unbounded):
            return None
        wanted, finite = np.isfinite(widen(self.value)), np.isfinite(widen(got))
        # Runtimes differ on what a NaN input does, and the node that made it takes the blame.
        counts = np.True_ if self.reached is None else (wanted & finite) | ~self.reached
        return np.asarray(counts & wanted & ~finite if self.unbounded else counts)

    def compare(self, got: Array) -> Comparison:
        # A NaN elsewhere in the inputs may have spoiled the bound, and still excuses no NaN here.
        bound = (
            self.bound
            if self.reached is None
            else np.nan_to_num(self.bound, nan=np.inf, posinf=np.inf)
        )
        return compare(got, self.value, bound, self.judged(got))

    def proves_nothing(self) -> bool:
        """Whether a tensor of zeros would mostly pass too."""
        sizes, bounds = np.broadcast_arrays(np.abs(self.value), self.bound)
        return bool(sizes.any()) and (bounds >= sizes)[sizes > 0].mean() > 0.5


def worst(
    expectations: Mapping[int, Expectation], results: Mapping[int, Array]
) -> tuple[int, Comparison]:
    """Both are keyed by output index."""
    found = [(index, expectations[index].compare(got)) for index, got in results.items()]
    return max(found, key=lambda pair: pair[1].ratio)


def ask_ort(
    node: ir.Node, operator: Operator, inputs: Sequence[Estimate | None], wanted: Sequence[int]
) -> dict[int, Array] | None:
    """The node lowered to ORT's own kernels, or None if they refuse it."""
    arrays = [None if item is None else item.value for item in inputs]
    data = arrays[0]
    assert data is not None
    data_type = data.dtype if data.itemsize < 4 else np.dtype(np.float32)
    typed = [
        array.astype(data_type if port.role is Role.DATA else np.float32)
        if array is not None and is_float(array.dtype)
        else array
        for port, array in zip(operator.inputs, arrays, strict=False)
    ]
    known = [None if array is None else Known.of_array(array) for array in typed]
    names = [operator.outputs[index].name for index in wanted]
    options = session_options(None, threads=1)  # A pool costs more to start and stop than it saves.
    try:
        model = lower_model(single_node_model(operator, attributes_of(node), known, names))
        results = Runner(model, options).run(names, by_port(operator, typed))
    except InputError:
        return None
    return dict(zip(wanted, results, strict=True))


def agrees_with_ort(
    expectations: Mapping[int, Expectation], subject: Mapping[int, Array], ort: Mapping[int, Array]
) -> bool:
    """Two correct results lie within twice the bound of each other."""
    around_ort = {
        index: dataclasses.replace(each, value=widen(ort[index]), bound=2 * each.bound)
        for index, each in expectations.items()
        if ort[index].shape == each.value.shape
    }
    return len(around_ort) == len(subject) and worst(around_ort, subject)[1].ok
