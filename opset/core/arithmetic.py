"""Lets `+`, `-`, `*` and `/` on values add nodes, with the builder of the enclosing `with`.

onnx-ir has one handler for the whole process. Ours looks its builder up in a context variable, so
threads do not meet, and outside a `with` it defers to the handler that it replaced.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir

_BUILDER = contextvars.ContextVar[Callable[..., ir.Value] | None]("builder", default=None)


class _Handler:
    replaced: object = None

    def __getattr__(self, op_type: str) -> Any:
        if (builder := _BUILDER.get()) is not None:
            return functools.partial(builder, op_type)
        if self.replaced is None:
            raise ValueError("arithmetic on values needs a builder: `with op.arithmetic():`")
        return getattr(self.replaced, op_type)


_HANDLER = _Handler()


@contextlib.contextmanager
def arithmetic_with(builder: Callable[..., ir.Value]) -> Iterator[None]:
    if (previous := ir.set_value_magic_handler(_HANDLER)) is not _HANDLER:
        _HANDLER.replaced = previous
    token = _BUILDER.set(builder)
    try:
        yield
    finally:
        _BUILDER.reset(token)
