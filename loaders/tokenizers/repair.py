"""CLIP's cleaning of text, in time that is linear in its length."""

from __future__ import annotations

import html
import re

import ftfy
from ftfy.fixes import unescape_html

_MOST_LAYERS = 8  # of entities within entities, such as "&amp;amp;"
# Sorting a run of combining marks is quadratic, so a long line is repaired in parts, cut after a word if possible.
_PART = re.compile(r".{0,2047}\n|.{1,2048}\Z|.{0,2046}[!-~] |.{1,2048}")
# Eight digits are past the last character already, and Python is slow to read thousands, or refuses.
_LONG_NUMBER = re.compile(r"&#0*([0-9]{8})[0-9]*")
_ALL_BUT_ENTITIES = ftfy.TextFixerConfig(unescape_html=False, explain=False)
# ftfy may peel such a run as layers of mojibake, one character a pass. Real mojibake has none.
_LONG_RUN = re.compile(r"([\x80-\u04ff\u2018-\u201e])\1{15}")
_ALL_BUT_ENTITIES_AND_MOJIBAKE = _ALL_BUT_ENTITIES._replace(fix_encoding=False)


def repaired(text: str) -> str:
    """Returns what `ftfy.fix_text` and then `html.unescape`, twice, make of a text."""
    # ftfy leaves entities alone from the first line that may hold a tag.
    markup_start = len(text)
    if "<" in text:
        markup_start = text.rfind("\n", 0, text.index("<")) + 1
    text = "".join(_fixed(part[0], unescapes=part.start() < markup_start) for part in _PART.finditer(text))
    for _ in range(2):
        text = html.unescape(_LONG_NUMBER.sub(r"&#\1", text))
    return text


def _fixed(part: str, unescapes: bool) -> str:
    """Returns a part of a text as ftfy fixes it, but with only so many layers of entities undone.

    ftfy itself would make one pass over the text for each layer, however many there are.
    """
    for _ in range(_MOST_LAYERS):
        before = part
        if unescapes:
            part = unescape_html(part)
        options = _ALL_BUT_ENTITIES_AND_MOJIBAKE if _LONG_RUN.search(part) else _ALL_BUT_ENTITIES
        part = ftfy.fix_and_explain(part, options).text
        may_have_more_layers = unescapes and "&" in part
        if part == before or not may_have_more_layers:
            break
    return part
