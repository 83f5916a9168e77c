"""A node's clamp as an argument of a kernel."""

import numpy as np

from ortgrad.kernels.cuda.plan import Struct
from ortgrad.opset.core.operator import Attributes


def clamp_struct(attributes: Attributes) -> Struct:
    """The `Clamp` of clamp.cuh. It changes nothing for an operator that has no bounds."""
    lowest, highest = attributes.get("lowest"), attributes.get("highest")
    return Struct(
        "Clamp",
        lowest=np.float32(np.nan if lowest is None else lowest),
        highest=np.float32(np.nan if highest is None else highest),
    )
