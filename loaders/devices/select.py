"""Chooses the adapter for a `device` argument."""

from __future__ import annotations

import re
import sys
from typing import Any

import torch

from loaders.devices.cpu import HostDevice
from loaders.devices.cuda import CudaDevice
from loaders.devices.ipu.device import IpuDevice, import_poptorch, is_options
from loaders.devices.plain import TorchDevice
from loaders.errors import SettingError


def is_accelerator(value: object) -> bool:
    """Whether a value is accelerate's `Accelerator`. It needs no import: whoever holds one has loaded accelerate."""
    return isinstance(value, getattr(sys.modules.get("accelerate"), "Accelerator", ()))


def select_device(device: Any) -> HostDevice:
    """Returns the adapter for a device. It never falls back: a device that is absent is an error."""
    if isinstance(device, HostDevice):
        return device
    if is_options(device):
        return IpuDevice(device)
    name = str(device)
    if re.fullmatch(r"cpu(:\d+)?", name):  # accelerate gives it an index on several ranks.
        return HostDevice()
    if name == "ipu":
        return IpuDevice(import_poptorch().Options())
    if gpu := re.fullmatch(r"cuda(?::(\d+))?", name):
        return CudaDevice(int(gpu[1]) if gpu[1] else None)
    if other := torch_device(name):
        return TorchDevice(other)
    raise SettingError(
        f'device must be "cpu", "cuda", "cuda:N", "ipu", another of torch\'s devices such as "mps", or a '
        f"poptorch.Options, not {device!r}. Loader also takes an Accelerator"
    )


def torch_device(name: str) -> torch.device | None:
    """Returns the device of this name, or None if torch knows no such kind."""
    try:
        return torch.device(name)
    except RuntimeError:
        return None
