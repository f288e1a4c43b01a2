"""Runs a user's transform."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections import deque
from typing import Any, Callable, Iterable

import numpy as np
import torch
from PIL import Image

from loaders.images.draws import own_draws
from loaders.images.pillow import rgb_pixels

Transform = Callable[[Image.Image], Any]

_MOST_INSPECTED = 2000


def apply_transform(transform: Transform, pixels: np.ndarray, seed: int) -> np.ndarray:
    """The result as (H, W, 3) pixels, uint8 or float32."""
    image = Image.fromarray(np.ascontiguousarray(pixels))
    with own_draws(seed):
        result = transform(image)
    if isinstance(result, Image.Image):
        return rgb_pixels(result)
    if isinstance(result, torch.Tensor) and result.ndim == 3 and len(result) == 3:
        planes = result.detach().as_subclass(torch.Tensor)
        if planes.dtype == torch.uint8 or planes.is_floating_point():
            return (planes.float() if planes.is_floating_point() else planes).numpy().transpose(1, 2, 0)
    found = f"{result.dtype} {tuple(result.shape)}" if isinstance(result, torch.Tensor) else type(result).__name__
    raise TypeError(f"transform must return a PIL image or a uint8 or float (3, H, W) tensor, not {found}")


def settings_of(transform: Transform) -> list[Any]:
    """The numbers and words that a transform can see, which is where a schedule of augmentation makes its changes."""
    settings: list[Any] = []
    waiting = deque([transform])
    for _ in range(_MOST_INSPECTED):
        if not waiting:
            break
        if isinstance(part := waiting.popleft(), (int, float, str, np.number)):
            settings.append(part)
        else:
            waiting.extend(itertools.islice(_parts_of(part), _MOST_INSPECTED))
    return settings


def _parts_of(whole: Any) -> Iterable[Any]:
    if inspect.isfunction(whole):
        with contextlib.suppress(ValueError):  # One of its variables has been deleted.
            outside = inspect.getclosurevars(whole)
            return (*outside.nonlocals.values(), *outside.globals.values())
    if inspect.ismethod(whole):
        return whole.__self__, whole.__func__
    if isinstance(whole, functools.partial):
        return whole.func, whole.args, whole.keywords
    if isinstance(whole, list):  # It holds further transforms, or else what the transform itself has collected.
        return filter(callable, whole[:_MOST_INSPECTED])
    if isinstance(whole, (tuple, dict)):
        return list(whole.values()) if isinstance(whole, dict) else whole
    return () if inspect.ismodule(whole) or inspect.isclass(whole) else list(getattr(whole, "__dict__", {}).values())
