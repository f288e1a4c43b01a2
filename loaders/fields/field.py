"""The interface of everything that adds entries to a batch."""

from __future__ import annotations

import abc
import contextlib
import math
from typing import Any, Callable, ContextManager, Iterable, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from loaders.fields.padding import Padding
from loaders.fields.rows import HIDDEN, Arrays, Name, Rows
from loaders.fields.stats import Stats
from loaders.images.format import PixelFormat
from loaders.memory import Allocate, allocate_fresh, as_array, item_bytes


class Entry(NamedTuple):
    """The form of one row of one of a batch's entries.

    With a `dtype`, all rows have this `shape`, and the entry is one tensor. Without, it is a list of Python objects.
    If that list is ragged, a worker gives each row an array of any shape, a list of arrays or None, and the batch has
    tensors in their place. `ragged` is the dtype of those tensors' floats or pixels.

    With `padding`, those arrays differ only in their first length, and the batch has them as one tensor, with a mask.
    """

    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    ragged: torch.dtype | None = None
    padding: Padding | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * item_bytes(self.dtype) if self.dtype else 0


class Field(abc.ABC):
    """Adds one kind of entry to every batch. A new kind needs only `entries` and `fill`.

    It must be picklable and safe on many threads. A row's content may depend only on its sample and its draws.
    """

    files: Sequence[str] = ()  # the slots of the sample table that it reads
    pixel_formats: Mapping[str, PixelFormat] = {}  # of its entries that hold pixels
    runs_user_code = False  # such as a transform

    @abc.abstractmethod
    def entries(self, shape: Any) -> dict[Name, Entry]:
        """Returns what it adds to a batch from a bucket of this shape."""

    @abc.abstractmethod
    def fill(self, rows: Rows) -> None:
        """On a worker: writes `rows.arrays[name][row]` for each of `rows.pending()`, or calls `rows.fail`."""

    def fingerprint(self) -> dict[str, Any]:
        """Returns the settings that saved state must match, as plain JSON values. A default must be None."""
        return {}

    def needs_finish(self, arrays: Arrays) -> bool:
        """Whether `finish` has anything to do for this batch."""
        return False

    def finish(self, arrays: Arrays, shape: Any, stats: Stats) -> None:
        """On the caller's thread, for a whole batch: does whatever workers must not, such as running a model."""
        return

    def for_transfer(self) -> Field:
        """Returns the field that workers run for a device that calls `finish_on_device`. It may do less."""
        return self

    def finish_on_device(self, batch: dict[Name, Any]) -> None:
        """Turns what `for_transfer` has made, which is on the device by now, into this field's entries."""
        for name, pixels in self.pixel_formats.items():
            batch[name] = map_cells(pixels.from_bytes, torch.Tensor, batch[name])

    def stand_ins(self, shape: Any, shapes: Sequence[Any]) -> Iterable[int]:
        """Returns the buckets whose samples it can fit to `shape`, the best first."""
        return ()

    def will_read(self, rows: Rows) -> Iterable[int]:
        """Returns the rows whose files it will read, so that slow storage can be asked for them early."""
        return range(len(rows)) if self.files else ()


def empty_entries(
    entries: Mapping[Name, Entry], count: int, allocate: Allocate = allocate_fresh
) -> tuple[dict[Name, torch.Tensor], Arrays]:
    """Returns the tensors of `count` rows, and the arrays through which all entries are written."""
    with _outside_inference_mode():
        tensors = {name: allocate((count, *entry.shape), entry.dtype) for name, entry in entries.items() if entry.dtype}
    arrays = {name: as_array(tensors[name]) if name in tensors else np.empty(count, object) for name in entries}
    return tensors, arrays


def tensors_of(entries: Mapping[Name, Entry], arrays: Arrays) -> dict[Name, torch.Tensor]:
    """Returns the tensors that these arrays are views of, for the entries that have one shape."""
    with _outside_inference_mode():
        return {
            name: torch.from_numpy(arrays[name]).view(entry.dtype) for name, entry in entries.items() if entry.dtype
        }


def delivered_entries(
    entries: Mapping[Name, Entry], tensors: Mapping[Name, torch.Tensor], arrays: Arrays
) -> tuple[dict[Name, torch.Tensor], dict[Name, list[Any]]]:
    """Returns the tensors and the lists that a batch has of these entries, once their rows are filled."""
    whole: dict[Name, torch.Tensor] = {}
    lists: dict[Name, list[Any]] = {}
    for name, entry in entries.items():
        if name[0] == HIDDEN:
            continue
        if entry.dtype:
            whole[name] = tensors[name]
        elif entry.padding:
            padded = list(entry.padding.apply(arrays[name].tolist()))
            whole[name], mask = _as_tensors(padded, entry.ragged)
            if entry.padding.mask not in entries:  # A mask that is stored beside its sequence takes this one's place.
                whole[entry.padding.mask] = mask
        elif entry.ragged:
            lists[name] = _as_tensors(arrays[name].tolist(), entry.ragged)
        else:
            lists[name] = arrays[name].tolist()
    return whole, lists


def _as_tensors(cells: list[Any], dtype: Any) -> Any:
    """Returns a ragged entry with tensors for its arrays.

    NumPy has no bfloat16, so each array is viewed as `dtype`. Whole numbers among floats stay as they are.
    """

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).view(torch.int64 if array.dtype == np.int64 else dtype)

    with _outside_inference_mode():
        return map_cells(tensor, np.ndarray, cells)


def _outside_inference_mode() -> ContextManager[Any]:
    """Returns a context that makes ordinary tensors, since a batch may be used outside the caller's present mode."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()


def map_cells(change: Callable[[Any], Any], kind: type | tuple[type, ...], value: Any) -> Any:
    """Returns a value, or lists of values to any depth, with each one of this kind changed."""
    if isinstance(value, list):
        return [map_cells(change, kind, cell) for cell in value]
    return change(value) if isinstance(value, kind) else value


def bytes_in_cells(value: Any) -> int:
    """Returns the size of an array, or of all arrays in lists to any depth."""
    if isinstance(value, list):
        return sum(map(bytes_in_cells, value))
    return value.nbytes if isinstance(value, np.ndarray) else 0


def nested(entries: Mapping[Name, Any]) -> dict[str, Any]:
    """Returns entries as users see them, with a dict for the entries within an entry."""
    batch: dict[str, Any] = {}
    for name, value in entries.items():
        if isinstance(name, str):
            batch[name] = value
        else:
            outer, inner = name
            batch.setdefault(outer, {})[inner] = value
    return batch
