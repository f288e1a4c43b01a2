"""`Source`: where one dataset is, which files make a sample, and its part in a mix."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, Sequence, Union

from loaders import system
from loaders.checks import MAX_ROWS, instance, number, one_of, switch, whole_number
from loaders.errors import SettingError
from loaders.sources.captions import Captions
from loaders.sources.file_type import FileType
from loaders.sources.picture import Picture, is_place_pattern
from loaders.sources.shard_settings import Shards, check_conditions
from loaders.storage.urls import without_secrets

LAYOUTS = ("sidecar", "kohya", "everydream", "imagefolder", "coco", "img2dataset", "manifest", "parallel", "shards")
PICTURE_KINDS = "image", "mask"

ReadRecords = Callable[[Path], Iterable[Mapping[str, Any]]]
Places = Union[str, Sequence[str], Mapping[str, str], None]
Pictures = Union[str, Picture, Sequence[Union[str, Picture]], Mapping[str, Union[str, Picture]], None]

_ARRAY_FILE = re.compile(r"(?i)(.*\.)?(npy|npz|safetensors)")


@dataclass(frozen=True)
class Source:
    """One dataset: where it is, what a sample holds, which samples to use, and its share of a mix.

    Give it to `Loader` instead of a plain path, alone or in a list. The sources of a list must all give the same batch
    entries. Nothing is read until the loader is built, and the dataset is never written to.

    Several arguments name a *place*. That is a subfolder of a folder, a column of a table, or the ending of a tar's
    members, such as "depth.png". `key`, `join`, `where` and `limit` apply in that order, before any split, so
    `len(loader)` is exact.

    Args:
        path: A folder, a manifest, a kohya dataset TOML, or the path, pattern or URL of tar or Parquet shards. It may
            also be records: a `datasets.Dataset`, a list of dicts, or anything else with `len` and indexing that gives
            mappings.
        images: The place of the pictures, if it is not to be inferred. One place is delivered as "image", a list under
            the places' own names, and a dict of name -> place under its names. A `Picture` can be given for any place.
            The first image decides the sample's key, bucket and crop.
        masks: The places of masks, given like `images`; a single one is delivered as "mask". A mask is (B, 1, H, W) in
            0 to 1, or 0 to 255 as uint8, and has the first image's crop.
        latents: The places of stored arrays, given like `images`; a single one is delivered as "latent". They are never
            cropped or flipped. They come without pictures, unless `images` or `masks` is given too or the first is a
            pattern such as "{stem}.npz".
        text: The place of the captions. With a dict of place -> probability, one is drawn at each use, among those that
            the sample has.
        layout: How the files are arranged, if that is not to be detected: "sidecar", "kohya", "everydream",
            "imagefolder", "coco", "img2dataset", "manifest", "parallel" or "shards". It may also be your own function,
            which gets the path and yields records such as `{"image": path, "caption": text}`.
        root: The folder where relative paths start. The default is a manifest's own folder, or for records the working
            folder.
        captions: A `Captions` for this source, instead of the loader's.
        repeats: How often an epoch holds each sample. With 2.5 it holds all of them twice, and a different half once
            more. It multiplies a layout's own repeats.
        weight: This source's share of an epoch, relative to the others' weights. Give all sources one, or none. It
            cannot go with `repeats`.
        preload: Whether to read and check all latents when the loader is built, and keep them in memory.
        shards: A `Shards`, with the filters and storage settings of tar and Parquet shards.
        columns: Further batch entries, as a list of columns or a dict of name -> column. Dots name nested columns, and
            "label" also finds class folders. Whole numbers arrive as int64, other numbers as float32, truth values as
            bool, arrays of one shape as one tensor, and anything else as a list.
        key: The column that identifies a sample in batches, splits, joins and `exclude`. Its values are text or whole
            numbers. None may be missing, and only rows of one picture may share one.
        where: The samples to keep, as a dict of column -> condition. A condition is a (low, high) tuple with both ends
            included and None for no bound, a list of allowed values, or one value. It may also be a function that gets
            the whole columns as NumPy arrays and returns a mask.
        join: A table's path, or records, whose columns are added to the samples by key.
        limit: Keeps only the first so many samples, in the source's own order.
        caption: One caption for all samples, in which `{column}` is filled in. It cannot go with `text`.
        crop: A `Crop` for this source, instead of the loader's.
        image_size: The size for this source, instead of the loader's. A batch still has one shape.
        buckets: The buckets for this source, instead of the loader's.
        rows: Gives this source exactly so many rows of every rank's batch, in the sources' order. All sources then need
            `rows`, which must add up to the batch size. It cannot go with `weight`.
        encoding: The encoding of captions and tables that are not UTF-8 or UTF-16, such as "gbk" or "cp1252".
        held_out: Whether to keep the validation and test splits too.
        files: Further batch entries that your own code reads from files, as a dict of name -> `FileType`. As latents
            do, they come without pictures unless `images` or `masks` is given too or the first's place is a pattern.

    Example:
        ```python
        from loaders import Loader, Source

        # Each line is like {"image": "photos/000.jpg", "caption": "a fox", "score": 6.5}.
        source = Source("scored.jsonl", columns=["score"], where={"score": (5, None)})
        for batch in Loader(source, 8):
            assert (batch["score"] >= 5).all()

        # Every batch has one picture of the subject, and then three others.
        subject = Source("dog/", caption="a photo of sks dog", rows=1)
        for batch in Loader([subject, Source("photos/", rows=3)], 4):
            assert batch["source_index"].tolist() == [0, 1, 1, 1]
        ```
    """

    path: Any
    images: Pictures = None
    masks: Pictures = None
    latents: Places = None
    text: str | Mapping[str, float] | None = None
    layout: str | ReadRecords | None = None
    root: str | os.PathLike[str] | None = None
    captions: Captions | None = None
    repeats: float = 1.0
    weight: float | None = None
    preload: bool = False
    shards: Shards = Shards()
    columns: Places = None
    key: str | None = None
    where: Mapping[str, Any] | Callable[[Mapping[str, Any]], Any] | None = None
    join: Any = None
    limit: int | None = None
    caption: str | None = None
    crop: Any = None  # A `Crop` and `Buckets` lie in later layers, so `building` checks these two.
    image_size: int | tuple[int, int] | None = None
    buckets: Any = None
    rows: int | None = None
    encoding: str | None = None
    held_out: bool = False
    files: Mapping[str, FileType] | None = None

    def __post_init__(self) -> None:
        if self.holds_records:
            _check_records("a source", self.path)
        elif not os.fspath(self.path):
            raise SettingError(f"a source must be the path of a folder or a manifest, not {self.path!r}")
        self._check_share()
        switch("Source.held_out", self.held_out)
        if self.layout is not None and not callable(self.layout):
            one_of("layout", self.layout, LAYOUTS)
        instance("Source.shards", self.shards, Shards)
        self._check_text()
        self._check_selection()
        self._check_entries()

    def _check_share(self) -> None:
        self._check_above_zero("repeats")
        if self.weight is not None:
            self._check_above_zero("weight")
            if self.repeats != 1:
                raise SettingError("Source.weight and Source.repeats both say how often samples come; set only one")
        if self.rows is not None:
            object.__setattr__(self, "rows", whole_number("Source.rows", self.rows, limit=MAX_ROWS))
            if self.weight is not None:
                raise SettingError("Source.rows and Source.weight both set a source's share; set only one")

    def _check_above_zero(self, name: str) -> None:
        value = number(f"Source.{name}", getattr(self, name), 0)
        if not value:
            raise SettingError(f"Source.{name} must be above 0; to leave {self.name} out, remove it")
        object.__setattr__(self, name, value)

    def _check_text(self) -> None:
        """Checks the settings that concern captions."""
        if self.captions is not None:
            instance("Source.captions", self.captions, Captions)
        if isinstance(self.text, Mapping) and self.text and all(map(_is_name, self.text)):
            for name, chance in self.text.items():
                if not number(f"Source.text[{name!r}]", chance, 0):
                    raise SettingError(f"Source.text[{name!r}] must be above 0; to leave it out, remove it")
        elif self.text is not None and not isinstance(self.text, str):
            raise SettingError(
                f"Source.text must name a subfolder or column, or be a dict of them -> probability, not {self.text!r}"
            )
        if self.encoding is not None:
            try:
                b"a".decode(self.encoding, "ignore")
            except (LookupError, TypeError, ValueError):
                raise SettingError(
                    f'Source.encoding must be such as "gbk" or "cp1251", not {self.encoding!r}'
                ) from None
        instance("Source.caption", self.caption, (str, type(None)), "text")
        if self.caption is not None and self.text is not None:
            raise SettingError('Source.caption and Source.text both give the captions; caption="{column}" names one')

    def _check_selection(self) -> None:
        instance("Source.key", self.key, (str, type(None)), "a column's name")
        if self.where is not None and not callable(self.where):
            check_conditions("Source.where", self.where)
        if self.join is not None and not isinstance(self.join, (str, os.PathLike)):
            _check_records("Source.join", self.join)
        if self.limit is not None:
            object.__setattr__(self, "limit", whole_number("Source.limit", self.limit))

    def _check_entries(self) -> None:
        """Checks that each picture's options suit its kind and its position."""
        if switch("Source.preload", self.preload) and self.latents is None:
            raise SettingError("Source.preload applies to latents only")
        self._check_files()
        if len(self.kinds) < sum(map(len, self.places_by_kind.values())):
            raise SettingError("Source.images, Source.masks, Source.latents and Source.files use the same name twice")
        for position, (name, picture) in enumerate(self.pictures.items()):
            is_first = position == 0
            is_mask = self.kinds[name] == "mask"
            if is_first and (not picture.aligned or is_place_pattern(picture.place)):
                raise SettingError(f"{name!r} is a sample's first image, so it is not unaligned or a pattern")
            if is_first and picture.size is not None:
                raise SettingError(f"{name!r} is a sample's first image, so its size is image_size")
            if picture.channel and not is_mask:
                raise SettingError(f'channel="alpha" makes a mask, so name {name!r} in Source.masks')
            if picture.binary is not None and not is_mask:
                raise SettingError(f"Picture.binary is for a mask, so name {name!r} in Source.masks")
            if is_mask and not (is_first or picture.place or picture.channel):
                raise SettingError(f'the mask {name!r} needs a place, or channel="alpha"')

    def _check_files(self) -> None:
        is_dict = isinstance(self.file_types, Mapping) and all(map(_is_name, self.file_types))
        if not (is_dict and all(isinstance(value, FileType) for value in self.file_types.values())):
            raise SettingError(f"Source.files must be a dict of name -> loaders.FileType, not {self.files!r}")
        first = next(iter(self.kinds))
        for name, file_type in self.file_types.items():
            if name != first and not file_type.place:
                pattern = f"{{stem}}.{file_type.extensions[0]}"
                raise SettingError(f'{name!r} is not a sample\'s first file, so it needs a place, such as "{pattern}"')

    def __repr__(self) -> str:
        return f"Source({self.name!r}, ...)"

    @property
    def holds_records(self) -> bool:
        return not isinstance(self.path, (str, os.PathLike))

    @property
    def name(self) -> str:
        """The path, fit to be shown."""
        return describe(self.path)

    @cached_property
    def kinds(self) -> dict[str, str]:
        """Batch entry -> "image", "mask", "latent" or "file". The first entry decides a sample's key."""
        return {name: kind for kind, places in self.places_by_kind.items() for name in places}

    @cached_property
    def pictures(self) -> dict[str, Picture]:
        """The images and masks, by batch entry."""
        places = {**self._images(), **_by_entry("mask", self.masks)}
        return {name: place if isinstance(place, Picture) else Picture(place) for name, place in places.items()}

    @property
    def file_types(self) -> Mapping[str, FileType]:
        return {} if self.files is None else self.files

    @property
    def arrays(self) -> list[str]:
        """The entries that are not pictures, but have files."""
        return [name for name, kind in self.kinds.items() if kind not in PICTURE_KINDS]

    @property
    def views(self) -> list[str]:
        """The entries that are further crops of the first image."""
        images = (name for name, kind in self.kinds.items() if kind == "image")
        return [name for name in images if not (self.pictures[name].aligned or self.pictures[name].place)]

    @cached_property
    def columns_by_name(self) -> dict[str, str]:
        """The columns, by batch entry. Those that name array files are left out, and count as latents."""
        return {name: column for name, column in self._columns().items() if not _ARRAY_FILE.fullmatch(column)}

    @property
    def places_by_kind(self) -> dict[str, dict[str, str]]:
        """For each kind, its entries' places. The place "" is to be inferred."""
        array_columns = {name: column for name, column in self._columns().items() if name not in self.columns_by_name}
        by_kind: dict[str, Mapping[str, Any]] = {"image": self._images(), "mask": _by_entry("mask", self.masks)}
        if _can_come_first(self.file_types):
            by_kind["file"] = self.file_types
        by_kind["latent"] = {**_by_entry("latent", self.latents), **array_columns}
        by_kind.setdefault("file", self.file_types)
        return {kind: {name: _place_of(value) for name, value in entries.items()} for kind, entries in by_kind.items()}

    def _columns(self) -> dict[str, str]:
        columns = [self.columns] if isinstance(self.columns, str) else self.columns
        return _by_entry("column", columns or None)

    def _images(self) -> dict[str, str | Picture]:
        """Returns the images that were named, or else one to be inferred unless the samples have only arrays."""
        if self.images is not None:
            return _by_entry("image", self.images)
        has_first_array = _can_come_first(_by_entry("latent", self.latents)) or _can_come_first(self.file_types)
        if has_first_array and self.masks is None:
            return {}
        return {"image": ""}


def describe(data: Any) -> str:
    """Returns the name of a path or of records, fit to be shown."""
    if isinstance(data, (str, os.PathLike)):
        return without_secrets(os.fspath(data))
    return f"<{type(data).__name__} of {len(data):,} records>"


def _check_records(name: str, records: Any) -> None:
    """Refuses anything but one sequence of records."""
    if isinstance(records, Mapping) and hasattr(records, "column_names"):
        raise SettingError(f"{name} has the splits {list(records)}; choose one, as in dataset[{next(iter(records))!r}]")
    if isinstance(records, (bytes, Mapping)) or not (hasattr(records, "__len__") and hasattr(records, "__getitem__")):
        found = repr(records)[:80]
        if hasattr(records, "features"):
            found = f"{type(records).__name__}. A streamed set has no order to resume; give its shards' URL"
        raise SettingError(
            f"{name} must be the path of a folder or a manifest, or records with len() and indexing, not {found}"
        )


def _by_entry(kind: str, argument: Any) -> dict[str, Any]:
    """Returns an argument such as `images` as a dict of entry -> place, in whichever form it was given."""
    if argument is None:
        return {}
    if isinstance(argument, Mapping):
        pairs = list(argument.items())
    elif isinstance(argument, (list, tuple)):
        pairs = [(_place_of(place), place) for place in argument]
    else:
        pairs = [(kind, argument)]
    types = (str, os.PathLike, Picture) if kind in PICTURE_KINDS else (str, os.PathLike)
    are_valid = all(_is_name(name) and place and isinstance(place, types) for name, place in pairs)
    if not pairs or not are_valid or len(dict(pairs)) < len(pairs):
        raise SettingError(
            f"Source.{kind}s must be a subfolder or column, a list of different ones, or a dict of name -> one of "
            f"them, not {argument!r}"
        )
    return {name: place if isinstance(place, Picture) else system.slashed(os.fspath(place)) for name, place in pairs}


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and name != ""


def _place_of(value: Any) -> Any:
    """Returns the place that a `Picture` or a `FileType` has, or a place as it is."""
    return getattr(value, "place", value)


def _can_come_first(entries: Mapping[str, Any]) -> bool:
    """Whether the first of these entries can be a sample's first file. A pattern cannot, as it is filled from that."""
    places = list(map(_place_of, entries.values()))
    return bool(places) and not is_place_pattern(places[0])
