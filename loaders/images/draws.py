"""Makes the random numbers of a user's transform repeatable, on any thread."""

from __future__ import annotations

import itertools
import logging
import pickle
import random
from typing import Any, Iterator, TypeVar

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

log = logging.getLogger("loaders")

T = TypeVar("T")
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


def own_draws(seed: int) -> TorchFunctionMode:
    """Within it, this thread's random numbers follow from `seed`."""
    if _owns_global_generators:
        random.seed(seed)
        np.random.seed(divmod(seed, 1 << 32))
    return _OwnGenerator(seed)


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
