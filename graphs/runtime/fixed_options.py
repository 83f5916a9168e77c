"""Makes an assignment to an option fail, where it would otherwise be silently ignored."""

import inspect
from typing import TYPE_CHECKING, Any, ClassVar


class FixedOptions:
    """A base for classes whose options are settled when an object is made.

    The options are the constructor's parameters and `_OTHER_OPTIONS`. Users may still attach
    attributes of their own, and a property decides for itself.
    """

    _OTHER_OPTIONS: ClassVar[frozenset[str]] = frozenset()
    _options: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls) -> None:
        # Only our own classes count: the parameters of a user's subclass are not options.
        if FixedOptions in cls.__bases__:
            cls._options = cls._OTHER_OPTIONS.union(inspect.signature(cls.__init__).parameters)

    # This is hidden from type checkers, which would otherwise accept any attribute.
    if not TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None:
            if name in self._options and not hasattr(type(self), name):
                made = f"once the {type(self).__name__} is made"
                raise AttributeError(f"the option {name!r} cannot be set {made}")
            super().__setattr__(name, value)
