"""DALL-E's `TextImageDataset`."""

from __future__ import annotations

import dataclasses
import math
import os
from collections import Counter
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Callable, Sequence

import numpy as np
import torch
from PIL import Image

from loaders import checks
from loaders.building.build import build
from loaders.building.losses import checked_loss
from loaders.building.opening import open_source
from loaders.building.recipe import Recipe
from loaders.compat.items import SeededIndex, checked_index, draw_below, seed_of
from loaders.errors import DamagedContent, SettingError
from loaders.images.crop import Box, Crop, Size
from loaders.images.decoding import Decoding
from loaders.images.format import PixelFormat
from loaders.images.pillow import rgb_pixels
from loaders.images.render import Target, render_pixels
from loaders.running.budget import ErrorBudget
from loaders.running.feed import Feed
from loaders.sources.caption_reading import every_caption
from loaders.sources.captions import Captions
from loaders.sources.catalog import Catalog
from loaders.sources.picture import Picture
from loaders.sources.source import Source
from loaders.sources.synthetic import GeneratedData
from loaders.sources.table import SampleTable
from loaders.tokenizers.bpe import BpeTokenizer
from loaders.tokenizers.encoder import TextEncoder
from loaders.tokenizers.hugging_face import is_hugging_face

# Assigning to one of these takes effect at the next item.
_SETTINGS = {
    "text_len",
    "truncate_captions",
    "resize_ratio",
    "bpe_path",
    "shuffle",
    "image_dtype",
    "image_transform",
    "tokenizer",
}
_DRAWN = -1  # stands for the sample of an item that draws one at each access
_ALPHA = Picture(channel="alpha")


class TextImageDataset(torch.utils.data.Dataset):
    """A dataset of `(tokens, image)` for your own `DataLoader`, as in Graphcore's mini DALL-E and DALLE-pytorch.

    There are `text_len` int64 tokens, and the image is (3, `image_size`, `image_size`). Each access draws a caption and
    a square crop from torch's global generator. DALLE-pytorch orders its arguments differently after `resize_ratio`, so
    pass the later ones by name.

    You may assign to `text_len`, `truncate_captions`, `resize_ratio`, `bpe_path`, `shuffle`, `image_dtype`, `tokenizer`
    and `image_transform`, with effect from the next item. On a dataset that `get_data` built, that is an error.

    Args:
        folder: A folder of images and caption files, another dataset's path, or a `Source`.
        text_len: The length that tokens are padded to, with 0.
        image_size: The side of the square images.
        truncate_captions: Whether to cut a caption that is too long. Otherwise all captions are read at the start, and
            such a one is a `SampleError` that names its file.
        resize_ratio: The least share of a picture's area that its random crop keeps. With 1, the crop is the centre.
        bpe_path: A YouTokenToMe model. The default is CLIP's BPE.
        shuffle: Whether a damaged sample gives way to a random one, instead of the next. The order stays as it is.
        not_real_data: Whether to give 120,000 random samples instead of files. `folder` may then be None.
        image_dtype: The pixels' torch dtype. The default is float32. Floats lie in 0 to 1, and uint8 in 0 to 255.
        tokenizer: A tokenizer to use instead of `bpe_path`: one of DALLE-pytorch's, another object with their
            `tokenize` method, or one that `Loader` takes.
        transparent: Whether images are RGBA, with four channels. It cannot go with `not_real_data` or an assigned
            `image_transform`.
        errors: An `ErrorBudget`, which says how many lost samples stop the run. Each worker counts its own items.

    Attributes:
        image_transform (Callable): The function from a PIL image to a cropped and resized tensor.

    Example:
        ```python
        from torch.utils.data import DataLoader

        from loaders import TextImageDataset, demo_folder

        dataset = TextImageDataset(demo_folder(), text_len=80, image_size=64)
        tokens, images = next(iter(DataLoader(dataset, batch_size=4, shuffle=True)))
        assert tokens.shape == (4, 80) and images.shape == (4, 3, 64, 64)

        assert dataset.layout == "sidecar" and dataset.keys[0] == "0000"
        print(dataset.image_files["0000"], dataset.text_files["0000"])
        tokens, image = dataset.random_sample()
        ```
    """

    _feeds_a_loader = False

    def __init__(
        self,
        folder: str | os.PathLike[str] | Source | None,
        text_len: int = 256,
        image_size: int = 128,
        truncate_captions: bool = False,
        resize_ratio: float = 0.75,
        bpe_path: str | os.PathLike[str] | None = None,
        shuffle: bool = False,
        not_real_data: bool = False,
        image_dtype: torch.dtype | bool | None = False,
        *,
        tokenizer: Any = None,
        transparent: bool = False,
        errors: ErrorBudget = ErrorBudget(),
    ) -> None:
        if tokenizer is not None and bpe_path:
            raise SettingError("tokenizer and bpe_path both choose the tokenizer; give one")
        checks.instance("errors", errors, ErrorBudget)
        self._is_transparent = checks.truth("transparent", transparent)
        is_generated = checks.truth("not_real_data", not_real_data)
        if self._is_transparent and is_generated:
            raise SettingError("generated images have three channels, so transparent cannot go with not_real_data")
        if bpe_path is True:
            raise SettingError("the sixth argument is bpe_path; give transparent and tokenizer by name")

        self.text_len = text_len
        self.truncate_captions = truncate_captions
        self.resize_ratio = resize_ratio
        self.bpe_path = bpe_path
        self.shuffle = shuffle
        self.not_real_data = not_real_data
        self.image_dtype = image_dtype
        self.tokenizer = tokenizer
        self._errors = errors
        self._size = Size(*checks.image_size("image_size", image_size))
        self._captions = Captions()
        self._table: SampleTable | None = None  # Generated data has none.
        if is_generated:
            _ = self._recipe  # Making it checks the settings.
        elif folder is None:
            raise SettingError("no input folder was given, and neither generated nor synthetic data was asked for")
        else:
            self._open(folder if isinstance(folder, Source) else Source(folder))

    def _open(self, source: Source) -> None:
        """Finds a source's samples, and raises whatever would otherwise stop the run later."""
        self._captions = source.captions or Captions()
        self._table = _first_images(open_source(source, self._captions, prefers_caption_files=True))
        (encoder,) = self._recipe.encoders.values()
        checked_loss([source], Catalog([self._table]), [[]], (), self._errors)
        if not checks.truth("truncate_captions", self.truncate_captions):
            _check_caption_lengths(self._table, encoder)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS:
            if self._feeds_a_loader:
                raise SettingError(f"{name} cannot change once get_data has built its loader; use loaders.Loader")
            # These cached properties are made again when they are next needed.
            vars(self).pop("_recipe", None)
            vars(self).pop("_feed", None)
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return len(self._item_samples)

    def __getitem__(self, ind: int) -> tuple[torch.Tensor, torch.Tensor]:
        batch = self._feed.one(self._sample_at(ind), seed_of(ind))
        tokens, images = batch.as_pair()
        if self._is_transparent:
            return tokens[0], _with_alpha(images[0], batch.tensors["alpha"][0])
        return tokens[0], images[0]

    def random_sample(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns an item that is drawn with torch's global generator."""
        return self[draw_below(len(self))]

    def sequential_sample(self, ind: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the next item, or the first one after the last.

        Args:
            ind: The number of the item to go on from.

        Example:
            ```python
            from loaders import TextImageDataset, demo_folder

            tokens, image = TextImageDataset(demo_folder()).sequential_sample(7)  # This is item 8.
            ```
        """
        return self[(ind + 1) % len(self)]

    def skip_sample(self, ind: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns an item to use instead of another: a random one if `shuffle` is set, and otherwise the next.

        Args:
            ind: The number of the item to skip.

        Example:
            ```python
            from loaders import TextImageDataset, demo_folder

            tokens, image = TextImageDataset(demo_folder(), shuffle=True).skip_sample(7)
            ```
        """
        if checks.truth("shuffle", self.shuffle):
            return self.random_sample()
        return self.sequential_sample(ind)

    @property
    def layout(self) -> str | None:
        """The name of the folder's layout, or None for random data."""
        return None if self._table is None else self._table.layout

    @cached_property
    def keys(self) -> list[str]:
        """Each sample's name: its image's stem, or its relative path where images share a stem."""
        if self._table is None:
            return []
        paths = self._table.names.take(self._table.usable())
        stems = [PurePosixPath(path).stem for path in paths]
        uses = Counter(stems + paths)
        return [stem if uses[stem] == 1 else path for stem, path in zip(stems, paths)]

    @cached_property
    def image_files(self) -> dict[str, Path]:
        """The path of the image for each of `keys`."""
        return self._paths_by_key(SampleTable.first_path)

    @cached_property
    def text_files(self) -> dict[str, Path]:
        """The path of the caption file for each of `keys`."""
        return self._paths_by_key(SampleTable.caption_path)

    def _paths_by_key(self, path_of: Callable[[SampleTable, int], str]) -> dict[str, Path]:
        if self._table is None:
            return {}
        rows = self._table.usable().tolist()
        return {key: Path(path_of(self._table, row)) for key, row in zip(self.keys, rows)}

    @property
    def _source(self) -> SampleTable | GeneratedData:
        return GeneratedData() if self._table is None else self._table

    @cached_property
    def _item_samples(self) -> Sequence[int]:
        """Each item's sample. What is left of fractional repeats takes further items, whose samples are drawn."""
        table = self._table
        if table is None or (table.repeats is None and table.count == len(table)):
            return range(len(self._source))
        if table.repeats is None:
            return table.usable().tolist()
        repeated = np.arange(len(table)).repeat(table.repeats.astype(int))
        drawn_count = math.ceil((table.repeats % 1).sum() - 1e-6)  # A rounding error must not add an item.
        return repeated.tolist() + [_DRAWN] * drawn_count

    def _sample_at(self, index: int) -> int:
        """Returns the sample to read for an item."""
        if isinstance(index, SeededIndex):  # It comes from a sampler, and is a sample already.
            return int(index)
        sample = self._item_samples[checked_index(index, len(self))]
        if sample != _DRAWN:
            return sample
        fractions = self._table.repeats % 1  # type: ignore[union-attr,operator]
        return int(torch.multinomial(torch.from_numpy(fractions), 1))

    @cached_property
    def _recipe(self) -> Recipe:
        """The settings as they are at present, checked."""
        if self.image_transform == self._crop_and_resize:
            crop = self._crop
            transform = None
        elif self._is_transparent:
            raise SettingError("an assigned image_transform gets RGB pictures, so it cannot go with transparent")
        else:
            crop = Crop()
            transform = self.image_transform
        return Recipe(
            self._size,
            PixelFormat.parse(str(self.image_dtype or torch.float32)),
            crop=crop,
            transform=transform,
            captions=dataclasses.replace(self._captions, truncate=self.truncate_captions),
            errors=self._errors,
            encoders={"": TextEncoder(self._tokenizer_for_core(), self.text_len)},
            decoding=Decoding(background=(0, 0, 0)) if self._is_transparent else Decoding(),
            details=False,
            substitute="hashed" if checks.truth("shuffle", self.shuffle) else "next",
        )

    @cached_property
    def _feed(self) -> Feed:
        if self._is_transparent and self._table is not None:
            self._table.add_alias("alpha")
            return build(self._table, self._recipe, Source(self._table.root, masks={"alpha": _ALPHA}))
        return build(self._source, self._recipe)

    @property
    def _crop(self) -> Crop:
        if self.resize_ratio == 1:
            return Crop()
        return Crop(scale=(self.resize_ratio, 1.0))

    def _tokenizer_for_core(self) -> Any:
        """Returns the chosen tokenizer, in a form that `TextEncoder` takes."""
        tokenizer = self.tokenizer
        is_known = isinstance(tokenizer, BpeTokenizer) or is_hugging_face(tokenizer)
        if hasattr(tokenizer, "tokenize") and not is_known:
            return _ByTokenize(tokenizer, checks.whole_number("text_len", self.text_len, limit=checks.MAX_TEXT_LEN))
        if tokenizer:
            return tokenizer
        return Path(self.bpe_path) if self.bpe_path else "simple"

    def _crop_and_resize(self, image: Image.Image) -> torch.Tensor:
        """Returns a crop of an image as a (3, H, W) tensor in 0..1. It is for users who call `image_transform`."""
        draws = torch.rand(1, self._crop.draws_needed, device="cpu").double().numpy()
        (box,) = self._crop.boxes(np.array([[image.height, image.width]]), np.array([self._size]), draws).tolist()
        target = Target(np.empty((3, *self._size), np.float32), PixelFormat(torch.float32))
        return torch.from_numpy(render_pixels(rgb_pixels(image), Box(*box), target, "bilinear"))

    image_transform = _crop_and_resize  # until one is assigned


class _ByTokenize:
    """Gives a tokenizer an `encode` that calls its `tokenize`.

    DALLE-pytorch's tokenizers agree on `tokenize`, but not on what `encode` takes and gives.
    """

    def __init__(self, tokenizer: Any, text_len: int) -> None:
        self._tokenizer = tokenizer
        self._text_len = text_len
        self.vocab_size = getattr(tokenizer, "vocab_size", None)

    def encode(self, text: str) -> list[int]:
        """Returns a text's ids, without padding."""
        room = self._text_len + 4 * len(text)  # A caption that is too long must show, and few exceed a token a byte.
        padded = np.asarray(self._tokenizer.tokenize(text, room, truncate_text=True)).ravel()
        return np.trim_zeros(padded, "b").tolist()


def _first_images(table: SampleTable) -> SampleTable:
    """Returns each usable sample's first image. A loose file has a row for each repeat, if those are whole numbers."""
    if list(table.files) != ["image"] and not table.reader.is_loose:
        raise SettingError(
            "this interface takes one image of each sample; name one with images=, or use loaders.Loader"
        )
    table = dataclasses.replace(table.without_columns(), files={"image": table.names}, aliases={})
    rows = table.usable()
    if table.repeats is not None and not (table.repeats[rows] % 1).any():
        repeated_rows = rows.repeat(table.repeats[rows].astype(int))
        return dataclasses.replace(table.take(repeated_rows), repeats=None)
    if table.reader.is_loose and len(rows) < len(table):
        return table.take(rows)
    return table


def _with_alpha(on_black: torch.Tensor, alpha: torch.Tensor) -> torch.Tensor:
    """Returns RGBA planes, from colours that are blended with black and their alpha.

    Colours are resized while they are so blended, so that hidden ones do not bleed.
    """
    is_uint8 = alpha.dtype == torch.uint8
    white = 255 if is_uint8 else 1
    colours = on_black.float() * white / alpha.float()
    colours = colours.nan_to_num(nan=0, posinf=0).clamp(0, white)
    if is_uint8:
        colours = colours.round()
    return torch.cat([colours.to(alpha.dtype), alpha])


def _check_caption_lengths(table: SampleTable, encoder: TextEncoder) -> None:
    """Raises for a caption that is too long, which would otherwise stop training in mid-epoch."""
    for path, lines in every_caption(table):
        if not isinstance(lines, DamagedContent):
            for line in lines:
                encoder.refuse_if_long(line, path)
