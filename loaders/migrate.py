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
_KEY_OF_SOURCE = 4  # Its index in a saved source. The key "#" says that the samples are only numbered.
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
    _forget_rules(details["set"])
    for stretch in details["earlier"]:
        _forget_rules(stretch["set"])
    return details


def _forget_rules(saved_set: dict[str, Any] | None) -> None:
    """Removes the setting `rules` from each source of a saved set."""
    if saved_set and saved_set["made_with"]:
        for settings in saved_set["made_with"].get("sources", ()):
            settings.pop("rules", None)


def _complete_sources(sources: list[list[Any]], fingerprint: Mapping[str, Any]) -> None:
    """Adds each source's selection and contents, as far as the fingerprint tells them."""
    filters = _of_each_source(fingerprint.get("filter"), len(sources))
    records = _of_each_source(fingerprint.get("records"), len(sources))
    templates = _of_each_source(fingerprint.get("text"), len(sources))
    for source, filter_text, records_digest, template in zip(sources, filters, records, templates):
        selection = filter_text.rpartition(" ")[2]
        contents = ""
        if source[_KEY_OF_SOURCE] == "#" and records_digest:
            what_was_hashed = b"'no captions'" if template else b"'captions'"
            contents = f"{xxhash.xxh3_64_hexdigest(what_was_hashed)[:8]}:{records_digest[:8]}"
        source += [selection, contents]


def _of_each_source(value: Any, count: int) -> list[Any]:
    """Returns a fingerprint's value for each source, or "". A long list was cut short, and tells nothing."""
    if count == 1:
        return [value or ""]
    if isinstance(value, list):
        return [item or "" for item in value]
    return [""] * count


# Caches. A record of version 1 has the height in word 5 and the width in word 6. Today's has both sides in word 5,
# and a salt in word 6.


def upgrade_cache_records(words: np.ndarray, version: int) -> None:
    """Turns rows of an index into today's, in place. Those of version 1 get the salt 0, which selects its checksum."""
    if version == 1:
        words[:, 5] |= words[:, 6] << 32
        words[:, 6] = 0


def downgrade_cache_records(words: np.ndarray, version: int) -> None:
    """Turns today's rows into those of an index of this version, in place.

    An old entry that gets another key is recorded in its own index.
    """
    if version == 1:
        words[:, 6] = words[:, 5] >> 32
        words[:, 5] &= 0xFFFFFFFF


# Headers


def header_groups(version: int, files: Any) -> Any:
    """Returns a line's files as today's lines list them: each header, with the stamps of the files that have it."""
    if version > 1:
        return files
    groups = []
    for path, (status, header) in files.items():
        size, modified, changed = status[:3]
        groups.append((header, [f"{size} {modified} {changed} {path}"]))
    return groups


# Shards' parts. A whole index of an earlier version is never read, since it is made again from the parts.

_CAPTION_NOTE = re.compile(r"caption from '(.*?)'")


def older_part_keys(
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
) -> dict[int, list[Any]]:
    """Returns the version of each earlier part that could serve these settings, with the key that named its file.

    The later version comes first. `stamps` are the shard's, for versions 1 and 2. `kinds` are the optional, the
    unaligned and the array entries.
    """
    in_both = [list(places.items()), text], is_parquet and keeps_uncaptioned
    new_in_2: list[Any] = [list(patterns.items()), *map(sorted, kinds), encoding]
    if not any(new_in_2):
        new_in_2 = []
    keys = {2: [stamps[1], *in_both, new_in_2, 2, is_parquet and reads_text]}
    # Version 1 kept too little for columns, and knew of nothing but pictures.
    if set(columns) <= {text} and reads_text and not new_in_2:
        keys[1] = [stamps[0], *in_both]
    return keys


def part_fields(old: dict[str, Any], entries: Sequence[str], text: str | None, between: str) -> dict[str, Any] | None:
    """Returns the fields of today's part, from one of version 1 or 2, or None if that kept too little.

    `entries` are the pictures that are asked for, and `text` is the caption's column. The result also has "texts":
    each sample's captions as that release chose them, with `between` between them.
    """
    if old.get("legacy"):  # Some of its captions were read as Windows-1252.
        return None
    slots = old.get("entries", entries)
    fields = {
        "names": {slot: [names[index] for names in old["names"]] for index, slot in enumerate(slots)},
        "headers": old.get("headers", {}),
        "extents": old["extents"],
        "geometry": old["geometry"],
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
        fields["geometry"] = np.pad(old["geometry"], ((0, 0), (0, 2)))  # It lacks the original sizes.
    if old["columns"]:  # Parquet
        first_column = fields["file_columns"][entries[0]]
        fields["unread"] = [*old.get("unread", ()), f"{first_column}.path"]
        _, keys = json.loads(fields["metadata"].get("__key__", "[[], null]"))
        if keys == fields["names"][entries[0]]:  # They are only the rows' numbers.
            del fields["metadata"]["__key__"]
    return fields


def _columns_of_version_1(old: Mapping[str, Any], texts: list[str], text: str | None) -> dict[str, bytes] | None:
    """Returns a part's columns, with its captions among them, or None if it kept too little.

    Version 1 kept no captions' files, and no original sizes.
    """
    columns = dict(old["metadata"])
    if "original_width" in columns:
        return None
    if not old["columns"]:  # a tar
        if not all(texts) or not "".join(texts).isascii():
            return None
        columns[text or "txt"] = texts
    elif name := text or "".join(_CAPTION_NOTE.findall(" ".join(old["notes"]))):
        columns[name] = [captions[0] if len(captions) == 1 else captions for captions in old["texts"]]
    return {name: json.dumps([[], cells]).encode() for name, cells in columns.items()}
