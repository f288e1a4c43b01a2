"""Latent files, .npy, .npz or safetensors -> checked tensors. Nothing is ever unpickled."""

from __future__ import annotations

import io
import math
import zipfile
import zlib
from typing import Any, NamedTuple, Sequence

import numpy as np
import torch

from loaders.errors import DamagedContent, DatasetError
from loaders.extras import import_extra
from loaders.storage.files import read_file, read_start, with_retries
from loaders.storage.numpy_files import despite_parser_race

_MAX_LATENT_BYTES = 1 << 31
_NPY_HEADER_BYTES = 1 << 12
_NPY_MARK = b"\x93NUMPY"
_USUAL_NAMES = ("latents", "latent", "latent_tensor")


class _NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    offset: int


def read_latent_header(path: str, name: str) -> list[int]:
    """1 if it holds floats, else 0; then the shape that `read_latent` gives."""
    if path.lower().endswith(".npz"):
        return measure_latent(read_file(path, _MAX_LATENT_BYTES), name)
    if not _is_safetensors(path):
        header = _npy_header(read_start(path, _NPY_HEADER_BYTES))
        return [int(header.dtype.kind == "f"), *_sample_shape(header.shape)]
    safetensors = _import_safetensors(path)

    def read() -> list[int]:
        with safetensors.safe_open(path, "numpy") as file:
            tensor = file.get_slice(_tensor_name(list(file.keys()), name))
            return [int(tensor.get_dtype().startswith(("F", "BF"))), *_sample_shape(tensor.get_shape())]

    try:
        return with_retries(path, read)
    except safetensors.SafetensorError as error:
        raise DamagedContent(f"not a whole safetensors file: {error}") from error


def read_latent(path: str, name: str) -> torch.Tensor:
    """In its stored dtype. `name` chooses among the tensors of a safetensors file."""
    return as_latent(read_file(path, _MAX_LATENT_BYTES), name, path)


def measure_latent(content: Any, name: str) -> list[int]:
    """`read_latent_header`, for what `as_latent` takes."""
    if isinstance(content, bytes) and content.startswith(_NPY_MARK):
        header = _npy_header(content[:_NPY_HEADER_BYTES])
        return [int(header.dtype.kind == "f"), *_sample_shape(header.shape)]
    tensor = _as_tensor(content, name, "")
    return [int(tensor.is_floating_point()), *_sample_shape(tensor.shape)]


def _as_tensor(content: Any, name: str, path: str) -> torch.Tensor:
    if isinstance(content, torch.Tensor):
        return content.detach().cpu()
    if not isinstance(content, bytes):
        return _from_array(np.asarray(content))
    if content.startswith(b"PK\3\4"):
        return _from_npy(_npz_member(content, name))
    is_safetensors = _is_safetensors(path) or (not path and content[8:9] == b"{" and not content.startswith(_NPY_MARK))
    return _from_safetensors(content, path or "safetensors", name) if is_safetensors else _from_npy(content)


def as_latent(content: Any, name: str, path: str = "") -> torch.Tensor:
    """`content` is a file's bytes, an array or a tensor."""
    tensor = _as_tensor(content, name, path)
    check_finite(tensor)
    return tensor.reshape(_sample_shape(tensor.shape))


def check_finite(tensor: torch.Tensor, circumstance: str = "") -> None:
    if tensor.is_floating_point():
        values = (tensor if tensor.dtype == torch.float64 else tensor.float()).numpy()
        if not np.isfinite(values).all():
            found = f"{np.isnan(values).sum():,} NaN and {np.isinf(values).sum():,} infinite values"
            raise DamagedContent(f"holds {found}{circumstance}")


def _sample_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """(1, C, H, W) is a batch of one, but (1, H, W) has one channel."""
    if not shape or min(shape) < 1:
        raise DamagedContent(f"has the shape {tuple(shape)}, which holds no latent")
    return tuple(shape[1:] if len(shape) == 4 and shape[0] == 1 else shape)


def _npy_header(data: bytes) -> _NpyHeader:
    def parse() -> _NpyHeader:
        stream = io.BytesIO(data)
        major, _ = np.lib.format.read_magic(stream)
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        return _NpyHeader(*read(stream), stream.tell())

    try:
        header = despite_parser_race(parse)
    except SystemError:  # It says nothing of the file.
        raise
    except Exception as error:  # NumPy lets its parser's own errors through
        raise DamagedContent(f"not a .npy file: {str(error)[:200]}") from error
    if header.dtype.kind not in "fiub" or header.dtype.itemsize > 8:
        raise DamagedContent(f"holds {header.dtype} values, not plain numbers")
    return header


def _from_npy(data: bytes) -> torch.Tensor:
    shape, fortran_order, dtype, offset = _npy_header(data)
    count = math.prod(_sample_shape(shape))
    if len(data) - offset < count * dtype.itemsize:
        raise DamagedContent(f"is cut off: {len(data) - offset:,} of {count * dtype.itemsize:,} bytes")
    values = np.frombuffer(data, dtype, count, offset).reshape(shape, order="F" if fortran_order else "C")
    return _from_array(values)


def _npz_member(data: bytes, name: str) -> bytes:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            held = [each[:-4] for each in archive.namelist() if each.endswith(".npy")]
            if not held:
                raise DamagedContent(
                    "a zip file with no array in it. torch's own files are pickles, and are never read"
                )
            member = archive.getinfo(f"{_tensor_name(held, name)}.npy")
            if member.file_size > _MAX_LATENT_BYTES:
                raise DamagedContent(f"{member.file_size:,} bytes, over the limit of {_MAX_LATENT_BYTES:,}")
            return archive.read(member)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise DamagedContent(f"not a whole .npz file: {error}") from error


def _from_array(values: np.ndarray) -> torch.Tensor:
    dtype = values.dtype
    if dtype.kind not in "fiub" or dtype.itemsize > 8:
        raise DamagedContent(f"holds {dtype} values, not plain numbers")
    wide_unsigned = dtype.kind == "u" and dtype.itemsize > 1  # torch 2.0 has no such types
    return torch.from_numpy(values.astype(np.int64 if wide_unsigned else dtype.newbyteorder("="), order="C"))


def _from_safetensors(data: bytes, path: str, name: str) -> torch.Tensor:
    safetensors = _import_safetensors(path)
    try:
        tensors: dict[str, torch.Tensor] = safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise DamagedContent(f"not a whole safetensors file: {error}") from error
    return tensors[_tensor_name(list(tensors), name)]


def _tensor_name(held: list[str], name: str) -> str:
    for candidate in (name, *_USUAL_NAMES, *(held if len(held) == 1 else ())):
        if candidate in held:
            return candidate
    raise DamagedContent(f"holds the tensors {sorted(held)}, and none is named {name!r}")


def _is_safetensors(path: str) -> bool:
    return path.lower().endswith(".safetensors")


def _import_safetensors(path: str) -> Any:
    return import_extra("safetensors.torch", "safetensors", path, DatasetError)
