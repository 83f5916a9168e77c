"""The choices that shape a training step. A checkpoint holds them."""

import dataclasses
import fnmatch
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from ortgrad.graphs.autodiff.prepare import BATCH_NORM_MODES
from ortgrad.graphs.training.norms.restored import RestoredNorm
from ortgrad.graphs.training.optimizers import OPTIMIZERS, Optimizer, checked_number
from ortgrad.opset.conv.operators import MATH
from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.numerics import Array

# Takes the outputs by name and the target. Returns the loss, and its gradient for some outputs.
PythonLoss = Callable[[dict[str, Array], Any], tuple[Any, Mapping[str, Any]]]

# Running statistics that keep more than this of their past lag behind the weights of a short run.
MOST_MOMENTUM = 0.9


@dataclasses.dataclass(frozen=True)
class Settings:
    """`loss` is a built-in's name, a serialized model or a function. It receives `output`.

    The defaults are what a checkpoint means that lacks a field.
    """

    loss: str | bytes | PythonLoss
    output: str
    optimizer: Optimizer
    batch_norm: str
    precision: str | None
    seed: int
    frozen: list[str]
    clip_norm: float | None
    ignore_index: int
    math: str | None = None
    label_smoothing: float = 0.0
    class_weights: Sequence[float] | None = None
    lr_scales: Mapping[str, float] = dataclasses.field(default_factory=dict)  # By parameter.
    no_decay: Collection[str] = ()
    accumulate: int = 1
    ema: float | None = None
    most_momentum: float = 1.0
    restored_norms: Collection[RestoredNorm] = ()
    # Without this, logits have their classes on axis 1 unless a final softmax says otherwise.
    finds_class_axis: bool = False
    # Whether other processes add their gradients. No checkpoint holds this, so any number opens it.
    parallel: bool = False

    def __post_init__(self) -> None:
        def settle(name: str, check: Callable[..., object], *limits: float) -> None:
            if getattr(self, name) is not None or name in ("label_smoothing", "accumulate"):
                object.__setattr__(self, name, check(name, getattr(self, name), *limits))

        known = type(self.optimizer) in OPTIMIZERS.values()
        kinds = " or ".join(f"ortgrad.{name}" for name in OPTIMIZERS)
        require(known, f"optimizer must be an {kinds}, not {self.optimizer!r}")
        known = isinstance(self.batch_norm, str) and self.batch_norm in BATCH_NORM_MODES
        modes = list(BATCH_NORM_MODES)
        require(known, f"batch_norm must be one of {modes}, not {self.batch_norm!r}")
        settle("math", lambda _, value: MATH.parse(value))
        settle("clip_norm", checked_number)
        require(self.clip_norm != 0, "clip_norm must be above 0, or None")
        settle("label_smoothing", checked_number, 1)
        settle("class_weights", _checked_weights)
        for name in ("label_smoothing", "class_weights"):
            usable = isinstance(self.loss, str) or not getattr(self, name)
            require(usable, f"a loss of your own takes no {name}")
        settle("accumulate", checked_integer, 1, 2**24)
        settle("ema", checked_number, 1)

    @property
    def is_fused(self) -> bool:
        """Whether one run computes the gradients and applies them."""
        return self.accumulate == 1 and not callable(self.loss) and not self.parallel

    def to_json(self) -> dict[str, Any]:
        """A loss that is a model or a function is left out."""
        named = dataclasses.replace(self, loss="")
        fields = dataclasses.asdict(named)
        del fields["parallel"]
        fields["optimizer"]["kind"] = type(self.optimizer).__name__
        return fields | {"loss": self.loss if isinstance(self.loss, str) else None}

    @classmethod
    def from_json(
        cls, fields: Mapping[str, Any], stored: bytes | None, function: PythonLoss | None
    ) -> "Settings":
        """`stored` is the checkpoint's loss model, and `function` the caller's Python loss."""
        options = dict(fields["optimizer"])
        optimizer = OPTIMIZERS[options.pop("kind")](**options)
        loss = stored or fields["loss"]
        require(loss is None or isinstance(loss, str | bytes), "the checkpoint names no loss")
        if loss is None:
            require(callable(function), "it was trained with a Python loss; give that as loss=")
        else:
            require(function is None, "it holds its own loss, so it takes no loss=")
        checked_seed(fields["seed"])
        checked_ignore_index(fields["ignore_index"])
        norms = [RestoredNorm(**each) for each in fields.get("restored_norms", ())]
        made = {"optimizer": optimizer, "loss": loss or function, "restored_norms": norms}
        return cls(**{**fields, **made})


def checked_integer(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, numbers.Integral) and least <= int(value) <= most:
        return int(value)
    raise InputError(f"{name} must be an integer from {least} to {most}, not {value!r}")


def checked_seed(value: object) -> int:
    return checked_integer("seed", value, 0, 2**63 - 1)


def checked_ignore_index(value: object) -> int:
    return checked_integer("ignore_index", value, -(2**63), 2**63 - 1)


def _checked_weights(name: str, given: Any) -> list[float]:
    given = given.tolist() if hasattr(given, "tolist") else given  # It may be PyTorch's tensor.
    listed = isinstance(given, Sequence) and not isinstance(given, str | bytes)
    require(listed, f"{name} must be a list with a number for each class, not {given!r}")
    weights = [checked_number(f"each of {name}", each) for each in given]
    require(any(weights), f"one of {name} must be above 0")
    return weights


def matching(option: str, patterns: str | Iterable[str], names: Collection[str]) -> list[str]:
    """Returns the names that match any of an option's shell patterns, each of which must match."""
    several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    found: set[str] = set()
    for pattern in patterns if several else [patterns]:
        if not isinstance(pattern, str):
            raise InputError(f"{option} must hold name patterns, not {pattern!r}")
        matches = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        examples = ", ".join(map(repr, list(names)[:4]))
        nothing = f"{option} pattern {pattern!r} matches no weight, such as {examples}"
        require(bool(matches), nothing)
        found.update(matches)
    return [name for name in names if name in found]


def scales_by_name(scales: Any, names: Collection[str]) -> dict[str, float]:
    """Resolves `lr_scales`. Where patterns overlap, the one that matches fewer names wins."""
    scales = {} if scales is None else scales
    require(
        isinstance(scales, Mapping),
        f"lr_scales must be 'auto' or map patterns to factors, not {scales!r}",
    )
    groups = [
        (matching("lr_scales", [pattern], names), checked_number(f"lr_scales[{pattern!r}]", factor))
        for pattern, factor in scales.items()
    ]
    groups.sort(key=lambda group: -len(group[0]))
    return {name: factor for members, factor in groups for name in members}
