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
from typing import Any, Sequence

from loaders.cache.folder import format_bytes
from loaders.cli import flags
from loaders.cli.inventory import DRAFT, PART, RECORD, Held, held_in
from loaders.cli.terminal import printable
from loaders.errors import SettingError
from loaders.storage.last_use import IN_USE_SECONDS
from loaders.storage.user_cache import cache_folder

log = logging.getLogger("loaders")

_SECONDS = {"h": 3600, "d": 86_400, "w": 7 * 86_400}
_UNITS = {"index": "samples", "headers": "files", PART: "shards"}


def main(arguments: Sequence[str]) -> int:
    parser = flags.Parser(
        prog="loaders cache",
        description="Lists caches, shard indexes and remembered headers. It removes nothing unless asked, and never "
        "what a running job uses. Exits with 1 if something could not be removed.",
    )
    parser.add_argument(
        "folders", nargs="*", metavar="FOLDER", help="of a cache or an index; default: the user's cache"
    )
    parser.add_argument(
        "--remove-unused", metavar="AGE", help="remove what was last used longer ago, as 12h, 30d or 8w"
    )
    parser.add_argument("--remove-drafts", action="store_true", help="remove what killed writers left behind")
    parser.add_argument("--dry-run", action="store_true", help="only say what would be removed")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parsed = parser.parse_all(arguments)
    age = None if parsed.remove_unused is None else _age(parsed.remove_unused)
    draft_age = IN_USE_SECONDS if parsed.remove_drafts else age
    folders = [Path(os.path.abspath(os.path.expanduser(flags.path("FOLDER", each)))) for each in parsed.folders]
    folders = folders or list(filter(Path.is_dir, [cache_folder()]))
    found = {held.path: held for folder in folders for held in held_in(folder)}
    ages = {DRAFT: draft_age, RECORD: None}  # A checkpoint of any age may need a record, which cannot be made again.
    items = [_handled(held, ages.get(held.kind, age), parsed.dry_run) for held in found.values()]
    report = {
        "folders": list(map(str, folders)),
        "items": items,
        "bytes": sum(item["bytes"] for item in items),
        "reclaimed_bytes": sum(item["bytes"] for item in items if item["action"] in ("removed", "would remove")),
        "dry_run": parsed.dry_run,
    }
    print(json.dumps(report) if parsed.json else _format(report, is_asked=draft_age is not None))
    return int(any(item["action"] == "failed" for item in items))


def _age(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([hdw])", text.lower())
    seconds = float(match[1]) * _SECONDS[match[2]] if match else 0
    if seconds < IN_USE_SECONDS:
        raise SettingError(
            f"--remove-unused must be an age such as 12h, 30d or 8w, not {text!r}. The least is 1h, since a running "
            "job may be using anything newer"
        )
    return seconds


def _handled(held: Held, age: float | None, is_dry_run: bool) -> dict[str, Any]:
    """Describes it, and removes it if it has not been used for `age` seconds."""
    last_use, size, (count, settings), action = held.last_use(), held.size(), held.content(), "kept"
    if age is not None and time.time() - last_use >= age:
        try:
            action = "would remove" if is_dry_run else "removed" if held.remove(age) else "kept"
        except OSError as error:
            action = "failed"
            log.warning("cannot remove %s: %s", held.path, error.strerror or error)
    return {
        "kind": held.kind,
        "path": str(held.path),
        "version": held.version,
        "bytes": size,
        "count": 1 if held.kind == PART else count,
        "last_use": datetime.fromtimestamp(last_use, timezone.utc).isoformat(timespec="seconds"),
        "settings": settings,
        "action": action,
    }


def _format(report: dict[str, Any], is_asked: bool) -> str:
    lines = []
    for folder, items in itertools.groupby(report["items"], lambda item: os.path.dirname(item["path"])):
        lines += [folder, *map(_line, _with_parts_summed(list(items)))]
    total = f"{format_bytes(report['bytes'])} in all"
    if not lines:
        total = f"no cache, index or remembered headers in {' or '.join(report['folders']) or 'the user cache'}"
    elif is_asked:
        total += f", of which {format_bytes(report['reclaimed_bytes'])} {'would be ' * report['dry_run']}reclaimed"
    return "\n".join(map(printable, [*lines, total]))


def _with_parts_summed(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """An index has a part for each of perhaps thousands of shards."""
    rows = [item for item in items if item["kind"] != PART]
    for action in sorted({item["action"] for item in items if item["kind"] == PART}):
        parts = [item for item in items if (item["kind"], item["action"]) == (PART, action)]
        sums = {"path": "shard-*.npz", "count": len(parts), "bytes": sum(part["bytes"] for part in parts)}
        rows.append({**max(parts, key=lambda part: part["last_use"]), **sums})
    return rows


def _line(item: dict[str, Any]) -> str:
    count = "" if item["count"] is None else f"{item['count']:,} {_UNITS.get(item['kind'], 'entries')}"
    used = datetime.fromisoformat(item["last_use"]).astimezone().strftime("%Y-%m-%d %H:%M")
    words = [
        os.path.basename(item["path"]),
        _size_setting(item["settings"]),
        item["action"] * (item["action"] != "kept"),
    ]
    return f"  {item['kind']:<10} {format_bytes(item['bytes']):>7} {count:>18}  used {used}  " + "  ".join(
        filter(None, words)
    )


def _size_setting(settings: dict[str, Any]) -> str:
    with contextlib.suppress(LookupError, TypeError, ValueError):
        size, buckets = json.loads(settings["sizes"])
        return "buckets" if buckets else "{}x{}".format(*size)
    return ""
