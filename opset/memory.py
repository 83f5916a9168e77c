"""Refuses work that cannot fit in memory. Linux would grant it, and kill the process later."""

import functools
import os
from pathlib import Path

from ortgrad.opset.errors import require

# For each element of a node's tensors: the references hold up to about four float64 copies.
REFERENCE_BYTES = 32
# A container's limit, under cgroup versions 2 and 1. kernels/problem/memory.cc reads the same.
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def machine_memory() -> int:
    """In bytes, without swap."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for name in _LIMIT_FILES:
        try:
            limits.append(int(Path(name).read_text()))
        except (OSError, ValueError):  # No such file, or "max".
            continue
    return min(limits)


def require_memory(what: str, needed: int) -> None:
    has = machine_memory()
    cause = f"needs {needed / 2**30:,.1f} GiB of memory, and this machine has {has / 2**30:.1f}"
    require(needed <= has, f"{what} {cause}")
