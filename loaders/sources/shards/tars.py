"""A WebDataset tar -> its samples. Members belong together by name, wherever they lie."""

from __future__ import annotations

import json
import posixpath
import zlib
from collections import Counter, defaultdict
from typing import Any, Iterator

from loaders.errors import DamagedContent
from loaders.sources import patterns, reasons
from loaders.sources.caption_choice import caption_in, caption_variants, is_caption_name
from loaders.sources.captions import MAX_CAPTION_BYTES
from loaders.sources.index import Skipped
from loaders.sources.listing import ARRAY_EXTENSIONS, IMAGE_EXTENSIONS
from loaders.sources.litter import is_trainers_picture, litter_in
from loaders.sources.names import one_form
from loaders.sources.picture import PATTERN_FIELD
from loaders.sources.request import Request
from loaders.sources.shards.part import File, PartMaker, inspect_file
from loaders.sources.shards.tar_members import Member, TarWalk
from loaders.storage.files import MAX_IMAGE_BYTES, decode_text
from loaders.storage.shard_file import ShardFile

_CAPTION_ENDINGS = ("txt", "text", "caption")
_LARGEST_OTHER_TEXT = 1 << 14  # A member of any other kind may be a column, such as "cls".
_MOST_ENDINGS = 64
_BINARY_EXTENSIONS = {*ARRAY_EXTENSIONS, "pt", "pth", "pkl", "pickle", "pyd", "bin"}


def scan_tar(shard: ShardFile, request: Request) -> bytes:
    scan, walk = _Scan(request), TarWalk(shard, follow_links=request.rules > 1)
    for member in walk:
        scan.take(member, walk)
    if walk.broken_at is not None:
        scan.lose_last_sample(walk.cut_member)
        scan.skip("", f"{reasons.CUT_SHARD}: whatever followed byte {walk.broken_at:,} of {shard.size:,} is lost")
    for start, stop in walk.blanks:
        scan.skip("", f"{reasons.CUT_SHARD}: bytes {start:,} to {stop:,} are zeros, as after an unfinished download")
    return scan.finish()


class _Scan:
    def __init__(self, request: Request) -> None:
        self._maker, self._request = PartMaker(request), request
        self._first = next(iter(request.places))
        self._endings = {entry: f".{place}".lower() for entry, place in request.places.items() if place}
        self._text_endings = (request.text.lower(),) if request.text else _CAPTION_ENDINGS
        self._files: dict[str, File] = {}
        self._entries: dict[str, str | None] = {}  # of the files that an ending or a pattern claims
        self._texts: dict[str, bytes] = {}  # by name, with the extension in lower case
        self._seen: Counter[str] = Counter()
        self._in_order: list[str] = []

    def skip(self, name: str, reason: str) -> None:
        self._maker.part.skipped.append(Skipped(name, reason))

    def take(self, member: Member, walk: TarWalk) -> None:
        name, request = member.name, self._request
        if litter_in(name, request.rules):
            return
        self._in_order.append(name)
        entry, plain = self._entry_of(name), name[:-3] if name.lower().endswith(".txt.gz") else name
        stem, _, extension = plain.rpartition(".")
        extension = extension.lower()
        is_file = entry is not None or extension in IMAGE_EXTENSIONS
        is_text = extension == "json" or plain.lower().endswith(tuple(f".{each}" for each in self._text_endings))
        if not (is_file or is_text):
            if member.is_plain and member.size <= _LARGEST_OTHER_TEXT and extension not in _BINARY_EXTENSIONS:
                self._texts[f"{stem}.{extension}"] = walk.read(member)
        elif not member.is_plain or member.size > (MAX_IMAGE_BYTES if is_file else MAX_CAPTION_BYTES):
            cause = f"it has {member.size:,} bytes" if member.is_plain else "it is a link or a sparse file"
            self.skip(name, f"{reasons.BROKEN_RECORD}: {cause}")
        elif is_file:
            self._files[name] = inspect_file(request, entry or "", name, 0, member.offset, walk.read(member))
            self._entries[name] = entry
            self._seen[name] += 1
        else:
            self._texts[f"{stem}.{extension}"] = walk.read(member) if plain is name else _unzipped(walk.read(member))
            self._seen[f"{stem}.{extension}"] += 1

    def _entry_of(self, name: str) -> str | None:
        """A place is the end of a member's name, such as "jpg" or "mask.png". The longest that fits counts."""
        for entry in self._request.patterns.keys() & self._request.arrays:
            parts = PATTERN_FIELD.sub("*", posixpath.basename(self._request.patterns[entry])).split("*")
            if name.lower().endswith(parts[-1].lower()) and name.rpartition(".")[2].lower() in ARRAY_EXTENSIONS:
                return entry
        fitting = [entry for entry, ending in self._endings.items() if name.lower().endswith(ending)]
        return max(fitting, key=lambda entry: len(self._endings[entry]), default=None)

    def lose_last_sample(self, cut_member: str | None) -> None:
        """Unless it has as many members as the one before, its caption or record may be among what was lost."""
        sizes = Counter(map(_group, self._in_order))
        *_, before, last = (None, None, *sizes)
        doubtful = {cut_member and _group(cut_member), last if sizes[last or ""] < sizes[before or ""] else None}
        for name in [name for name in self._files if _group(name) in doubtful]:
            del self._files[name]
            self.skip(name, f"{reasons.BROKEN_RECORD}: the rest of its sample was cut off")

    def finish(self) -> bytes:
        forms = {one_form(_group(name)): _group(name) for name in self._files if not name.isascii()}
        for name in [name for name in self._texts if self._request.rules > 1 and one_form(_group(name)) in forms]:
            respelled = forms[one_form(_group(name))] + name[len(_group(name)) :]
            if respelled not in self._texts:  # Its accents are stored in another form than its picture's.
                self._texts[respelled] = self._texts.pop(name)
        samples = dict(self._samples())
        texts: dict[str, dict[str, str]] = defaultdict(dict)  # stem -> ending -> name
        for name in self._texts:
            if stem := next(filter(samples.__contains__, _stems(name)[1:]), None):
                texts[stem][name[len(stem) + 1 :]] = name
        for stem, files in samples.items():
            try:
                names = [*(each.name for each in files.values()), *self._companions(stem)]
                if repeated := next((name for name in names if self._seen[name] > 1), None):
                    raise DamagedContent(f"the tar holds {repeated} {self._seen[repeated]} times")
                record = self._record(stem)
                captions = self._captions(texts[stem], record)
                self._maker.add(stem, files, captions, {**self._as_columns(texts[stem]), "__key__": stem, **record})
            except DamagedContent as damage:
                self.skip(next(iter(files.values())).name, f"{reasons.BROKEN_RECORD}: {damage}")
        stems = {stem for name in self._files for stem in _stems(name)}
        for name in self._texts:
            if name in self._seen and name[-5:] != ".json" and stems.isdisjoint(_stems(name)):
                self.skip(name, reasons.UNUSED_CAPTION)
        return self._maker.to_bytes()

    def _samples(self) -> Iterator[tuple[str, dict[str, File]]]:
        """Each stem that has all of its files, with those by slot."""
        named: dict[str, dict[str, File]] = defaultdict(dict)
        for name, file in self._files.items():
            if (entry := self._entries[name]) in self._endings:
                named[name[: -len(self._endings[entry])]][self._endings[entry]] = file
        matched = self._matched()
        claimed = {name for found in matched.values() for names in found.values() for name in names}
        spare = [file for name, file in self._files.items() if not self._entries[name] and name not in claimed]
        if self._request.rules > 1:
            spare = [file for file in spare if not is_trainers_picture(file.name)]
        firsts = {} if self._first in self._endings else dict(self._inferred(spare))
        self._maker.part.skipped += [Skipped("", reasons.OTHER_MEMBERS)] * (len(spare) * (self._first in self._endings))
        for stem in dict.fromkeys([*firsts, *named]):
            own = named.get(stem, {})
            found = {entry: own.get(self._endings.get(entry, "")) for entry in self._request.places}
            found[self._first] = firsts.get(stem) or found[self._first]
            files, faults = {slot: file for slot, file in found.items() if file}, []
            for entry in found.keys() - files.keys() - set(self._request.optional):
                faults.append(f"{reasons.NO_PARTNER}: {stem}{self._endings.get(entry, '.jpg')}")
            first = files.get(self._first)
            for entry, names in matched.get(first.name if first else "", {}).items():
                pattern = self._request.patterns[entry]
                faults += filter(None, [patterns.fault_in(names, entry, pattern, self._request)])
                files.update(
                    zip(
                        patterns.slots_of(entry, pattern, self._request, len(names)),
                        map(self._files.__getitem__, names),
                    )
                )
            if not faults:
                yield stem, files
            for file in files.values() if faults else ():
                self.skip(file.name, min(faults))

    def _matched(self) -> dict[str, dict[str, list[str]]]:
        """File -> entry -> the files that its pattern finds from there."""
        if not self._request.patterns:
            return {}
        folders: dict[str, list[str]] = defaultdict(list)
        for name in sorted(self._files):
            folders[posixpath.dirname(name)].append(posixpath.basename(name))
        return {
            name: {
                entry: patterns.matches(pattern, name, folders.__getitem__, self._request.extensions(entry))
                for entry, pattern in self._request.patterns.items()
            }
            for name in self._files
            if self._entries[name] in (None, self._first)
        }

    def _inferred(self, pictures: list[File]) -> Iterator[tuple[str, File]]:
        """A picture's stem is the longest that has a caption or a record, so names may hold dots."""
        samples: dict[str, list[File]] = defaultdict(list)
        for picture in pictures:
            samples[next(filter(self._companions, _stems(picture.name)), _group(picture.name))].append(picture)
        for stem, own in samples.items():
            chosen = [each for each in own if _group(each.name) == stem] or own
            if len(chosen) > 1 and self._endings:
                chosen = [each for each in chosen if each.name.lower().endswith(".jpg")] or chosen
            if len(chosen) == 1:
                yield stem, chosen[0]
                self._maker.part.skipped += [Skipped("", reasons.OTHER_MEMBERS)] * (len(own) - 1)
            else:
                choices = ", ".join(repr(each.name[len(stem) + 1 :]) for each in own)
                for each in own:
                    self.skip(each.name, f"{reasons.SEVERAL_PARTNERS}: choose among {choices} with images=")

    def _companions(self, stem: str) -> list[str]:
        return [name for ending in (*self._text_endings, "json") if (name := f"{stem}.{ending}") in self._texts]

    def _record(self, stem: str) -> dict[str, Any]:
        try:
            record = json.loads(self._texts.get(f"{stem}.json", b"{}"))
        except (ValueError, RecursionError) as error:
            raise DamagedContent(f"{stem}.json is not JSON: {error}") from error
        return record if isinstance(record, dict) else {}

    def _captions(self, texts: dict[str, str], record: dict[str, Any]) -> list[str]:
        endings = [ending for ending in self._text_endings if ending in texts]
        if not self._request.text and self._request.rules > 1:  # WebDataset's key ends at the first dot.
            endings += [ending for ending in texts if ending[-4:] == ".txt" and is_caption_name(ending[:-4])]
        elif self._request.text and f"{self._request.text}.txt" in texts:
            endings.append(f"{self._request.text}.txt")
        if endings:
            return caption_variants(self._text(texts[endings[0]], is_caption=True))
        return caption_variants(caption_in(record, self._request.text, self._request.rules))

    def _text(self, name: str, is_caption: bool = False) -> str:
        """A file is one caption, since a web page's text may hold line breaks."""
        text, is_legacy = decode_text(self._texts[name], self._request.encoding)
        if is_legacy and is_caption:
            self._maker.part.legacy.append(name)
        return " ".join(filter(None, map(str.strip, text.split("\n"))))

    def _as_columns(self, texts: dict[str, str]) -> dict[str, str]:
        columns, spelled = {}, self._maker.part.spelled
        for ending in texts.keys() - {"json"}:
            try:
                columns[ending] = self._text(texts[ending])
            except DamagedContent:  # It is no text, and so no column.
                continue
            if ending not in spelled and len(spelled) < _MOST_ENDINGS:
                spelled.append(ending)
        spelled.sort()
        return dict(sorted(columns.items()))


def _unzipped(data: bytes) -> bytes:
    try:
        return zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(data, MAX_CAPTION_BYTES + 1)
    except zlib.error:
        return b"\0"  # This is refused as no text, which names its sample.


def _stems(name: str) -> list[str]:
    """The longest first."""
    folder, slash, base = name.rpartition("/")
    words = base.split(".")
    return [folder + slash + ".".join(words[:count]) for count in range(len(words), 0, -1)]


def _group(name: str) -> str:
    return name.rpartition(".")[0]
