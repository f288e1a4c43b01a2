"""`Cache`: where prepared data is kept, how much of it, and what is prepared."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from loaders.cache.encoder import Encoder
from loaders.checks import byte_count, instance, switch, whole_number
from loaders.errors import SettingError

_MOST_VARIANTS = 10_000


@dataclass(frozen=True)
class Cache:
    """Keeps what is slow to make on disk, for `Loader(cache=...)`: resized pictures, or the results of your encoders.

    The first epoch fills it, or `loader.prepare()` does so ahead. Loaders with any settings or datasets can share a
    folder. The entries of an edited image or caption are made again, as are damaged ones. Nothing is ever evicted.
    Its files are no more readable by others than the dataset.

    Args:
        folder: Where the entries are kept. It is made if need be.
        budget: The most that the whole folder may hold, in bytes or as text such as "200GB". The default is half of the
            disk's room. What does not fit is made each time, as without a cache.
        latents: An `Encoder` of pictures. Its results replace the first image, or the images among its `inputs`, as
            "latent", or under their own names if it returns a dict. Masks stay in the batch.
        embeddings: An `Encoder` of captions, and of any pictures and columns among its `inputs`. Its results are added
            to the batch as "embedding", or under their own names if it returns a dict.
        pixels: Whether to keep the pictures that no encoder replaces, and the arrays of any `FileType`. A loader with a
            `transform` must set it to False, and can keep only embeddings.
        variants: The number of fixed draws of each sample's crop or caption to keep results for. Encoders need it with
            a random crop, or with captions that vary as shuffled tags do. The cache grows that many times.

    Example:
        ```python
        from loaders import Cache, Loader, demo_folder

        loader = Loader(demo_folder(), 32, image_size=32, cache=Cache("cache/", budget="1GB"))
        for epoch in range(2):
            for batch in loader:
                ...
        assert loader.stats.cached >= 512  # The second epoch decoded nothing.
        ```
    """

    folder: str | os.PathLike[str]
    budget: int | str | None = None
    latents: Encoder | None = None
    embeddings: Encoder | None = None
    pixels: bool = True
    variants: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.folder, (str, os.PathLike)) or not os.fspath(self.folder):
            raise SettingError(f"cache must be the path of a folder or a loaders.Cache, not {self.folder!r}")
        if self.budget is not None:
            object.__setattr__(self, "budget", byte_count("Cache.budget", self.budget))
        for name in ("latents", "embeddings"):
            if getattr(self, name) is not None:
                instance(f"Cache.{name}", getattr(self, name), Encoder)
        has_encoder = self.latents or self.embeddings
        if self.variants is not None:
            object.__setattr__(self, "variants", whole_number("Cache.variants", self.variants, 1, _MOST_VARIANTS))
            if not has_encoder:
                raise SettingError("Cache.variants is for latents and embeddings; cached pixels serve any crop")
        if not switch("Cache.pixels", self.pixels) and not has_encoder:
            raise SettingError("with pixels=False and no encoder, the cache would keep nothing")

    @classmethod
    def parse(cls, value: Any) -> Cache | None:
        """Returns the cache that a loader's `cache` argument asks for, which may be just a folder."""
        if value is None or isinstance(value, Cache):
            return value
        return cls(value)
