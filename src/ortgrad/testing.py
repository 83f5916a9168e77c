"""The validator's comparisons as assertions, for pytest or any other test runner."""

from ortgrad.tools.validate.assertions import assert_case, assert_operator, assert_valid

__all__ = ["assert_case", "assert_operator", "assert_valid"]
