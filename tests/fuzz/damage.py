"""Ways to damage a node, a string or a file. Each takes a seeded `random.Random`."""

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from fuzz.seeds import filled
from support.data import BF16, F16, F32

INTEGERS = (0, 0, 1, 2, 3, 7, 64, -1, -2, 1000, 2**15, 2**24 + 1, 2**31 - 1, 2**31, -(2**31))
INTEGERS += (2**32, 2**32 + 1, 2**40, 2**62, 2**63 - 1, -(2**63))
FLOATS = (0.0, -0.0, -1.0, 0.3, 1.0, 1e-30, 1e-44, 1e9, 3e38, math.inf, -math.inf, math.nan)
_TYPES = (F32, F16, BF16, np.float64, np.int64, np.int32, np.uint8, np.bool_)
_Kind = ir.AttributeType


def _damaged_list(random, values, pool):
    values, choice = list(values), random.random()
    if not values or choice < 0.1:
        return [*values, random.choice(pool)]
    if choice < 0.2:
        return values[:-1]
    if choice < 0.35:
        return [random.choice(pool)] * len(values)
    place = random.randrange(len(values))
    values[place] = random.choice([*pool, *[abs(abs(values[place]) - 1)] * 4])
    return values


def _change_attribute(random, case):
    if not case.operator.attributes:
        return
    attribute = random.choice(case.operator.attributes)
    kind = attribute.kind if random.random() < 0.9 else None
    if kind == _Kind.INTS:
        rank = max(np.ndim(case.inputs[0]) - 2, 1) if case.inputs else 1
        plain = [0] * 2 * rank if attribute.name == "pads" else [1] * rank
        old = case.attributes.get(attribute.name)
        usable = isinstance(old, list) and all(isinstance(item, int) for item in old)
        value = _damaged_list(random, old if usable else plain, INTEGERS) or [1]
    else:
        pools = {_Kind.INT: INTEGERS, _Kind.FLOAT: FLOATS, _Kind.STRING: (*attribute.choices, "?")}
        value = random.choice(pools.get(kind, (1, 1.0, "1", [1], [1.0], ["1"])))
    case.attributes[attribute.name] = value


def _drop_attribute(random, case):
    if case.operator.attributes:
        case.attributes.pop(random.choice(case.operator.attributes).name, None)


def _reshaped(random, array):
    shape = list(array.shape)
    if math.prod(filter(None, shape)) >= 2**31:
        return array
    if not shape or random.random() < 0.15:
        shape.insert(random.randint(0, len(shape)), random.randint(1, 2))
    elif random.random() < 0.2:
        del shape[random.randrange(len(shape))]
    else:
        axis = random.randrange(len(shape))
        shape[axis] = random.choice([0, 0, 1, shape[axis] + 1, max(shape[axis] - 1, 0)])
    if 0 in shape and len(shape) > 1 and math.prod(filter(None, shape)) < 2**16:
        # An empty tensor costs nothing, however long its other axes are.
        axis = random.choice([None, *(axis for axis, size in enumerate(shape) if size)])
        if axis is not None and random.random() < 0.5:
            shape[axis] = random.choice([2**31, 2**40])
    return filled(random, shape, array.dtype)


def _with_other_values(random, array, is_scales):
    """Data stays in range, because the promises end where float32 overflows."""
    if array.ndim != 1 or array.size > 8:
        return _reshaped(random, array)
    floats = FLOATS if is_scales else (0.0, -1.0, math.nan)
    pool = {np.dtype(np.int64): INTEGERS, F32: floats}.get(array.dtype, (0, 1))
    return np.array(_damaged_list(random, array.tolist(), pool), array.dtype)


def _change_input(random, case, keep_type=False):
    present = [index for index, array in enumerate(case.inputs) if array is not None]
    if present:
        index = random.choice(present)
        array, choice = case.inputs[index], random.uniform(0.25 * keep_type, 1)
        if choice < 0.1:
            case.inputs[index] = None
        elif choice < 0.25:
            case.inputs[index] = filled(random, array.shape, random.choice(_TYPES))
        elif choice < 0.6:
            case.inputs[index] = _reshaped(random, array)
        else:
            case.inputs[index] = _with_other_values(random, array, "Interp" in case.op_type)


def _empty_an_axis_everywhere(random, case):
    """Sizes still agree, so this gets past the checks and into the kernels."""
    if case.inputs and np.ndim(case.inputs[0]):
        size = random.choice(case.inputs[0].shape)
        for index, array in enumerate(case.inputs):
            if array is not None and array.dtype == np.int64:
                case.inputs[index] = np.where(array == size, 0, array)
            elif array is not None:
                shape = [0 if each == size else each for each in array.shape]
                case.inputs[index] = filled(random, shape, array.dtype)


def _change_arity(random, case):
    choice = random.randrange(4)
    if choice == 0:
        case.inputs = case.inputs[:-1]
    elif choice == 1:
        case.inputs.append(filled(random, [2]))
    elif choice == 2:
        case.outputs.append(True)
    elif sum(case.outputs) > 1:
        case.outputs[random.randrange(len(case.outputs))] = False


_WAYS = [_change_attribute, _change_input] * 5
_WAYS += [_drop_attribute, _empty_an_axis_everywhere, _change_arity]


def damage_node(random, case):
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        random.choice(_WAYS)(random, case)
    return case


def with_damaged_feeds(random, case):
    """A copy that differs only in shapes and values, so the same session can run it."""
    case = dataclasses.replace(case, inputs=list(case.inputs))
    for _ in range(random.choice([1, 1, 2])):
        if random.random() < 0.15:
            _empty_an_axis_everywhere(random, case)
        else:
            _change_input(random, case, keep_type=True)
    return case


def damaged_bytes(random, data, words=()):
    """Flips, cuts, repeats or overwrites some bytes, most often near an end, where headers are."""
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 4])):
        near = random.randint(0, min(len(data), 160))
        start = random.choice([near, len(data) - near, random.randint(0, len(data))])
        end = start + random.choice([1, 1, 2, 4, 8, len(data)])
        number = random.choice(INTEGERS)
        data[start:end] = random.choice(
            [
                b"",
                data[start:end] * 2,
                bytes(
                    byte ^ 1 << random.randrange(8) for byte in data[start : min(end, start + 8)]
                ),
                number.to_bytes(8, "little", signed=True)[: end - start],
                str(number).encode(),
                *words,
            ]
        )
    return bytes(data)


def damaged_json(random, value):
    """A copy with one value, at any depth, replaced or removed."""
    if isinstance(value, dict | list) and value and random.random() < 0.9:
        copy = value.copy()
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if random.random() < 0.1:
            del copy[key]
        else:
            copy[key] = damaged_json(random, value[key])
        return copy
    pool = random.choice([INTEGERS, FLOATS, (None, True, "", "?", [], {}, [1], [[]], 10**30)])
    return random.choice(pool)
