"""`cache`: lists what caches, shard indexes and remembered headers hold, and reclaims what is stale."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import re
from collections import defaultdict
from datetime import datetime, timezone
from typing import Any, Iterator, Mapping, Sequence

from loaders.cli.flags import Flag, parse_flags, path, with_defaults
from loaders.cli.settings import JSON
from loaders.diagnostics import CacheItem, list_caches
from loaders.errors import SettingError
from loaders.formatting import format_bytes
from loaders.printable import printable

log = logging.getLogger("loaders")

_HOUR = 3600
_SECONDS_IN = {"h": _HOUR, "d": 86_400, "w": 604_800}
_COUNTED = {"index": "samples", "headers": "files", "shard": "shards"}  # A cache's store counts its entries.


def _age(name: str, text: str) -> float:
    """Parses an age, and returns its seconds."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([hdw])", text.lower()):
        seconds = float(match[1]) * _SECONDS_IN[match[2]]
        if seconds >= _HOUR:
            return seconds
    raise SettingError(
        f"{name} must be an age such as 12h, 30d or 8w, not {text!r}. The least is 1h, since a running job may be "
        "using anything newer"
    )


_FLAGS = {
    "folders": Flag("of caches or indexes (default: the user's cache)", path, (), {"nargs": "*"}),
    "remove_unused": Flag("remove what was last used longer ago than this, such as 12h, 30d or 8w", _age),
    "remove_drafts": Flag("remove what killed writers left behind", None),
    "dry_run": Flag("only say what would be removed", None, False),
    "json": JSON,
}


def main(arguments: Sequence[str]) -> int:
    given = parse_flags(
        arguments,
        _FLAGS,
        prog="loaders cache",
        description="Lists caches, shard indexes and remembered headers. It removes nothing unless asked, and never "
        "what a running job uses. Exits with 1 if something could not be removed.",
    )
    settings = with_defaults(given, _FLAGS)
    draft_age = _HOUR if settings.remove_drafts else settings.remove_unused
    listing = list_caches(*settings.folders)
    items = {item.path: item for item in itertools.chain(*listing.values())}  # The folders may overlap.
    actions = {}  # what became of each item
    for item in items.values():
        age = draft_age if item.kind == "draft" else settings.remove_unused
        actions[item] = _prune(item, age, settings.dry_run)
    report = {
        "folders": list(map(str, listing)),
        "items": [_as_json(item, action) for item, action in actions.items()],
        "bytes": sum(item.size for item in actions),
        "reclaimed_bytes": sum(item.size for item in actions if actions[item] in ("removed", "would remove")),
        "dry_run": settings.dry_run,
    }
    if settings.json:
        print(json.dumps(report))
    else:
        for line in _lines(report, actions, is_pruning=draft_age is not None):
            print(printable(line))
    return int("failed" in actions.values())


def _as_json(item: CacheItem, action: str) -> dict[str, Any]:
    return {
        "kind": item.kind,
        "path": str(item.path),
        "version": item.version,
        "bytes": item.size,
        "count": item.count,
        "last_use": datetime.fromtimestamp(item.last_use, timezone.utc).isoformat(timespec="seconds"),
        "settings": item.settings,
        "action": action,
    }


def _prune(item: CacheItem, age: float | None, is_dry_run: bool) -> str:
    """Removes an item that has not been used for `age` seconds, and returns what became of it."""
    if not (age and item.is_stale(age)):
        return "kept"
    if is_dry_run:
        return "would remove"
    try:
        return "removed" if item.remove(age) else "kept"
    except OSError as error:
        log.warning("cannot remove %s: %s", item.path, error.strerror or error)
        return "failed"


def _lines(report: dict[str, Any], actions: Mapping[CacheItem, str], is_pruning: bool) -> Iterator[str]:
    """Yields the report as text: each folder with its items, and then the total."""
    if not actions:
        folders = " or ".join(report["folders"]) or "the user cache"
        yield f"no cache, index or remembered headers in {folders}"
        return
    for folder, items in itertools.groupby(actions, lambda item: item.path.parent):
        yield str(folder)
        groups = defaultdict(list)  # Shards that have the same action share a line, since there may be thousands.
        for item in items:
            name = "shard-*.npz" if item.kind == "shard" else item.path.name
            groups[name, actions[item]].append(item)
        for (name, action), group in groups.items():
            yield _line(name, action, group)
    total = f"{format_bytes(report['bytes'])} in all"
    if is_pruning:
        reclaimed = "would be reclaimed" if report["dry_run"] else "reclaimed"
        total += f", of which {format_bytes(report['reclaimed_bytes'])} {reclaimed}"
    yield total


def _line(name: str, action: str, items: list[CacheItem]) -> str:
    """Returns the line on one item, or on several shards."""
    first = items[0]
    count = ""
    if first.count is not None:
        count = f"{first.count * len(items):,} {_COUNTED.get(first.kind, 'entries')}"
    size = format_bytes(sum(item.size for item in items))
    used = datetime.fromtimestamp(max(item.last_use for item in items))
    line = f"  {first.kind:<10} {size:>7} {count:>18}  used {used:%Y-%m-%d %H:%M}  {name}"
    with contextlib.suppress(LookupError, TypeError, ValueError):  # Only a store of pictures or latents has sizes.
        sides, buckets = json.loads(first.settings["sizes"])
        line += "  buckets" if buckets else "  {}x{}".format(*sides)
    if action != "kept":
        line += f"  {action}"
    return line
