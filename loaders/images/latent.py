"""Reads latents from .npy, .npz and safetensors files, and checks them. Nothing is ever unpickled.

A latent's header is a list: 1 if it holds floats, or else 0, and then its shape. Where a file holds several tensors,
`name` chooses among them.
"""

from __future__ import annotations

import contextlib
import io
import math
import zipfile
import zlib
from types import ModuleType
from typing import Iterator, NamedTuple, Sequence, Union

import numpy as np
import torch

from loaders.errors import DamagedContent, DatasetError
from loaders.extras import import_extra
from loaders.storage.files import read_file, read_start, with_retries
from loaders.storage.numpy_files import despite_parser_race

LatentData = Union[bytes, np.ndarray, torch.Tensor]  # a file's bytes, or what a record holds instead

_MAX_LATENT_BYTES = 1 << 31
_NPY_HEADER_BYTES = 1 << 12
_NPY_SIGNATURE = b"\x93NUMPY"
_ZIP_SIGNATURE = b"PK\3\4"
_USUAL_NAMES = ("latents", "latent", "latent_tensor")


class _NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    offset: int  # of the values in the file


def read_latent(path: str, name: str) -> torch.Tensor:
    """Returns the latent in a file, in its stored dtype."""
    return as_latent(read_file(path, _MAX_LATENT_BYTES), name, path)


def as_latent(content: LatentData, name: str, path: str = "") -> torch.Tensor:
    """Returns the latent in this content, in its stored dtype. A `path` tells the format by its ending."""
    tensor = _as_tensor(content, name, path)
    check_finite(tensor)
    return tensor.reshape(_sample_shape(tensor.shape))


def read_latent_header(path: str, name: str) -> list[int]:
    """Returns the header of the latent that `read_latent` gives."""
    if path.lower().endswith(".npz"):
        return measure_latent(read_file(path, _MAX_LATENT_BYTES), name)
    if _is_safetensors(path):
        with _using_safetensors(path) as safetensors:
            return with_retries(path, lambda: _measure_safetensors(safetensors, path, name))
    return _measure_npy(read_start(path, _NPY_HEADER_BYTES))


def measure_latent(content: LatentData, name: str) -> list[int]:
    """Returns the header of the latent that `as_latent` gives."""
    if isinstance(content, bytes) and content.startswith(_NPY_SIGNATURE):
        return _measure_npy(content[:_NPY_HEADER_BYTES])
    tensor = _as_tensor(content, name, path="")
    return _header(tensor.is_floating_point(), tensor.shape)


def check_finite(tensor: torch.Tensor, circumstance: str = "") -> None:
    """Raises DamagedContent if a tensor holds NaN or infinity. `circumstance` ends the message."""
    if not tensor.is_floating_point():
        return
    if tensor.dtype != torch.float64:
        tensor = tensor.float()  # NumPy has no bfloat16.
    values = tensor.numpy()
    if not np.isfinite(values).all():
        raise DamagedContent(
            f"holds {np.isnan(values).sum():,} NaN and {np.isinf(values).sum():,} infinite values{circumstance}"
        )


def _header(is_float: bool, stored_shape: Sequence[int]) -> list[int]:
    return [int(is_float), *_sample_shape(stored_shape)]


def _sample_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns a stored shape without its batch axis. (1, C, H, W) is a batch of one, but (1, H, W) has one channel."""
    if not shape or min(shape) < 1:
        raise DamagedContent(f"has the shape {tuple(shape)}, which holds no latent")
    if len(shape) == 4 and shape[0] == 1:
        shape = shape[1:]
    return tuple(shape)


def _as_tensor(content: LatentData, name: str, path: str) -> torch.Tensor:
    """Returns the tensor in this content, as it is stored."""
    if isinstance(content, torch.Tensor):
        return content.detach().cpu()
    if not isinstance(content, bytes):
        return _from_array(np.asarray(content))
    if content.startswith(_ZIP_SIGNATURE):
        return _from_npy(_npz_member(content, name))
    is_safetensors = _is_safetensors(path) if path else _starts_as_safetensors(content)
    if not is_safetensors:
        return _from_npy(content)
    with _using_safetensors(path or "safetensors") as safetensors:
        tensors: dict[str, torch.Tensor] = safetensors.torch.load(content)
    return tensors[_choose_tensor(list(tensors), name)]


def _choose_tensor(stored_names: list[str], name: str) -> str:
    """Returns which of a file's tensors to take: its only one, the one with this name, or one with a usual name."""
    if len(stored_names) == 1:
        return stored_names[0]
    for candidate in (name, *_USUAL_NAMES):
        if candidate in stored_names:
            return candidate
    raise DamagedContent(f"holds the tensors {sorted(stored_names)}, and none is named {name!r}")


def _from_array(values: np.ndarray) -> torch.Tensor:
    """Returns a contiguous copy of an array, in this machine's byte order."""
    _check_dtype(values.dtype)
    dtype = values.dtype.newbyteorder("=")
    if dtype.kind == "u" and dtype.itemsize > 1:  # torch 2.0 has no such types.
        dtype = np.dtype(np.int64)
    return torch.from_numpy(values.astype(dtype, order="C"))


def _check_dtype(dtype: np.dtype) -> None:
    if dtype.kind not in "fiub" or dtype.itemsize > 8:
        raise DamagedContent(f"holds {dtype} values, not plain numbers")


def _from_npy(data: bytes) -> torch.Tensor:
    shape, fortran_order, dtype, offset = _npy_header(data)
    count = math.prod(_sample_shape(shape))
    stored_bytes = len(data) - offset
    needed_bytes = count * dtype.itemsize
    if stored_bytes < needed_bytes:
        raise DamagedContent(f"is cut off: {stored_bytes:,} of {needed_bytes:,} bytes")
    values = np.frombuffer(data, dtype, count, offset)
    return _from_array(values.reshape(shape, order="F" if fortran_order else "C"))


def _measure_npy(start: bytes) -> list[int]:
    header = _npy_header(start)
    return _header(header.dtype.kind == "f", header.shape)


def _npy_header(data: bytes) -> _NpyHeader:
    """Returns what a .npy file says of its array, which must hold plain numbers."""

    def parse() -> _NpyHeader:
        stream = io.BytesIO(data)
        major_version, _ = np.lib.format.read_magic(stream)
        read = np.lib.format.read_array_header_1_0 if major_version == 1 else np.lib.format.read_array_header_2_0
        return _NpyHeader(*read(stream), stream.tell())

    try:
        header = despite_parser_race(parse)
    except SystemError:  # It says nothing of the file.
        raise
    except Exception as error:  # NumPy lets its parser's own errors through.
        raise DamagedContent(f"not a .npy file: {str(error)[:200]}") from error
    _check_dtype(header.dtype)
    return header


def _npz_member(data: bytes, name: str) -> bytes:
    """Returns the chosen .npy file from within a .npz file."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            stored_names = [file[: -len(".npy")] for file in archive.namelist() if file.endswith(".npy")]
            if not stored_names:
                raise DamagedContent(
                    "a zip file with no array in it. torch's own files are pickles, and are never read"
                )
            member = archive.getinfo(f"{_choose_tensor(stored_names, name)}.npy")
            if member.file_size > _MAX_LATENT_BYTES:
                raise DamagedContent(f"{member.file_size:,} bytes, over the limit of {_MAX_LATENT_BYTES:,}")
            return archive.read(member)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise DamagedContent(f"not a whole .npz file: {error}") from error


def _is_safetensors(path: str) -> bool:
    return path.lower().endswith(".safetensors")


def _starts_as_safetensors(data: bytes) -> bool:
    """Whether a file has JSON after its first eight bytes, which are a length. That format has no signature."""
    return data.startswith(b"{", 8) and not data.startswith(_NPY_SIGNATURE)


def _measure_safetensors(safetensors: ModuleType, path: str, name: str) -> list[int]:
    with safetensors.safe_open(path, "numpy") as file:
        tensor = file.get_slice(_choose_tensor(list(file.keys()), name))
        return _header(tensor.get_dtype().startswith(("F", "BF")), tensor.get_shape())


@contextlib.contextmanager
def _using_safetensors(needed_by: str) -> Iterator[ModuleType]:
    """Gives the safetensors package, and raises its errors as damage."""
    safetensors = import_extra("safetensors.torch", "safetensors", needed_by, DatasetError)
    try:
        yield safetensors
    except safetensors.SafetensorError as error:
        raise DamagedContent(f"not a whole safetensors file: {error}") from error
