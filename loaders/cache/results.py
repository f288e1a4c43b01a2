"""Runs a user's encoder, checks what it returns, and keeps that on a shelf."""

from __future__ import annotations

import json
import logging
from time import perf_counter
from typing import Any, Callable, Dict, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from loaders.cache.encoder import Encoder, WatchedBatch, describe_identity, own_random_numbers, weights_stamp
from loaders.cache.folder import Folder
from loaders.cache.keys import text_key
from loaders.cache.records import Record
from loaders.cache.shelf import Item, Shelf, disk_bytes
from loaders.errors import CacheError, SampleError
from loaders.fields.field import Arrays, Entry, Name
from loaders.fields.stats import Stats
from loaders.memory import as_array

log = logging.getLogger("loaders")

Form = Dict[str, Entry]  # of each of an encoder's results
Inputs = Dict[str, Any]

_SAME_ENCODER = 0.05  # of the results' size; other hardware or half precision moves them less


class Unencoded(NamedTuple):
    """A row that has no entry yet."""

    name: str  # for errors
    keys: Sequence[Any]  # The first identifies the entry.
    size: tuple[int, int] = (0, 0)
    planes: Sequence[Any] = ()


class Results:
    """`kind` is "latent" or "embedding". Only the process that made it can encode; a pickled copy only reads."""

    shelf: Shelf

    def __init__(self, folder: Folder, kind: str, encoder: Encoder, settings: Mapping[str, Any], device: str) -> None:
        self.kind = kind
        self.waiting = ("waiting", kind)  # This entry holds the `Unencoded` rows, and is never delivered.
        self.forms: dict[str, Form] = {}  # by the label of the inputs' shape
        self._folder, self.encoder, self._settings, self.device = folder, encoder, settings, device
        self._identity: list[str] | None = None
        self._stamps: dict[bool, Any] = {}
        self._unsaved: dict[str, bytes] = {}  # notes that the cache could not take at the time
        self._read: set[str] | None = None  # the inputs that the encoder has looked at

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "encoder": None}

    def open(self, probes: Mapping[str, Callable[[], Inputs]]) -> None:
        """Learns the results' form from made-up inputs of each shape, and checks the first against the cache's."""
        self._check_weights(thoroughly=False)
        if not self.forms:
            self.shelf = Shelf(self._folder, f"{self.kind}s", {**self._settings, "encoder": self._identity})
            self.shelf.records.refresh()
            if self.encoder.encode is not None:
                self._check_behaviour(probes)
            self.forms = {label: self._form(label, probe) for label, probe in probes.items()}
        self.shelf.refresh()

    def reads(self, name: str) -> bool:
        """Whether the encoder looks at an input. One that is not here to be tried has left word, or is taken to."""
        if self._read is None:
            return self._load(f"passes over {name}") is None
        if name not in self._read and self._load(f"passes over {name}") is None:
            self._store(f"passes over {name}", b"1")
        return name in self._read

    def release(self) -> None:
        """From now on the cache is only read."""
        assert self._identity
        self.encoder, self._stamps = Encoder(None, self._identity), {}

    def entries(self, label: str) -> dict[Name, Entry]:
        return dict([*self.forms[label].items(), (self.waiting, Entry())])

    def disk_bytes(self, label: str) -> int:
        return disk_bytes([entry.nbytes for entry in self.forms[label].values()])

    def gather(self, label: str, records: np.ndarray, arrays: Arrays) -> list[int]:
        return self.shelf.gather(records, [arrays[name] for name in self.forms[label]])

    def complete(self, label: str, arrays: Arrays, inputs: Callable[[list[int]], Inputs], stats: Stats) -> int:
        """Encodes the waiting rows, once for each distinct entry. Returns how many entries could not be kept."""
        waiting = {row: each for row, each in enumerate(arrays.pop(self.waiting).tolist()) if each}
        if not waiting:
            return 0
        start, distinct = perf_counter(), {each.keys[0]: row for row, each in waiting.items()}
        names, keys, sizes, _ = zip(*[waiting[row] for row in distinct.values()])
        encoded = self._encode(label, inputs(list(distinct.values())), names, keys[0][0])
        columns = [as_array(result) for result in encoded.values()]
        kept = self.shelf.put(
            [Item(keys[n], [each[n : n + 1] for each in columns], sizes[n]) for n in range(len(keys))]
        )
        for name in list(self._unsaved):
            self._store(name, self._unsaved.pop(name))
        places = {key: place for place, key in enumerate(distinct)}
        for name, column in zip(encoded, columns):
            arrays[name][list(waiting)] = column[[places[each.keys[0]] for each in waiting.values()]]
        stats.kept += kept
        stats.encode += perf_counter() - start
        return len(distinct) - kept

    def _encode(self, label: str, inputs: Inputs, names: Sequence[str], key: bytes) -> dict[str, torch.Tensor]:
        """Host tensors with a row for each of `names`, which errors quote. `key` seeds a random encoder."""
        if self.encoder.encode is None:
            raise self._missing(names[0])
        self._check_weights(thoroughly=True)
        results, form = self._run(inputs, names, int.from_bytes(key[:7], "little")), self.forms[label]
        found, expected = ({name: shape for name, (shape, _) in each.items()} for each in (_form_of(results), form))
        if found != expected:
            raise CacheError(
                f"the {self.kind} encoder returned {found} for {names[0]}, but {expected} before. Its results' shapes "
                "may depend on nothing but its inputs' shapes, so pad captions to one length"
            )
        results = {name: results[name].to(dtype) for name, (_, dtype) in form.items()}
        for name, result in results.items():
            finite = result.reshape(len(names), -1).isfinite().all(1).tolist()
            if not all(finite):
                raise SampleError(
                    f"{names[finite.index(False)]}: the encoder's {name!r} holds NaN or infinity, so it was not "
                    "kept; some encoders overflow in float16"
                )
        return results

    def _run(self, inputs: Inputs, names: Sequence[str], seed: int) -> dict[str, torch.Tensor]:
        assert self.encoder.encode is not None
        with torch.inference_mode(False), torch.no_grad():
            try:
                inputs = WatchedBatch(
                    _moved(inputs, self.device)
                )  # This comes first, since it may create the GPU's generator.
                with own_random_numbers(seed, self.device):
                    returned = self.encoder.encode(inputs)
            except Exception as error:
                raise SampleError(
                    f"the {self.kind} encoder failed on a batch with {names[0]}: {type(error).__name__}: {error}"
                ) from error
            self._read = inputs.read.union(self._read or ())
            results = dict(returned) if isinstance(returned, Mapping) else {self.kind: returned}
            for name, result in results.items() or [("", returned)]:
                is_tensor = isinstance(result, torch.Tensor)
                if not (isinstance(name, str) and is_tensor and result.shape[:1] == (len(names),) and result.numel()):
                    raise CacheError(
                        f"the {self.kind} encoder must return a tensor, or a dict of name -> tensor, with a row for "
                        f"each of its {len(names)} samples, not {tuple(result.shape) if is_tensor else type(result)}"
                    )
            plain = torch.contiguous_format
            return {name: results[name].detach().to("cpu", copy=True, memory_format=plain) for name in sorted(results)}

    def _check_weights(self, thoroughly: bool) -> None:
        stamp = weights_stamp(self.encoder, thoroughly)
        if stamp != self._stamps.get(thoroughly):
            identity = describe_identity(self.encoder)
            if self._identity not in (None, identity):
                raise CacheError(
                    f"the {self.kind} encoder's weights have changed since this loader first used it, so the cached "
                    "results are out of date. An encoder that is being trained cannot be cached"
                )
            self._identity, self._stamps[thoroughly] = identity, stamp

    def _check_behaviour(self, probes: Mapping[str, Callable[[], Inputs]]) -> None:
        """A name, or even the weights, can stay the same while the function around them changes."""
        stored = {label: self._load(f"probe {label}") for label in probes}
        label = next((label for label in probes if stored[label] is not None), next(iter(probes)))
        first, second = (self._probe(probes[label], seed) for seed in (0, 1))
        values, again = ([each[name].double().numpy().ravel() for name in first] for each in (first, second))
        noise = [np.linalg.norm(one - other) for one, other in zip(values, again)]
        if any(each > _SAME_ENCODER / 50 * np.linalg.norm(value) for each, value in zip(noise, values)):
            log.warning(
                "the %s encoder's results are random, and the cache keeps one draw for good. Put the model in eval "
                "mode; for a VAE, return its mean and deviation, and draw during training",
                self.kind,
            )
        now, earlier = np.concatenate(values).astype("<f4"), stored[label]
        if earlier is None:
            self._store(f"probe {label}", now.tobytes())
            return
        form = self._load(f"form {label}")
        same = len(earlier) == now.nbytes and form in (None, _dump_form(_form_of(first)))
        starts = np.cumsum([len(value) for value in values[:-1]], dtype=int)
        if not same or any(
            np.linalg.norm(old - value) > _SAME_ENCODER * np.linalg.norm(value) + 3 * spread
            for old, value, spread in zip(np.split(np.frombuffer(earlier, "<f4"), starts), values, noise)
        ):
            raise CacheError(
                f"the {self.kind} encoder gives other results than the one that filled {self._folder.path} under the "
                f'same identity, {self._identity}. Give it a new one, such as identity=[model, "v2"]'
            )

    def _probe(self, probe: Callable[[], Inputs], seed: int = 0) -> dict[str, torch.Tensor]:
        return self._run(probe(), ["a made-up sample"], seed)

    def _form(self, label: str, probe: Callable[[], Inputs]) -> Form:
        text = self._load(f"form {label}")
        if text is None:
            if self.encoder.encode is None:
                raise self._missing(label)
            text = _dump_form(_form_of(self._probe(probe)))
            self._store(f"form {label}", text)
        return {name: Entry(tuple(shape), getattr(torch, dtype)) for name, shape, dtype in json.loads(text)}

    def _load(self, name: str) -> bytes | None:
        records = self.shelf.records.find([text_key(name)])
        entry = np.empty(Record._make(records[0]).width, np.uint8)
        return entry.tobytes() if entry.size and self.shelf.gather(records, [entry]) else None

    def _store(self, name: str, data: bytes) -> None:
        if not self.shelf.put([Item([text_key(name)], [np.frombuffer(bytearray(data), np.uint8)], (1, len(data)))]):
            self._unsaved[name] = data

    def _missing(self, what: str) -> CacheError:
        return CacheError(
            f"{self._folder.path} holds no {self.kind} for {what} under these settings and the identity "
            f"{self._identity}, and the Encoder has no function to make one; run prepare() with the function"
        )


def _form_of(results: Mapping[str, torch.Tensor]) -> Form:
    return {name: Entry(tuple(result.shape[1:]), result.dtype) for name, result in results.items()}


def _dump_form(form: Form) -> bytes:
    return json.dumps([(name, shape, str(dtype).partition(".")[2]) for name, (shape, dtype) in form.items()]).encode()


def _moved(value: Any, device: str) -> Any:
    if isinstance(value, dict):
        return {name: _moved(inner, device) for name, inner in value.items()}
    return value.to(device) if isinstance(value, torch.Tensor) else value
