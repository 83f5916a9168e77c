"""Defines the result of a validation. The modules beside it show one as text, JSON or HTML."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal

import onnx

from ortgrad.opset.core.numerics import Array

Verdict = Literal["pass", "fail", "unchecked"]
# The parties to a cross-check. "subject" is the report's word for the backend under test: our
# kernels, another provider or a trace.
Party = Literal["subject", "reference", "ort"]


@dataclasses.dataclass(frozen=True)
class Element:
    """The element of a tensor whose error is the largest share of its bound."""

    tensor: str
    index: tuple[int, ...]
    got: float
    expected: float
    bound: float


@dataclasses.dataclass(frozen=True)
class NodeResult:
    """The verdict on one node of the user's file, under the name and operator that it has there.

    A ratio is the worst error over its bound, so up to one passes. It is infinite for a wrong
    shape, NaN or Inf. `ort_ratio` is that of ORT's standard kernels on the same inputs.
    """

    name: str
    op_type: str
    verdict: Verdict
    ratio: float | None = None
    ort_ratio: float | None = None
    detail: str = ""  # Why it failed, or why it is unchecked.
    worst: Element | None = None
    problem: str | None = None  # Its problem string, if it runs as one of our operators.
    span: tuple[str, ...] = ()  # All the nodes judged as one, if tensors between them are missing.
    odd_one_out: Party | None = None
    runs_as: tuple[str, ...] = ()  # The operators that do its work in one of our sessions.


@dataclasses.dataclass(frozen=True)
class OutputResult:
    """The verdict on one output of the whole run, compared with a run in float64.

    `error` and `ort_error` are the relative L2 errors of the backend under test and of ORT's
    standard kernels. `ratio` is the error over what rounding can do to this output, so up to one
    passes. It is None if nothing could be told. Both it and `error` are infinite for a wrong shape,
    NaN or Inf.
    """

    name: str
    error: float
    ort_error: float | None = None
    ratio: float | None = None
    allowance: float | None = None  # The relative L2 error that rounding was found to explain.
    detail: str = ""  # Why it failed, or why it has no ratio.
    worst: Element | None = None  # Set only if the output fails by its values.

    @property
    def ok(self) -> bool:
        return math.isfinite(self.error) and (self.ratio is None or self.ratio <= 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Evidence:
    """A reproducer of the first failure: a model of its node or span, and the real tensors."""

    model: onnx.ModelProto
    inputs: Mapping[str, Array]  # In the order of the model's inputs.
    expected: Mapping[str, Array]  # From the reference, in the outputs' types.
    observed: Mapping[str, Array]
    ratios: Array | None  # Error over bound, for each element of the worst tensor.


@dataclasses.dataclass(frozen=True)
class Report:
    """The result of `ortgrad.validate`. `notes` says what was chosen, skipped or left to ORT."""

    nodes: tuple[NodeResult, ...]
    outputs: tuple[OutputResult, ...] = ()
    notes: tuple[str, ...] = ()
    # The backend under test, such as "ortgrad on cpu (avx2)" or "a trace".
    subject: str = "ortgrad"
    evidence: Evidence | None = dataclasses.field(default=None, compare=False, repr=False)
    # The versions and the hardware. Only the command fills this in.
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def checked(self) -> tuple[NodeResult, ...]:
        return tuple(node for node in self.nodes if node.verdict != "unchecked")

    @property
    def first_failure(self) -> str | None:
        return next((node.name for node in self.nodes if node.verdict == "fail"), None)

    @property
    def ok(self) -> bool:
        """Whether every check passed. A run that checked nothing is not ok."""
        sound = all(output.ok for output in self.outputs)
        return bool(self.checked) and self.first_failure is None and sound
