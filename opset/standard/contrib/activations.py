"""ORT's activations, some of which add a bias first."""

import numpy as np

from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.schemas import MICROSOFT

RECORDS = (
    Record(
        "QuickGelu",
        Trait.ELEMENTWISE,
        domain=MICROSOFT,
        decomposition=lambda op, node: node.x * op("Sigmoid", node.x * node["alpha"]),
        reference=lambda call: [call.x / (1 + np.exp(-call.attributes["alpha"] * call.x))],
    ),
)
