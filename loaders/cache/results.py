"""`Results`: a field of what an encoder has returned. They are served only while it would still return them."""

from __future__ import annotations

import abc
import functools
import json
import operator
from time import perf_counter
from typing import Any, Dict, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from loaders.cache.field import CacheField
from loaders.cache.folder import Folder
from loaders.cache.model import Inputs, Model, Outputs
from loaders.cache.notes import Notes
from loaders.cache.probe import AS_A_LIST, MADE_UP, Probe, as_note, is_close, matches_note
from loaders.cache.ragged import read_arrays, with_shapes
from loaders.cache.store import Item, Store, disk_bytes
from loaders.cache.text_inputs import TextInputs
from loaders.errors import CacheError, SampleError
from loaders.fields.field import Entry
from loaders.fields.padding import Padding
from loaders.fields.rows import HIDDEN, Arrays, Name
from loaders.fields.stats import Stats
from loaders.memory import array_type, as_array
from loaders.running.builder import Builder
from loaders.running.nesting import map_tensors
from loaders.sources.catalog import Catalog
from loaders.storage.privacy import Readers

Form = Dict[str, Entry]  # of each of an encoder's results, for inputs of one shape

SAMPLES_TO_ESTIMATE = 64
SAMPLES_TO_VERIFY = 4
_USUAL_LENGTH = 64  # of a ragged result, for estimating a cache's size


class Unencoded(NamedTuple):
    """A row that has no entry yet."""

    name: str  # for errors
    keys: Sequence[Any]  # The first identifies the entry.
    size: Sequence[int] = (0, 0)
    pictures: Sequence[Any] = ()  # its cells, if the encoder sees any


class Results(CacheField):
    """Has an encoder's results. A subclass decides how a row's entry is found, and what the encoder is given.

    1. A worker calls `gather` for the rows that are stored. It leaves an `Unencoded` for each other row, in the hidden
       entry `waiting`.
    2. The caller's thread calls `complete`, which encodes those rows and stores their results.

    settings: all that names the store, apart from the encoder.
    shapes: those of the buckets.
    text: the inputs that are no pictures, unless the results are latents.
    """

    def __init__(
        self, folder: Folder, model: Model, settings: Mapping[str, Any], shapes: Sequence[Any], text: TextInputs | None
    ) -> None:
        self.model = model
        self.text = text
        self.waiting = (HIDDEN, model.kind)
        self._folder = folder
        self._settings = settings
        self._shapes = {self.label(shape): shape for shape in shapes}
        self._made_up_name = text.made_up_name() if text else ""
        self._forms: dict[str, Form] = {}  # by label
        self._draws_are_checked = False  # It has drawn random numbers, and was tried with other seeds for that.

    @abc.abstractmethod
    def label(self, shape: Any) -> str:
        """Names the inputs' shape in a bucket. The notes on an encoder are stored under it."""

    @abc.abstractmethod
    def made_up(self, shape: Any, count: int) -> Inputs:
        """Returns the inputs of one made-up row, or with a count of two, of a longer one after it."""

    @abc.abstractmethod
    def inputs(self, arrays: Arrays, rows: list[int]) -> Inputs:
        """Returns the encoder's inputs for some waiting rows of a batch."""

    @abc.abstractmethod
    def verify_samples(self, builder: Builder) -> None:
        """Calls `verify` for a few samples whose results are stored."""

    def open(self, builder: Builder, readers: Readers) -> None:
        """Finds this encoder's store, learns its results' form, and refuses an encoder that does not fit."""
        self.model.check_weights(thoroughly=False)
        self.use_store(Store(self._folder, f"{self.model.kind}s", {**self._settings, "encoder": self.model.identity}))
        super().open(builder, readers)
        if not self.model.can_encode:
            self._learn_forms()
            return
        had_entries = self.store.nbytes > 0
        probe, outputs = self._check_probe()
        self._learn_forms()
        if self.text and self.text.names and (self.is_ragged or self.text.has_padding):
            probe.refuse_if_company_matters(outputs)
        if had_entries:
            self.verify_samples(builder)

    def use_store(self, store: Store) -> None:
        """Takes its store, whose name is known only once the weights have been hashed."""
        self.store = store
        self._notes = Notes(store)

    @property
    def names(self) -> list[str]:
        """Those of the entries that it adds to a batch."""
        return list(self._first_form)

    @property
    def is_ragged(self) -> bool:
        """Whether any result is a list. Each entry then holds its arrays' shapes."""
        return any(entry.ragged for entry in self._first_form.values())

    @property
    def _first_form(self) -> Form:
        return next(iter(self._forms.values()))

    def _form(self, shape: Any) -> Form:
        return self._forms[self.label(shape)]

    def entries(self, shape: Any) -> dict[Name, Entry]:
        return dict([*self._form(shape).items(), (self.waiting, Entry())])

    def entry_bytes(self, shape: Any) -> int:
        """Returns about what one row's results take on disk."""
        return disk_bytes(map(_usual_bytes, self._form(shape).values()))

    def needs_finish(self, arrays: Arrays) -> bool:
        return any(arrays[self.waiting].tolist())

    def waiting_rows(self, arrays: Arrays) -> dict[int, Unencoded]:
        return {row: unencoded for row, unencoded in enumerate(arrays[self.waiting].tolist()) if unencoded}

    def restrict_to_captions_of(self, catalog: Catalog, samples: np.ndarray) -> None:
        """Keeps the store from anyone who cannot read these samples' caption files."""
        self.store.restrict_to_readers_of(catalog.loose_files(samples, None))

    def gather(self, shape: Any, records: np.ndarray, arrays: Arrays) -> list[int]:
        """Fills the rows whose record leads to a valid entry, and returns them."""
        form = self._form(shape)
        if not self.is_ragged:
            return self.store.gather(records, [arrays[name] for name in form])
        dtypes = [array_type(entry.dtype or entry.ragged) for entry in form.values()]
        stored = read_arrays(self.store, records, dtypes)
        for row, parts in stored.items():
            self._write_row(arrays, row, parts)
        return list(stored)

    def complete(self, shape: Any, arrays: Arrays, stats: Stats) -> int:
        """Encodes the waiting rows, once for each distinct entry. Returns how many entries could not be stored."""
        waiting = self.waiting_rows(arrays)
        if not waiting:
            return 0
        start = perf_counter()
        row_by_key = {unencoded.keys[0]: row for row, unencoded in waiting.items()}
        rows = list(row_by_key.values())
        distinct = [waiting[row] for row in rows]
        outputs = self._encode(shape, self.inputs(arrays, rows), distinct)
        parts_by_key = {key: _parts_of(outputs, index) for index, key in enumerate(row_by_key)}
        stored = self.store.put(list(map(self._item, distinct, parts_by_key.values())))
        self._notes.retry()
        for row, unencoded in waiting.items():
            self._write_row(arrays, row, parts_by_key[unencoded.keys[0]])
        stats.kept += stored
        stats.encode += perf_counter() - start
        return len(distinct) - stored

    def verify(self, shape: Any, arrays: Arrays, row: int, name: str, tolerance: float) -> None:
        """Encodes a row that was gathered again, and stops the run if that gives another result."""
        outputs = self._encode(shape, self.inputs(arrays, [row]), [Unencoded(name, [b""])])
        for entry_name, (now,) in outputs.items():
            before = torch.from_numpy(np.asarray(arrays[entry_name][row])).view(now.dtype)
            if not is_close(before, now, tolerance):
                raise self._changed(name)

    def _write_row(self, arrays: Arrays, row: int, parts: Sequence[np.ndarray]) -> None:
        for name, part in zip(self._first_form, parts):
            arrays[name][row] = part

    def _item(self, unencoded: Unencoded, parts: list[np.ndarray]) -> Item:
        if self.is_ragged:
            return Item(unencoded.keys, with_shapes(parts), unencoded.size, shares_page=True)
        return Item(unencoded.keys, parts, unencoded.size)

    def _encode(self, shape: Any, inputs: Inputs, rows: Sequence[Unencoded]) -> Outputs:
        """Runs the encoder on these rows' inputs, and returns its results once they are fit to be stored."""
        names = [row.name for row in rows]
        if not self.model.can_encode:
            raise self._missing(names[0])
        self.model.check_weights(thoroughly=True)
        seed = int.from_bytes(rows[0].keys[0][:7], "little")
        outputs = self.model.run(inputs, names, seed)
        if self.model.has_drawn and not self._draws_are_checked:  # A module outside its identity may be training now.
            self._draws_are_checked = True
            self._probe(shape).refuse_if_random(is_thorough=True)
        form = self._form(shape)
        self._check_shapes(outputs, form, names[0])
        for name, entry in form.items():
            outputs[name] = map_tensors(operator.methodcaller("to", entry.dtype or entry.ragged), outputs[name])
            for row_name, result in zip(names, outputs[name]):
                if not result.isfinite().all():
                    raise SampleError(
                        f"{row_name}: the encoder's {name!r} holds NaN or infinity, so it was not kept; some encoders "
                        "overflow in float16"
                    )
        return outputs

    def _check_shapes(self, outputs: Outputs, form: Form, row_name: str) -> None:
        shapes = {name: _row_shape(result) for name, result in outputs.items()}
        expected = {name: (None, *entry.shape) if entry.ragged else entry.shape for name, entry in form.items()}
        if shapes != expected:
            raise CacheError(
                f"the {self.model.kind} encoder returned {shapes} for {row_name}, but {expected} before. Its results' "
                f"shapes may depend on nothing but its inputs' shapes, so pad captions to one length, or {AS_A_LIST}"
            )

    def _probe(self, shape: Any) -> Probe:
        return Probe(self.model, functools.partial(self.made_up, shape))

    def _check_probe(self) -> tuple[Probe, Outputs]:
        """Refuses an encoder whose results for a made-up sample are random, or differ from those in its note.

        One shape is tried: one that has a note, if any has. Returns its probe and the results.
        """
        notes = {label: self._notes.get(self._probe_note_name(label)) for label in self._shapes}
        noted_labels = [label for label in notes if notes[label]]
        label = (noted_labels or list(notes))[0]
        note = notes[label]
        probe = self._probe(self._shapes[label])
        outputs = probe.refuse_if_random(is_thorough=note is None)
        self._draws_are_checked = self.model.has_drawn
        if note is None:
            self._notes.save(self._probe_note_name(label), as_note(outputs))
        elif self._notes.get(f"form {label}") not in (None, _described(outputs)) or not matches_note(outputs, note):
            raise self._changed(MADE_UP)
        return probe, outputs

    def _probe_note_name(self, label: str) -> str:
        return f"probe {label}{self._made_up_name}"

    def _learn_forms(self) -> None:
        """Reads the results' form for each shape from its note, or else tries the encoder and notes the form."""
        for label, shape in self._shapes.items():
            description = self._notes.get(f"form {label}")
            if description is None:
                if not self.model.can_encode:
                    raise self._missing(label)
                description = _described(self._probe(shape).run())
                self._notes.save(f"form {label}", description)
            self._forms[label] = _parse_form(description)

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


def _parts_of(outputs: Outputs, row: int) -> list[np.ndarray]:
    return [as_array(result[row]) for result in outputs.values()]


def _usual_bytes(entry: Entry) -> int:
    if entry.ragged:
        entry = Entry((_USUAL_LENGTH, *entry.shape), entry.ragged)
    return entry.nbytes


def _row_shape(result: torch.Tensor | list[torch.Tensor]) -> tuple[int | None, ...]:
    """Returns the shape of a result's rows, with None for a first length that may be any."""
    if isinstance(result, list):
        return (None, *result[0].shape[1:])
    return tuple(result.shape[1:])


def _described(outputs: Outputs) -> bytes:
    """Returns the results' form as a note has it: each one's name, row shape and dtype, in JSON."""
    results = [(name, _row_shape(result), str(result[0].dtype).partition(".")[2]) for name, result in outputs.items()]
    return json.dumps(results).encode()


def _parse_form(description: bytes) -> Form:
    form = {}
    for name, shape, dtype_name in json.loads(description):
        dtype = getattr(torch, dtype_name)
        if None in shape:
            form[name] = Entry(tuple(shape[1:]), ragged=dtype, padding=Padding.with_zeros(name))
        else:
            form[name] = Entry(tuple(shape), dtype)
    return form
