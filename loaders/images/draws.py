"""Makes the random numbers of a user's function repeatable, on any thread."""

from __future__ import annotations

import contextlib
import pickle
import random
import threading
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_TAKE_A_GENERATOR = frozenset(
    {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson", "binomial"}
    | {"uniform_", "normal_", "random_", "bernoulli_", "exponential_", "geometric_", "cauchy_", "log_normal_"}
    | {"_sample_dirichlet", "_standard_gamma"}
)
# Older torch has no generator argument for these, so an empty tensor is filled by a method that has one.
_FILLED_BY = {"rand_like": "uniform_", "randn_like": "normal_"}
_this_thread = threading.local()


@contextlib.contextmanager
def borrowed_global_generators() -> Iterator[None]:
    """Lets `seeded_draws` seed the global generators on this thread, while no other uses them. It puts them back."""
    with contextlib.ExitStack() as restoring:
        restoring.callback(random.setstate, random.getstate())
        restoring.callback(np.random.set_state, np.random.get_state())
        restoring.callback(torch.set_rng_state, torch.get_rng_state())
        restoring.callback(setattr, _this_thread, "may_seed", False)
        _this_thread.may_seed = True
        yield


class _PrivateGenerator(TorchFunctionMode):
    """Sends this thread's torch draws to a private generator. Seeding the global one would race with training."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        if name in _TAKE_A_GENERATOR:
            return func(*args, **{**kwargs, "generator": self._generator})
        if name in _FILLED_BY:
            kwargs.pop("generator", None)
            fill = getattr(torch.empty_like(*args, **kwargs), _FILLED_BY[name])
            return fill(generator=self._generator)
        if name == "randint_like":
            return self._randint_like(*args, **kwargs)
        return func(*args, **kwargs)

    def _randint_like(self, input: torch.Tensor, *bounds: int, generator: None = None, **options: Any) -> torch.Tensor:
        """Does what `torch.randint_like` does. Its bounds are (high) or (low, high), and may come by name."""
        named_bounds = [options.pop(name) for name in ("low", "high") if name in options]
        return torch.empty_like(input, **options).random_(*bounds, *named_bounds, generator=self._generator)


def seeded_draws(seed: int) -> TorchFunctionMode:
    """Returns a context in which this thread's draws from torch follow from `seed`.

    Within `borrowed_global_generators`, it seeds those too.
    """
    if getattr(_this_thread, "may_seed", False):
        random.seed(seed)
        np.random.seed(divmod(seed, 1 << 32))
        torch.default_generator.manual_seed(seed >> 1)  # for the few functions that take no generator, as dropout
    return _PrivateGenerator(seed)


def global_states() -> list[bytes]:
    """Returns the states of the global generators of `random`, NumPy and torch. Any thread's draw changes one."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
    return list(map(pickle.dumps, states))
