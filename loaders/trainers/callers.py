"""Finds the trainer that is calling a loader.

Lightning and transformers' `Trainer` tell their ranks and settings only to a torch `DataLoader`, by rebuilding it. Any
other loader must ask them, and the call stack is the only way to them. A user's own frames are never looked into.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from loaders.trainers.driver import Driver
from loaders.trainers.lightning import LightningDriver

_LIGHTNING = "lightning.pytorch", "pytorch_lightning"
_TRANSFORMERS = "transformers.trainer"
# Calls pass through these packages on their way from a trainer.
_GO_BETWEENS = {"loaders", "torch", "accelerate", "transformers", "trl", "lightning_utilities"}
_LIGHTNING_PACKAGES = {"lightning", "pytorch_lightning", "lightning_fabric"}


def calling_driver(loader: Any) -> Driver | None:
    """Returns the driver of the trainer that has called, or None if the user's own code has."""
    if not any(name in sys.modules for name in (*_LIGHTNING, _TRANSFORMERS)):
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _GO_BETWEENS and package not in _LIGHTNING_PACKAGES:
            return None
        if package != "loaders" and (driver := _driver_in(frame, loader)):
            return driver
        frame = frame.f_back
    return None


def _driver_in(frame: FrameType, loader: Any) -> Driver | None:
    """Returns the driver of the trainer whose method, or whose loop's method, runs in this frame."""
    owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
    if isinstance(owner, _trainer_class(_TRANSFORMERS)):
        from loaders.trainers.hugging_face import TrainerDriver

        return TrainerDriver(owner, loader)
    trainer = getattr(owner, "__dict__", {}).get("trainer")
    if any(isinstance(trainer, _trainer_class(module)) for module in _LIGHTNING):
        return LightningDriver(trainer)
    return None


def _trainer_class(module: str) -> Any:
    """Returns no class if the module is not loaded, since nothing can then be an instance of it."""
    return getattr(sys.modules.get(module), "Trainer", ())
