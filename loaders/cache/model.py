"""Runs a user's encoder, and notices when its weights change."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, Dict, Iterator, List, Mapping, Sequence, Union

import torch
import xxhash

from loaders.cache.encoder import Encoder
from loaders.errors import CacheError, SettingError
from loaders.images.draws import global_states
from loaders.memory import as_bytes
from loaders.running.failures import naming_batch
from loaders.running.nesting import map_tensors

Inputs = Dict[str, Any]
Outputs = Dict[str, Union[torch.Tensor, List[torch.Tensor]]]  # A list has a tensor of any first length for each row.


class Model:
    """An `Encoder` in use by one loader. `kind` is "latent" or "embedding".

    Only the process that made it can encode, since a pickled copy has no encoder.
    """

    def __init__(self, kind: str, encoder: Encoder, device: str) -> None:
        self.kind = kind
        self.encoder = encoder
        self.device = device  # where its inputs go
        self.identity: list[str] = []  # It is known once the weights have been checked, and the same on any device.
        self.has_drawn = False  # Its last run has moved a global generator.
        self._stamps: dict[bool, Any] = {}  # the last one of a thorough check, and of a quick one

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "encoder": None}

    @property
    def can_encode(self) -> bool:
        return self.encoder.encode is not None

    @property
    def _modules(self) -> list[torch.nn.Module]:
        return [part for part in self.encoder.parts if not isinstance(part, str)]

    def release(self) -> None:
        """Lets go of the function and the modules."""
        self.encoder = Encoder(None, self.identity)
        self._stamps = {}

    def check_weights(self, thoroughly: bool) -> None:
        """Works out the identity at the first call, and at later ones raises if the weights have changed."""
        stamp = _weights_stamp(self._modules, thoroughly)
        if stamp == self._stamps.get(thoroughly):
            return
        identity = [part if isinstance(part, str) else _hash_weights(part) for part in self.encoder.parts]
        if self.identity and identity != self.identity:
            raise CacheError(
                f"the {self.kind} encoder's weights have changed since this loader first used it, so the cached "
                "results are out of date. An encoder that is being trained cannot be cached"
            )
        self.identity = identity
        self._stamps[thoroughly] = stamp

    def run(self, inputs: Inputs, names: Sequence[str], seed: int) -> Outputs:
        """Returns host tensors with a row for each of `names`, which errors quote. `seed` decides any noise."""
        with torch.inference_mode(False), torch.no_grad():
            try:
                returned = self._call(inputs, seed)
            except Exception as error:
                raise naming_batch(f"the {self.kind} encoder", names, error) from error
            results = dict(returned) if isinstance(returned, Mapping) else {self.kind: returned}
            if not results:
                raise self._wrong_result(returned, len(names))
            for name, result in results.items():
                if not (isinstance(name, str) and _has_rows(result, len(names))):
                    raise self._wrong_result(result, len(names))
            return {name: map_tensors(_host_copy, results[name]) for name in sorted(results)}

    def _call(self, inputs: Inputs, seed: int) -> Any:
        """Calls the user's function, and notes whether it draws random numbers."""
        assert self.encoder.encode is not None
        # This comes first, since it may create the GPU's generator.
        inputs = map_tensors(lambda tensor: tensor.to(self.device), inputs)
        with own_random_numbers(seed, self.device), _in_eval_mode(self._modules):
            before = _generator_states()
            returned = self.encoder.encode(inputs)
            self.has_drawn = _generator_states() != before
        return returned

    def _wrong_result(self, result: Any, count: int) -> CacheError:
        return CacheError(
            f"the {self.kind} encoder must return a tensor with a row for each of its {count} samples, a list of "
            f"{count} tensors that differ only in their first length, or a dict of name -> such, not "
            f"{_describe(result)}"
        )


def _has_rows(result: Any, count: int) -> bool:
    """Whether a result is a tensor of `count` rows, or a list of as many that differ only in their first length."""
    if isinstance(result, torch.Tensor):
        return result.shape[:1] == (count,) and result.numel() > 0
    if not _is_list_of_tensors(result):
        return False
    forms = {(row.shape[1:], row.dtype) for row in result}
    return len(result) == count and len(forms) == 1 and all(row.ndim for row in result)


def _describe(result: Any) -> str:
    if isinstance(result, torch.Tensor):
        return str(tuple(result.shape))
    if _is_list_of_tensors(result):
        return f"a list of {[tuple(row.shape) for row in result]}"[:200]
    return str(type(result))


def _is_list_of_tensors(result: Any) -> bool:
    return isinstance(result, list) and all(isinstance(row, torch.Tensor) for row in result)


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _weights_stamp(modules: Sequence[torch.nn.Module], thoroughly: bool) -> Any:
    """Returns what is far quicker to get than a hash, and differs after an optimizer's step, a load, a cast or a move.

    torch does not count writes through `.data`, which is how EMA and LoRA merging work. So it also sums each weight's
    rows and columns where they lie, or unless `thoroughly`, takes just its first row.
    """
    weights = [weight.detach() for module in modules for _, weight in _weights(module)]
    sums: dict[torch.device, list[torch.Tensor]] = {}
    for weight in weights:
        if weight.numel() and not weight.is_meta:
            rows = weight.reshape(len(weight) if weight.ndim > 1 else 1, -1)
            if not thoroughly:
                rows = rows[:1]
            sums.setdefault(weight.device, []).extend(rows.sum(axis, dtype=torch.float32) for axis in (0, 1))
    digests = [xxhash.xxh3_128_digest(torch.cat(parts).cpu().numpy().data) for parts in sums.values()]
    versions = [(weight.data_ptr(), 0 if weight.is_inference() else weight._version) for weight in weights]
    return digests, versions


@contextlib.contextmanager
def own_random_numbers(seed: int, device: str) -> Iterator[None]:
    """Seeds torch's generators, on the host and on any GPU, and puts their states back afterwards.

    Whether an entry was cached must not change the numbers that training draws.
    """
    generators = [torch.default_generator, *torch.cuda.default_generators]  # noqa: TID251  None before CUDA is in use.
    with contextlib.ExitStack() as restoring:
        for generator in generators:
            restoring.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        kind = device.partition(":")[0]
        backend: Any = getattr(torch, kind, None)  # such as torch.mps
        if kind not in ("cpu", "cuda") and hasattr(backend, "get_rng_state"):
            restoring.callback(backend.set_rng_state, backend.get_rng_state())
            backend.manual_seed(seed)
        yield


def _generator_states() -> list[bytes]:
    on_gpus = torch.cuda.default_generators  # noqa: TID251
    return [*global_states(), *(generator.get_state().numpy().tobytes() for generator in on_gpus)]


@contextlib.contextmanager
def _in_eval_mode(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Has the modules in eval mode for a while, since a trainer's call of train() reaches them too.

    The flags are set directly, because some modules change their weights in eval().
    """
    training = [part for module in modules for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


def _weights(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    return itertools.chain(module.named_parameters(), module.named_buffers())


def _hash_weights(module: torch.nn.Module) -> str:
    """Returns a module's part of an identity.

    It leaves out the weights' names, which wrappers such as torch.compile's change.
    """
    digest = xxhash.xxh3_128()
    for name, weight in _weights(module):
        if weight.is_meta:
            raise SettingError(f"{type(module).__name__}.{name} holds no data; give the Encoder a name as its identity")
        digest.update(f"{weight.dtype} {tuple(weight.shape)}".encode())
        digest.update(as_bytes(weight.detach().cpu()).data)
    return f"weights {digest.hexdigest()}"
