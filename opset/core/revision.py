"""The revision of the internal operators, which an optimized file states in their domain.

A library has kernels for its own revision only, and runs any other through the file's function
bodies. So the number must rise whenever an operator of a released revision changes, or one is
added. tests/promises/test_revision.py fails until it does.
"""

REVISION = 1  # As in kernels/ort/custom_ops.cc.
REVISION_PREFIX = "ai.ortgrad.fused.r"
REVISION_DOMAIN = f"{REVISION_PREFIX}{REVISION}"
