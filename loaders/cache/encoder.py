"""`Encoder`: a user's model whose results are cached."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Sequence

import torch

from loaders.checks import one_of
from loaders.errors import SettingError


@dataclass(frozen=True, eq=False)
class Encoder:
    """A model of yours, such as a VAE or a text encoder, whose results a `Cache` keeps.

    Results are kept by `identity`, so a model with other weights never gets them. Weights that change during a run are
    a `CacheError`. So is a function that now gives other results under the same identity, or whose results are random.
    A result that holds NaN or infinity is a `SampleError`.

    Args:
        encode: A function that gets a dict like a batch, on the loader's device. It returns a tensor with a row for
            each sample, a list with one tensor for each, or a dict of these. A tensor's shape may depend only on the
            inputs' shapes. A list's tensors may have any first length: they are stored as they are, and delivered
            padded with zeros, with an entry "NAME_mask". The function runs in the calling thread, without gradients.
            With None the cache is only read, and a missing result is an error.
        identity: A torch module, which runs in eval mode and whose weights are hashed; a name; or a list of these.
        inputs: The entries that the function gets. A result is stored for each distinct set of them. For latents they
            are pictures and masks, by default all that are aligned. The results replace the images that you name here,
            or else the first. For embeddings they are by default "caption", and any "tokens" and "attention_mask". You
            can also name pictures and columns, which stay in the batch.

    Example:
        ```python
        import torch

        from loaders import Cache, Encoder, Loader, demo_folder

        vae = torch.nn.Conv2d(3, 4, 8, stride=8)  # Use your own model here.
        encoder = Encoder(lambda batch: vae(batch["image"]), identity=vae)
        loader = Loader(demo_folder(), 8, image_size=64, cache=Cache("cache/", latents=encoder))
        assert next(iter(loader))["latent"].shape == (8, 4, 8, 8)
        ```
    """

    encode: Callable[[dict[str, Any]], Any] | None
    identity: str | torch.nn.Module | Sequence[str | torch.nn.Module]
    inputs: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.encode is not None and not callable(self.encode):
            raise SettingError(f"Encoder.encode must be a function of a batch, or None, not {self.encode!r}")
        if not self.parts or not all(map(_identifies, self.parts)):
            raise SettingError(
                f"Encoder.identity must be a torch module, a name, or a list of these, not {self.identity!r}"
            )
        if self.inputs is not None and not (isinstance(self.inputs, (list, tuple)) and self.inputs):
            raise SettingError(f'Encoder.inputs must be a list of entries, such as ["image"], not {self.inputs!r}')

    @property
    def parts(self) -> list[Any]:
        """The modules and names in its identity."""
        if isinstance(self.identity, (list, tuple)):
            return list(self.identity)
        return [self.identity]

    def chosen_inputs(self, kind: str, available: Sequence[str], usual: Sequence[str]) -> list[str]:
        """Returns the entries that it gets, in the order of those that an encoder of this kind can have."""
        for name in self.inputs or ():
            one_of(f"each of the {kind} encoder's inputs", name, available)
        chosen = self.inputs or usual
        return [name for name in available if name in chosen]


def _identifies(part: Any) -> bool:
    """Whether this is a module, or a name that is not blank."""
    if isinstance(part, str):
        return bool(part.strip())
    return isinstance(part, torch.nn.Module)
