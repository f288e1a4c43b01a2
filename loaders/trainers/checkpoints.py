"""Keeps loaders in an accelerate `Accelerator`'s checkpoints.

accelerate matches what it has saved to the registered objects by their count and order, and never forgets one. So a
loader that takes over another's state also takes over its registration, and a fresh script then finds one state for
its one loader.
"""

from __future__ import annotations

import weakref
from typing import Any, Mapping, Protocol

from loaders.resume.cursor import Cursor

_registrations: weakref.WeakSet[LoaderPlace] = weakref.WeakSet()  # Each lives as long as its accelerator.


class _Loader(Protocol):
    """What this module needs of a loader."""

    _cursor: Cursor

    def state_dict(self) -> dict[str, Any]: ...

    def _restore(self, state: Mapping[str, Any]) -> None: ...


class LoaderPlace:
    """A registration: what the accelerator has instead of a loader. It logs this class's name."""

    def __init__(self, loader: _Loader, registered: list[Any]) -> None:
        self.loader = loader
        self.registered = registered  # the accelerator's own list
        self.earlier_loaders: weakref.WeakSet[_Loader] = weakref.WeakSet()  # that it was taken over from
        _registrations.add(self)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.loader.state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader._restore(state)


def register(accelerator: Any, loader: _Loader) -> None:
    """Has the accelerator save and restore a loader's state."""
    accelerator.register_for_checkpointing(LoaderPlace(loader, accelerator._custom_objects))


def take_over(loader: _Loader, state: Mapping[str, Any]) -> None:
    """Gives a loader the registration of the one that this state came from, if their accelerator is the same."""
    current = next((registration for registration in _registrations if registration.loader is loader), None)
    if current is None or loader._cursor.has_saved(state):
        return
    for other in current.registered:
        if isinstance(other, LoaderPlace) and other.loader._cursor.has_saved(state):
            other.earlier_loaders.add(other.loader)
            other.loader = loader
            current.registered.remove(current)
            return


def take_back(loader: _Loader) -> None:
    """Gives its registration back to a loader that is in use after all. The one that took it is registered anew."""
    taken = [registration for registration in _registrations if loader in registration.earlier_loaders]
    for registration in taken:
        registration.registered.append(LoaderPlace(registration.loader, registration.registered))
        registration.earlier_loaders.remove(loader)
        registration.loader = loader
