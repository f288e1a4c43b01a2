"""`Results`: what an encoder has returned, kept in a store. They are served only while it would still return them."""

from __future__ import annotations

import json
import operator
from time import perf_counter
from typing import Any, Callable, Dict, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from loaders.cache.folder import Folder
from loaders.cache.keys import text_key
from loaders.cache.model import Inputs, Model, Outputs
from loaders.cache.ragged import arrays_in, with_shapes
from loaders.cache.records import Record
from loaders.cache.store import Item, Store, disk_bytes
from loaders.errors import CacheError, SampleError
from loaders.fields.field import Entry
from loaders.fields.padding import Padding
from loaders.fields.rows import HIDDEN, Arrays, Name
from loaders.fields.stats import Stats
from loaders.memory import array_type, as_array
from loaders.running.nesting import map_tensors
from loaders.storage.privacy import Readers

Form = Dict[str, Entry]  # of each of an encoder's results

# Shares of the results' size.
SAME_RESULT = 0.05  # Other hardware or half precision moves them less.
_MOST_NOISE = 0.01

_AS_A_LIST = "return a list with one tensor for each row, cut to its own length"
_SEEDS_FOR_RARE_DRAWS = 64
_FEWEST_TO_FIT = 32
_USUAL_LENGTH = 64  # of a ragged result, for estimating a cache's size


class Probes(NamedTuple):
    """Made-up inputs, by which an encoder is known."""

    makers: Mapping[str, Callable[..., Inputs]]  # by the label of the inputs' shape. Given True, one adds a longer row.
    name: str = ""  # tells them from another loader's, if they hold anything of the dataset
    has_text: bool = False
    has_padding: bool = False  # The tokens are padded to the longest.


class Unencoded(NamedTuple):
    """A row that has no entry yet."""

    name: str  # for errors
    keys: Sequence[Any]  # The first identifies the entry.
    size: Sequence[int] = (0, 0)
    pictures: Sequence[Any] = ()


class Results:
    """Workers `gather` what is stored, and leave an `Unencoded` in the entry `waiting` for the caller to `complete`."""

    store: Store

    def __init__(self, folder: Folder, model: Model, settings: Mapping[str, Any], probes: Probes) -> None:
        self.model = model
        self.waiting = (HIDDEN, model.kind)
        self.forms: dict[str, Form] = {}  # by the label of the inputs' shape
        self._folder = folder
        self._settings = settings
        self._probes = probes
        self._drew_in_probe = False
        self._unsaved: dict[str, bytes] = {}  # notes that the store could not take at the time

    def open(self, readers: Readers) -> bool:
        """Finds the store of this encoder, and learns its results' form. Returns whether there are any to verify."""
        self.model.check_weights(thoroughly=False)
        self.store = Store(self._folder, f"{self.model.kind}s", {**self._settings, "encoder": self.model.identity})
        self.store.restrict(readers)
        self.store.refresh()
        had_entries = self.store.records.end > 0
        if self.model.can_encode:
            self._try_probe()
        self.forms = {label: self._form(label) for label in self._probes.makers}
        if self.model.can_encode and self._probes.has_text and (self.is_ragged or self._probes.has_padding):
            self._refuse_if_company_matters()
        return had_entries and self.model.can_encode

    @property
    def names(self) -> list[str]:
        """Those of the entries that it adds to a batch."""
        return list(next(iter(self.forms.values())))

    @property
    def is_ragged(self) -> bool:
        """Whether any result is a list. Each entry then holds its arrays' shapes."""
        return any(entry.ragged for entry in next(iter(self.forms.values())).values())

    def entries(self, label: str) -> dict[Name, Entry]:
        return dict([*self.forms[label].items(), (self.waiting, Entry())])

    def disk_bytes(self, label: str) -> int:
        entries = self.forms[label].values()
        return disk_bytes([each.nbytes or Entry((_USUAL_LENGTH, *each.shape), each.ragged).nbytes for each in entries])

    def is_waiting(self, arrays: Arrays) -> bool:
        return any(arrays[self.waiting].tolist())

    def gather(self, label: str, records: np.ndarray, arrays: Arrays) -> list[int]:
        """Fills the rows that have a whole entry, and returns them."""
        form = self.forms[label]
        if not self.is_ragged:
            return self.store.gather(records, [arrays[name] for name in form])
        dtypes = [array_type(entry.dtype or entry.ragged) for entry in form.values()]
        entries = self.store.read(records)
        for row, entry in entries.items():
            for name, array in zip(form, arrays_in(entry, dtypes)):
                arrays[name][row] = array
        return list(entries)

    def complete(self, label: str, arrays: Arrays, inputs: Callable[[list[int]], Inputs], stats: Stats) -> int:
        """Encodes the waiting rows, once for each distinct entry. Returns how many entries could not be kept."""
        waiting = {row: each for row, each in enumerate(arrays[self.waiting].tolist()) if each}
        if not waiting:
            return 0
        start = perf_counter()
        distinct = {each.keys[0]: row for row, each in waiting.items()}
        wanted = [waiting[row] for row in distinct.values()]
        encoded = self._encode(label, inputs(list(distinct.values())), wanted)
        made = {key: _arrays_of(encoded, place) for place, key in enumerate(distinct)}
        kept = self.store.put([self._item(each, made[each.keys[0]]) for each in wanted])
        for name in list(self._unsaved):
            self._save_note(name, self._unsaved.pop(name))
        for row, each in waiting.items():
            for name, array in zip(encoded, made[each.keys[0]]):
                arrays[name][row] = array
        stats.kept += kept
        stats.encode += perf_counter() - start
        return len(distinct) - kept

    def verify(self, label: str, stored: Arrays, row: int, inputs: Inputs, name: str, tolerance: float) -> None:
        """Encodes one sample again, and stops the run if a row that was gathered is no longer its result."""
        for entry, now in self._encode(label, inputs, [Unencoded(name, [b""])]).items():
            before = torch.from_numpy(np.asarray(stored[entry][row])).view(now[0].dtype)
            if not _is_close(before, now[0], tolerance):
                raise self._changed(name)

    def _item(self, wanted: Unencoded, parts: list[np.ndarray]) -> Item:
        if self.is_ragged:
            return Item(wanted.keys, with_shapes(parts), wanted.size, shares_page=True)
        return Item(wanted.keys, parts, wanted.size)

    def _encode(self, label: str, inputs: Inputs, wanted: Sequence[Unencoded]) -> Outputs:
        names = [each.name for each in wanted]
        if not self.model.can_encode:
            raise self._missing(names[0])
        self.model.check_weights(thoroughly=True)
        results = self.model.run(inputs, names, int.from_bytes(wanted[0].keys[0][:7], "little"))
        # A module that is not in its identity may be training now.
        if self.model.has_drawn and not self._drew_in_probe:
            self._drew_in_probe = True
            self._refuse_if_random(label, is_thorough=True)
        found = {name: _shape_of(result) for name, result in results.items()}
        expected = {
            name: (None, *each.shape) if each.ragged else each.shape for name, each in self.forms[label].items()
        }
        if found != expected:
            raise CacheError(
                f"the {self.model.kind} encoder returned {found} for {names[0]}, but {expected} before. Its results' "
                f"shapes may depend on nothing but its inputs' shapes, so pad captions to one length, or {_AS_A_LIST}"
            )
        for name, entry in self.forms[label].items():
            results[name] = map_tensors(operator.methodcaller("to", entry.dtype or entry.ragged), results[name])
        for name, result in results.items():
            finite = [bool(row.isfinite().all()) for row in result]
            if not all(finite):
                raise SampleError(
                    f"{names[finite.index(False)]}: the encoder's {name!r} holds NaN or infinity, so it was not "
                    "kept; some encoders overflow in float16"
                )
        return results

    def _try_probe(self) -> None:
        """Refuses an encoder whose result for a made-up input is random, or differs from the one that is stored."""
        stored = {label: self._note(f"probe {label}{self._probes.name}") for label in self._probes.makers}
        label = next((label for label, note in stored.items() if note), next(iter(stored)))
        first = self._refuse_if_random(label, is_thorough=stored[label] is None)
        self._drew_in_probe = self.model.has_drawn
        parts = [result[0].float().ravel() for result in first.values()]
        now = torch.cat(parts).numpy().astype("<f4")
        if (note := stored[label]) is None:
            self._save_note(f"probe {label}{self._probes.name}", now.tobytes())
        elif len(note) != now.nbytes or self._note(f"form {label}") not in (None, _describe_form(first)):
            raise self._changed("a made-up sample")
        else:
            before = torch.from_numpy(np.frombuffer(note, "<f4").astype(np.float32)).split(list(map(len, parts)))
            if any(
                _is_rescaled(old, part) or not _is_close(old, part, SAME_RESULT) for old, part in zip(before, parts)
            ):
                raise self._changed("a made-up sample")

    def _refuse_if_random(self, label: str, is_thorough: bool) -> Outputs:
        """Returns the result for a made-up input, if other seeds give the same.

        An encoder that draws, and yet repeats exactly, may draw for something rare, such as dropping a caption.
        """
        first = self._probe(label)
        for seed in range(1, _SEEDS_FOR_RARE_DRAWS):
            other = self._probe(label, seed)
            if not all(_is_close(first[name][0], other[name][0], _MOST_NOISE) for name in first):
                raise CacheError(
                    f"the {self.model.kind} encoder's results are random, and a cache would keep one draw for good. "
                    "Put the model in eval mode; for a VAE, return its mean and deviation, and draw during training"
                )
            is_exact = all(first[name][0].equal(other[name][0]) for name in first)
            if not (is_thorough and self.model.has_drawn and is_exact):
                break
        return first

    def _refuse_if_company_matters(self) -> None:
        """Refuses an encoder whose result for a caption holds the padding that a longer one has caused."""
        label, make = next(iter(self._probes.makers.items()))
        alone = self._probe(label)
        together = self.model.run(make(True), ["a made-up sample", "a longer one"], 0)
        for name in alone:
            if name not in together or not _is_close(alone[name][0], together[name][0], SAME_RESULT):
                raise CacheError(
                    f"the {self.model.kind} encoder's {name!r} for a caption depends on the other captions in its "
                    f"batch, so it cannot be cached. Pass the attention mask to the model, and {_AS_A_LIST}"
                )

    def _probe(self, label: str, seed: int = 0) -> Outputs:
        return self.model.run(self._probes.makers[label](), ["a made-up sample"], seed)

    def _form(self, label: str) -> Form:
        text = self._note(f"form {label}")
        if text is None:
            if not self.model.can_encode:
                raise self._missing(label)
            text = _describe_form(self._probe(label))
            self._save_note(f"form {label}", text)
        return {name: _entry_of(name, shape, getattr(torch, dtype)) for name, shape, dtype in json.loads(text)}

    def _note(self, name: str) -> bytes | None:
        """Returns an entry that describes the encoder."""
        records = self.store.records.find([text_key(name)])
        entry = np.empty(Record._make(records[0]).width, np.uint8)
        return entry.tobytes() if entry.size and self.store.gather(records, [entry]) else None

    def _save_note(self, name: str, data: bytes) -> None:
        if not self.store.put([Item([text_key(name)], [np.frombuffer(bytearray(data), np.uint8)], (1, len(data)))]):
            self._unsaved[name] = data

    def _changed(self, what: str) -> CacheError:
        return CacheError(
            f"for {what}, the {self.model.kind} encoder gives other results than the one that filled "
            f"{self._folder.path} under the same identity, {self.model.identity}. Give it a new one, such as "
            'identity=[model, "v2"]'
        )

    def _missing(self, what: str) -> CacheError:
        return CacheError(
            f"{self._folder.path} holds no {self.model.kind} for {what} under these settings and the identity "
            f"{self.model.identity}, and the Encoder has no function to make one; run prepare() with the function"
        )


def _is_close(one: torch.Tensor, other: torch.Tensor, tolerance: float) -> bool:
    """NaN counts as close, since a real sample that gives it is reported by name."""
    if one.shape != other.shape:
        return False
    return not (one.double() - other.double()).norm() > tolerance * other.double().norm()


def _is_rescaled(before: torch.Tensor, now: torch.Tensor) -> bool:
    """Whether they differ by a factor and a shift, as under another scaling constant. Rounding has no such pattern."""
    if len(now) < _FEWEST_TO_FIT or _is_close(before, now, _MOST_NOISE):
        return False
    change = (now - before).double()
    centred = before.double() - before.double().mean()
    fitted = change.mean() + centred * (centred @ change) / (centred @ centred)
    return bool((change - fitted).norm() < change.norm() / 4)


def _arrays_of(results: Outputs, row: int) -> list[np.ndarray]:
    return [as_array(result[row]) for result in results.values()]


def _shape_of(result: Any) -> tuple[int | None, ...]:
    """Returns a row's shape, with None for a first length that may be any."""
    return (None, *result[0].shape[1:]) if isinstance(result, list) else tuple(result.shape[1:])


def _describe_form(results: Outputs) -> bytes:
    forms = [(name, _shape_of(result), str(result[0].dtype).partition(".")[2]) for name, result in results.items()]
    return json.dumps(forms).encode()


def _entry_of(name: str, shape: list[Any], dtype: torch.dtype) -> Entry:
    if None in shape:
        return Entry(tuple(shape[1:]), ragged=dtype, padding=Padding.with_zeros(name))
    return Entry(tuple(shape), dtype)
