"""`cache`: lists what caches, shard indexes and remembered headers hold, and reclaims what is stale."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
import re
import time
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Iterable, Sequence

from loaders.cache.folder import format_bytes
from loaders.cli.flags import Flag, parse_flags, path, with_defaults
from loaders.cli.inventory import DRAFT, PART, RECORD, Held, held_in
from loaders.cli.settings import JSON
from loaders.errors import SettingError
from loaders.printable import printable
from loaders.storage.last_use import IN_USE_SECONDS
from loaders.storage.user_cache import cache_folder

log = logging.getLogger("loaders")

_SECONDS = {"h": 3600, "d": 86_400, "w": 7 * 86_400}
_UNITS = {"index": "samples", "headers": "files", PART: "shards"}


def _age(name: str, text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([hdw])", text.lower())
    if match and (seconds := float(match[1]) * _SECONDS[match[2]]) >= IN_USE_SECONDS:
        return seconds
    raise SettingError(
        f"{name} must be an age such as 12h, 30d or 8w, not {text!r}. The least is 1h, since a running job may be "
        "using anything newer"
    )


_FLAGS = {
    "folders": Flag("of caches or indexes (default: the user's cache)", path, options={"nargs": "*"}),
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
    age = settings.remove_unused
    draft_age = IN_USE_SECONDS if settings.remove_drafts else age
    ages = {DRAFT: draft_age, RECORD: None}  # A checkpoint of any age may need a record, which cannot be made again.
    folders = [os.path.abspath(os.path.expanduser(folder)) for folder in settings.folders or ()]
    if not folders and cache_folder().is_dir():
        folders = [str(cache_folder())]
    found = {held.path: held for folder in folders for held in held_in(Path(folder))}
    items = [_handled(held, ages.get(held.kind, age), settings.dry_run) for held in found.values()]
    report = {
        "folders": folders,
        "items": items,
        "bytes": sum(item["bytes"] for item in items),
        "reclaimed_bytes": sum(item["bytes"] for item in items if item["action"] in ("removed", "would remove")),
        "dry_run": settings.dry_run,
    }
    print(json.dumps(report) if settings.json else _format(report, is_asked=draft_age is not None))
    return int(any(item["action"] == "failed" for item in items))


def _handled(held: Held, age: float | None, is_dry_run: bool) -> dict[str, Any]:
    """Describes it, and removes it if it has not been used for `age` seconds."""
    last_use = held.last_use()
    count, settings = held.content()
    item = {
        "kind": held.kind,
        "path": str(held.path),
        "version": held.version,
        "bytes": held.size(),
        "count": count,
        "last_use": datetime.fromtimestamp(last_use, timezone.utc).isoformat(timespec="seconds"),
        "settings": settings,
        "action": "kept",
    }
    if age and time.time() - last_use >= age:
        try:
            if is_dry_run:
                item["action"] = "would remove"
            elif held.remove(age):
                item["action"] = "removed"
        except OSError as error:
            item["action"] = "failed"
            log.warning("cannot remove %s: %s", held.path, error.strerror or error)
    return item


def _format(report: dict[str, Any], is_asked: bool) -> str:
    if not report["items"]:
        folders = " or ".join(report["folders"]) or "the user cache"
        return printable(f"no cache, index or remembered headers in {folders}")
    lines = []
    for folder, items in itertools.groupby(report["items"], lambda item: os.path.dirname(item["path"])):
        lines += [folder, *map(_line, _with_parts_summed(items))]
    total = f"{format_bytes(report['bytes'])} in all"
    if is_asked:
        reclaimed = "would be reclaimed" if report["dry_run"] else "reclaimed"
        total += f", of which {format_bytes(report['reclaimed_bytes'])} {reclaimed}"
    return "\n".join(map(printable, [*lines, total]))


def _with_parts_summed(items: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns one row for an index's parts that fare alike, since it has one for each of thousands of shards."""
    rows: dict[str, dict[str, Any]] = {}
    for item in items:
        if item["kind"] != PART:
            rows[item["path"]] = item
            continue
        row = rows.setdefault(item["action"], {**item, "path": "shard-*.npz", "count": 0, "bytes": 0})
        row["count"] += 1
        row["bytes"] += item["bytes"]
        row["last_use"] = max(row["last_use"], item["last_use"])
    return list(rows.values())


def _line(item: dict[str, Any]) -> str:
    count = "" if item["count"] is None else f"{item['count']:,} {_UNITS.get(item['kind'], 'entries')}"
    used = datetime.fromisoformat(item["last_use"]).astimezone()
    line = f"  {item['kind']:<10} {format_bytes(item['bytes']):>7} {count:>18}  used {used:%Y-%m-%d %H:%M}"
    action = "" if item["action"] == "kept" else item["action"]
    return "  ".join(filter(None, (line, os.path.basename(item["path"]), _size_setting(item["settings"]), action)))


def _size_setting(settings: dict[str, Any]) -> str:
    with contextlib.suppress(LookupError, TypeError, ValueError):
        size, buckets = json.loads(settings["sizes"])
        return "buckets" if buckets else "{}x{}".format(*size)
    return ""
