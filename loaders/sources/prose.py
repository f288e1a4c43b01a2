"""Tells one text of several lines from several captions, each on its own line."""

from __future__ import annotations

import itertools
import re
from typing import Callable, Iterable, Sequence

from loaders import native
from loaders.storage.text import try_decoding

_LINES_SEEN = 40
_CHARACTERS_SEEN = 1000  # of each line
_NARROWEST_WRAP = 30
_WIDEST_WRAP = 130
_SHORTEST_PARAGRAPH = 80
_FEWEST_TAGS = 4
_FEWEST_FIELDS = 3
_MOST_SHARED_WORDS = 0.25  # Two descriptions of one picture share more than two parts of one description.

_JSON = re.compile(r'[\[{]\s*(?:$|["\[]|\{\s*(?:$|"))')
_MARKDOWN = re.compile(r"#{1,6} \S|```|\*\*[^*]+\*\*(?::|$)|\*\*[^*]+:\*\*|\|.*\|$|(?:---+|===+)$")
_LIST_ITEM = re.compile(r"(?:[-*•]|\d{1,2}[.)]) \S")
_SENTENCE_END = re.compile(r"[.!?。！？][\"'”’)]?$")
_SENTENCE_BREAK = re.compile(r"[a-z]{2}[.!?][\"”]? [A-Z]|[。！？].")
_LEADING_ON = ("a", "an", "the", "and", "or", "of", "its", "their", "whose", "which")  # No caption ends in one.
_DANGLING = re.compile(f" (?:{'|'.join(_LEADING_ON)})$")
# A line that starts with one of these leans on an earlier line.
_REFERRING = (
    *("It", "Its", "He", "His", "She", "Her", "They", "Their"),
    *("Overall", "Additionally", "Also", "Finally", "Furthermore", "Meanwhile", "In addition"),
    *(f"Behind {word}" for word in ("it", "him", "her", "them")),
    *(
        f"{start} {word}"
        for start in ("In the", "The")
        for word in ("background", "foreground", "lighting", "overall", "mood", "composition")
    ),
)
_REFERS_BACK = re.compile(rf"(?:{'|'.join(_REFERRING)})\b")
_FIELD = re.compile(r"([^\W\d][^\d:,.]{2,30}): \S")
_SETTINGS = re.compile(r"Negative prompt: |Steps: [0-9]+, Sampler: ")  # Stable Diffusion's web UI adds these lines.
_NUMBER = r"-?[0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?"
_BOX = re.compile(rf"\s*(?:\S{{1,40}} )?{_NUMBER}(?:[ ,] ?{_NUMBER}){{3}}(?:[ ,\r\n]|$)")
_LONG_WORD = re.compile(r"\w{5,}")
# The native routine leaves a file to the tests below if a line starts or ends so, or if two lines are long.
_CUES = (
    tuple(start.encode() for start in (*_REFERRING, "Negative prompt: ", "Steps: ")),
    tuple(f" {word}".encode() for word in _LEADING_ON),
    _SHORTEST_PARAGRAPH,
)


def lines_of(text: str, joins_prose: bool) -> list[str]:
    """Returns a caption file's lines, stripped and without the blank ones. Those of one text may be joined."""
    lines = list(filter(None, map(str.strip, text.split("\n"))))
    if len(lines) < 2 or not joins_prose:
        return lines
    return _joined_if_one(lines)


def lines_of_files(files: Sequence[bytes | None], encoding: str | None, joins_prose: bool) -> list[list[str]]:
    """Returns the lines of many caption files, as `lines_of` gives them. A file that is absent or no text has none.

    One native call does most of the files, and leaves the rest to `lines_of`.
    """
    native_lines = [None] * len(files)
    if native.text and not encoding:
        native_lines = native.text.split_lines(tuple(files), joins_prose, _CUES)
    return [lines or lines_of(try_decoding(file, encoding), joins_prose) for lines, file in zip(native_lines, files)]


def _joined_if_one(lines: list[str]) -> list[str]:
    """Returns the lines as one caption if they are one text, and otherwise as they are."""
    if _SETTINGS.match(lines[-1]):
        prompt = " ".join(itertools.takewhile(lambda line: not _SETTINGS.match(line), lines))
        return [prompt] if prompt else []
    if _are_tags(lines):
        return [", ".join(line.rstrip(",") for line in lines)]
    if looks_cut_up(lines):
        return [" ".join(lines)]
    return lines


def are_boxes(texts: Sequence[str]) -> bool:
    """Whether some files' texts are boxes for object detection, as YOLO and KITTI write them, or else empty."""
    return any(map(_BOX.match, texts)) and all(_BOX.match(text) for text in texts if text.strip())


def _are_tags(lines: list[str]) -> bool:
    """Whether most lines are single words, as when a downloader writes one tag to a line."""
    single_words = sum(" " not in line and "," not in line[:-1] and line.isascii() for line in lines)
    return len(lines) >= _FEWEST_TAGS and single_words > len(lines) / 2


def looks_cut_up(lines: list[str]) -> bool:
    """Whether a caption file's lines are paragraphs, hard-wrapped prose, Markdown or JSON, and not alternatives.

    It looks at a bounded part of them, and says no when in doubt.
    """
    lines = [_shortened(line.strip()) for line in lines[:_LINES_SEEN] if line.strip()]
    if len(lines) < 2:
        return False
    is_marked_up = bool(_JSON.match(lines[0])) or _is_markdown(lines) or _are_fields(lines)
    return is_marked_up or _is_wrapped(lines) or _are_paragraphs(lines)


def _shortened(line: str) -> str:
    """Returns a line, without its middle if it is long."""
    if len(line) <= _CHARACTERS_SEEN:
        return line
    half = _CHARACTERS_SEEN // 2
    return line[:half] + line[-half:]


def _are_fields(lines: list[str]) -> bool:
    """Whether each line is about something else, as in "Style: photo"."""
    if len(lines) < _FEWEST_FIELDS or ": " not in lines[0]:
        return False
    field_names = {field[1] for field in map(_FIELD.match, lines) if field}
    return len(field_names) == len(lines)


def count_matching(test: Callable[[str], object], texts: Iterable[str]) -> int:
    """Counts the texts that pass a test, such as a regular expression's `match`."""
    return sum(map(bool, map(test, texts)))


def _is_markdown(lines: list[str]) -> bool:
    """Whether the lines hold Markdown's marks or a list, or one of them introduces the next."""
    introduces = any(line.endswith(":") for line in lines[:-1])
    return introduces or any(map(_MARKDOWN.match, lines)) or count_matching(_LIST_ITEM.match, lines) > 1


def _is_wrapped(lines: list[str]) -> bool:
    """Whether the lines break in mid-sentence, just where the next word would not have fitted."""
    width = max(map(len, lines))
    breaks = [(line, after) for line, after in zip(lines, lines[1:]) if not _SENTENCE_END.search(line)]
    if not breaks or not _NARROWEST_WRAP <= width <= _WIDEST_WRAP:
        return False
    next_word_would_fit = any(len(line) + 1 + len(after.split()[0]) <= width for line, after in breaks)
    if next_word_would_fit:
        return False
    if any(_DANGLING.search(line) for line, _ in breaks):
        return True
    are_whole_sentences = lines[0][0].isupper() and bool(_SENTENCE_END.search(lines[-1]))
    running_on = sum(after[0].islower() for _, after in breaks)
    return are_whole_sentences and running_on > (len(lines) - 1) / 2


def _are_paragraphs(lines: list[str]) -> bool:
    """Whether a later line leans on the first, or several long ones are about different things."""
    if max(map(len, lines)) < _SHORTEST_PARAGRAPH // 2 or not all(map(_SENTENCE_END.search, lines[:-1])):
        return False
    first, *later = lines
    leaning = count_matching(_REFERS_BACK.match, later)
    if leaning and (leaning >= len(later) / 2 or len(first) >= _SHORTEST_PARAGRAPH):
        return True
    long_lines = [line for line in lines if len(line) >= _SHORTEST_PARAGRAPH]
    if len(long_lines) <= len(lines) / 2 or not any(map(_SENTENCE_BREAK.search, long_lines)):
        return False
    return _share_few_words(long_lines)


def _share_few_words(lines: list[str]) -> bool:
    """Whether each later line has few of its long words in common with the first."""
    first, *later = (set(_LONG_WORD.findall(line.lower())) for line in lines)
    return all(len(first & words) <= _MOST_SHARED_WORDS * min(len(first), len(words)) for words in later)
