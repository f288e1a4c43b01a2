"""Tries an encoder on a made-up sample, to learn whether its results can be cached, and whether they have changed."""

from __future__ import annotations

from typing import Callable, NamedTuple

import numpy as np
import torch

from loaders.cache.model import Inputs, Model, Outputs
from loaders.errors import CacheError

MADE_UP = "a made-up sample"
AS_A_LIST = "return a list with one tensor for each row, cut to its own length"

# Shares of a result's size.
SAME_RESULT = 0.05  # Other hardware or half precision moves it less.
_MOST_NOISE = 0.01

_SEEDS_FOR_RARE_DRAWS = 64
_FEWEST_TO_FIT = 32


class Probe(NamedTuple):
    """An encoder with made-up inputs of one shape. `make_inputs` takes a count of rows, of which a second is longer."""

    model: Model
    make_inputs: Callable[[int], Inputs]

    def run(self, seed: int = 0) -> Outputs:
        """Returns the results for the made-up sample."""
        return self.model.run(self.make_inputs(1), [MADE_UP], seed)

    def refuse_if_random(self, is_thorough: bool) -> Outputs:
        """Returns the results for the made-up sample, and raises unless other seeds give the same.

        An encoder that draws, and yet repeats exactly, may draw for something rare, such as dropping a caption. So a
        thorough check tries many seeds on it.
        """
        first = self.run()
        for seed in range(1, _SEEDS_FOR_RARE_DRAWS):
            other = self.run(seed)
            pairs = [(first[name][0], other[name][0]) for name in first]
            if not all(is_close(*pair, _MOST_NOISE) for pair in pairs):
                raise CacheError(
                    f"the {self.model.kind} encoder's results are random, and a cache would keep one draw for good. "
                    "Put the model in eval mode; for a VAE, return its mean and deviation, and draw during training"
                )
            may_draw_rarely = self.model.has_drawn and all(torch.equal(*pair) for pair in pairs)
            if not (is_thorough and may_draw_rarely):
                break
        return first

    def refuse_if_company_matters(self, alone: Outputs) -> None:
        """Raises if the sample's results, which are these `alone`, hold the padding that a longer caption causes."""
        together = self.model.run(self.make_inputs(2), [MADE_UP, "a longer one"], 0)
        for name in alone:
            if name not in together or not is_close(alone[name][0], together[name][0], SAME_RESULT):
                raise CacheError(
                    f"the {self.model.kind} encoder's {name!r} for a caption depends on the other captions in its "
                    f"batch, so it cannot be cached. Pass the attention mask to the model, and {AS_A_LIST}"
                )


def as_note(outputs: Outputs) -> bytes:
    """Returns the made-up sample's results as they are stored: in one run of little-endian float32."""
    return bytes(torch.cat(_flattened(outputs)).numpy().astype("<f4").tobytes())


def matches_note(outputs: Outputs, note: bytes) -> bool:
    """Whether the made-up sample's results are those in the note, apart from rounding."""
    results = _flattened(outputs)
    lengths = list(map(len, results))
    if len(note) != 4 * sum(lengths):
        return False
    noted = torch.from_numpy(np.frombuffer(note, "<f4").astype(np.float32)).split(lengths)
    return all(
        is_close(before, now, SAME_RESULT) and not _is_rescaled(before, now) for before, now in zip(noted, results)
    )


def is_close(one: torch.Tensor, other: torch.Tensor, tolerance: float) -> bool:
    """Whether two results differ by no more than this share of the second's size.

    NaN counts as close, since a real sample that gives it is reported by name.
    """
    if one.shape != other.shape:
        return False
    distance = (one.double() - other.double()).norm()
    return not distance > tolerance * other.double().norm()


def _is_rescaled(before: torch.Tensor, now: torch.Tensor) -> bool:
    """Whether they differ by a factor and a shift, as under another scaling constant. Rounding has no such pattern."""
    if len(now) < _FEWEST_TO_FIT or is_close(before, now, _MOST_NOISE):
        return False
    change = (now - before).double()
    centred = before.double() - before.double().mean()
    fitted = change.mean() + centred * (centred @ change) / (centred @ centred)  # by least squares
    return bool((change - fitted).norm() < change.norm() / 4)


def _flattened(outputs: Outputs) -> list[torch.Tensor]:
    return [result[0].float().ravel() for result in outputs.values()]
