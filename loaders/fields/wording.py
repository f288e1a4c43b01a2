"""The draws that vary a caption, and the user's function that rewrites it."""

from __future__ import annotations

import random
from typing import Any, Callable, Mapping, NamedTuple, Sequence, Union

import numpy as np

from loaders.images.draws import seeded_draws
from loaders.plan.randomness import Purpose, mix, permutation, uniform

Wording = Union[str, Mapping[str, str]]  # one caption, or a text for each tokenizer
_PURPOSES = {
    "tags": Purpose.TAG_DROPOUT,
    "wildcards": Purpose.WILDCARDS,
    "function": Purpose.CAPTION_FUNCTION,
    "globals": Purpose.CAPTION_GLOBALS,
}


class SlotDraws(NamedTuple):
    """The random choices that vary one row's caption, which follow from its seed."""

    seeds: np.ndarray
    row: int

    def order(self, count: int) -> Sequence[int]:
        """Returns the order of so many shuffled tags."""
        order: list[int] = permutation(mix(self.seeds[[self.row]], Purpose.TAGS), count).tolist()
        return order

    def seed(self, purpose: str) -> int:
        return int(mix(self.seeds[[self.row]], _PURPOSES[purpose]).item())

    def generator(self, purpose: str) -> random.Random:
        return random.Random(self.seed(purpose))


def chosen_group(groups: Sequence[list[str]], chances: Sequence[float], seed: np.ndarray) -> list[str]:
    """Returns one caption column's variants, drawn by the chances of the columns that the sample has."""
    present = [(group, chance) for group, chance in zip(groups, chances) if group]
    draw = uniform(seed, Purpose.CAPTION_COLUMN).item() * sum(chance for _, chance in present)
    for group, chance in present:
        draw -= chance
        if draw < 0:
            return group
    return present[-1][0]  # Rounding has left a little over.


def text_for(wording: Wording, tokenizer: str | None = None) -> str:
    """Returns the text for this tokenizer, or else for the first."""
    if isinstance(wording, str):
        return wording
    return wording[tokenizer] if tokenizer else next(iter(wording.values()))


def rewritten(
    function: Callable[..., Any], caption: str, record: dict[str, Any], draws: SlotDraws, tokenizers: list[str]
) -> Wording:
    """Returns what the user's function makes of a caption."""
    with seeded_draws(draws.seed("globals")):
        result = function(caption, record, draws.generator("function"))
    if isinstance(result, str):
        return str(result)
    expected = "a text"
    if any(tokenizers):  # They have names.
        has_each = isinstance(result, Mapping) and result.keys() == set(tokenizers)
        if has_each and all(isinstance(text, str) for text in result.values()):
            return {name: result[name] for name in tokenizers}
        expected += f", or a dict with a text for each of {tokenizers}"
    raise TypeError(f"Captions.function must return {expected}, not {result!r:.80}")
