"""Learns a YouTokenToMe model from text."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from typing import Callable, Iterable, Iterator

from loaders.errors import DatasetError, SettingError
from loaders.tokenizers.bpe import apply_merges
from loaders.tokenizers.yttm import WORD
from loaders.tokenizers.yttm_model import WORD_START, SpecialIds, YttmModel


def train_yttm(texts: Iterable[str], vocab_size: int, on_rule: Callable[[], object] = lambda: None) -> YttmModel:
    """Every character seen gets an id. The model is smaller than asked if the text runs out of pairs."""
    counts = Counter(WORD_START + word for text in texts for word in WORD.findall(text))
    if not counts:
        raise DatasetError("there is no text to learn from")
    special = SpecialIds()
    alphabet = [WORD_START, *sorted(set("".join(counts)) - {WORD_START})]
    characters = {character: token for token, character in enumerate(alphabet, len(special))}
    first_free = len(special) + len(alphabet)
    if vocab_size < first_free:
        raise SettingError(
            f"a vocabulary of {vocab_size} is too small: {len(alphabet)} characters and {len(special)} special ids "
            f"need at least {first_free}"
        )
    words = [[characters[character] for character in word] for word in counts]
    rules = []
    for _, rule in zip(range(first_free, vocab_size), _learn_rules(words, list(counts.values()), first_free)):
        rules.append(rule)
        on_rule()
    return YttmModel(characters, rules, special)


def _learn_rules(words: list[list[int]], weights: list[int], next_id: int) -> Iterator[tuple[int, int, int]]:
    """The most frequent pair first. Ties go to the lowest ids, so the order of the texts does not matter."""
    frequency: Counter[tuple[int, int]] = Counter()
    holders = defaultdict(set)

    def tally(number: int, sign: int) -> list[tuple[int, int]]:
        pairs = list(zip(words[number], words[number][1:]))
        for pair in pairs:
            frequency[pair] += sign * weights[number]
            holders[pair].add(number)
        return pairs

    for number in range(len(words)):
        tally(number, +1)
    queue = [(-count, pair) for pair, count in frequency.items()]
    heapq.heapify(queue)
    while queue:
        queued, best = heapq.heappop(queue)
        if frequency[best] != -queued:  # counts only fall once queued, so a stale entry can simply go back
            if frequency[best]:
                heapq.heappush(queue, (-frequency[best], best))
            continue
        created: set[tuple[int, int]] = set()
        for number in holders.pop(best):
            tally(number, -1)
            words[number] = apply_merges(words[number], {best: (0, next_id)})
            created.update(pair for pair in tally(number, +1) if next_id in pair)
        for pair in created:
            heapq.heappush(queue, (-frequency[pair], pair))
        yield (*best, next_id)
        next_id += 1
