"""Which column or field holds the captions, and a cell's captions. Tables, JSON files and shards share these rules."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from loaders.errors import DamagedContent, NoCaptions
from loaders.sources.captions import MAX_CAPTION_BYTES
from loaders.sources.reasons import UNCAPTIONED_HINT
from loaders.sources.request import Request
from loaders.sources.tables.table import Table, plain_name

USUAL_TEXT_COLUMNS = ("caption", "captions", "text", "prompt", "instruction")
_RARER_TEXT_COLUMNS = ("description", "title", "alt")
_LATER_TEXT_COLUMNS = ("txt", "sentences", "sentence", "conversations", "messages", "comment", "tags")
_TIERS = (USUAL_TEXT_COLUMNS, _RARER_TEXT_COLUMNS, *((name,) for name in _LATER_TEXT_COLUMNS))
_ABOUT_THE_FILE = {
    *("license", "licence", "url", "uri", "link", "id", "uid", "uuid", "key", "hash", "md5", "sha256", "sha1"),
    *("split", "path", "file", "filename", "source", "author", "artist", "owner", "user", "date", "status", "format"),
}
_MODEL_TURNS = ("gpt", "assistant")
_RECORDS_LOOKED_AT = 100


def is_caption_name(name: str) -> bool:
    return plain_name(name) in USUAL_TEXT_COLUMNS


def text_column(table: Table, request: Request, last_resort: Sequence[str] = ()) -> str | None:
    """Its name, which has a dot if it lies in a column of records. `last_resort` are the other columns of text."""
    if not request.reads_text:
        return None
    if request.text:
        return table.find(request.text) or _nested(table, [request.text]) or table.name(request.text)
    for tier in _TIERS[: None if request.rules > 1 else 2]:
        if text := table.usual_column(tier, "text="):
            return text
    if request.rules > 1 and (text := _nested(table, USUAL_TEXT_COLUMNS)):
        return text
    if request.keep_uncaptioned:
        return None
    if len(last_resort) == 1 and (
        request.rules == 1 or _ABOUT_THE_FILE.isdisjoint(plain_name(last_resort[0]).split("_"))
    ):
        return last_resort[0]
    raise NoCaptions(
        f"{table.path}: none of the columns {list(table.columns)} has a usual name for captions; "
        f"choose one with text={UNCAPTIONED_HINT}"
    )


def _nested(table: Table, wanted: Sequence[str]) -> str | None:
    """A field of a column of records, by its own name or as "column.field"."""
    for name in [name for name in table.columns if name not in table.embedded]:
        records = [cell for cell in table.columns[name][:_RECORDS_LOOKED_AT] if isinstance(cell, Mapping)]
        for inner in (each[len(name) + 1 :] if each.startswith(f"{name}.") else each for each in wanted):
            if any(_field(record, inner) is not None for record in records):
                return f"{name}.{inner}"
    return None


def caption_cells(table: Table, text: str) -> Sequence[Any]:
    """The cells of what `text_column` chose, with classes by name."""
    if name := table.find(text):
        names = dict(enumerate(table.classes.get(name, ())))
        return list(map(names.get, table.columns[name])) if names else table.columns[name]
    outer = max((name for name in table.columns if text.startswith(f"{name}.")), key=len, default=text)
    return [_field(cell, text[len(outer) + 1 :]) for cell in table.column(outer)]


def caption_in(record: Mapping[str, Any], text: str | None, rules: int) -> Any:
    """For a sample's own JSON file."""
    if rules == 1:
        return next((record[name] for name in ([text] if text else USUAL_TEXT_COLUMNS) if name in record), None)
    names = [text] if text else [name for tier in _TIERS for name in tier]
    return next((cell for name in names if (cell := _field(record, name)) is not None), None)


def _field(record: Any, name: str) -> Any:
    if not isinstance(record, Mapping):
        return None
    if name in record:
        return record[name]
    for other in record:
        if len(other) >= len(name) and plain_name(other) == plain_name(name):
            return record[other]
    outer, dot, inner = name.partition(".")
    return _field(_field(record, outer), inner) if dot else None


def caption_variants(cell: Any) -> list[str]:
    """Those that are not blank."""
    variants = list(filter(None, stripped_variants(cell)))
    if sum(map(len, variants)) > MAX_CAPTION_BYTES:
        raise DamagedContent(f"its caption is over {MAX_CAPTION_BYTES:,} bytes")
    return variants


def stripped_variants(cell: Any) -> list[str]:
    variants = cell if isinstance(cell, (list, tuple)) else [cell]
    # pandas writes a missing cell as NaN, which alone differs from itself.
    variants = [each for each in variants if each is not None and not (isinstance(each, float) and each != each)]
    if not all(isinstance(variant, str) for variant in variants):
        variants = _spoken(variants, cell)
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return [
        (text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")).strip()
        for text in variants
    ]


def _spoken(records: Sequence[Any], cell: Any) -> list[str]:
    """Karpathy's sentences, or the model's first turn in a conversation. Later turns answer other questions."""
    if all(isinstance(each, Mapping) for each in records):
        turns = [each for each in records if each.get("from", each.get("role")) in _MODEL_TURNS]
        if turns:
            texts = [turns[0].get("value", turns[0].get("content"))]
        else:
            texts = [next(filter(None, map(each.get, ("raw", *USUAL_TEXT_COLUMNS))), None) for each in records]
        if all(isinstance(text, str) for text in texts):
            return texts
    raise DamagedContent(f"a caption must be a string or a list of strings, not {cell!r:.80}")
