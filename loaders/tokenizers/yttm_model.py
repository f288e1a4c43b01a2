"""YouTokenToMe's model format: integers that list characters, merge rules and special ids."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import NamedTuple

from loaders.errors import TokenizerError
from loaders.tokenizers.model_file import read_model_text

WORD_START = "\u2581"
ABSENT = -1  # stands for a special id that a model lacks


class SpecialIds(NamedTuple):
    """The ids of the special tokens, in the file's order."""

    unk: int = 1
    pad: int = 0
    bos: int = 2
    eos: int = 3


@dataclass(frozen=True)
class YttmModel:
    """A model file's content: the two counts, the characters with their ids, the rules, and the special ids."""

    characters: dict[str, int]
    rules: list[tuple[int, int, int]]  # (left, right, merged), highest priority first
    special: SpecialIds

    @property
    def vocab_size(self) -> int:
        return len(self.characters) + len(self.rules) + sum(token != ABSENT for token in self.special)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> YttmModel:
        text = read_model_text(path)
        try:
            model = cls._parse(text)
            model._check_ids()
        except ValueError as error:
            raise TokenizerError(f"{path} is not a valid YouTokenToMe model: {error}") from None
        return model

    def to_text(self) -> str:
        """Returns the model as its file holds it."""
        rows = [
            (len(self.characters), len(self.rules)),
            *sorted((ord(character), token) for character, token in self.characters.items()),
            *self.rules,
            self.special,
        ]
        return "".join(" ".join(map(str, row)) + "\n" for row in rows)

    @classmethod
    def _parse(cls, text: str) -> YttmModel:
        numbers = []
        for line_number, line in enumerate(text.splitlines(), 1):
            try:
                numbers += [int(field) for field in line.split()]
            except ValueError:
                raise ValueError(f"line {line_number} is {line[:40]!r}, not whole numbers") from None
        if len(numbers) < 2 or min(numbers[:2]) < 0:
            raise ValueError("it does not start with the counts of characters and rules")
        character_count, rule_count = numbers[:2]
        rules_start = 2 + 2 * character_count
        rules_end = rules_start + 3 * rule_count
        if len(numbers) != rules_end + 4:
            raise ValueError(
                f"{character_count} characters and {rule_count} rules take {rules_end + 4} numbers, "
                f"but it has {len(numbers)}; it may be cut short"
            )
        code_points = numbers[2:rules_start:2]
        character_ids = numbers[3:rules_start:2]
        if len(set(code_points)) < character_count or not all(0 <= point <= sys.maxunicode for point in code_points):
            raise ValueError("a character is repeated or is no Unicode code point")
        characters = dict(zip(map(chr, code_points), character_ids))
        rules = [(numbers[at], numbers[at + 1], numbers[at + 2]) for at in range(rules_start, rules_end, 3)]
        return cls(characters, rules, SpecialIds(*numbers[rules_end:]))

    def _check_ids(self) -> None:
        """Raises a ValueError unless the model can encode any text, and decode any of its ids."""
        if WORD_START not in self.characters:
            raise ValueError("the space marker U+2581 is not among its characters")
        if self.special.unk == ABSENT:
            raise ValueError("it has no id for unknown characters")
        defined = set(self.characters.values())
        for number, (left, right, merged) in enumerate(self.rules, 1):
            if left not in defined or right not in defined:
                raise ValueError(f"rule {number} merges {left} and {right}, which are not both defined before it")
            defined.add(merged)
        if defined | (set(self.special) - {ABSENT}) != set(range(self.vocab_size)):
            raise ValueError(f"its ids are not 0 to {self.vocab_size - 1}, each used once")
