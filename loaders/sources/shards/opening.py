"""Finds shards' stored index, or builds it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import xxhash

from loaders.errors import DatasetError, SettingError, StorageError
from loaders.parallel.cpus import default_workers
from loaders.parallel.spread import on_threads
from loaders.sources import account
from loaders.sources.account import Account
from loaders.sources.caption_cells import first_texts, no_caption_column, usual_names
from loaders.sources.columns import KEY_COLUMNS, Columns
from loaders.sources.request import Request
from loaders.sources.select.closing import nothing_usable
from loaders.sources.select.filters import meeting
from loaders.sources.select.held_out import held_out_rows
from loaders.sources.select.identity import spelled_keys
from loaders.sources.select.join import Join, read_joined
from loaders.sources.select.lookup import Lookup
from loaders.sources.shard_settings import CHOICES, Shards
from loaders.sources.shards.locate import REQUESTS_AT_ONCE, SHARD_ENDINGS, Located, locate_shards
from loaders.sources.shards.older_parts import older_names
from loaders.sources.shards.parquet import holds_samples
from loaders.sources.shards.part import INDEX_VERSION
from loaders.sources.shards.pieces import pieces_of_parts, pieces_of_rows
from loaders.sources.shards.scanning import Scan, scan_missing
from loaders.sources.shards.stored import Stored, open_stored, write_stored
from loaders.sources.shards.table import ShardReader, table_of, unnumbered_of
from loaders.sources.table import BETWEEN_CAPTIONS, SampleTable
from loaders.sources.tables.json_text import existing_file
from loaders.storage.files import status
from loaders.storage.last_use import mark_used
from loaders.storage.locks import taking_turns
from loaders.storage.paths import exists, is_folder
from loaders.storage.privacy import readers_of
from loaders.storage.shard_file import ShardFile
from loaders.storage.streams import file_digest
from loaders.storage.user_cache import cache_folder


def is_shard(path: str, request: Request) -> bool:
    """Whether a local file is a tar, or Parquet that holds its pictures."""
    if path.lower().endswith(".parquet"):
        return holds_samples(ShardFile(path, path, status(path).st_size, ""), request)
    return path.lower().endswith(SHARD_ENDINGS)


def shards_table(path: str, request: Request, settings: Shards) -> SampleTable:
    if request.root is not None:
        raise SettingError("shards hold their own files, so root= cannot apply to them")
    located = locate_shards(path, settings, request.held_out)
    index = _Index(located, request, settings)
    stored = index.filtered() if settings.chooses_samples else index.whole()
    table = index.table(stored)
    table.has_captions = request.reads_text
    if contents := stored.facts.get("contents"):  # A row's number stands for a sample only while these stay the same.
        table.settings["contents"] = contents
    table.account = _account(located, stored.facts)
    table.account.unnumbered = unnumbered_of(table, stored)
    return table


class _Index:
    """The stored indexes of some shards. Their names follow from stamps and settings, never from where shards are."""

    def __init__(self, located: Located, request: Request, settings: Shards) -> None:
        self._located = located
        self._settings = settings
        self._needs_text = not request.keep_uncaptioned
        # With replacement captions, the shards need none of their own.
        self._request = dataclasses.replace(request, keep_uncaptioned=not self._needs_text or bool(settings.captions))
        own = str(cache_folder() / "indexes")
        given = os.path.abspath(os.path.expanduser(settings.index or own))
        # An index that is only there to be read may be an earlier release's, so what is new goes to the user's cache.
        self._folders = [given, own] if is_folder(given) and not os.access(given, os.W_OK) else [given]
        self._scans = list(on_threads(self._scan_of, located.shards, REQUESTS_AT_ONCE))
        parts = [[scan.shard.name, *map(os.path.basename, (scan.path, *scan.older))] for scan in self._scans]
        self._facts = [parts, request.text, request.reads_text, self._request.keep_uncaptioned]
        # The parts are what spares a second reading when a shard is added, so they are in use too.
        mark_used([path for scan in self._scans for path in (scan.path, *scan.older)])

    def _scan_of(self, shard: ShardFile) -> Scan:
        request = self._request
        stamps = shard.stamps()
        entries = [*request.places.items(), *request.patterns.items()]
        kinds = map(sorted, (request.optional, request.unaligned, request.arrays))
        text = [] if shard.is_parquet else [request.text, request.encoding]
        path = self._path(_name("shard", INDEX_VERSION, stamps[1], entries, *kinds, *text) + ".npz")
        names = older_names(shard, stamps, request)
        older = (f"{self._folders[0]}/{_name('shard', *name)}.npz" for name in names)
        return Scan(shard, request, path, list(filter(exists, older)))

    def _path(self, name: str) -> str:
        paths = [f"{folder}/{name}" for folder in self._folders]
        return next(filter(exists, paths[:-1]), paths[-1])

    def _stored(
        self, facts: list[Any], make: Callable[[dict[str, Any]], Iterator[dict[str, Any]]], captions: Sequence[str] = ()
    ) -> Stored:
        """Returns the index that these facts name. If it is missing or damaged, `make` gives its pieces.

        A new one is for those who may read the shards and the `captions` files.
        """
        path = self._path(_name("set", INDEX_VERSION, *facts))
        if stored := open_stored(path):
            return stored
        with _writing_to(os.path.dirname(path)):
            described: dict[str, Any] = {}
            pieces = make(described)
            with taking_turns(f"{path}.lock"):
                if open_stored(path) is None:
                    shards = self._located.shards
                    readers = readers_of([*captions, *(shard.location for shard in shards)])
                    write_stored(path, pieces, described, shards[0].is_parquet, readers)
            return Stored(path)

    def whole(self) -> Stored:
        """Returns the index of all captioned samples."""

        def make(facts: dict[str, Any]) -> Iterator[dict[str, Any]]:
            scan_missing(self._scans, default_workers(processes=True), self._settings.ray)
            facts["contents"] = _content_digests(self._scans)
            return pieces_of_parts(self._scans, self._request, facts)

        return self._stored(self._facts, make)

    def filtered(self) -> Stored:
        """Returns the index of the samples that `Shards` chooses, through the filter and the join of any source.

        The others have no row there, so runs are as long as ever, and a later opening has nothing to compute.
        """
        settings = self._settings

        def make(facts: dict[str, Any]) -> Iterator[dict[str, Any]]:
            replacements = settings.captions and _read_captions(settings.captions, self._request.encoding)
            whole = self.whole()
            table = self.table(whole)
            table.account.held_out_shards = self._located.account.held_out_shards
            lookup = Lookup(table)
            facts.update({name: value for name, value in whole.facts.items() if name != "seal"})
            sizes, numbers = whole.facts["headers"], whole.array("header0")
            fits = [
                _fits(size if self._request.first not in self._request.arrays else (1, 1), settings) for size in sizes
            ]
            passes = np.array(fits)[numbers] & meeting(settings.where, lookup, table.is_usable(), table.root)
            is_held_out = held_out_rows(table, lookup, settings.where)
            facts["has_dropped_training"] = bool(is_held_out.any() and (~is_held_out & ~passes).any())
            texts = None
            if replacements:
                join = Join(replacements, table, lookup, None)
                join.check()
                found = zip(join.rows.tolist(), join.peek("caption").cells, table.texts)  # type: ignore[union-attr]
                texts = [old if row < 0 else new for row, new, old in found]
                used = len(set(join.rows.tolist()) - {-1})
                facts["notes"].append(
                    f"{used:,} captions were replaced, and {replacements.count - used:,} keys matched nothing"
                )
            shards = [shard.name for shard in self._located.shards]
            return pieces_of_rows(whole, shards, passes, texts, self._needs_text, facts)

        where = {
            name: sorted(map(repr, rule)) if isinstance(rule, CHOICES) else repr(rule)
            for name, rule in settings.where.items()
        }
        files = [existing_file(settings.captions)] if settings.captions else []
        captions = settings.captions and file_digest(files[0])
        choice = [settings.min_side, settings.max_aspect, sorted(where.items()), captions, self._needs_text]
        return self._stored([*self._facts, self._request.encoding, choice], make, files)

    def table(self, stored: Stored) -> SampleTable:
        root = self._located.root
        if len(stored.array("run")):
            return table_of(ShardReader(root, stored, self._scans, self._settings))
        skipped = stored.facts["skipped"]
        if any(file.kind == account.NO_CAPTION for file in skipped) and not self._settings.captions:
            part = next(part for part in map(Scan.part, self._scans) if len(part))
            error = no_caption_column(part.columns(root), self._request)
            advice = "" if part.file_columns else ". Unpack a tar whose captions are in a table or in other folders"
            error.args = (f"{nothing_usable(root, skipped).args[0]}. {error.args[0]}{advice}",)
            raise error
        raise nothing_usable(root, skipped)


def _content_digests(scans: Sequence[Scan]) -> dict[str, str]:
    """Returns a digest of each Parquet shard's pictures, in their order. No filter or caption changes it."""
    parquet = (scan for scan in scans if scan.shard.is_parquet)
    return {
        scan.shard.name: xxhash.xxh3_64_hexdigest(scan.part().places["checksum"][:, :1].tobytes()) for scan in parquet
    }


def _fits(size: Sequence[int], settings: Shards) -> bool:
    shorter, longer = min(size, default=0), max(size, default=0)
    if not longer:  # The sample has no picture.
        return True
    return shorter >= settings.min_side and (settings.max_aspect is None or longer <= settings.max_aspect * shorter)


def _read_captions(path: Any, encoding: str | None) -> Columns:
    """Returns a table of replacement captions with one row for each key. A key that comes again has several."""
    columns = read_joined(path, None, encoding)
    names = list(usual_names(columns))
    found = first_texts(columns, names or [columns["caption"].name])
    if found.faults:
        place, damage = found.faults[min(found.faults)]
        raise DatasetError(f"{place}: {damage}")
    captions: dict[str, list[str]] = {}
    for key, text in zip(spelled_keys(columns[(columns.named(KEY_COLUMNS) or ["key"])[0]]), found.texts):
        captions.setdefault(key, []).extend(filter(None, [text]))
    cells = {"key": list(captions), "caption": list(map(BETWEEN_CAPTIONS.join, captions.values()))}
    return Columns.of_cells(columns.path, cells, lambda _: columns.path)


def _account(located: Located, facts: dict[str, Any]) -> Account:
    """Adds what the index has skipped. A shard that is absent or cut off has lost what an average one holds."""
    own = located.account
    own.skipped += facts["skipped"]
    own.notes += facts["notes"]
    own.dropped = facts["dropped"]
    own.has_dropped_training = facts.get("has_dropped_training", False)
    held = dict(zip((shard.name for shard in located.shards), facts["held"]))
    own.metadata.update(held)
    cut = {file.path for file in own.skipped if file.kind == account.CUT_SHARD}
    whole = [count for name, count in held.items() if count and name not in cut]
    own.has_whole_shard = bool(whole)
    average = -(-sum(whole) // len(whole)) if whole else max(held.values())
    own.weights = {name: max(1, average - held.get(name, 0)) for name in (*cut, *located.absent)}
    return own


def _name(kind: str, version: int, *facts: Any) -> str:
    return f"{kind}-v{version}-{xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())}"


@contextlib.contextmanager
def _writing_to(folder: str) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(
            f"cannot write the index in {folder}: {error.strerror or error}; choose another folder with Shards(index=)"
        ) from error
