"""Intercepts calls of one object's method, and leaves the object as it was."""

from collections.abc import Callable
from functools import partial
from typing import Any, override


class MethodPatch:
    """Between `apply` and `remove`, `owner.name(...)` runs `handler(method, ...)`.

    Unlike a forward hook, it also sees `module.forward(x)`, and does not turn off a transformer layer's fast path.
    """

    def __init__(self, owner: object, name: str, handler: Callable[..., object]) -> None:
        self._owner, self._name, self._handler = owner, name, handler
        self.__wrapped__: Any = None  # `inspect.signature` reads it
        self._replaces_attribute = False

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._handler(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)

    @override
    def __reduce__(self) -> tuple[object, ...]:
        return partial, (self.__wrapped__,)  # a copy of the owner calls its own method

    def apply(self) -> None:
        attributes = vars(self._owner)
        self.__wrapped__, self._replaces_attribute = getattr(self._owner, self._name), self._name in attributes
        attributes[self._name] = self

    def remove(self) -> None:
        """Several monitors may remove their patches in any order."""
        attributes = vars(self._owner)
        outer = attributes.get(self._name)
        if outer is self:
            if self._replaces_attribute:
                attributes[self._name] = self.__wrapped__
            else:
                del attributes[self._name]
        while isinstance(outer, MethodPatch):
            if outer.__wrapped__ is self:
                outer.__wrapped__, outer._replaces_attribute = self.__wrapped__, self._replaces_attribute
            outer = outer.__wrapped__
