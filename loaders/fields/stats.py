"""`Stats`: what a loader has counted and timed."""

from __future__ import annotations

import dataclasses

STAGES = ("read", "decode", "transform", "resize", "write", "tokenize", "generate", "cache")
COUNTS = ("replaced", "truncated", "uncaptioned", "cached")


@dataclasses.dataclass
class Stats:
    """Running totals over the batches that this rank has delivered, as `loader.stats`.

    Times are in seconds. Those of the workers are summed over all of them, so they can exceed the run's length.
    `loader.report()` turns these totals into a verdict.

    Attributes:
        samples: Rows delivered.
        replaced: Rows that got a substitute, since their own sample was damaged.
        truncated: Rows whose caption was cut to `text_len`.
        uncaptioned: Rows whose sample has no caption.
        cached: Rows whose pixels or latents came from the cache.
        kept: Entries added to the cache.
        read: The workers' time in reading files or records, and choosing captions.
        decode: Their time in decoding pictures.
        transform: Their time in your `transform`, `Captions.function` and `collate_fn`.
        resize: Their time in cropping and resizing.
        write: Their time in converting pixels into the batch.
        tokenize: Their time in tokenizing.
        generate: Their time in making random data.
        cache: Their time in reading and writing the cache.
        encode: The caller's time in a cache's encoders.
        waiting: The caller's time inside `next()`. It includes `loading` and `encode`.
        loading: The part of `waiting` that went to getting batches ready, and not to the device.
        busy: The workers' whole time on their tasks, in the stages and between them.
        computing: The part of `busy` in which they ran on a core.

    Example:
        ```python
        from loaders import Loader, demo_folder

        loader = Loader(demo_folder(), 32, image_size=64)
        for batch in loader:
            pass
        print(loader.stats.samples, loader.stats.replaced, loader.stats.decode)
        ```
    """

    samples: int = 0
    replaced: int = 0
    truncated: int = 0
    uncaptioned: int = 0
    cached: int = 0
    kept: int = 0
    read: float = 0.0
    decode: float = 0.0
    transform: float = 0.0
    resize: float = 0.0
    write: float = 0.0
    tokenize: float = 0.0
    generate: float = 0.0
    cache: float = 0.0
    encode: float = 0.0
    waiting: float = 0.0
    loading: float = 0.0
    busy: float = 0.0
    computing: float = 0.0

    @property
    def working(self) -> float:
        """The workers' seconds in all stages, from `read` to `cache`."""
        return float(sum(map(vars(self).__getitem__, STAGES)))

    def add(self, other: Stats) -> None:
        """Adds another's totals to these, in place.

        Args:
            other: Such as another rank's. It is left as it is.
        """
        totals = vars(self)
        for name, value in vars(other).items():
            if value:
                totals[name] += value
