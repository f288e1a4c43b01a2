"""The one module that knows the formats of earlier releases. Each function turns what they stored into today's form.

It reads no files, and knows none of today's classes.
"""

from __future__ import annotations

import json
import re
from typing import Any, Collection, Mapping, Sequence

import numpy as np
import xxhash

from loaders.errors import StateError

# Saved state

_NEW_IN_STATE_3 = "caption column", "contents"  # in the fingerprint
_SPLIT_OF_GET_DATA = re.compile(r"Split\(part='(\w+)', validation=(.*)\)")
_ONLY_SOME_KEYS = (
    "this is an earlier release's state, and only some of its keys are here. torch.distributed.checkpoint loads only "
    "those that today's state has. For this one checkpoint, leave the loader out of that call, convert the checkpoint "
    "with torch.distributed.checkpoint.format_utils.dcp_to_torch_save(folder, 'whole.pt'), and give the loader's "
    "entry of torch.load('whole.pt') to load_state_dict()"
)


def state_details(state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the details that today's state holds as JSON, from state of version 1 or 2."""
    old = json.loads(json.dumps(state, default=dict))  # a copy, of plain dicts and lists
    fingerprint = old["fingerprint"]
    if "global batch" not in fingerprint:
        raise StateError(_ONLY_SOME_KEYS)
    if split := _SPLIT_OF_GET_DATA.fullmatch(fingerprint.get("split", "")):
        fingerprint["split"] = " ".join(split.groups())
    details = {"fingerprint": fingerprint, "earlier": [], "first_step": 0, "loop": {}, "unrecorded": _NEW_IN_STATE_3}
    if old["version"] == 1:
        return {**details, "order": 1, "set": None}
    _complete_sources(old["set"]["sources"], fingerprint)
    details.update(old)
    for each in filter(None, [details["set"], *(stretch["set"] for stretch in old.get("earlier", ()))]):
        for settings in (each["made_with"] or {}).get("sources", ()):
            settings.pop("rules", None)
    return details


def _complete_sources(sources: list[list[Any]], fingerprint: Mapping[str, Any]) -> None:
    """Adds each source's selection and contents, as far as the fingerprint tells them."""
    filters = _of_each_source(fingerprint.get("filter"), len(sources))
    records = _of_each_source(fingerprint.get("records"), len(sources))
    templates = _of_each_source(fingerprint.get("text"), len(sources))
    for source, selection, digest, template in zip(sources, filters, records, templates):
        is_numbered = source[4] == "#"
        part = xxhash.xxh3_64_hexdigest(b"'no captions'" if template else b"'captions'")[:8]
        source.append(selection.rpartition(" ")[2])
        source.append(f"{part}:{digest[:8]}" if is_numbered and digest else "")


def _of_each_source(value: Any, count: int) -> list[Any]:
    """Returns a fingerprint's value for each source, or "". A long list was cut short, and tells nothing."""
    if count == 1:
        return [value or ""]
    if isinstance(value, list):
        return [each or "" for each in value]
    return [""] * count


# Caches. A record of version 1 has a word each for the height and the width, where today's has both sides and a salt.


def upgrade_cache_records(words: np.ndarray, version: int) -> None:
    """Turns rows of an index into today's, in place. Those of version 1 get the salt 0, which selects its checksum."""
    if version == 1:
        words[:, 5] |= words[:, 6] << 32
        words[:, 6] = 0


def downgrade_cache_records(words: np.ndarray, version: int) -> None:
    """Does the reverse. An old entry that gets another key is recorded in its own index."""
    if version == 1:
        words[:, 6] = words[:, 5] >> 32
        words[:, 5] &= 0xFFFFFFFF


# Headers


def header_groups(version: int, files: Any) -> Any:
    """Returns a line's files as today's lines list them: each header, with the stamps of the files that have it."""
    if version > 1:
        return files
    return [(header, [f"{now[0]} {now[1]} {now[2]} {path}"]) for path, (now, header) in files.items()]


# Shards' parts. A whole index of an earlier version is never read, since it is made again from the parts.

_CAPTION_NOTE = re.compile(r"caption from '(.*?)'")


def older_part_names(
    stamps: tuple[str, str],
    *,
    places: Mapping[str, str],
    patterns: Mapping[str, str],
    kinds: Sequence[Collection[str]],
    text: str | None,
    encoding: str | None,
    columns: Sequence[str],
    reads_text: bool,
    keeps_uncaptioned: bool,
    is_parquet: bool,
) -> list[tuple[Any, ...]]:
    """Returns the version, and the facts that named the file, of each earlier part that could serve these settings.

    `stamps` are the shard's, for versions 1 and 2. `kinds` are the optional, the unaligned and the array entries.
    """
    wanted = [list(places.items()), text], is_parquet and keeps_uncaptioned
    further: list[Any] = [list(patterns.items()), *map(sorted, kinds), encoding]
    if not any(further):
        further = []
    names: list[tuple[Any, ...]] = [(2, stamps[1], *wanted, further, 2, is_parquet and reads_text)]
    # Version 1 kept too little for columns, and knew of nothing but pictures.
    if set(columns) <= {text} and reads_text and not further:
        names.append((1, stamps[0], *wanted))
    return names


def part_fields(old: dict[str, Any], entries: Sequence[str], text: str | None, between: str) -> dict[str, Any] | None:
    """Returns the fields of today's part, from one of version 1 or 2, or None if that kept too little.

    `entries` are the pictures that are asked for, and `text` is the caption's column. The result also has "texts":
    each sample's captions as that release chose them, with `between` between them.
    """
    if old.get("legacy"):  # Some of its captions were read as Windows-1252.
        return None
    slots = old.get("entries", entries)
    fields = {
        "names": {slot: [own[place] for own in old["names"]] for place, slot in enumerate(slots)},
        "headers": old.get("headers", {}),
        "places": old["places"],
        "facts": old["facts"],
        "metadata": old["metadata"],
        "skipped": old["skipped"],
        "spelled": old.get("spelled", []),
        "classes": old.get("classes", {}),
        "file_columns": dict(zip(slots, old["columns"])),
        "texts": list(map(between.join, old["texts"])),
    }
    if old["version"] == 1:
        metadata = _columns_of_version_1(old, fields["texts"], text)
        if metadata is None or len(slots) > 1:  # It kept only the first picture's header.
            return None
        fields["metadata"] = metadata
        fields["facts"] = np.pad(old["facts"], ((0, 0), (0, 2)))
    if old["columns"]:
        fields["unread"] = [*old.get("unread", ()), f"{fields['file_columns'][entries[0]]}.path"]
        if json.loads(fields["metadata"].get("__key__", "[[], null]"))[1] == fields["names"][entries[0]]:
            del fields["metadata"]["__key__"]  # Those are the rows' numbers.
    return fields


def _columns_of_version_1(old: Mapping[str, Any], texts: list[str], text: str | None) -> dict[str, bytes] | None:
    """Returns a part's columns, with its captions among them. It kept no captions' files, and no original sizes."""
    columns = dict(old["metadata"])
    if "original_width" in columns:
        return None
    if not old["columns"]:  # a tar
        if not all(texts) or not "".join(texts).isascii():
            return None
        columns[text or "txt"] = texts
    elif name := text or "".join(_CAPTION_NOTE.findall(" ".join(old["notes"]))):
        columns[name] = [own[0] if len(own) == 1 else own for own in old["texts"]]
    return {name: json.dumps([[], cells]).encode() for name, cells in columns.items()}
