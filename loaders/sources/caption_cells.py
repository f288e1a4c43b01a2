"""Finds the column that holds the captions, and reads its cells. Tables, JSON files and shards share these rules."""

from __future__ import annotations

import itertools
import re
from typing import Any, Iterable, Iterator, Mapping, NamedTuple

import numpy as np

from loaders.errors import DamagedContent, DatasetError, NoCaptions, Unclear
from loaders.sources import account
from loaders.sources.account import Reason
from loaders.sources.captions import NO_CAPTIONS
from loaders.sources.columns import USUAL_FILE_COLUMNS, Column, Columns, plain_name
from loaders.sources.pairing import filled_in
from loaders.sources.prose import count_matching, lines_of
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
_RESERVED = re.compile("[\0\x1e\x1f]")  # `SampleTable.texts` keeps captions apart with these.
_MODEL_TURNS = ("gpt", "assistant")
_ROWS_LOOKED_AT = 100
_CHARACTERS_LOOKED_AT = 200  # of each cell
_DEEPEST_FIELD = 3  # the most dots in the name of a nested field


class TooLong(DamagedContent):
    """A caption is over the limit. Unlike a cell of the wrong type, that costs only its own sample."""


class Fault(NamedTuple):
    """What is wrong with one cell."""

    place: str  # names the cell in a message
    damage: DamagedContent


class Texts(NamedTuple):
    """Each row's captions as `SampleTable.texts` holds them, and what is wrong with some of the rows that have none."""

    texts: list[str]
    faults: dict[int, Fault]


def _candidate_groups(columns: Columns) -> Iterator[list[str]]:
    """Yields groups of columns that may hold the captions, the likeliest first.

    Those of one group are equally likely, and a group may be empty. The later groups take more reading to find.
    """
    usual = columns.named(USUAL_TEXT_COLUMNS)
    if usual and usual == columns.named(["prompt"]) and _holds_turns(columns[usual[0]]):
        yield columns.named(_ANSWER_COLUMNS)[:1]  # The prompt is only a chat's first turns.
    yield usual
    yield [name for name in columns.named(_RARER_TEXT_COLUMNS) if not _is_a_files_title(columns[name])]
    for name in _LATER_TEXT_COLUMNS:
        yield columns.named([name])
    fields = text_fields(columns)
    nested = [name for name in fields if "." in name and plain_name(name.rpartition(".")[2]) in USUAL_TEXT_COLUMNS]
    yield nested[:1]
    yield [name for name in fields if _SAYS_CAPTION.fullmatch(plain_name(name)) and reads_as_words(columns[name])]


def usual_names(columns: Columns) -> Iterator[str]:
    """Yields every column whose name says that it may hold the captions, the likeliest first."""
    return itertools.chain.from_iterable(_candidate_groups(columns))


def likeliest_names(columns: Columns) -> list[str]:
    """Returns the columns that are likeliest to hold the captions: none, one, or several that are equally likely."""
    return next(filter(None, _candidate_groups(columns)), [])


def caption_column(columns: Columns, text: str | None) -> Column | None:
    """Returns a table's column of captions: the one that `text` names, else the one with a usual name, else None."""
    if text:
        return columns[text]
    names = likeliest_names(columns)
    if len(names) > 1:
        raise Unclear(f"{columns.path}: any of the columns {names} could hold the captions", *text_choices(names))
    return columns[names[0]] if names else None


def no_caption_column(columns: Columns, request: Request) -> NoCaptions:
    """Returns the refusal of a table in which no column's name says that it holds the captions."""
    file_columns = columns.named([*USUAL_FILE_COLUMNS, *map(plain_name, request.places.values())])
    fields = [
        name for name in text_fields(columns) if name not in file_columns and not name.endswith(("file_name", ".path"))
    ]
    message = f"{columns.path}: none of the columns {columns.names} has a usual name for captions"
    error = NoCaptions(message, *text_choices(fields), NO_CAPTIONS)
    error.may_have_some = any(reads_as_words(columns[name]) for name in fields if name not in request.columns)
    return error


def text_choices(names: Iterable[str]) -> list[dict[str, Any]]:
    """Returns a refusal's choices that take the captions from each of these places."""
    return [{"text": name} for name in names]


def text_fields(columns: Columns) -> list[str]:
    """Returns the columns, and the fields of nested ones, that hold text."""
    fields = []
    for name in columns.names:
        if name not in (*columns.embedded, "__key__"):
            for cell in columns.head(name, _ROWS_LOOKED_AT):
                fields += _text_fields_in(name, cell)
    return list(dict.fromkeys(fields))


def _text_fields_in(name: str, cell: Any) -> list[str]:
    """Returns a cell's name if it holds text or a list of texts, or the dotted names of its fields that do."""
    if isinstance(cell, Mapping):
        if name.count(".") >= _DEEPEST_FIELD:
            return []
        return [field for key, value in cell.items() for field in _text_fields_in(f"{name}.{key}", value)]
    if isinstance(cell, list) and cell:
        cell = cell[0]
    return [name] if isinstance(cell, str) and cell.strip() else []


def reads_as_words(column: Column) -> bool:
    """Whether half of a column's first cells hold several words, which scores, checksums and paths do not."""
    texts = [str(cell)[:_CHARACTERS_LOOKED_AT] for cell in column.cells[:_ROWS_LOOKED_AT] if cell is not None]
    return bool(texts) and count_matching(_WORDS.search, texts) >= len(texts) / 2


def _holds_turns(column: Column) -> bool:
    """Whether a column's first cell is the turns of a chat."""
    first = column.cells[0]
    return isinstance(first, list) and any(isinstance(turn, Mapping) and "role" in turn for turn in first)


def _is_a_files_title(column: Column) -> bool:
    """Whether most of a column's first cells are such as DSC_0042 or a.jpg, which photo sites give as titles."""
    if plain_name(column.name) != "title":
        return False
    titles = [cell[:_CHARACTERS_LOOKED_AT] for cell in column.cells[:_ROWS_LOOKED_AT] if isinstance(cell, str) and cell]
    return count_matching(_FILE_NAME.fullmatch, titles) > len(titles) / 2


def texts_of(column: Column, joins_prose: bool = True) -> Texts:
    """Returns a column's captions. A list is several to choose from, but a list of tags is one."""
    cells = column.texts()
    if not column.has_lines and _need_only_stripping(cells):
        return Texts(list(map(str.strip, cells)), {})
    texts = [""] * len(cells)
    faults = {}
    between_items = ", " if _TAGS.search(column.name) else BETWEEN_CAPTIONS
    for row, cell in enumerate(cells):
        separator = between_items if isinstance(cell, list) else BETWEEN_CAPTIONS
        if column.has_lines and isinstance(cell, str):
            cell = lines_of(cell, joins_prose)
        try:
            texts[row] = separator.join(_captions_in(cell))
        except DamagedContent as damage:
            faults[row] = Fault(column.where(row), damage)
    return Texts(texts, faults)


def _need_only_stripping(cells: list[Any]) -> bool:
    """Whether all cells are printable strings within the limit, as those of most columns are."""
    if set(map(type, cells)) != {str}:
        return False
    are_short = max(map(len, cells)) <= MAX_CAPTION_BYTES // 4  # A character takes at most four bytes.
    return are_short and all(map(str.isprintable, cells))


def first_texts(columns: Columns, names: Iterable[str]) -> Texts:
    """Returns each row's captions from the first of the named columns in which it has any.

    It is for samples that each bring their own JSON file, and so may each use another name.
    """
    texts = [""] * columns.count
    faults: dict[int, Fault] = {}
    for column in filter(None, map(columns.find, names)):
        later = texts_of(column)
        faults = {**later.faults, **faults}
        texts = filled_in(texts, later.texts)
        if all(texts):
            break
    return Texts(texts, {row: fault for row, fault in faults.items() if not texts[row]})


def give_captions(table: SampleTable, found: Texts, keep_uncaptioned: bool, one_file_each: bool = False) -> None:
    """Puts captions into a table, and marks the rows that lack one or have a faulty one.

    A cell of the wrong type stops the run, unless the captions have `one_file_each`. Then only its sample is lost.
    """
    is_usable = table.is_usable()
    for row, (place, damage) in found.faults.items():
        costs_only_its_sample = one_file_each or isinstance(damage, TooLong)
        if is_usable[row] and not costs_only_its_sample:
            raise DatasetError(f"{place}: {damage}")
        table.lose([row], Reason(account.BROKEN_RECORD, damage))
    table.texts = Strings(found.texts)
    if not keep_uncaptioned:
        is_uncaptioned = is_usable & table.texts.are_blank() & table.caption_files.are_blank()
        table.lose(np.flatnonzero(is_uncaptioned), account.NO_CAPTION)
    table.has_captions = True


def give_caption_files(table: SampleTable, paths: list[str], keep_uncaptioned: bool) -> None:
    """Gives each row of a table its caption file, or "", and marks the rows that lack one."""
    table.caption_files = Strings(paths)
    give_captions(table, Texts([""] * len(table), {}), keep_uncaptioned)


def _captions_in(cell: Any) -> list[str]:
    """Returns a cell's captions, stripped and without the blank ones."""
    # pandas writes a missing cell as NaN, which alone differs from itself.
    items = [item for item in as_list(cell) if item is not None and item == item]
    if not _are_all(items, str):
        if _are_all(items, Mapping):
            items = _texts_in_records(items)
        if not _are_all(items, str):
            raise DamagedContent(f"a caption must be a string or a list of strings, not {cell!r:.160}")
    captions = list(filter(None, map(_clean, items)))
    if len("".join(captions).encode()) > MAX_CAPTION_BYTES:
        raise TooLong(f"its caption is over {MAX_CAPTION_BYTES:,} bytes")
    return captions


def as_list(cell: Any) -> list[Any]:
    """Returns a cell that is a list as it is, and any other in a list of one."""
    return cell if isinstance(cell, list) else [cell]


def _are_all(items: list[Any], kind: type) -> bool:
    return all(isinstance(item, kind) for item in items)


def _clean(text: str) -> str:
    """Returns a text stripped, and without the characters that a table cannot hold."""
    if not text.isprintable():  # JSON can spell half of a surrogate pair, which no tokenizer takes.
        text = _RESERVED.sub(" ", text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.strip()


def _texts_in_records(records: list[Mapping[str, Any]]) -> list[Any]:
    """Returns Karpathy's sentences, or the model's first turn in a chat. Its later turns answer other questions."""
    for record in records:
        speaker = record.get("from") or record.get("role")
        if speaker in _MODEL_TURNS:
            return [_text_of_turn(record.get("value") or record.get("content"))]
    sentences = list(map(_sentence_in, records))
    is_chat = all(record.keys() & {"value", "content"} and record.keys() & {"from", "role"} for record in records)
    if is_chat and not any(sentences):  # The model says nothing in it.
        return []
    return sentences


def _sentence_in(record: Mapping[str, Any]) -> Any:
    """Returns the first of a record's usual fields for a sentence that is not empty, or None."""
    values = map(record.get, ("raw", *USUAL_TEXT_COLUMNS))
    return next(filter(None, values), None)


def _text_of_turn(content: Any) -> Any:
    """Returns a turn's text. Of typed parts, such as `{"type": "image"}`, only the texts count."""
    if isinstance(content, list) and _are_all(content, Mapping):
        return " ".join(part["text"] for part in content if isinstance(part.get("text"), str))
    return content or ""
