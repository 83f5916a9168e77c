"""Arithmetic and elementary functions, element by element."""

from ortgrad.opset.standard import folds, shape_rules
from ortgrad.opset.standard.record import Record
from ortgrad.opset.traits import Trait

RECORDS = (
    Record("Add", Trait.ELEMENTWISE, fold=folds.ADD),
    Record("Sub", Trait.ELEMENTWISE, fold=folds.SUB),
    Record("Mul", Trait.ELEMENTWISE | Trait.SCALES, fold=folds.MUL),
    Record("Div", Trait.ELEMENTWISE | Trait.SCALES, fold=folds.DIV),
    Record("Sum", Trait.ELEMENTWISE),
    Record("Mean", Trait.ELEMENTWISE),
    Record("Sqrt", Trait.ELEMENTWISE, fold=folds.SQRT),
    Record("Erf", Trait.ELEMENTWISE),
    Record("Sin", Trait.ELEMENTWISE),
    Record("Cos", Trait.ELEMENTWISE),
    Record("Atan", Trait.ELEMENTWISE),
    Record("Ceil", Trait.ELEMENTWISE, fold=folds.CEIL),
    Record("Floor", Trait.ELEMENTWISE, fold=folds.FLOOR),
    Record("Round", Trait.ELEMENTWISE),
    Record("Sign", Trait.ELEMENTWISE),
    Record("Mod", Trait.ELEMENTWISE, fold=folds.mod),
    Record("Abs", Trait.ELEMENTWISE | Trait.SELECTS),
    Record("Neg", Trait.ELEMENTWISE | Trait.SELECTS, fold=folds.NEG),
    Record("Max", Trait.ELEMENTWISE | Trait.SELECTS, fold=folds.MAX),
    Record("Min", Trait.ELEMENTWISE | Trait.SELECTS, fold=folds.MIN),
    Record("Where", Trait.ELEMENTWISE | Trait.SELECTS, fold=folds.WHERE),
    Record("Exp", Trait.ELEMENTWISE | Trait.STAYS_WIDE),
    Record("Log", Trait.ELEMENTWISE | Trait.STAYS_WIDE),
    Record("Pow", Trait.ELEMENTWISE | Trait.STAYS_WIDE),
    Record("Reciprocal", Trait.ELEMENTWISE | Trait.STAYS_WIDE),
    Record("Equal", Trait.ELEMENTWISE | Trait.COMPARES, fold=folds.EQUAL),
    Record("Greater", Trait.ELEMENTWISE | Trait.COMPARES, fold=folds.GREATER),
    Record("GreaterOrEqual", Trait.ELEMENTWISE | Trait.COMPARES),
    Record("Less", Trait.ELEMENTWISE | Trait.COMPARES, fold=folds.LESS),
    Record("LessOrEqual", Trait.ELEMENTWISE | Trait.COMPARES),
    Record("And", Trait.ELEMENTWISE | Trait.LOGICAL),
    Record("Or", Trait.ELEMENTWISE | Trait.LOGICAL),
    Record("Xor", Trait.ELEMENTWISE | Trait.LOGICAL),
    Record("Not", Trait.ELEMENTWISE | Trait.LOGICAL, fold=folds.NOT),
    Record("IsInf", Trait.ELEMENTWISE),
    Record("IsNaN", Trait.ELEMENTWISE),
    Record("Cast", Trait.ELEMENTWISE | Trait.CASTS, fold=folds.cast),
    Record("BitCast", Trait.FIXED_TYPES),
    Record(
        "CastLike", Trait.CASTS, data=1, reads=1, shape_rule=shape_rules.like_input, fold=folds.cast
    ),
)
