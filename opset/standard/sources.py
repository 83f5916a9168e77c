"""Operators that make a tensor from shapes, attributes or chance."""

from ortgrad.opset.standard import folds, mixing, shape_rules
from ortgrad.opset.standard.record import Record
from ortgrad.opset.traits import Trait

RECORDS = (
    Record("Constant", Trait.FIXED_TYPES),
    Record("Shape", Trait.RUNS_NARROW, reads=0),
    Record("Size", reads=0),
    Record("EyeLike", reads=0),
    Record(
        "ConstantOfShape",
        Trait.GENERATES,
        shape_rule=shape_rules.filled,
        fold=folds.filled,
        mixes=mixing.nothing,
    ),
    Record("Range", Trait.GENERATES, shape_rule=shape_rules.arange, fold=folds.arange),
    Record("Bernoulli", Trait.RANDOM),
    Record("Multinomial", Trait.RANDOM),
    Record("RandomNormal", Trait.RANDOM),
    Record("RandomUniform", Trait.RANDOM),
    Record("RandomNormalLike", Trait.RANDOM, reads=0),
    Record("RandomUniformLike", Trait.RANDOM, reads=0),
)
