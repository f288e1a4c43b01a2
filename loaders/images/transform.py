"""Runs a user's transform repeatably, on any thread."""

from __future__ import annotations

import itertools
import logging
import pickle
import random
from typing import Any, Callable, Iterator, TypeVar

import numpy as np
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode

from loaders.images.crop import Box, Size
from loaders.images.decode import Region
from loaders.images.orientation import UPRIGHT
from loaders.images.pillow import rgb_pixels
from loaders.images.resize import resize_region

log = logging.getLogger("loaders")

T = TypeVar("T")
Transform = Callable[[Image.Image], Any]

_TAKE_A_GENERATOR = frozenset(
    {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson", "binomial"}
    | {"uniform_", "normal_", "random_", "bernoulli_", "exponential_", "geometric_", "cauchy_", "log_normal_"}
    | {"_sample_dirichlet", "_standard_gamma"}
)
# Older torch has no generator argument for these.
_FILLED_BY = {"rand_like": "uniform_", "randn_like": "normal_"}

_owns_global_generators = False


def claim_global_generators() -> None:
    """In a worker process, where nothing else draws from them. Unseeded, every forked worker would draw the same."""
    global _owns_global_generators
    _owns_global_generators = True


class _OwnGenerator(TorchFunctionMode):
    """Sends this thread's torch draws to a private generator. Seeding the global one would race with training."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if kwargs.get("generator") is None:
            if name in _TAKE_A_GENERATOR:
                return func(*args, **{**kwargs, "generator": self._generator})
            if name in _FILLED_BY:
                kwargs.pop("generator", None)
                return getattr(torch.empty_like(*args, **kwargs), _FILLED_BY[name])(generator=self._generator)
        return func(*args, **kwargs)


def apply_transform(transform: Transform, pixels: np.ndarray, seed: int) -> np.ndarray:
    """The result as (H, W, 3) pixels, uint8 or float32."""
    image = Image.fromarray(np.ascontiguousarray(pixels))
    if _owns_global_generators:
        random.seed(seed)
        np.random.seed(divmod(seed, 1 << 32))
    with _OwnGenerator(seed):
        result = transform(image)
    if isinstance(result, Image.Image):
        return rgb_pixels(result)
    if isinstance(result, torch.Tensor) and result.ndim == 3 and len(result) == 3:
        planes = result.detach().as_subclass(torch.Tensor)
        if planes.dtype == torch.uint8 or planes.is_floating_point():
            return (planes.float() if planes.is_floating_point() else planes).numpy().transpose(1, 2, 0)
    found = f"{result.dtype} {tuple(result.shape)}" if isinstance(result, torch.Tensor) else type(result).__name__
    raise TypeError(f"transform must return a PIL image or a uint8 or float (3, H, W) tensor, not {found}")


def fit_transformed(pixels: np.ndarray, box: Box, size: Size, interpolation: str) -> np.ndarray:
    """Crops and resizes a transform's result."""
    if pixels.dtype == np.uint8:
        return resize_region(Region(pixels, box, UPRIGHT), size, interpolation)
    top, left, height, width = map(int, box)
    pixels = pixels[top : top + height, left : left + width]
    if (height, width) == size:
        return pixels
    planes = torch.from_numpy(pixels.transpose(2, 0, 1))[None]
    resized = torch.nn.functional.interpolate(planes, tuple(size), mode=interpolation, antialias=True)
    return resized[0].numpy().transpose(1, 2, 0)


def warn_of_global_draws(batches: Iterator[T]) -> Iterator[T]:
    """Watches the global generators while the caller waits for the first batch, when only workers can move them."""
    before = _global_states()
    first = list(itertools.islice(batches, 1))
    if _global_states() != before:
        log.warning(
            "the transform draws from a global generator (random or numpy.random), so its results will not repeat "
            "or resume exactly; draw with torch.rand or torch.randint instead, or use worker processes"
        )
    while first:
        yield first.pop()
    yield from batches


def _global_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))
