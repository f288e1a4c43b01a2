from typing import Any, Callable

import numpy as np

def encode_words(
    captions: tuple[str, ...], lowers: bool, known: dict[str, bytes], learn: Callable[[str], bytes], /
) -> list[bytes | None]:
    """Returns the joined ids of each caption's words, or None unless it is printable ASCII with no "&", and short.

    `learn` gives the ids of a word that is not `known`.
    """

def merge(symbols: list[int], merges: dict[tuple[int, int], tuple[int, int]], /) -> list[int] | None:
    """Returns what `bpe.apply_merges` does, or None for a word of over 64 symbols."""

def split_lines(
    files: tuple[bytes | None, ...], joins_prose: bool, cues: tuple[tuple[bytes, ...], tuple[bytes, ...], int], /
) -> list[list[str] | None]:
    """Returns what `prose.lines_of` does for each file that is plain ASCII, and plainly not one text. Others get None.

    The cues are the starts and the ends of lines that need a closer look, and the length of a possible paragraph.
    """

def take(data: Any, starts: np.ndarray, rows: list[int], errors: str, /) -> list[str]:
    """Returns some rows of a `Strings`, whose `starts` are int64."""
