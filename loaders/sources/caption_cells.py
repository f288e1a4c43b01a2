"""Which column holds the captions, and a cell's captions. Tables, JSON files and shards share these rules."""

from __future__ import annotations

import itertools
import re
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from loaders.errors import DamagedContent, DatasetError, NoCaptions, Unclear
from loaders.sources import account
from loaders.sources.account import Reason
from loaders.sources.captions import NO_CAPTIONS
from loaders.sources.columns import USUAL_FILE_COLUMNS, Column, Columns, plain_name
from loaders.sources.prose import lines_of
from loaders.sources.request import Request
from loaders.sources.strings import Strings
from loaders.sources.table import BETWEEN_CAPTIONS, SampleTable

MAX_CAPTION_BYTES = 1 << 20
USUAL_TEXT_COLUMNS = ("caption", "captions", "text", "prompt", "instruction")
_RARER_TEXT_COLUMNS = ("description", "title", "alt")
_LATER_TEXT_COLUMNS = ("txt", "sentences", "sentence", "conversations", "messages", "comment", "tags")
_ANSWER_COLUMNS = ("completion", "chosen")
_SAYS_CAPTION = re.compile(
    r"(?!.*neg)(?:.*_)?(?:caption|prompt|instruction)s?(?:[_\d].*)?"
    r"|(?:alt|image|img|en)_(?:text|description)|(?:text|description)_en"
)
_TAGS = re.compile(r"(?i)(?:^|[-_. ])(?:tags?|keywords)(?:$|[-_. ])")
_WORDS = re.compile(r"[^\W\d_]{2}\S* +\S*[^\W\d_]|[^\W\d_] +[^\W\d_]{2}|[\u3040-\u9fff]{2}")
_FILE_NAME = re.compile(r"(?ai)[a-z]{0,6}[-_]?[0-9][\w-]*|.*\.(?:jpe?g|png|webp|heic)")
_RESERVED = re.compile("[\0\x1e\x1f]")  # They pack the captions.
_MODEL_TURNS = ("gpt", "assistant")
_ROWS_LOOKED_AT = 100


class Texts(NamedTuple):
    """Each row's captions as `SampleTable.texts` holds them, and what is wrong with some of the rows that have none."""

    texts: list[str]
    faults: dict[int, Fault]


class Fault(NamedTuple):
    place: str
    damage: DamagedContent


def caption_names(columns: Columns) -> Iterator[list[str]]:
    """Yields groups of columns that may hold the captions, the likeliest first. Those of a group are equally likely."""
    usual = columns.named(USUAL_TEXT_COLUMNS)
    if usual and usual == columns.named(["prompt"]) and _holds_turns(columns[usual[0]]):
        yield columns.named(_ANSWER_COLUMNS)[:1]  # The prompt is only a chat's first turns.
    yield usual
    yield [name for name in columns.named(_RARER_TEXT_COLUMNS) if not _is_a_files_title(columns[name])]
    for name in _LATER_TEXT_COLUMNS:
        yield columns.named([name])
    fields = text_fields(columns)
    yield [name for name in fields if "." in name and plain_name(name.rpartition(".")[2]) in USUAL_TEXT_COLUMNS][:1]
    yield [name for name in fields if _SAYS_CAPTION.fullmatch(plain_name(name)) and reads_as_words(columns[name])]


def caption_column(columns: Columns, text: str | None) -> Column | None:
    """Returns a table's column of captions: the one that `text` names, else the one with a usual name, else None."""
    names = [text] if text else next(filter(None, caption_names(columns)), [])
    if len(names) > 1:
        raise Unclear(f"{columns.path}: any of the columns {names} could hold the captions", *text_choices(names))
    return columns[names[0]] if names else None


def no_caption_column(columns: Columns, request: Request) -> NoCaptions:
    """Returns the refusal of a table in which no column's name says that it holds the captions."""
    of_files = columns.named([*USUAL_FILE_COLUMNS, *map(plain_name, request.places.values())])
    fields = [
        name for name in text_fields(columns) if name not in of_files and not name.endswith(("file_name", ".path"))
    ]
    message = f"{columns.path}: none of the columns {columns.names} has a usual name for captions"
    error = NoCaptions(message, *text_choices(fields), NO_CAPTIONS)
    error.may_have_some = any(reads_as_words(columns[name]) for name in fields if name not in request.columns)
    return error


def text_fields(columns: Columns) -> list[str]:
    """Returns the columns, and the fields of nested ones, that hold text."""
    found: dict[str, None] = {}

    def look_at(name: str, cell: Any) -> None:
        if isinstance(cell, Mapping):
            for inner in cell if name.count(".") < 3 else ():
                look_at(f"{name}.{inner}", cell[inner])
        elif isinstance(first := cell[0] if isinstance(cell, list) and cell else cell, str) and first.strip():
            found[name] = None

    for name in columns.names:
        if name not in (*columns.embedded, "__key__"):
            for cell in columns.head(name, _ROWS_LOOKED_AT):
                look_at(name, cell)
    return list(found)


def text_choices(names: Sequence[str]) -> list[dict[str, Any]]:
    return [{"text": name} for name in names]


def reads_as_words(column: Column) -> bool:
    """Whether half of a column's first cells hold several words, which scores, checksums and paths do not."""
    cells = [str(cell)[:200] for cell in column.cells[:_ROWS_LOOKED_AT] if cell is not None]
    return 2 * sum(map(bool, map(_WORDS.search, cells))) >= len(cells) > 0


def _holds_turns(column: Column) -> bool:
    first = column.cells[0]
    return isinstance(first, list) and any(isinstance(turn, Mapping) and "role" in turn for turn in first)


def _is_a_files_title(column: Column) -> bool:
    """Whether most of a column's first cells are such as DSC_0042 or a.jpg, which photo sites give as titles."""
    if plain_name(column.name) != "title":
        return False
    cells = [cell for cell in column.cells[:_ROWS_LOOKED_AT] if isinstance(cell, str) and cell]
    return 2 * sum(bool(_FILE_NAME.fullmatch(cell[:200])) for cell in cells) > len(cells)


def texts_of(column: Column, joins_prose: bool = True) -> Texts:
    """Returns a column's captions. A list is several to choose from, but a list of tags is one."""
    cells = column.texts()
    if set(map(type, cells)) == {str} and not column.has_lines:  # Most columns need only stripping.
        is_short = max(map(len, cells)) <= MAX_CAPTION_BYTES // 4
        if is_short and all(map(str.isprintable, cells)):
            return Texts(list(map(str.strip, cells)), {})
    found = Texts([""] * len(cells), {})
    is_tags = _TAGS.search(column.name)
    for row, cell in enumerate(cells):
        try:
            captions = captions_in(lines_of(cell, joins_prose) if column.has_lines and isinstance(cell, str) else cell)
            found.texts[row] = (", " if is_tags and isinstance(cell, list) else BETWEEN_CAPTIONS).join(captions)
        except DamagedContent as damage:
            found.faults[row] = Fault(column.where(row), damage)
    return found


def first_texts(columns: Columns, names: Iterable[str]) -> Texts:
    """Returns the captions of samples that each bring their own files, and so may each use another of the `names`."""
    texts = [""] * columns.count
    faults: dict[int, Fault] = {}
    for column in filter(None, map(columns.find, names)):
        found = texts_of(column)
        faults = {**found.faults, **faults}
        texts = [text or other for text, other in zip(texts, found.texts)]
        if all(texts):
            break
    return Texts(texts, {row: fault for row, fault in faults.items() if not texts[row]})


def usual_names(columns: Columns) -> Iterator[str]:
    return itertools.chain.from_iterable(caption_names(columns))


def give_captions(table: SampleTable, found: Texts, keep_uncaptioned: bool, are_own_files: bool = False) -> None:
    """Puts captions into a table, and marks the rows that lack one or have a faulty one.

    A cell of the wrong type stops the run, unless the samples' captions `are_own_files`, which are damaged one by one.
    """
    is_usable = table.is_usable()
    for row, (place, damage) in found.faults.items():
        if is_usable[row] and not (are_own_files or isinstance(damage, TooLong)):
            raise DatasetError(f"{place}: {damage}")
        table.lose([row], Reason(account.BROKEN_RECORD, damage))
    table.texts = Strings(found.texts)
    if not keep_uncaptioned:
        lacking = is_usable & table.texts.are_blank() & table.caption_files.are_blank()
        table.lose(np.flatnonzero(lacking), account.NO_CAPTION)
    table.has_captions = True


class TooLong(DamagedContent):
    """A caption is over the limit. Unlike a cell of the wrong type, that costs only its own sample."""


def captions_in(cell: Any) -> list[str]:
    """Returns a cell's captions, stripped and without the blank ones."""
    # pandas writes a missing cell as NaN, which alone differs from itself.
    items = [each for each in (cell if isinstance(cell, list) else [cell]) if each is not None and each == each]
    if not all(isinstance(item, str) for item in items):
        items = _spoken(items)
    if not all(isinstance(item, str) for item in items):
        raise DamagedContent(f"a caption must be a string or a list of strings, not {cell!r:.160}")
    captions = list(filter(None, map(_clean, items)))
    if len("".join(captions).encode()) > MAX_CAPTION_BYTES:
        raise TooLong(f"its caption is over {MAX_CAPTION_BYTES:,} bytes")
    return captions


def _clean(text: str) -> str:
    if not text.isprintable():  # JSON can spell half of a surrogate pair, which no tokenizer takes.
        text = _RESERVED.sub(" ", text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.strip()


def _spoken(records: list[Any]) -> list[Any]:
    """Returns Karpathy's sentences, or the model's first turn in a conversation. Later turns answer other questions."""
    if not all(isinstance(record, Mapping) for record in records):
        return records
    for record in records:
        if (record.get("from") or record.get("role")) in _MODEL_TURNS:
            return [_said(record.get("value") or record.get("content"))]
    texts = [next(filter(None, map(record.get, ("raw", *USUAL_TEXT_COLUMNS))), None) for record in records]
    are_turns = all(record.keys() & {"value", "content"} and record.keys() & {"from", "role"} for record in records)
    return [] if are_turns and not any(texts) else texts


def _said(content: Any) -> Any:
    """Returns a turn's text. Of typed parts, such as `{"type": "image"}`, only the texts count."""
    if not (isinstance(content, list) and all(isinstance(part, Mapping) for part in content)):
        return content or ""
    return " ".join(part["text"] for part in content if isinstance(part.get("text"), str))
