"""Finds the stored index of some shards, or builds it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from typing import Any, Callable, Iterator, Sequence, Tuple

import xxhash

from loaders.errors import DatasetError, StorageError
from loaders.parallel.cpus import default_workers
from loaders.parallel.spread import on_threads
from loaders.sources import account
from loaders.sources.account import Skipped
from loaders.sources.caption_cells import no_caption_column
from loaders.sources.request import Request
from loaders.sources.select.closing import nothing_usable
from loaders.sources.select.filters import rows_meeting
from loaders.sources.select.held_out import held_out_rows
from loaders.sources.select.lookup import Lookup
from loaders.sources.shard_settings import CHOICES, Shards
from loaders.sources.shards.filtering import filtered_pieces, read_replacements, replaced_texts, sizes_that_fit
from loaders.sources.shards.locate import REQUESTS_AT_ONCE, Located
from loaders.sources.shards.older_parts import older_name_keys
from loaders.sources.shards.part import INDEX_VERSION
from loaders.sources.shards.pieces import pieces_of_parts
from loaders.sources.shards.scanning import Scan, scan_missing
from loaders.sources.shards.stored import Piece, StoredIndex, Summary, open_stored, write_stored
from loaders.sources.shards.table import ShardReader, table_of
from loaders.sources.table import SampleTable
from loaders.sources.tables.json_text import existing_file
from loaders.storage.last_use import mark_used
from loaders.storage.locks import taking_turns
from loaders.storage.paths import exists, is_folder
from loaders.storage.privacy import readers_of
from loaders.storage.shard_file import ShardFile
from loaders.storage.streams import file_digest
from loaders.storage.user_cache import cache_folder

_Content = Tuple[Iterator[Piece], Summary]  # The summary is complete once all pieces are made.


class Indexer:
    """Gives the stored indexes of some shards: the whole one, and the one that `Shards` filters.

    The name of a part or an index is a hash of a key: the shards' stamps and the settings, but never where the shards
    are. Users' indexes are found by these very keys.
    """

    def __init__(self, located: Located, request: Request, settings: Shards) -> None:
        self._located = located
        self._settings = settings
        self._needs_text = not request.keep_uncaptioned
        if settings.captions:  # With replacement captions, the shards need none of their own.
            request = dataclasses.replace(request, keep_uncaptioned=True)
        self._request = request

        in_user_cache = str(cache_folder() / "indexes")
        self._folder = os.path.abspath(os.path.expanduser(settings.index or in_user_cache))
        # An index that is only there to be read may be an earlier release's, so what is new goes to the user's cache.
        is_read_only = is_folder(self._folder) and not os.access(self._folder, os.W_OK)
        self._writable_folder = in_user_cache if is_read_only else self._folder

        self._scans = list(on_threads(self._scan_of, located.shards, REQUESTS_AT_ONCE))
        parts = [[scan.shard.name, *map(os.path.basename, scan.paths)] for scan in self._scans]
        self._whole_key = [parts, request.text, request.reads_text, bool(request.keep_uncaptioned)]
        # The parts are what spares a second reading when a shard is added, so they are in use too.
        mark_used([path for scan in self._scans for path in scan.paths])

    def whole(self) -> StoredIndex:
        """Returns the index of all samples that have a caption or need none."""
        return self._open_or_build(self._whole_key, self._whole_content)

    def filtered(self) -> StoredIndex:
        """Returns the index of the samples that `Shards` chooses, with their replacement captions."""
        settings = self._settings
        conditions = sorted((name, _spelled_condition(rule)) for name, rule in settings.where.items())
        caption_files = [existing_file(settings.captions)] if settings.captions else []
        captions_digest = file_digest(caption_files[0]) if caption_files else settings.captions
        choice = [settings.min_side, settings.max_aspect, conditions, captions_digest, self._needs_text]
        key = [*self._whole_key, self._request.encoding, choice]
        return self._open_or_build(key, self._filtered_content, caption_files)

    def table(self, stored: StoredIndex) -> SampleTable:
        """Returns an index as a sample table. Raises DatasetError if it has no sample."""
        if not len(stored.array("run")):
            raise self._no_samples_error(stored.summary["skipped"])
        return table_of(ShardReader(self._located.root, stored, self._scans, self._settings))

    def _scan_of(self, shard: ShardFile) -> Scan:
        """Returns where a shard's part is or will be, and which earlier parts it has."""
        request = self._request
        stamps = shard.stamps()
        entries = [*request.places.items(), *request.patterns.items()]
        kinds = map(sorted, (request.optional, request.unaligned, request.arrays))
        key: list[Any] = [stamps[1], entries, *kinds]
        key += [file_type.identity for file_type in request.file_types.values()]
        if not shard.is_parquet:
            key += [request.text, request.encoding]
        path = self._path_of(_hashed_name("shard", INDEX_VERSION, key) + ".npz")
        older_paths = [
            f"{self._folder}/{_hashed_name('shard', version, older_key)}.npz"
            for version, older_key in older_name_keys(shard, stamps, request).items()
        ]
        return Scan(shard, request, path, list(filter(exists, older_paths)))

    def _path_of(self, name: str) -> str:
        """Returns where a part or an index is, or else where it is to be written."""
        path = f"{self._folder}/{name}"
        if self._writable_folder == self._folder or exists(path):
            return path
        return f"{self._writable_folder}/{name}"

    def _open_or_build(
        self, key: list[Any], make_content: Callable[[], _Content], caption_files: Sequence[str] = ()
    ) -> StoredIndex:
        """Returns the index that a key names, and builds it if it is missing or damaged.

        A new one is for those who may read the shards and the `caption_files`.
        """
        path = self._path_of(_hashed_name("set", INDEX_VERSION, key))
        if stored := open_stored(path):
            return stored
        with _writing_to(os.path.dirname(path)):
            pieces, summary = make_content()  # Ranks share the scanning, so it comes before the lock.
            with taking_turns(f"{path}.lock"):
                if open_stored(path) is None:
                    shards = self._located.shards
                    readers = readers_of([*caption_files, *(shard.location for shard in shards)])
                    write_stored(path, pieces, summary, shards[0].is_parquet, readers)
            return StoredIndex(path)

    def _whole_content(self) -> _Content:
        scan_missing(self._scans, default_workers(processes=True), self._settings.ray)
        contents = {scan.shard.name: _pictures_digest(scan) for scan in self._scans if scan.shard.is_parquet}
        summary = Summary(contents=contents)
        return pieces_of_parts(self._scans, self._request, summary), summary

    def _filtered_content(self) -> _Content:
        settings = self._settings
        replacements = read_replacements(settings.captions, self._request.encoding) if settings.captions else None
        whole = self.whole()
        summary = whole.summary.copy()
        table = self.table(whole)
        table.account.held_out_shards = self._located.account.held_out_shards
        lookup = Lookup(table)

        passes = sizes_that_fit(whole, settings, are_arrays=self._request.first in self._request.arrays)
        passes &= rows_meeting(settings.where, lookup, table.is_usable(), table.root)
        is_held_out = held_out_rows(table, lookup, settings.where)
        is_dropped_training = ~is_held_out & ~passes
        summary["has_dropped_training"] = bool(is_held_out.any() and is_dropped_training.any())
        texts = replaced_texts(table, lookup, replacements, summary["notes"]) if replacements else None
        shard_names = [shard.name for shard in self._located.shards]
        return filtered_pieces(whole, shard_names, passes, texts, self._needs_text, summary), summary

    def _no_samples_error(self, skipped: list[Skipped]) -> DatasetError:
        """Returns the error for an index without samples. If they lack captions, it says where those might be."""
        root = self._located.root
        nothing = nothing_usable(root, skipped)
        if self._settings.captions or not any(file.kind == account.NO_CAPTION for file in skipped):
            return nothing
        part = next(filter(len, map(Scan.part, self._scans)))
        error = no_caption_column(part.columns(root), self._request)
        advice = "" if part.file_columns else ". Unpack a tar whose captions are in a table or in other folders"
        error.args = (f"{nothing.args[0]}. {error.args[0]}{advice}",)
        return error


def _hashed_name(kind: str, version: int, key: list[Any]) -> str:
    return f"{kind}-v{version}-{xxhash.xxh3_128_hexdigest(json.dumps(key).encode())}"


def _spelled_condition(rule: object) -> str | list[str]:
    """Returns a condition of `Shards.where` as a key holds it. The order of allowed values does not count."""
    return sorted(map(repr, rule)) if isinstance(rule, CHOICES) else repr(rule)


def _pictures_digest(scan: Scan) -> str:
    """Returns a digest of a shard's first pictures, in their order. No filter or caption changes it."""
    checksums = scan.part().extents["checksum"][:, :1]
    return xxhash.xxh3_64_hexdigest(checksums.tobytes())


@contextlib.contextmanager
def _writing_to(folder: str) -> Iterator[None]:
    """Turns a failure to write into an error that names the remedy."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(
            f"cannot write the index in {folder}: {error.strerror or error}; choose another folder with Shards(index=)"
        ) from error
