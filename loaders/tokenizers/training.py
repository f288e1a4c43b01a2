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
    """Returns the model that is learned from some texts. It calls `on_rule` after each rule, to show progress.

    Every character seen gets an id. The model is smaller than asked if the text runs out of pairs.
    """
    counts = Counter(WORD_START + word for text in texts for word in WORD.findall(text))
    if not counts:
        raise DatasetError("there is no text to learn from")
    special = SpecialIds()
    alphabet = [WORD_START, *sorted(set("".join(counts)) - {WORD_START})]
    characters = {character: token for token, character in enumerate(alphabet, len(special))}
    first_merged_id = len(special) + len(alphabet)
    if vocab_size < first_merged_id:
        raise SettingError(
            f"a vocabulary of {vocab_size} is too small: {len(alphabet)} characters and {len(special)} special ids "
            f"need at least {first_merged_id}"
        )
    words = [[characters[character] for character in word] for word in counts]
    rules = []
    for rule in _learn_rules(words, list(counts.values()), range(first_merged_id, vocab_size)):
        rules.append(rule)
        on_rule()
    return YttmModel(characters, rules, special)


def _learn_rules(words: list[list[int]], counts: list[int], new_ids: range) -> Iterator[tuple[int, int, int]]:
    """Yields a rule (left, right, merged) for each new id, and applies it to the words, while any pair is left.

    The most frequent pair comes first. Ties go to the lowest ids, so the order of the texts does not matter.
    """
    frequency: Counter[tuple[int, int]] = Counter()
    words_with = defaultdict(set)  # pair -> the indices of the words that have held it

    def tally(index: int, sign: int) -> list[tuple[int, int]]:
        """Adds a word's pairs to the frequencies, or with a sign of -1 takes them off, and returns them."""
        word = words[index]
        pairs = list(zip(word, word[1:]))
        for pair in pairs:
            frequency[pair] += sign * counts[index]
            words_with[pair].add(index)
        return pairs

    for index in range(len(words)):
        tally(index, +1)
    queue = [(-count, pair) for pair, count in frequency.items()]
    heapq.heapify(queue)
    for new_id in new_ids:
        best = _pop_most_frequent(queue, frequency)
        if best is None:
            return
        new_pairs: set[tuple[int, int]] = set()
        for index in words_with.pop(best):
            tally(index, -1)
            words[index] = apply_merges(words[index], {best: (0, new_id)})
            new_pairs.update(pair for pair in tally(index, +1) if new_id in pair)
        for pair in new_pairs:
            heapq.heappush(queue, (-frequency[pair], pair))
        yield (*best, new_id)


def _pop_most_frequent(
    queue: list[tuple[int, tuple[int, int]]], frequency: Counter[tuple[int, int]]
) -> tuple[int, int] | None:
    """Takes the most frequent pair from a heap of (-frequency, pair), or returns None if no pair occurs any more.

    A frequency only falls once it is queued, so a stale item can simply go back with its present one.
    """
    while queue:
        negated, pair = heapq.heappop(queue)
        if frequency[pair] == -negated:
            return pair
        if frequency[pair]:
            heapq.heappush(queue, (-frequency[pair], pair))
    return None
