"""Keeps loaders in an accelerate `Accelerator`'s checkpoints.

accelerate matches what it has saved to the registered objects by their number and order, and never forgets one. So a
loader that takes over another's state also takes over its place, and a fresh script then finds one state for its one
loader.
"""

from __future__ import annotations

import weakref
from typing import Any, Mapping

_places: weakref.WeakSet[LoaderPlace] = weakref.WeakSet()  # Each lives as long as its accelerator.


class LoaderPlace:
    """What the accelerator has in a loader's stead. It logs this class's name."""

    def __init__(self, loader: Any, registered: list[Any]) -> None:
        self.loader = loader
        self.registered = registered  # the accelerator's own list
        self.earlier: weakref.WeakSet[Any] = weakref.WeakSet()  # the loaders that have had this place

    def state_dict(self) -> dict[str, Any]:
        return dict(self.loader.state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader._restore(state)


def register(accelerator: Any, loader: Any) -> None:
    place = LoaderPlace(loader, accelerator._custom_objects)
    accelerator.register_for_checkpointing(place)
    _places.add(place)


def take_over(loader: Any, state: Mapping[str, Any]) -> None:
    """Gives a loader the place of the one that this state came from, if their accelerator is the same."""
    own = next((place for place in _places if place.loader is loader), None)
    if own is None or loader._cursor.has_saved(state):
        return
    for place in own.registered:
        if isinstance(place, LoaderPlace) and place.loader._cursor.has_saved(state):
            place.earlier.add(place.loader)
            place.loader = loader
            own.registered.remove(own)
            return


def take_back(loader: Any) -> None:
    """Returns its place to a loader that is in use after all. The one that took it is registered anew."""
    for place in [place for place in _places if loader in place.earlier]:
        successor = LoaderPlace(place.loader, place.registered)
        place.registered.append(successor)
        _places.add(successor)
        place.earlier.remove(loader)
        place.loader = loader
