from ortgrad.opset.operator import Operator

OPERATORS: tuple[Operator, ...] = ()
