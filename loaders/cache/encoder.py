"""`Encoder`: a user's model whose results are cached, and what tells it from any other."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import dataclass
from typing import Any, Callable, Dict, Iterator, Mapping, Sequence

import torch
import xxhash

from loaders.errors import SettingError


@dataclass(frozen=True, eq=False)
class Encoder:
    """A model of yours, such as a VAE or a text encoder, whose results a `Cache` keeps.

    Results are kept by `identity`, so a model with other weights never gets them. Weights that change during a run are
    a `CacheError`, and so is a function that now gives other results under the same identity. A result that holds NaN
    or infinity is a `SampleError`.

    Args:
        encode: A function that gets a dict like a batch, on the loader's device, and returns a tensor or a dict of
            tensors with a row for each sample. For latents the dict holds the pictures and masks. For embeddings it
            holds "caption", and with a tokenizer "tokens" and "attention_mask". The results' shapes may depend only on
            the inputs' shapes. It runs in the calling thread, without gradients. With None the cache is only read, and
            a missing result is an error.
        identity: A torch module, whose weights are hashed; a name; or a list of these.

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

    def __post_init__(self) -> None:
        if self.encode is not None and not callable(self.encode):
            raise SettingError(f"Encoder.encode must be a function of a batch, or None, not {self.encode!r}")
        if not self._parts or not all(
            isinstance(part, torch.nn.Module) or (isinstance(part, str) and part.strip()) for part in self._parts
        ):
            raise SettingError(
                f"Encoder.identity must be a torch module, a name, or a list of these, not {self.identity!r}"
            )

    @property
    def _parts(self) -> list[Any]:
        return list(self.identity) if isinstance(self.identity, (list, tuple)) else [self.identity]


class WatchedBatch(Dict[str, Any]):
    """An encoder's input, which notes the entries that are looked at."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        super().__init__(entries)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:  # With this defined, dict() and ** go through __getitem__ too.
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def pop(self, name: str, *default: Any) -> Any:
        self.read.add(name)
        return super().pop(name, *default)

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()


def describe_identity(encoder: Encoder) -> list[str]:
    """The same on any device."""
    return [part if isinstance(part, str) else _hash_weights(part) for part in encoder._parts]


def weights_stamp(encoder: Encoder, thoroughly: bool) -> Any:
    """It is far quicker than the identity, and differs after an optimizer's step, a load, a cast or a move.

    torch does not count writes through `.data`, which is how EMA and LoRA merging work. So it also sums each weight's
    rows and columns where they lie, or unless `thoroughly`, takes just its first row.
    """
    modules = (part for part in encoder._parts if not isinstance(part, str))
    weights = [weight.detach() for module in modules for _, weight in _weights(module)]
    sums: dict[torch.device, list[torch.Tensor]] = {}
    for weight in weights:
        if weight.numel() and not weight.is_meta:
            rows = weight.reshape(len(weight) if weight.ndim > 1 else 1, -1)[: None if thoroughly else 1]
            sums.setdefault(weight.device, []).extend(rows.sum(axis, dtype=torch.float32) for axis in (0, 1))
    digests = [xxhash.xxh3_128_digest(torch.cat(parts).cpu().numpy().data) for parts in sums.values()]
    return digests, [(weight.data_ptr(), 0 if weight.is_inference() else weight._version) for weight in weights]


@contextlib.contextmanager
def own_random_numbers(seed: int, device: str) -> Iterator[None]:
    """Whether an entry was cached must not change the numbers that training draws, on the host or on any GPU."""
    generators = [torch.default_generator, *torch.cuda.default_generators]  # noqa: TID251  None before CUDA is in use.
    with contextlib.ExitStack() as restoring:
        for generator in generators:
            restoring.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        kind = device.partition(":")[0]
        backend: Any = None if kind in ("cpu", "cuda") else getattr(torch, kind, None)  # such as torch.mps
        if hasattr(backend, "get_rng_state"):
            restoring.callback(backend.set_rng_state, backend.get_rng_state())
            backend.manual_seed(seed)
        yield


def _weights(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    return itertools.chain(module.named_parameters(), module.named_buffers())


def _hash_weights(module: torch.nn.Module) -> str:
    """Without their names, which wrappers such as torch.compile's change."""
    digest = xxhash.xxh3_128()
    for name, weight in _weights(module):
        if weight.is_meta:
            raise SettingError(f"{type(module).__name__}.{name} holds no data; give the Encoder a name as its identity")
        digest.update(f"{weight.dtype} {tuple(weight.shape)}".encode())
        digest.update(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return f"weights {digest.hexdigest()}"
