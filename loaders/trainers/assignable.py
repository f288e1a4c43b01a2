"""Lets a script set attributes of its own over a loader's properties, as scripts do on a torch `DataLoader`."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

Class = TypeVar("Class", bound=type)


def assignable(*names: str) -> Callable[[Class], Class]:
    """Returns a class decorator, after which these properties give way to any value that is assigned to them."""

    def decorate(cls: Class) -> Class:
        for name in names:
            setattr(cls, name, _Default(getattr(cls, name).fget))
        return cls

    return decorate


class _Default:
    """A property that an instance's own attribute overrides, since it has no `__set__`."""

    def __init__(self, fget: Callable[[Any], Any]) -> None:
        self.fget = fget
        self.__doc__ = fget.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self.fget(instance)
