"""A WebDataset tar -> its samples. Members belong together by name, wherever they lie."""

from __future__ import annotations

import itertools
import json
import zlib
from collections import Counter, defaultdict
from typing import Any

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
from loaders.sources.shards.part import PLACE, Found, Part, header_reader, make_part
from loaders.sources.shards.tar_members import Member, TarWalk
from loaders.sources.strings import Strings
from loaders.sources.table import Reader, SampleTable
from loaders.storage.files import MAX_IMAGE_BYTES, decode_text
from loaders.storage.shard_file import ShardFile

_CAPTION_ENDINGS = ("txt", "text", "caption")
_LARGEST_OTHER_TEXT = 1 << 14  # A member of any other kind may be a column, such as "cls".
_MOST_ENDINGS = 64
_TEXTS_TRIED = 12
_NO_FILE = (0, 0, 0, 0), ()
_BINARY_EXTENSIONS = {*ARRAY_EXTENSIONS, "pt", "pth", "pkl", "pickle", "pyd", "bin"}


def tar_captions(part: Part, label: str, request: Request) -> Texts:
    """Returns each sample's text member, or else the field of its JSON that has a usual name."""
    columns = part.columns(label)
    if request.text:
        return first_texts(columns, [request.text, f"{request.text}.txt"])
    members = [*_CAPTION_ENDINGS, *(f"{name}.txt" for name in USUAL_TEXT_COLUMNS)]
    names = itertools.chain(filter(part.spelled.__contains__, members), ["txt"], usual_names(columns))
    found = first_texts(columns, names)
    return Texts([""] * len(part), {}) if are_boxes(found.texts[:_TEXTS_TRIED]) else found


def scan_tar(shard: ShardFile, request: Request) -> Part:
    scan = _Scan(request)
    walk = TarWalk(shard)
    for member in walk:
        if not is_litter(member.name):
            scan.take(member, walk)
    causes = [f"bytes {start:,} to {stop:,} are zeros, as after an unfinished download" for start, stop in walk.blanks]
    if walk.broken_at is not None:
        scan.lose_last_sample(walk.cut_member)
        causes.append(f"whatever followed byte {walk.broken_at:,} of {shard.size:,} is lost")
    scan.skipped += [Skipped("", Reason(account.CUT_SHARD, cause)) for cause in causes[-1:]]
    return scan.finish()


class _Scan:
    """Takes the members one by one, and then pairs them."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.skipped: list[Skipped] = []
        self._endings = {entry: f".{place}".lower() for entry, place in request.places.items() if place}
        self._caption_endings = (request.text.lower(),) if request.text else _CAPTION_ENDINGS
        self._files: dict[str, tuple[Any, Any]] = {}  # each one's place and header
        self._entries: dict[str, str] = {}  # of the files that an ending claims
        self._texts: dict[str, bytes] = {}  # by name, in one form and with the extension in lower case
        self._seen: Counter[str] = Counter()
        self._sample_sizes: Counter[str] = Counter()

    def take(self, member: Member, walk: TarWalk) -> None:
        name = member.name
        plain = name[:-3] if name.lower().endswith(".txt.gz") else name
        extension = extension_of(plain)
        text_name = f"{one_form(stem_of(plain))}.{extension}"
        entry = self._entry_of(name)
        is_file = bool(entry) or extension in IMAGE_EXTENSIONS
        is_text = plain.lower().endswith(tuple(f".{each}" for each in (*self._caption_endings, "json")))
        self._sample_sizes[stem_of(name)] += 1
        if not (is_file or is_text):
            if reason_by_extension(name) == account.VIDEO:
                self.skipped.append(Skipped(name, account.VIDEO))
            elif member.is_plain and member.size <= _LARGEST_OTHER_TEXT and extension not in _BINARY_EXTENSIONS:
                self._texts[text_name] = walk.read(member)
        elif not member.is_plain or member.size > (MAX_IMAGE_BYTES if is_file else MAX_CAPTION_BYTES):
            cause = f"it has {member.size:,} bytes" if member.is_plain else "it is a link or a sparse file"
            self.skipped.append(Skipped(name, Reason(account.BROKEN_RECORD if is_file else account.DAMAGED, cause)))
        elif is_file:
            data = walk.read(member)
            place = 0, len(data), member.offset, xxhash.xxh3_64_intdigest(data)
            self._files[name] = place, header_reader(self._request, entry)(data)
            self._entries[name] = entry
            self._seen[name] += 1
        else:
            self._texts[text_name] = walk.read(member) if plain is name else _unzipped(walk.read(member))
            self._seen[text_name] += 1

    def _entry_of(self, name: str) -> str:
        """Returns the entry whose place, such as "jpg" or "mask.png", is the longest that a member's name ends in."""
        request = self._request
        if extension_of(name) in ARRAY_EXTENSIONS:
            for entry in request.patterns.keys() & request.arrays:
                if name.lower().endswith(request.patterns[entry].rpartition("}")[2].rpartition("*")[2].lower()):
                    return entry
        fitting = [entry for entry, ending in self._endings.items() if name.lower().endswith(ending)]
        return max(fitting, key=lambda entry: len(self._endings[entry]), default="")

    def lose_last_sample(self, cut_member: str | None) -> None:
        """Unless it has as many members as the one before, its caption or record may be among what was lost."""
        sizes = self._sample_sizes
        *_, before, last = ("", "", *sizes)
        doubtful = {cut_member and stem_of(cut_member), last if sizes[last] < sizes[before] else None}
        for name in [name for name in self._files if stem_of(name) in doubtful]:
            del self._files[name]
            self.skipped.append(Skipped(name, Reason(account.BROKEN_RECORD, "the rest of its sample was cut off")))

    def finish(self) -> Part:
        request = self._request
        files = Files(self._files)
        firsts = self._firsts(files)
        table = SampleTable(Reader(""), {request.first: Strings(firsts.values())})
        for entry in list(request.places)[1:]:
            add_partners(table, entry, files.every(list(firsts), [self._endings[entry]]), request)
        if firsts:
            add_patterns(table, files, request)
        unused = self._files.keys() - {name for column in table.files.values() for name in column}
        self.skipped += [Skipped("", account.OTHER_MEMBERS)] * len(unused.difference(path for path, _ in self.skipped))

        values, spelled = self._columns(list(map(one_form, firsts)), table)
        for column in table.files.values():
            for row, name in enumerate(column):
                if self._seen[name] > 1:
                    table.lose([row], Reason(account.BROKEN_RECORD, f"the tar holds {name} {self._seen[name]} times"))
        found = {slot: self._found(list(column)) for slot, column in table.files.items()}
        part = make_part(request, found, {**values, "__key__": list(firsts)}, table.unusable)
        part.skipped += self.skipped
        part.spelled = spelled
        return part

    def _found(self, names: list[str]) -> Found:
        files = [self._files.get(name, _NO_FILE) for name in names]
        return Found(names, np.array([place for place, _ in files], PLACE), [header for _, header in files])

    def _firsts(self, files: Files) -> dict[str, str]:
        """Returns each sample's stem, with its first file."""
        request = self._request
        if ending := self._endings.get(request.first):
            return {name[: -len(ending)]: name for name in self._files if self._entries[name] == request.first}
        spare = [name for name in self._files if not (self._entries[name] or is_trainers_picture(name))]
        claimed = masks_among([name for name in spare if not self._has_text(stem_of(name))], spare)
        for entry, pattern in request.patterns.items() if spare else ():
            claimed.update(*files.matching(pattern, spare, request.extensions(entry)))
        # A picture's stem is the longest that has a caption or a record, so names may hold dots.
        samples = defaultdict(list)
        for name in spare:
            if name not in claimed:
                samples[next(filter(self._has_text, [name, *stems_of(name)]), stem_of(name))].append(name)
        firsts = {}
        for stem, names in samples.items():
            chosen = [name for name in names if stem_of(name) == stem] or names
            if len(chosen) > 1 and self._endings:
                chosen = [name for name in chosen if extension_of(name) == "jpg"] or chosen
            if len(chosen) == 1:
                firsts[stem] = chosen[0]
            else:
                choices = ", ".join(repr(name[len(stem) + 1 :]) for name in names)
                self.skipped.append(
                    Skipped(names[0], Reason(account.SEVERAL_PARTNERS, f"choose among {choices} with images="))
                )
        return firsts

    def _has_text(self, stem: str) -> bool:
        return any(f"{one_form(stem)}.{ending}" in self._texts for ending in (*self._caption_endings, "json"))

    def _columns(self, stems: list[str], table: SampleTable) -> tuple[dict[str, dict[int, Any]], list[str]]:
        """Returns each text member's ending and each JSON field with its cells, and then those endings."""
        rows = dict(zip(stems, range(len(stems))))
        members: dict[str, dict[int, Any]] = defaultdict(dict)
        fields: dict[str, dict[int, Any]] = defaultdict(dict)
        with_files = {stem for name in self._files for stem in [name, *stems_of(one_form(name))]}
        for name, data in self._texts.items():
            stem = next(filter(rows.__contains__, stems_of(name)), None)
            if stem is None:
                if name in self._seen and extension_of(name) != "json" and with_files.isdisjoint(stems_of(name)):
                    self.skipped.append(Skipped(name, account.UNUSED_CAPTION))
                continue
            row, ending = rows[stem], name[len(stem) + 1 :]
            try:
                if self._seen[name] > 1:
                    raise DamagedContent(f"is in the tar {self._seen[name]} times")
                text = decode_text(data, self._request.encoding)
                if ending == "json":
                    for field, value in _record(text).items():
                        fields[field][row] = value
                else:  # A file is one caption, since a web page's text may hold line breaks.
                    members[ending][row] = " ".join(lines_of(text, False))
            except DamagedContent as damage:
                if ending in (*self._caption_endings, "json") or ending[:-4] in (
                    *USUAL_TEXT_COLUMNS,
                    self._request.text,
                ):
                    table.lose([row], Reason(account.BROKEN_RECORD, f"{name} {damage}"))
                elif ending.endswith(".txt"):  # It stops a run only if it is asked for.
                    members[ending][row] = {name: str(damage)}
        for ending, cells in members.items():
            fields[ending].update(cells)
        spelled = sorted(members, key=lambda ending: -len(members[ending]))[:_MOST_ENDINGS]
        return dict(sorted(fields.items())), spelled


def _record(text: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedContent(f"is not JSON: {error}") from error
    return {name: value for name, value in record.items() if value is not None} if isinstance(record, dict) else {}


def _unzipped(data: bytes) -> bytes:
    try:
        return zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(data, MAX_CAPTION_BYTES + 1)
    except zlib.error:
        return b"\0"  # This is refused as no text, which names its sample.
