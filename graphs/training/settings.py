"""The choices that shape a training step. A checkpoint holds them."""

import dataclasses
import fnmatch
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ortgrad.graphs.training.optimizers import OPTIMIZERS, Optimizer, checked_number
from ortgrad.opset.conv.operators import MATH
from ortgrad.opset.core.errors import InputError, require


@dataclasses.dataclass(frozen=True)
class Settings:
    """`loss` is a built-in's name, or a serialized model. `output` is the one that it receives."""

    loss: str | bytes
    output: str
    optimizer: Optimizer
    batch_norm: str
    precision: str | None
    seed: int
    frozen: list[str]
    clip_norm: float | None
    ignore_index: int
    math: str | None = None

    def __post_init__(self) -> None:
        known = type(self.optimizer) in OPTIMIZERS.values()
        kinds = " or ".join(f"ortgrad.{name}" for name in OPTIMIZERS)
        require(known, f"optimizer must be an {kinds}, not {self.optimizer!r}")
        if self.math is not None:
            object.__setattr__(self, "math", MATH.parse(self.math))
        if self.clip_norm is not None:
            object.__setattr__(self, "clip_norm", checked_number("clip_norm", self.clip_norm))
            require(self.clip_norm > 0, "clip_norm must be above 0, or None")

    def to_json(self) -> dict[str, Any]:
        """Without a loss that is a model."""
        fields = dataclasses.asdict(self)
        fields["optimizer"]["kind"] = type(self.optimizer).__name__
        return fields | {"loss": self.loss if isinstance(self.loss, str) else None}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any], loss: bytes | None) -> "Settings":
        options = dict(fields["optimizer"])
        optimizer = OPTIMIZERS[options.pop("kind")](**options)
        require(bool(loss) or isinstance(fields["loss"], str), "the checkpoint names no loss")
        checked_seed(fields["seed"])
        checked_ignore_index(fields["ignore_index"])
        return cls(**{**fields, "optimizer": optimizer, "loss": loss or fields["loss"]})


def checked_integer(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, numbers.Integral) and least <= int(value) <= most:
        return int(value)
    raise InputError(f"{name} must be an integer from {least} to {most}, not {value!r}")


def checked_seed(value: object) -> int:
    return checked_integer("seed", value, 0, 2**63 - 1)


def checked_ignore_index(value: object) -> int:
    return checked_integer("ignore_index", value, -(2**63), 2**63 - 1)


def matching(patterns: str | Iterable[str], names: Collection[str]) -> list[str]:
    listed = list(patterns) if isinstance(patterns, Iterable) else [patterns]
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else listed:
        require(isinstance(pattern, str), f"freeze must hold name patterns, not {pattern!r}")
        matches = [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        examples = ", ".join(map(repr, list(names)[:4]))
        require(bool(matches), f"freeze pattern {pattern!r} matches no weight, such as {examples}")
        found.update(matches)
    return [name for name in names if name in found]
