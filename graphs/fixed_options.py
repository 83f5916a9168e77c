"""Makes an assignment fail where it would otherwise be silently ignored."""

import inspect
from typing import TYPE_CHECKING, Any, ClassVar


class FixedOptions:
    """A base for classes whose options are settled when an object is made.

    An object takes its private names, those in `_ASSIGNABLE`, and those that its class defines,
    where a property decides for itself. A user's subclass may add any name but an option's.
    """

    _ASSIGNABLE: ClassVar[tuple[str, ...]] = ()

    if not TYPE_CHECKING:  # With it, a type checker would accept any attribute.

        def __setattr__(self, name: str, value: Any) -> None:
            if not (name.startswith("_") or name in self._ASSIGNABLE or hasattr(type(self), name)):
                ours = next(cls for cls in type(self).__mro__ if FixedOptions in cls.__bases__)
                if name in inspect.signature(ours).parameters:
                    advice = f"pass {name}= to a new {ours.__name__}"
                    raise AttributeError(f"the option {name!r} cannot change; {advice}")
                if type(self) is ours:
                    raise AttributeError(f"{ours.__name__} has no attribute {name!r} to set")
            super().__setattr__(name, value)
