"""Records in memory -> a sample table. If they only name files, it is the one that a manifest would give."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from typing import Any, Collection, Mapping, Sequence

import numpy as np
import xxhash

from loaders import system
from loaders.errors import DamagedContent, DatasetError, SettingError, Unclear
from loaders.extras import import_extra
from loaders.parallel.spread import with_progress_bar
from loaders.sources.columns import USUAL_PICTURE_COLUMNS, Column, Columns, picture_columns, typed
from loaders.sources.layouts import listed
from loaders.sources.listing import within
from loaders.sources.request import Request
from loaders.sources.select.identity import clash_of_pictures, hashes_of, repeated
from loaders.sources.strings import Strings
from loaders.sources.table import SLOT_MARK, Reader, SampleTable
from loaders.sources.tables.records import Content, Embedded, Records, digest_of, open_records
from loaders.storage.files import MAX_IMAGE_BYTES, read_file
from loaders.storage.paths import full_path, is_file

_RECORDS_TRIED = 16


class RecordReader(Reader):
    """Gets samples' pictures from their records. `columns` says where each entry's cells are."""

    is_loose = False
    names_last = False

    def __init__(self, records: Records, columns: Mapping[str, str], base: str) -> None:
        super().__init__(records.name)
        self.records = records
        self.runs_user_code = records.runs_user_code
        self._columns = columns
        self._base = base  # where relative paths start

    def locate(self, name: str) -> str:
        return f"{self.root}, {name!r}"

    def read(self, table: SampleTable, row: int, slot: str) -> Any:
        entry, _, number = slot.partition(SLOT_MARK)
        cell = self.records.cell(row, self._columns[entry])
        if number and isinstance(cell, list) and int(number) < len(cell):
            cell = cell[int(number)]
        elif not number:
            cell = listed.lone_file(cell)
        if cell is None or isinstance(cell, list):
            raise DamagedContent("its record has changed since the start")
        return read_file(os.path.join(self._base, cell), MAX_IMAGE_BYTES) if isinstance(cell, str) else cell

    def read_start(self, row: int, slot: str, count: int) -> bytes | None:
        return self.records.start_of(row, self._columns[slot], count) if slot in self._columns else None

    def content_digests(self, table: SampleTable, rows: np.ndarray) -> Sequence[int]:
        slot = next(iter(table.files))

        def digest(row: int) -> int:
            return digest_of(self.read(table, row, slot))

        digests = list(with_progress_bar(digest, rows.tolist(), 2, "hashing pictures", per_task=256))
        again = map(digest, rows[:_RECORDS_TRIED].tolist())
        if "key" not in table.settings and digests[:_RECORDS_TRIED] != list(again):
            raise DatasetError(f"the pictures of {self.root} differ at each reading, so a split needs Source(key=)")
        return digests


def is_saved_dataset(path: str) -> bool:
    """Whether `save_to_disk` wrote this folder."""
    return is_file(f"{path}/dataset_dict.json") or (
        is_file(f"{path}/state.json") and is_file(f"{path}/dataset_info.json")
    )


def saved_dataset_table(path: str, request: Request) -> SampleTable:
    datasets = import_extra("datasets", "datasets", path, DatasetError)
    try:
        records = datasets.load_from_disk(path)
    except (OSError, ValueError, LookupError) as error:
        raise DatasetError(f"{path} cannot be loaded as a saved dataset: {error}") from error
    if not isinstance(records, Mapping):
        return records_table(records, request, path)
    if request.held_out:
        try:
            together = datasets.concatenate_datasets(list(records.values()))
        except ValueError as error:
            raise DatasetError(f"the splits of {path} have different columns, so give each one's folder") from error
        return records_table(together, request, path)
    if "train" not in records and len(records) != 1:
        raise Unclear(f"{path} has the splits {list(records)}", *({"path": f"{path}/{name}"} for name in records))
    split = "train" if "train" in records else next(iter(records))
    table = records_table(records[split], request, path)
    table.account.notes.append(f"only the split {split!r} is used; to load another, give its folder")
    return table


def records_table(given: Any, request: Request, name: str | None = None) -> SampleTable:
    records = open_records(given, name)
    columns = records.columns()
    named = {entry: columns.name_of(place) or columns[place].name for entry, place in request.places.items() if place}
    chosen = {entry: named.get(entry) or _image_column(columns, named.values()) for entry in request.places}
    cells = {name: records.embedded(name) or records.files(columns, name) for name in dict.fromkeys(chosen.values())}
    lengths = np.concatenate(list(map(_lengths, cells.values())))
    if len(lengths):
        table = _of_contents(records, columns, chosen, cells, request)
    else:
        table = _of_paths(
            columns, {entry: _column(name, cells[name], columns) for entry, name in chosen.items()}, request
        )
    table.layout = "records"
    listed.add_captions(table, request)
    if len(lengths):  # Records that have no names are told apart by their files' lengths and their captions.
        table.settings["records"] = xxhash.xxh3_64_hexdigest(lengths.tobytes() + _texts_digest(table))
    if table.is_numbered or (len(lengths) and table.ids is not None):
        # Its names are its rows' numbers, which stand for the same samples only while these stay the same.
        pictures = xxhash.xxh3_64_hexdigest(lengths.tobytes())
        table.settings["contents"] = {"pictures": pictures, _captions_read(request): table.settings["records"]}
    records.kept = columns.loaded
    for row in range(0, columns.count, 1 + columns.count // _RECORDS_TRIED):
        records.check(row, list(cells))
    return table


def _captions_read(request: Request) -> str:
    """Names the captions that the layout reads, so that saved state compares only like with like."""
    if not request.reads_text:
        return "no captions"
    return f"captions in {request.text}" if request.text else "captions"


def _image_column(columns: Columns, taken: Collection[str]) -> str:
    """Returns the column named "image", else the likeliest that holds files, else one that is named for paths."""
    spare = [name for name in columns.embedded if name not in taken]
    found = columns.named(["image"]) or picture_columns(spare) or columns.named(USUAL_PICTURE_COLUMNS)
    if not found:
        return listed.image_column(columns)
    if len(found) > 1:
        raise Unclear(f"{columns.path}: any of the columns {found} could be the image", *listed.image_choices(found))
    return found[0]


def _column(name: str, cells: Any, columns: Columns) -> Column:
    return Column(name, typed(cells), columns.place)


def _lengths(cells: Any) -> np.ndarray:
    """Returns the length of each picture or array that a column holds itself."""
    if isinstance(cells, Embedded):
        return cells.lengths.astype("<i8")
    flat = (each for cell in cells for each in (cell if isinstance(cell, list) else [cell]))
    return np.array([each.length for each in flat if isinstance(each, Content)], "<i8")


def _texts_digest(table: SampleTable) -> bytes:
    """Hashes each row's captions as a JSON list, which is how saved state knows them."""
    texts: Any = table.texts
    if table.unusable:
        texts = Strings("" if row in table.unusable else text for row, text in enumerate(texts))
    digest = hashlib.sha256()
    for data in texts.blocks():
        lists = "[" + json.dumps(data.decode()).replace("\\u0000", '"]\0["')[: -len('[""')]
        digest.update(lists.replace('[""]\0', "[]\0").replace("\\u001f", '", "').encode())
    return digest.digest()


def _of_paths(columns: Columns, chosen: Mapping[str, Column], request: Request) -> SampleTable:
    """Without a root, an absolute path is its record's key. Its name starts from a folder that other records decide."""
    slots = listed.listed_paths(chosen, request)
    paths = {path for names in slots.values() for path in names if path}
    are_absolute = [request.root is None and os.path.isabs(path) for path in next(iter(slots.values()))]
    root = request.root or full_path(".")
    if any(are_absolute) and all(map(os.path.isabs, paths)):
        with contextlib.suppress(ValueError):  # They are on several drives.
            root = system.slashed(os.path.commonpath(list(set(map(os.path.dirname, paths)))))
    slots = {slot: within(root, names) for slot, names in slots.items()}
    table = listed.table_of_files(columns, slots, root.rstrip("/") or "/.", request)
    if any(are_absolute):
        table.paths = Strings(table.locate(name) if whole else name for name, whole in zip(table.names, are_absolute))
        table.ids = table.paths
    return table


def _of_contents(
    records: Records, columns: Columns, chosen: Mapping[str, str], cells: Mapping[str, Any], request: Request
) -> SampleTable:
    """A record's name is its first file's path if all have different ones, and otherwise its number."""
    if request.patterns:
        raise SettingError(f"{records.name} holds its pictures inside it, so a pattern finds none; name a column")
    first = chosen[request.first]
    own = cells[first]
    if not isinstance(own, Embedded):
        own = [listed.lone_file(cell[:1]) if isinstance(cell, list) else cell for cell in own]
    paths = own.paths if isinstance(own, Embedded) else [getattr(cell, "path", cell) for cell in own]
    paths = [path.replace("://", ":/") if type(path) is str else "" for path in paths]
    numbers = records.numbers()
    if request.keeps_sizes and not isinstance(own, Embedded) and any(paths):
        # `select` gives a row that has no picture its key, so it must not cost the others their names.
        paths = [path if cell else f"record {number}" for path, cell, number in zip(paths, own, numbers)]
    are_named = all(paths) and len(set(paths)) == len(set(numbers))
    names = paths if are_named else list(map(str, numbers))

    def named(name: str) -> list[Any]:
        """Returns the column with each file replaced by its record's name."""
        labels = names if name == first else [f"{each} {name}" for each in names]
        return labels if isinstance(cells[name], Embedded) else list(map(_labelled, cells[name], labels))

    slots = listed.listed_paths({entry: _column(name, named(name), columns) for entry, name in chosen.items()}, request)
    reader = RecordReader(records, chosen, request.root or full_path("."))
    table = listed.table_of_names(columns, slots, reader, request)
    opened_from = [""] * len(paths) if isinstance(own, Embedded) else [getattr(cell, "filename", "") for cell in own]
    table.paths = Strings(path or file for path, file in zip(paths, opened_from))
    reader.may_name_splits = not table.paths.are_blank().all()
    if not are_named and all(paths) and _name_their_pictures(paths, _sizes(own), table):
        table.ids = table.paths  # Rows of one picture share its path as their key.
    table.is_numbered = not are_named and table.ids is None
    return table


def _name_their_pictures(paths: list[str], sizes: list[int], table: SampleTable) -> bool:
    """Whether rows that share a path hold one picture. Sizes tell that, except in a format where all have one size."""
    if len(set(zip(paths, sizes))) > len(set(paths)):
        return False
    rows = repeated(hashes_of(paths)).tolist()
    tried = np.array(sorted(rows, key=paths.__getitem__)[:_RECORDS_TRIED], int)
    return not clash_of_pictures(table, tried, [paths[row] for row in tried])


def _sizes(cells: Any) -> list[int]:
    return cells.lengths.tolist() if isinstance(cells, Embedded) else [getattr(cell, "length", 0) for cell in cells]


def _labelled(cell: Any, label: str) -> Any:
    if isinstance(cell, list):
        return [each and label for each in cell]
    return label if cell and isinstance(cell, (str, Content)) else cell
