"""Operators that make a tensor from shapes, attributes or chance."""

from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import folds, mixing, shape_rules
from ortgrad.opset.standard.bounds import EXACT
from ortgrad.opset.standard.record import Record

RECORDS = (
    Record("Constant", Trait.FIXED_TYPES, bound=EXACT),
    Record("Shape", Trait.RUNS_NARROW, reads=0, bound=EXACT),
    Record("Size", reads=0, bound=EXACT),
    Record("EyeLike", reads=0, bound=EXACT),
    Record(
        "ConstantOfShape",
        Trait.GENERATES,
        shape_rule=shape_rules.filled,
        fold=folds.filled,
        mixes=mixing.nothing,
        bound=EXACT,
    ),
    Record(
        "Range",
        Trait.GENERATES | Trait.SIZED_BY_VALUES,
        shape_rule=shape_rules.arange,
        fold=folds.arange,
    ),
    Record("Bernoulli", Trait.RANDOM),
    Record("Multinomial", Trait.RANDOM),
    Record("RandomNormal", Trait.RANDOM),
    Record("RandomUniform", Trait.RANDOM),
    Record("RandomNormalLike", Trait.RANDOM, reads=0),
    Record("RandomUniformLike", Trait.RANDOM, reads=0),
)
