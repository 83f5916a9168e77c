"""Operators that make a tensor from shapes, attributes or chance."""

from ortgrad.opset.standard.record import Record
from ortgrad.opset.traits import Trait

RECORDS = (
    Record("Constant", Trait.FIXED_TYPES),
    Record("Shape", Trait.RUNS_NARROW, reads=0),
    Record("Size", reads=0),
    Record("EyeLike", reads=0),
    Record("ConstantOfShape", Trait.GENERATES),
    Record("Range", Trait.GENERATES),
    Record("Bernoulli", Trait.RANDOM),
    Record("Multinomial", Trait.RANDOM),
    Record("RandomNormal", Trait.RANDOM),
    Record("RandomUniform", Trait.RANDOM),
    Record("RandomNormalLike", Trait.RANDOM, reads=0),
    Record("RandomUniformLike", Trait.RANDOM, reads=0),
)
