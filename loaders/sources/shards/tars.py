"""A WebDataset tar -> its samples. Members belong together by name, wherever they lie."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from typing import Any, Iterator

from loaders.errors import DamagedContent
from loaders.sources import reasons
from loaders.sources.captions import MAX_CAPTION_BYTES
from loaders.sources.index import Skipped
from loaders.sources.layouts.records import USUAL_TEXT_COLUMNS, caption_variants
from loaders.sources.layouts.request import Request
from loaders.sources.listing import IMAGE_EXTENSIONS
from loaders.sources.shards.part import Part, Picture, inspect_picture
from loaders.sources.shards.tar_members import Member, TarWalk
from loaders.storage.files import MAX_IMAGE_BYTES, decode_text
from loaders.storage.shard_file import ShardFile

_CAPTION_ENDINGS = ("txt", "text", "caption")


def scan_tar(shard: ShardFile, request: Request) -> Part:
    scan = _Scan(request)
    walk = TarWalk(shard)
    for member in walk:
        scan.take(member, walk)
    if walk.broken_at is not None:
        scan.lose_last_sample(walk.cut_member)
        lost = f"whatever followed byte {walk.broken_at:,} of {shard.size:,} is lost"
        scan.part.skipped.append(Skipped("", f"{reasons.CUT_SHARD}: {lost}"))
    return scan.finish()


class _Scan:
    def __init__(self, request: Request) -> None:
        self.part = Part(entries=list(request.places))
        self._request = request
        self._text_endings = (request.text.lower(),) if request.text else _CAPTION_ENDINGS
        self._pictures: dict[str, Picture] = {}
        self._texts: dict[str, bytes] = {}  # captions and records, by name with the ending in lower case
        self._seen: Counter[str] = Counter()
        self._in_order: list[str] = []

    def take(self, member: Member, walk: TarWalk) -> None:
        name, (stem, _, extension) = member.name, member.name.rpartition(".")
        extension = extension.lower()
        if name.rpartition("/")[2].startswith(".") or name.startswith("__MACOSX/"):
            return
        self._in_order.append(name)
        is_text = extension == "json" or name.lower().endswith(tuple(f".{each}" for each in self._text_endings))
        if not (extension in IMAGE_EXTENSIONS or is_text):
            return
        if not member.is_plain or member.size > (MAX_CAPTION_BYTES if is_text else MAX_IMAGE_BYTES):
            cause = f"it has {member.size:,} bytes" if member.is_plain else "it is a link or a sparse file"
            self.part.skipped.append(Skipped(name, f"{reasons.BROKEN_RECORD}: {cause}"))
        elif is_text:
            self._texts[f"{stem}.{extension}"] = walk.read(member)
            self._seen[f"{stem}.{extension}"] += 1
        else:
            self._pictures[name] = inspect_picture(self._request, name, 0, member.offset, walk.read(member))
            self._seen[name] += 1

    def lose_last_sample(self, cut_member: str | None) -> None:
        """Unless it has as many members as the one before, its caption or record may be among what was lost."""
        sizes = Counter(map(_group, self._in_order))
        *_, before, last = (None, None, *sizes)
        doubtful = {cut_member and _group(cut_member), last if sizes[last or ""] < sizes[before or ""] else None}
        for name in [name for name in self._pictures if _group(name) in doubtful]:
            del self._pictures[name]
            self.part.skipped.append(Skipped(name, f"{reasons.BROKEN_RECORD}: the rest of its sample was cut off"))

    def finish(self) -> Part:
        for stem, pictures in self._named() if any(self._request.places.values()) else self._inferred():
            try:
                record = self._record(stem)
                names = [*(each.name for each in pictures), *self._companions(stem)]
                if repeated := next((name for name in names if self._seen[name] > 1), None):
                    raise DamagedContent(f"the tar holds {repeated} {self._seen[repeated]} times")
                self.part.add(stem, pictures, self._captions(stem, record), record)
            except DamagedContent as damage:
                self.part.skipped.append(Skipped(pictures[0].name, f"{reasons.BROKEN_RECORD}: {damage}"))
        stems = {stem for name in self._pictures for stem in _stems(name)}
        orphans = (name for name in self._texts if name[-5:] != ".json" and stems.isdisjoint(_stems(name)))
        self.part.skipped += [Skipped(name, reasons.UNUSED_CAPTION) for name in orphans]
        return self.part

    def _named(self) -> Iterator[tuple[str, list[Picture]]]:
        """A place is the end of a member's name, such as "jpg" or "mask.png"."""
        endings = [f".{place or 'jpg'}".lower() for place in self._request.places.values()]
        samples: dict[str, dict[str, Picture]] = defaultdict(dict)
        for name, picture in self._pictures.items():
            ending = max((each for each in endings if name.lower().endswith(each)), key=len, default=None)
            if ending:
                samples[name[: -len(ending)]][ending] = picture
            else:
                self.part.skipped.append(Skipped("", reasons.OTHER_MEMBERS))
        for stem, found in samples.items():
            if len(found) == len(set(endings)):
                yield stem, [found[ending] for ending in endings]
            else:
                absent = next(ending for ending in endings if ending not in found)
                self.part.skipped += [
                    Skipped(each.name, f"{reasons.NO_PARTNER}: {stem}{absent}") for each in found.values()
                ]

    def _inferred(self) -> Iterator[tuple[str, list[Picture]]]:
        """A picture's stem is the longest that has a caption or a record, so names may hold dots."""
        samples: dict[str, list[Picture]] = defaultdict(list)
        for name, picture in self._pictures.items():
            samples[next((stem for stem in _stems(name) if self._companions(stem)), name.rpartition(".")[0])].append(
                picture
            )
        for stem, pictures in samples.items():
            exact = [each for each in pictures if each.name.rpartition(".")[0] == stem]
            if len(exact or pictures) == 1:
                yield stem, exact or pictures
                self.part.skipped += [Skipped("", reasons.OTHER_MEMBERS)] * (len(pictures) - 1)
            else:
                choices = ", ".join(repr(each.name[len(stem) + 1 :]) for each in pictures)
                reason = f"{reasons.SEVERAL_PARTNERS}: choose among {choices} with images="
                self.part.skipped += [Skipped(each.name, reason) for each in pictures]

    def _companions(self, stem: str) -> list[str]:
        return [name for ending in (*self._text_endings, "json") if (name := f"{stem}.{ending}") in self._texts]

    def _record(self, stem: str) -> dict[str, Any]:
        try:
            record = json.loads(self._texts.get(f"{stem}.json", b"{}"))
        except (ValueError, RecursionError) as error:
            raise DamagedContent(f"{stem}.json is not JSON: {error}") from error
        return record if isinstance(record, dict) else {}

    def _captions(self, stem: str, record: dict[str, Any]) -> list[str]:
        """A caption file is one caption, since a web page's text may hold line breaks."""
        for name in self._companions(stem):
            if name != f"{stem}.json":
                return caption_variants(
                    " ".join(filter(None, map(str.strip, decode_text(self._texts[name])[0].split("\n"))))
                )
        fields = [self._request.text] if self._request.text else USUAL_TEXT_COLUMNS
        return caption_variants(next((record[name] for name in fields if name in record), None))


def _stems(name: str) -> list[str]:
    """The longest first."""
    folder, slash, base = name.rpartition("/")
    words = base.split(".")
    return [folder + slash + ".".join(words[:count]) for count in range(len(words), 0, -1)]


def _group(name: str) -> str:
    return name.rpartition(".")[0]
