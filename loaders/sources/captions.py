"""A sample's caption file or record -> its variants -> the one caption that a slot gets."""

from __future__ import annotations

import dataclasses
import json
import logging
import re
from dataclasses import dataclass
from typing import Callable, Iterator, Sequence

from loaders.checks import number, one_of, switch, truth, whole_number
from loaders.errors import DamagedContent, SettingError
from loaders.parallel.spread import with_progress_bar
from loaders.sources.index import Index
from loaders.storage.files import NOT_UNICODE, decode_text, read_file

log = logging.getLogger("loaders")

MAX_CAPTION_BYTES = 1 << 20


@dataclass(frozen=True)
class Captions:
    """How a sample's text becomes one caption. Its variants are a file's lines, or the items of a manifest's list.

    lines: "random" draws one variant each time, "first" takes the first, "all" joins them with spaces. The default is
        the layout's own rule.
    truncate: whether a caption of more than `text_len` tokens is cut and counted, or is an error.
    missing: "skip" reports a sample with no caption and does not use it; "empty" gives it "".
    dropout: the probability of "" instead of the caption.
    shuffle_tags: shuffles the comma-separated parts, apart from the first `keep_tags`.
    trigger: put at the front of every caption that does not already contain it.
    """

    lines: str | None = None
    truncate: bool = True
    missing: str = "skip"
    dropout: float = 0.0
    shuffle_tags: bool = False
    keep_tags: int = 0
    trigger: str | None = None

    def __post_init__(self) -> None:
        one_of("Captions.lines", "random" if self.lines is None else self.lines, ("random", "first", "all"))
        one_of("Captions.missing", self.missing, ("skip", "empty"))
        object.__setattr__(self, "truncate", truth("Captions.truncate", self.truncate))
        object.__setattr__(self, "dropout", number("Captions.dropout", self.dropout, 0, 1))
        object.__setattr__(self, "keep_tags", whole_number("Captions.keep_tags", self.keep_tags, 0))
        if not switch("Captions.shuffle_tags", self.shuffle_tags) and self.keep_tags:
            raise SettingError("Captions.keep_tags protects tags from shuffling: set shuffle_tags=True too")
        if self.trigger is not None and not (isinstance(self.trigger, str) and self.trigger.strip()):
            raise SettingError(f"Captions.trigger must be a word or phrase, not {self.trigger!r}")

    def for_index(self, index: Index) -> Captions:
        """With `lines` settled, as None where it is random."""
        lines = self.lines or index.lines
        return dataclasses.replace(self, lines=None if lines == "random" else lines)

    def variants(self, text: str) -> list[str]:
        return list(filter(None, map(str.strip, text.split("\n"))))

    def compose(self, variants: list[str], draw: float, permute: Callable[[int], Sequence[int]]) -> str:
        """Everything but dropout. `permute(n)` gives this slot's order of n things."""
        if self.lines == "all" or not variants:
            caption = " ".join(variants)
        else:
            caption = variants[0 if self.lines == "first" else int(draw * len(variants))]
        if self.shuffle_tags:
            tags = [tag for tag in map(str.strip, caption.split(",")) if tag]
            kept, free = tags[: self.keep_tags], tags[self.keep_tags :]
            caption = ", ".join(kept + [free[place] for place in permute(len(free))])
        trigger = self.trigger and self.trigger.strip()
        if trigger and not re.search(rf"(?<!\w){re.escape(trigger)}(?!\w)", caption):
            caption = f"{trigger}, {caption}" if caption else trigger
        return caption

    def every_caption(self, variants: list[str]) -> list[str]:
        """What `compose` can give, in the order of its draw, with the tags unshuffled."""
        choices = [[variant] for variant in variants] if variants and self.lines in (None, "random") else [variants]
        return [self.compose(choice, 0, range) for choice in choices]


class CaptionReader:
    """Reads captions, and warns once about each file that is not Unicode."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def variants(self, index: Index, sample: int, rules: Captions, data: bytes | None = None) -> list[str]:
        """Stripped and not blank; none only if the rules allow it. `data` is the caption file, if it has been read."""
        try:
            if data is None and not index.captions[sample]:
                variants = [] if index.texts is None else json.loads(index.texts[sample])
            else:
                variants = rules.variants(self.text(index.caption_path(sample), data))
            if not variants and rules.missing == "skip":
                raise DamagedContent("the caption is empty")
        except DamagedContent as damage:
            raise DamagedContent(f"{index.caption_path(sample)}: {damage}") from damage
        return variants

    def text(self, path: str, data: bytes | None = None) -> str:
        text, legacy = decode_text(data or read_file(path, MAX_CAPTION_BYTES))
        if legacy and path not in self._warned:
            self._warned.add(path)
            log.warning(NOT_UNICODE, path)
        return text


def every_caption(index: Index) -> Iterator[tuple[str, list[str] | DamagedContent]]:
    """Each sample's caption file, with its lines or what is wrong with it."""
    reader, rules = CaptionReader(), Captions()

    def read(sample: int) -> tuple[str, list[str] | DamagedContent]:
        try:
            return index.caption_path(sample), reader.variants(index, sample, rules)
        except DamagedContent as damage:
            return index.caption_path(sample), damage

    return with_progress_bar(read, range(len(index)), 1, "reading captions", per_task=256)
