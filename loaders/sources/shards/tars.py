"""Finds the samples in a WebDataset tar. Members belong together by name, wherever they lie."""

from __future__ import annotations

import itertools
import json
import zlib
from collections import Counter, defaultdict
from typing import Any, Dict, Iterator, NamedTuple

import numpy as np
import xxhash

from loaders.errors import DamagedContent
from loaders.sources import account
from loaders.sources.account import Reason, Skipped
from loaders.sources.caption_cells import MAX_CAPTION_BYTES, USUAL_TEXT_COLUMNS, Texts, first_texts, usual_names
from loaders.sources.listing import (
    ARRAY_EXTENSIONS,
    IMAGE_EXTENSIONS,
    extension_of,
    is_litter,
    is_trainers_picture,
    masks_among,
    reason_by_extension,
    stem_of,
)
from loaders.sources.pairing import Files, add_partners, add_patterns, one_form, stems_of
from loaders.sources.prose import are_boxes, lines_of
from loaders.sources.request import Request
from loaders.sources.shards.part import EXTENT, Header, Part, SlotFiles, header_reader, make_part
from loaders.sources.shards.tar_members import Member, TarWalk
from loaders.sources.strings import Strings
from loaders.sources.table import Reader, SampleTable, entry_of
from loaders.storage.files import MAX_IMAGE_BYTES
from loaders.storage.shard_file import ShardFile
from loaders.storage.text import decode_text

_CAPTION_ENDINGS = ("txt", "text", "caption")
_LARGEST_OTHER_TEXT = 1 << 14  # A member of any other kind may be a column, such as "cls".
_BINARY_EXTENSIONS = {*ARRAY_EXTENSIONS, "pt", "pth", "pkl", "pickle", "pyd", "bin"}  # These are never a column.
_MOST_SPELLED_COLUMNS = 64
_TEXTS_TRIED = 12
_MEMBERS_TRIED = 6
_PEEKED_BYTES = 1 << 16
_GZIP_MARK = b"\x1f\x8b"
_ZIPPED_TEXT = ".txt.gz"

_SparseColumns = Dict[str, Dict[int, Any]]  # name -> row -> cell


class _File(NamedTuple):
    """A member that is a picture or an array."""

    entry: str  # the first that claims it by its ending, or ""
    extent: tuple[int, int, int, int]
    headers: dict[str, Header]  # by entry, since one file may hold an array for each of several

    def header(self, entry: str) -> Header:
        return self.headers.get(entry, self.headers[self.entry])


_NO_FILE = _File("", (0, 0, 0, 0), {"": ()})


def tar_captions(part: Part, label: str, request: Request) -> Texts:
    """Returns each sample's text member, or else the field of its JSON that has a usual name."""
    columns = part.columns(label)
    if request.text:
        return first_texts(columns, [request.text, f"{request.text}.txt"])
    usual_endings = [*_CAPTION_ENDINGS, *(f"{name}.txt" for name in USUAL_TEXT_COLUMNS)]
    members = [ending for ending in usual_endings if ending in part.spelled]
    captions = first_texts(columns, itertools.chain(members, ["txt"], usual_names(columns)))
    if are_boxes(captions.texts[:_TEXTS_TRIED]):
        return Texts([""] * len(part), {})
    return captions


def scan_tar(shard: ShardFile, request: Request) -> Part:
    """Reads a tar, and returns its part. One that is cut off keeps its whole samples."""
    scan = _TarScan(request)
    walk = TarWalk(shard)
    for member in walk:
        if not is_litter(member.name):
            scan.take(member, walk)
    if walk.broken_at is not None:
        scan.lose_last_sample(walk.cut_member)
        scan.skip("", account.CUT_SHARD, f"whatever followed byte {walk.broken_at:,} of {shard.size:,} is lost")
    elif walk.blanks:
        start, stop = walk.blanks[-1]
        scan.skip("", account.CUT_SHARD, f"bytes {start:,} to {stop:,} are zeros, as after an unfinished download")
    return scan.part()


def has_zipped_captions(shard: ShardFile) -> bool:
    """Whether one of a tar's first members is a .txt.gz."""
    members = itertools.islice(TarWalk(shard, _PEEKED_BYTES), _MEMBERS_TRIED)
    return any(member.name.lower().endswith(_ZIPPED_TEXT) for member in members)


class _TarScan:
    """Takes a tar's members one by one, and then pairs them into samples."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._entry_endings = {entry: f".{place}".lower() for entry, place in request.places.items() if place}
        self._has_unplaced_type = request.first in request.file_types and not request.places[request.first]
        caption_endings = [request.text.lower()] if request.text else _CAPTION_ENDINGS
        self._text_endings = tuple(f".{ending}" for ending in (*caption_endings, "json"))

        self._files: dict[str, _File] = {}  # by name
        # By name, with accents in one form and the extension in lower case. A broken gzip file has None.
        self._texts: dict[str, bytes | None] = {}
        self._copies: Counter[str] = Counter()  # how often the tar holds each file, caption and record
        self._member_counts: Counter[str] = Counter()  # by stem
        self._skipped: list[Skipped] = []

    def skip(self, name: str, kind: str, detail: str) -> None:
        self._skipped.append(Skipped(name, Reason(kind, detail)))

    # Taking members

    def take(self, member: Member, walk: TarWalk) -> None:
        """Reads a member if it may be a part of a sample."""
        name = member.name
        self._member_counts[stem_of(name)] += 1
        entries = self._array_entries_claiming(name) or [self._entry_claiming(name)]
        entry = entries[0]
        if entry or self._may_be_a_picture(name):
            if self._check_readable(member, MAX_IMAGE_BYTES, account.BROKEN_RECORD):
                data = walk.read(member)
                extent = 0, len(data), member.offset, xxhash.xxh3_64_intdigest(data)
                headers = {claimant: header_reader(self._request, claimant, name)(data) for claimant in entries}
                self._files[name] = _File(entry, extent, headers)
                self._copies[name] += 1
        else:
            self._take_text(member, walk)

    def _take_text(self, member: Member, walk: TarWalk) -> None:
        """Reads a member if it is a caption or a record, or is small enough to be a column."""
        is_zipped = member.name.lower().endswith(_ZIPPED_TEXT)
        name = stem_of(member.name) if is_zipped else member.name
        extension = extension_of(name)
        text_name = f"{one_form(stem_of(name))}.{extension}"

        def content() -> bytes | None:
            data = walk.read(member)
            return _unzipped(data) if is_zipped else data

        if name.lower().endswith(self._text_endings):
            if self._check_readable(member, MAX_CAPTION_BYTES, account.DAMAGED):
                self._texts[text_name] = content()
                self._copies[text_name] += 1
        elif reason_by_extension(member.name) == account.VIDEO:
            self._skipped.append(Skipped(member.name, account.VIDEO))
        elif member.is_plain and member.size <= _LARGEST_OTHER_TEXT and extension not in _BINARY_EXTENSIONS:
            self._texts[text_name] = content()

    def _check_readable(self, member: Member, limit: int, kind: str) -> bool:
        """Returns whether a member is a plain file of at most `limit` bytes. Any other is skipped for this reason."""
        if member.is_plain and member.size <= limit:
            return True
        detail = f"it has {member.size:,} bytes" if member.is_plain else "it is a link or a sparse file"
        self.skip(member.name, kind, detail)
        return False

    def _array_entries_claiming(self, name: str) -> list[str]:
        """Returns the array entries whose pattern ends as a member's name does."""
        request = self._request
        entries = []
        for entry, pattern in request.patterns.items():
            is_array = entry in request.arrays and extension_of(name) in request.extensions(entry)
            if is_array and name.lower().endswith(_fixed_ending(pattern)):
                entries.append(entry)
        return entries

    def _entry_claiming(self, name: str) -> str:
        """Returns the entry whose place, such as "jpg" or "mask.png", is the longest that a name ends in, or "".

        A `FileType` with no place takes the other members that have one of its extensions.
        """
        name = name.lower()
        fitting = [entry for entry, ending in self._entry_endings.items() if name.endswith(ending)]
        if fitting:
            return max(fitting, key=lambda entry: len(self._entry_endings[entry]))
        first = self._request.first
        is_of_first_type = self._has_unplaced_type and extension_of(name) in self._request.extensions(first)
        return first if is_of_first_type else ""

    def _may_be_a_picture(self, name: str) -> bool:
        return extension_of(name) in IMAGE_EXTENSIONS and self._request.first not in self._request.file_types

    def lose_last_sample(self, cut_member: str | None) -> None:
        """Skips the sample of the member that is cut off, and the last one if it is smaller than the one before.

        Their captions or records may be among what was lost.
        """
        doubtful_stems = set()
        if cut_member is not None:
            doubtful_stems.add(stem_of(cut_member))
        counts = self._member_counts
        stems = ["", "", *counts]  # in the tar's order. The blanks, which count 0, stand in where there are too few.
        before_last, last = stems[-2:]
        if counts[last] < counts[before_last]:
            doubtful_stems.add(last)
        for name in list(self._files):
            if stem_of(name) in doubtful_stems:
                del self._files[name]
                self.skip(name, account.BROKEN_RECORD, "the rest of its sample was cut off")

    # Pairing files

    def part(self) -> Part:
        """Pairs the members that it has taken, and returns their part."""
        request = self._request
        files = Files(self._files)
        firsts = self._first_files(files)
        stems = list(firsts)
        table = SampleTable(Reader(""), {request.first: Strings(firsts.values())})
        for entry in list(request.places)[1:]:
            add_partners(table, entry, files.every(stems, [self._entry_endings[entry]]), request)
        if firsts:
            add_patterns(table, files, request)
        names_by_slot = {slot: list(names) for slot, names in table.files.items()}
        skipped_names = [file.path for file in self._skipped]
        unused = set(self._files).difference(*names_by_slot.values(), skipped_names)
        self._skipped += [Skipped("", account.OTHER_MEMBERS)] * len(unused)

        columns, spelled = self._columns(stems, table)
        for names in names_by_slot.values():
            for row, name in enumerate(names):
                if self._copies[name] > 1:
                    table.lose([row], Reason(account.BROKEN_RECORD, f"the tar holds {name} {self._copies[name]} times"))
        slot_files = {slot: self._slot_files(entry_of(slot), names) for slot, names in names_by_slot.items()}
        part = make_part(request, slot_files, {**columns, "__key__": stems}, table.unusable)
        part.skipped += self._skipped
        part.spelled = spelled
        return part

    def _slot_files(self, entry: str, names: list[str]) -> SlotFiles:
        files = [self._files.get(name, _NO_FILE) for name in names]
        extents = np.array([file.extent for file in files], EXTENT)
        return SlotFiles(names, extents, [file.header(entry) for file in files])

    def _first_files(self, files: Files) -> dict[str, str]:
        """Returns each sample's stem, with its first file."""
        first_entry = self._request.first
        if ending := self._entry_endings.get(first_entry):
            return {name[: -len(ending)]: name for name, file in self._files.items() if file.entry == first_entry}
        names_by_stem = defaultdict(list)
        for name in self._unclaimed_pictures(files):
            # A picture's stem is the longest that has a caption or a record, so names may hold dots.
            stems_with_text = filter(self._has_text, [name, *stems_of(name)])
            names_by_stem[next(stems_with_text, stem_of(name))].append(name)
        firsts = {}
        for stem, names in names_by_stem.items():
            candidates = [name for name in names if stem_of(name) == stem] or names
            if len(candidates) > 1 and self._entry_endings:
                candidates = [name for name in candidates if extension_of(name) == "jpg"]
            if len(candidates) == 1:
                firsts[stem] = candidates[0]
            else:
                endings = ", ".join(repr(name[len(stem) + 1 :]) for name in names)
                self.skip(names[0], account.SEVERAL_PARTNERS, f"choose among {endings} with images=")
        return firsts

    def _unclaimed_pictures(self, files: Files) -> list[str]:
        """Returns the pictures that are no masks, and that no entry claims by its ending or its pattern."""
        request = self._request
        names = [name for name, file in self._files.items() if file.entry in ("", request.first)]
        names = [name for name in names if not is_trainers_picture(name)]
        if not names:
            return []
        without_text = [name for name in names if not self._has_text(stem_of(name))]
        claimed = masks_among(without_text, names)
        for entry, pattern in request.patterns.items():
            claimed.update(*files.matching(pattern, names, request.extensions(entry)))
        return [name for name in names if name not in claimed]

    def _has_text(self, stem: str) -> bool:
        """Whether a stem has a caption or a record."""
        stem = one_form(stem)
        return any(stem + ending in self._texts for ending in self._text_endings)

    # Turning texts into columns

    def _columns(self, stems: list[str], table: SampleTable) -> tuple[_SparseColumns, list[str]]:
        """Returns a column for each JSON field and each text member's ending, and then the commonest such endings.

        A sample whose caption or record is damaged is marked as lost in the table.
        """
        members: _SparseColumns = defaultdict(dict)
        fields: _SparseColumns = defaultdict(dict)
        for name, row, ending in self._texts_of_samples(stems):
            try:
                if self._copies[name] > 1:
                    raise DamagedContent(f"is in the tar {self._copies[name]} times")
                data = self._texts[name]
                if data is None:
                    raise DamagedContent("is not a whole gzip file, or unpacks to over 1 MiB")
                text = decode_text(data, self._request.encoding)
                if ending == "json":
                    for field, value in _parse_record(text).items():
                        fields[field][row] = value
                else:  # A file is one caption, since a web page's text may hold line breaks.
                    members[ending][row] = " ".join(lines_of(text, False))
            except DamagedContent as damage:
                if self._is_caption_or_record(ending):
                    table.lose([row], Reason(account.BROKEN_RECORD, f"{name} {damage}"))
                elif ending.endswith(".txt"):  # A dict is no caption, so it stops a run only if it is asked for.
                    members[ending][row] = {name: str(damage)}
        for ending, cells in members.items():
            fields[ending].update(cells)
        commonest = sorted(members, key=lambda ending: len(members[ending]), reverse=True)
        return dict(sorted(fields.items())), commonest[:_MOST_SPELLED_COLUMNS]

    def _texts_of_samples(self, stems: list[str]) -> Iterator[tuple[str, int, str]]:
        """Yields the name, row and ending of each text that belongs to a sample, and skips captions of no file."""
        rows = {one_form(stem): row for row, stem in enumerate(stems)}
        stems_with_files = {stem for name in self._files for stem in [name, *stems_of(one_form(name))]}
        for name in self._texts:
            stem = next(filter(rows.__contains__, stems_of(name)), None)
            if stem is not None:
                yield name, rows[stem], name[len(stem) + 1 :]
                continue
            is_caption = name in self._copies and extension_of(name) != "json"
            if is_caption and stems_with_files.isdisjoint(stems_of(name)):
                self._skipped.append(Skipped(name, account.UNUSED_CAPTION))

    def _is_caption_or_record(self, ending: str) -> bool:
        """Whether a text with this ending, such as "json" or "caption.txt", may hold its sample's caption."""
        column = ending[: -len(".txt")]
        return f".{ending}" in self._text_endings or column in (*USUAL_TEXT_COLUMNS, self._request.text)


def _fixed_ending(pattern: str) -> str:
    """Returns what follows a pattern's last field or star, in lower case."""
    return pattern.rpartition("}")[2].rpartition("*")[2].lower()


def _parse_record(text: str) -> dict[str, Any]:
    """Returns the fields of a JSON member that have a value. Anything but an object has none."""
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedContent(f"is not JSON: {error}") from error
    if not isinstance(record, dict):
        return {}
    return {name: value for name, value in record.items() if value is not None}


def _unzipped(data: bytes) -> bytes | None:
    """Returns the content of a gzip file, or None if it is broken or too long for a caption."""
    content = b""
    while True:
        stream = zlib.decompressobj(zlib.MAX_WBITS | 16)
        try:
            content += stream.decompress(data, MAX_CAPTION_BYTES + 1 - len(content))
        except zlib.error:
            return None
        if not stream.eof or len(content) > MAX_CAPTION_BYTES:
            return None
        data = stream.unused_data
        if not data.startswith(_GZIP_MARK):  # Gzip files may be joined, and followed by padding.
            return content
