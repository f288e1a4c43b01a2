"""Finds the trainer that is calling a loader.

Lightning and transformers' `Trainer` tell their ranks and settings only to a torch `DataLoader`, by rebuilding it. Any
other loader must ask them, and the call stack is the only way to them. A user's own frames are never looked into.
"""

from __future__ import annotations

import sys
import traceback
from types import FrameType
from typing import Any

from loaders.running.ranks import is_distributed
from loaders.trainers.driver import Driver, InHook
from loaders.trainers.lightning import LightningDriver

_LIGHTNING = "lightning.pytorch", "pytorch_lightning"
_TRANSFORMERS = "transformers.trainer"
# Calls pass through these packages on their way from a trainer.
_GO_BETWEENS = {
    "loaders",
    "torch",
    "accelerate",
    "transformers",
    "trl",
    "lightning",
    "pytorch_lightning",
    "lightning_fabric",
    "lightning_utilities",
}


def calling_driver(loader: object) -> Driver | None:
    """Returns the driver of the trainer that has called, or None if no trainer runs.

    If the user's own code lies in between, as a wrapper or a hook, only the trainer's ranks apply.
    """
    if not any(name in sys.modules for name in (*_LIGHTNING, _TRANSFORMERS)):
        return None
    is_direct = True
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        package, _, _ = str(frame.f_globals.get("__name__")).partition(".")
        if package not in _GO_BETWEENS:
            if not is_distributed():  # A trainer further up would have no ranks to tell.
                return None
            is_direct = False
        elif package != "loaders" and (driver := _driver_in(frame, loader)):
            return driver.attached() if is_direct else InHook(driver)
    return None


def _driver_in(frame: FrameType, loader: object) -> Driver | None:
    """Returns the driver of the trainer whose method, or whose loop's method, runs in this frame."""
    owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
    if isinstance(owner, _trainer_class(_TRANSFORMERS)):
        from loaders.trainers.hugging_face import TrainerDriver

        return TrainerDriver(owner, loader)
    trainer_of_loop = getattr(owner, "__dict__", {}).get("trainer")  # Going by `__dict__` runs no property.
    for trainer in (owner, trainer_of_loop):
        if any(isinstance(trainer, _trainer_class(module)) for module in _LIGHTNING):
            return LightningDriver(trainer)
    return None


def _trainer_class(module: str) -> Any:
    """Returns a module's `Trainer` for `isinstance`. If the module is not loaded, it is (), which nothing matches."""
    return getattr(sys.modules.get(module), "Trainer", ())
