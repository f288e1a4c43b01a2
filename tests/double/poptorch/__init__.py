"""A strict stand-in for poptorch's Options, DataLoader and trainingModel, where there is no SDK. Never shipped.

devices/test_poptorch_contract.py states the behaviour that it shares with the real module.
"""

from poptorch.dataloader import DataLoader, DataLoaderMode
from poptorch.model import optim, trainingModel
from poptorch.options import CommGroupType, Options
from poptorch.ring import Error, SharingStrategy

__all__ = [
    "CommGroupType",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "Options",
    "SharingStrategy",
    "ipuHardwareIsAvailable",
    "optim",
    "trainingModel",
]

IS_DOUBLE = True


def ipuHardwareIsAvailable(num_ipus=1):
    return False
