"""`Captions`: the rules by which a sample's captions become the one text that its row of a batch gets."""

from __future__ import annotations

import dataclasses
import itertools
import random
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Callable, Mapping, Protocol, Sequence

from loaders.checks import number, one_of, switch, truth, whole_number
from loaders.errors import SettingError
from loaders.sources.prose import lines_of_files
from loaders.sources.table import SampleTable

KOHYAS_KEEP_SEPARATOR = "|||"
_WILDCARD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


class Draws(Protocol):
    """The random choices for one row of a batch."""

    def order(self, count: int) -> Sequence[int]:
        """Returns a permutation of `range(count)`."""

    def generator(self, purpose: str) -> random.Random:
        """Returns a generator that is seeded for this row and purpose."""


@dataclass(frozen=True)
class Captions:
    """How a sample's text becomes its caption, for `Loader(captions=...)` or `Source(captions=...)`.

    A sample may have several captions: the lines of its file, or the items of a list in a manifest. One is chosen, and
    then come the prefix and suffix, the wildcards, the tags, the trigger, your function and dropout, in that order.
    Tags are the parts of a caption between its commas. Random choices follow the loader's seed, and resume exactly.

    Args:
        lines: "random" draws one line at each use, "first" takes the first, and "all" joins them with spaces. The
            default is the layout's own rule, but it joins the lines of paragraphs, Markdown or JSON.
        truncate: Whether a caption of more than `text_len` tokens is cut, and counted in `loader.stats.truncated`.
            Otherwise it is a `SampleError` that names its file.
        missing: "skip" reports a sample with no caption and does not use it. "empty" gives it the caption "".
        dropout: The probability of "" instead of the caption. The batch's "caption_dropped" marks those rows.
        shuffle_tags: Whether to shuffle the tags.
        keep_tags: The number of tags at the front that are neither shuffled nor dropped.
        trigger: A word or phrase that is put in front, as in "sks, a dog", unless the caption already has it.
        function: Your own `function(caption, record, rng)`, which returns the text, or a dict with a text for each
            tokenizer. `record` holds the source's `columns`. `rng` is the row's own `random.Random`; draw from nothing
            else, or runs will not repeat. It runs on several threads at once.
        tag_dropout: The probability of losing each tag that is not kept.
        prefix: Text that is put before the caption, with a space. If it ends in a comma, it counts as a tag.
        suffix: Text that is put after the caption, with a space.
        wildcards: Whether `{red|blue}` becomes one of its choices. Doubled braces then stand for single ones.
        separator: What lies between tags. After shuffling or dropping, they are joined by commas.
        keep_separator: A mark to use instead of `keep_tags`: the tags before it, and after a second one, stay in place.
            It is removed. If tags are shuffled or dropped, the default is `|||`.
        group_separator: A mark that joins tags which are to be shuffled or dropped as one. It then becomes `separator`.

    Example:
        ```python
        from loaders import Captions, Loader, demo_folder

        captions = Captions(trigger="sks", shuffle_tags=True, dropout=0.1)
        batch = next(iter(Loader(demo_folder(), 8, captions=captions)))
        assert all(caption.startswith("sks, ") or caption == "" for caption in batch["caption"])
        ```
    """

    lines: str | None = None
    truncate: bool = True
    missing: str = "skip"
    dropout: float = 0.0
    shuffle_tags: bool = False
    keep_tags: int = 0
    trigger: str | None = None
    function: Callable[[str, dict[str, Any], random.Random], str | Mapping[str, str]] | None = None
    tag_dropout: float = 0.0
    prefix: str | None = None
    suffix: str | None = None
    wildcards: bool = False
    separator: str = ","
    keep_separator: str | None = None
    group_separator: str | None = None

    def __post_init__(self) -> None:
        if self.lines is not None:
            one_of("Captions.lines", self.lines, ("random", "first", "all"))
        one_of("Captions.missing", self.missing, ("skip", "empty"))
        object.__setattr__(self, "truncate", truth("Captions.truncate", self.truncate))
        object.__setattr__(self, "dropout", number("Captions.dropout", self.dropout, 0, 1))
        object.__setattr__(self, "keep_tags", whole_number("Captions.keep_tags", self.keep_tags, 0))
        object.__setattr__(self, "tag_dropout", number("Captions.tag_dropout", self.tag_dropout, 0, 1))
        switch("Captions.wildcards", self.wildcards)
        self._check_texts()
        if self.function is not None and not callable(self.function):
            raise SettingError(f"Captions.function must take (caption, record, rng), but is {self.function!r}")
        switch("Captions.shuffle_tags", self.shuffle_tags)
        if self.keep_tags and not self._draws_tags:
            raise SettingError("Captions.keep_tags protects tags from shuffling: set shuffle_tags=True too")
        if self.trigger is not None and not (isinstance(self.trigger, str) and self.trigger.strip()):
            raise SettingError(f"Captions.trigger must be a word or phrase, not {self.trigger!r}")

    def _check_texts(self) -> None:
        """Checks the settings that are text. Only `separator` is required, and no separator may be empty."""
        for name in ("prefix", "suffix", "separator", "keep_separator", "group_separator"):
            text = getattr(self, name)
            if text is None and name != "separator":
                continue
            if not isinstance(text, str) or (name.endswith("separator") and not text):
                raise SettingError(f"Captions.{name} must be text, not {text!r}")

    @property
    def _draws_tags(self) -> bool:
        return self.shuffle_tags or self.tag_dropout > 0

    @property
    def varies(self) -> bool:
        """Whether one line can become different captions, leaving `function` aside."""
        return self._draws_tags or self.wildcards

    @cached_property
    def edits(self) -> bool:
        """Whether `edit` may change a caption.

        A new setting is taken to do so, unless `_NOT_FOR_EDITING` lists it.
        """
        return any(getattr(self, name) != default for name, default in _EDITING_DEFAULTS)

    def for_table(self, table: SampleTable) -> Captions:
        """Returns a copy whose `lines` falls back on the table's layout. "random" becomes None."""
        lines = self.lines or table.lines
        return dataclasses.replace(self, lines=None if lines == "random" else lines)

    def for_row(self, table: SampleTable, row: int) -> Captions:
        """Returns the rules for one row.

        A regularisation picture shows what the trigger is not, so its rules have no trigger.
        """
        if self.trigger and row in table.regularising:
            return dataclasses.replace(self, trigger=None)
        return self

    def variants(self, files: Sequence[bytes | None], table: SampleTable) -> list[list[str]]:
        """Returns the captions in each of some of a table's caption files. One that is absent or no text has none."""
        return lines_of_files(files, table.encoding, table.joins_prose and self.lines != "all")

    def choices(self, variants: list[str]) -> list[list[str]]:
        """Returns the lists of one sample's captions that `compose` chooses among, in the order of its draw."""
        if variants and self.lines in (None, "random"):
            return [[variant] for variant in variants]
        return [variants]

    def compose(self, variants: list[str], draw: float, draws: Draws | None = None) -> str:
        """Returns one sample's caption, chosen and edited. It applies neither `function` nor dropout."""
        return self.edit(self.choose([variants], [draw])[0], draws)

    def choose(self, variants: Sequence[list[str]], draws: Sequence[float]) -> list[str]:
        """Returns one text for each of many samples, from its captions and a number in [0, 1)."""
        if self.lines == "all":
            return list(map(" ".join, variants))
        if self.lines == "first":
            draws = [0] * len(variants)
        return [captions[int(draw * len(captions))] if captions else "" for captions, draw in zip(variants, draws)]

    def edit(self, caption: str, draws: Draws | None) -> str:
        """Returns a chosen caption with its prefix and suffix, its wildcards and tags drawn, and its trigger.

        With no `draws`, tags stay in order and each wildcard takes its first choice.
        """
        if self.prefix or self.suffix:
            caption = " ".join(filter(None, (self.prefix, caption, self.suffix)))
        if self.wildcards:
            caption = _without_wildcards(caption, draws.generator("wildcards") if draws else None)
        if self.shuffle_tags or self.tag_dropout or (self.keep_separator and self.keep_separator in caption):
            caption = self._with_tags_drawn(caption, draws)
        if self.group_separator:
            caption = caption.replace(self.group_separator, self.separator)
        if self.trigger:
            caption = _with_trigger(caption, self.trigger.strip())
        return caption

    def _with_tags_drawn(self, caption: str, draws: Draws | None) -> str:
        """Returns a caption with its free tags shuffled and dropped, between those that are kept at either end."""
        parts = list(map(self._tags_in, caption.split(self.keep_separator or KOHYAS_KEEP_SEPARATOR, 2)))
        if len(parts) == 1:  # There is no mark, so `keep_tags` says where the free tags start.
            tags = parts[0]
            parts = [tags[: self.keep_tags], tags[self.keep_tags :]]
        front, free, *back = parts
        if draws and self.shuffle_tags:
            free = [free[index] for index in draws.order(len(free))]
        if draws and self.tag_dropout:
            generator = draws.generator("tags")
            free = [tag for tag in free if generator.random() >= self.tag_dropout]
        return ", ".join(itertools.chain(front, free, *back))

    def _tags_in(self, text: str) -> list[str]:
        return [tag for tag in map(str.strip, text.split(self.separator)) if tag]


_NOT_FOR_EDITING = ("lines", "truncate", "missing", "dropout", "function")
_EDITING_DEFAULTS = [
    (field.name, field.default) for field in dataclasses.fields(Captions) if field.name not in _NOT_FOR_EDITING
]

NO_CAPTIONS = {"captions": Captions(missing="empty")}  # the choice that a refusal offers to those who need none


def _without_wildcards(caption: str, generator: random.Random | None) -> str:
    """Returns a caption with each wildcard replaced by a drawn choice, or with no generator by the first."""

    def replacement(wildcard: re.Match[str]) -> str:
        draw = generator.random() if generator else 0  # A doubled brace uses up a draw too.
        if not wildcard[1]:
            return wildcard[0][0]  # the single brace
        choices = wildcard[1].split("|")
        return choices[int(draw * len(choices))]

    return _WILDCARD.sub(replacement, caption)


def _with_trigger(caption: str, trigger: str) -> str:
    """Returns a caption with the trigger in front, unless it holds the trigger as whole words already."""
    if re.search(rf"(?<!\w){re.escape(trigger)}(?!\w)", caption):
        return caption
    return f"{trigger}, {caption}" if caption else trigger
