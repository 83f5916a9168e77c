"""Random but valid problems."""

import math

import numpy as np
from hypothesis import strategies as st

from ortgrad.opset.resize.nearest_index import COORDINATE_MODES, ROUNDING_MODES

# Around one, two and four vectors of each instruction set.
CHANNELS = st.sampled_from([1, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33, 70])


def lists(items, count):
    return st.lists(items, min_size=count, max_size=count)


@st.composite
def convolutions(draw):
    """The shapes of X and W, and the attributes."""
    rank = draw(st.integers(1, 3))
    kernel = draw(lists(st.integers(1, (7, 4, 3)[rank - 1]), rank))
    dilations = draw(lists(st.sampled_from([1, 1, 1, 2, 5]), rank))
    auto_pad = draw(st.sampled_from(["NOTSET"] * 4 + ["VALID", "SAME_UPPER", "SAME_LOWER"]))
    pads = draw(lists(st.integers(0, 4), 2 * rank)) if auto_pad == "NOTSET" else [0] * 2 * rank
    spatial = []
    for axis in range(rank):
        needed = (kernel[axis] - 1) * dilations[axis] + 1 - pads[axis] - pads[rank + axis]
        least = 1 if auto_pad.startswith("SAME") else max(needed, 1)
        spatial.append(least + draw(st.integers(0, (600, 30, 7)[rank - 1])))
    groups = draw(st.sampled_from([1, 1, 1, 2, 3, 9, 20, 70]))
    per_group = CHANNELS if groups < 9 else st.sampled_from([1, 1, 2, 3])
    batch = draw(st.integers(1, 3))
    x = [batch, groups * draw(per_group), *spatial]
    w = [groups * draw(per_group), x[1] // groups, *kernel]
    channels_last = draw(st.integers(0, 1))
    if channels_last:
        x, w = ([shape[0], *shape[2:], shape[1]] for shape in (x, w))
    return (
        x,
        w,
        {
            "strides": draw(lists(st.sampled_from([1, 1, 2, 3, 6]), rank)),
            "dilations": dilations,
            "pads": pads,
            "auto_pad": auto_pad,
            "group": groups,
            "channels_last": channels_last,
            "mode": draw(st.sampled_from(["cross_correlation", "convolution"])),
        },
    )


@st.composite
def resizes(draw):
    """The shape of X, scales or None, sizes or None, and the attributes."""
    rank = draw(st.integers(1, 5))
    longest = (300, 40, 20, 10, 6)[rank - 1]
    x = draw(lists(st.integers(1, longest), rank))
    attributes = {
        "coordinate_transformation_mode": draw(st.sampled_from(list(COORDINATE_MODES))),
        "nearest_mode": draw(st.sampled_from(list(ROUNDING_MODES))),
    }
    if draw(st.booleans()):
        sizes = [draw(st.just(size) | st.integers(1, 2 * longest)) for size in x]
        return x, None, np.array(sizes), attributes
    scale = st.sampled_from([1, 1, 2, 1.5, 1.01]) | st.floats(0.25, 3, width=32)
    scales = [max(draw(scale), 1.01 / size) for size in x]
    return x, np.array(scales, np.float32), None, attributes


@st.composite
def batch_norms(draw):
    """The shape of X, its channels, and the attributes that both directions take."""
    spatial = draw(st.lists(st.integers(1, 13), max_size=3))
    batch = draw(st.integers(1, max(4, 300 // math.prod(spatial))))
    channels, channels_last = draw(CHANNELS), draw(st.integers(0, 1))
    x = [batch, *spatial, channels] if channels_last else [batch, channels, *spatial]
    return x, channels, {"channels_last": channels_last, "training_mode": draw(st.integers(0, 1))}
