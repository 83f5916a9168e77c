"""The record that holds all that ortgrad knows of one standard operator."""

import dataclasses
from collections.abc import Mapping

from ortgrad.opset.standard.folds import Fold
from ortgrad.opset.standard.mixing import MixingRule
from ortgrad.opset.standard.shape_rules import ShapeRule
from ortgrad.opset.traits import Trait


@dataclasses.dataclass(frozen=True)
class Record:
    """An operator without a record still runs, on ONNX Runtime's kernel."""

    name: str
    traits: Trait = Trait.NONE
    _: dataclasses.KW_ONLY
    # The role of each input that holds a layer's parameter or running statistic, by its index.
    parameters: Mapping[int, str] = dataclasses.field(default_factory=dict)
    # How many of the first inputs are data. The rest are settings, such as axes. None means all.
    data: int | None = None
    # How many of the first inputs have their elements read. The rest lend a shape or a type.
    reads: int | None = None
    # The built-in loss that applies this activation itself, and so takes it off a model's end.
    loss: str | None = None
    # Without a shape rule, an elementwise operator broadcasts, and any other gets ONNX's inference.
    shape_rule: ShapeRule | None = None
    # Computes the operator as the model loads, if its inputs are constants or lists of sizes.
    fold: Fold | None = None
    # Tells the axes that it mixes. Without this, the traits may; else it is taken to mix them all.
    mixes: MixingRule | None = None
