"""The translation unit that CuPy compiles for a launch: the kernel, and checks of its arguments."""

import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ortgrad.kernels.cuda.plan import Buffer, ByValue, Launch, Struct, cpp_type

FOLDER = Path(__file__).resolve().parents[1]
INCLUDE_PATH = (FOLDER, FOLDER / "include")
OPTIONS = ("-std=c++20", *(f"-I{folder}" for folder in INCLUDE_PATH))


def source_for(launch: Launch) -> str:
    """Returns source that compiles only if the kernel takes exactly the launch's arguments."""
    expression = launch.kernel.expression
    types = "".join(f", {_type_of(argument)}" for argument in launch.arguments)
    structs = {struct.name: struct for struct in _structs(list(launch.arguments))}
    lines = [
        f"// Sources {_fingerprint()}",  # CuPy's cache key ignores included files.
        f'#include "{launch.kernel.file}"',
        '#include "signature.cuh"',
        launch.kernel.generated,
        f"static_assert(signature::kAccepts<decltype(+&{expression}){types}>,",
        '              "the launch does not match the parameters of its kernel");',
        *(_field_check(index, struct) for index, struct in enumerate(structs.values())),
    ]
    return "\n".join(lines) + "\n"


@functools.cache
def _fingerprint() -> str:
    digest = hashlib.sha256()
    for path in sorted(FOLDER.rglob("*.cu*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _type_of(value: object) -> str:
    if isinstance(value, Buffer):
        return f"{cpp_type(value.dtype)}*"
    if isinstance(value, ByValue):
        return f"Array<{cpp_type(value.buffer.dtype)}, {value.buffer.size}>"
    if isinstance(value, Struct):
        return value.name
    if isinstance(value, list | np.ndarray):
        return f"Array<{_type_of(value[0])}, {len(value)}>"
    assert isinstance(value, np.generic), f"{value!r} has no C++ type"
    return cpp_type(value.dtype)


def _structs(value: object) -> Iterator[Struct]:
    if isinstance(value, Struct):
        yield value
        value = list(value.fields.values())
    if isinstance(value, list):
        for item in value:
            yield from _structs(item)


def _field_check(index: int, struct: Struct) -> str:
    """Returns C++ that compiles only if the Python struct matches the kernel's.

    Designated initializers check the names, order and types of the fields, and a structured binding
    checks their number.
    """
    fields = ", ".join(
        f".{name} = signature::Exactly<{_type_of(value)}>{{}}"
        for name, value in struct.fields.items()
    )
    return (
        f"static_assert(sizeof({struct.name}) == {struct.packed.nbytes});\n"
        f"DEVICE void check_fields_{index}() {{\n"
        f"  [[maybe_unused]] auto [{', '.join(f'f_{name}' for name in struct.fields)}] =\n"
        f"      {struct.name}{{{fields}}};\n"
        "}"
    )
