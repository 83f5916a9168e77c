"""Refuses work that cannot fit in memory. Linux would grant it, and kill the process later."""

import os
import resource

from ortgrad.opset.core import machine
from ortgrad.opset.core.errors import require

# A reference needs this much for each element of a node's tensors: about four float64 copies.
REFERENCE_BYTES = 32

_PHYSICAL = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def machine_memory() -> int:
    """Returns the most bytes that this process may hold, without swap."""
    # Tensors are private mappings, which count against both `ulimit -v` and `ulimit -d`.
    ulimits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    finite = (limit for limit in ulimits if limit > 0)
    return min([_PHYSICAL, *machine.cgroup_memory_limits(machine.PROCESS), *finite])


def require_memory(what: str, needed: int) -> None:
    has = machine_memory()
    cause = f"needs {needed / 2**30:,.1f} GiB of memory, and this machine has {has / 2**30:.1f}"
    require(needed <= has, f"{what} {cause}")
