"""The properties that the graph layer asks of an operator, so that it needs no list of names."""

import enum


class Trait(enum.Flag):
    """A record lists all its traits: none implies another."""

    NONE = 0

    # Each result depends only on the inputs at its own place, after broadcasting.
    ELEMENTWISE = enum.auto()
    # It compares numbers and gives booleans.
    COMPARES = enum.auto()
    # It tells which elements have some property, or where they are, without any arithmetic.
    INSPECTS = enum.auto()
    # It is constant between the points at which it jumps.
    STEPWISE = enum.auto()
    # It combines booleans.
    LOGICAL = enum.auto()
    # It multiplies or divides its first input by its second.
    SCALES = enum.auto()
    # Every runtime gives the float that is nearest to its exact result.
    CORRECTLY_ROUNDED = enum.auto()
    # It changes only the type of its first input.
    CASTS = enum.auto()
    # Each result is one of its operands, perhaps with another sign, so it never needs rounding.
    SELECTS = enum.auto()

    # It copies elements to other places, and computes nothing.
    MOVES_DATA = enum.auto()
    # Its output holds each element of its first input exactly once.
    REARRANGES = enum.auto()
    # It also keeps those elements in their order, so its output can be a view.
    RESHAPES = enum.auto()
    # It joins, cuts or repeats along axes, and each axis keeps its place.
    KEEPS_AXES = enum.auto()

    # It combines all the elements along some axes into one.
    REDUCES = enum.auto()
    # It takes the maximum, mean or norm of each channel, over windows or the whole image.
    POOLS = enum.auto()
    # It slides a window over the spatial axes, as `strides`, `pads` and `dilations` say.
    WINDOWED = enum.auto()
    # It resamples its first input to other sizes.
    RESIZES = enum.auto()
    # It sums products of its first two inputs, as a convolution or a matrix product does.
    CONTRACTS = enum.auto()
    # It only adds up terms, so it is exact on small integers.
    SUMS = enum.auto()
    # It divides by a statistic of its input, such as a deviation, or is the gradient of that.
    NORMALIZES = enum.auto()
    # Runtimes differ on which of its results a NaN or an infinity in an input spoils.
    SPREADS_NAN = enum.auto()

    # It is a layer that carries a state along a sequence, and gives that of every step first.
    RECURRENT = enum.auto()
    # It runs one of its subgraphs, once.
    BRANCHES = enum.auto()
    # It runs its subgraph any number of times.
    REPEATS = enum.auto()
    # It puts tensors into a sequence or an optional value, takes them out, or counts them.
    CONTAINER = enum.auto()

    # ORT has it in place of standard nodes, into which its decomposition splits it again.
    FUSED = enum.auto()
    # Its tensors are in the blocked layout of the CPU that saved the file.
    BLOCKED = enum.auto()

    # It makes a tensor of any size from small inputs.
    GENERATES = enum.auto()
    # The size of its output follows from float values, so a rounding can change it.
    SIZED_BY_VALUES = enum.auto()
    # The float64 reference cannot evaluate it.
    NO_REFERENCE = enum.auto()
    # It can give other results for the same inputs.
    RANDOM = enum.auto()

    # ORT's CPU runs it in bf16 and fp16, in every version that we support.
    RUNS_NARROW = enum.auto()
    # Its result depends on the bits of its types, so they must stay as the file has them.
    FIXED_TYPES = enum.auto()
    # In bf16 or fp16 it may round its parts' results too, as ONNX's own definition of it does.
    ROUNDS_INSIDE = enum.auto()
    # It needs float32's range, or is a part that losses are made of.
    STAYS_WIDE = enum.auto()
    # ORT's CPU kernel is well tuned, and works along the last axes, so our layout gains nothing.
    FAST_IN_ORT = enum.auto()

    # It takes or gives codes: integers that stand for multiples of a scale.
    QUANTIZED = enum.auto()
    # It only rounds floats to codes.
    QUANTIZES = enum.auto()
    # It only turns codes into floats.
    DEQUANTIZES = enum.auto()
