"""Calls the functions of a `FileType`, and checks what they return."""

from __future__ import annotations

import io
import operator
from typing import Any, BinaryIO

import numpy as np
import torch

from loaders.errors import DamagedContent, LoaderError, SampleError, SettingError
from loaders.images.draws import seeded_draws
from loaders.images.latent import check_finite
from loaders.sources.file_type import FileType
from loaders.storage.files import MAX_IMAGE_BYTES, read_file, with_retries


def as_file(content: Any) -> BinaryIO:
    """Returns a sample's bytes as an open file, or such a file as it is."""
    if isinstance(content, io.BufferedReader):
        return content
    if not isinstance(content, bytes):
        raise SettingError(
            f"a FileType needs a file's path or its bytes, but the record holds {type(content).__name__}"
        )
    return io.BytesIO(content)


def read_array(file_type: FileType, content: Any) -> torch.Tensor:
    """Returns a file's array, as a contiguous tensor of its own with the type's dtype."""
    result = file_type.read(as_file(content))
    if isinstance(result, np.ndarray):
        # It is copied, since the function may reuse its array or return one that is read-only.
        tensor = torch.from_numpy(result.astype(result.dtype.newbyteorder("="), order="C"))
    elif isinstance(result, torch.Tensor):
        tensor = result.detach().cpu().clone(memory_format=torch.contiguous_format)
    else:
        raise SettingError(f"FileType.read must return a NumPy array or a tensor, not {type(result).__name__}")
    dtype: Any = file_type.dtype
    if tensor.dtype != dtype and not (tensor.is_floating_point() and dtype.is_floating_point):
        raise SettingError(f"FileType.read returned {tensor.dtype}, but FileType.dtype is {dtype}; change one of them")
    _check_shape(tensor.shape)
    tensor = tensor.to(dtype)
    check_finite(tensor)
    return tensor


def measure_loose_file(file_type: FileType, path: str) -> list[int]:
    """Returns the header of a file's array. A `shape` function reads only as much of the file as it needs."""
    if file_type.shape is None:
        return measure_content(file_type, read_file(path, MAX_IMAGE_BYTES), path)

    def measure() -> list[int]:
        with open(path, "rb") as file:
            return measure_content(file_type, file, path)

    return with_retries(path, measure)


def measure_content(file_type: FileType, content: Any, label: str) -> list[int]:
    """Returns the header of a file's array: 1 if it holds floats or else 0, and then its shape.

    `label` names the file if the user's function fails.
    """
    try:
        with seeded_draws(0):
            shape = file_type.shape(as_file(content)) if file_type.shape else read_array(file_type, content).shape
        dimensions = list(map(operator.index, shape))
        _check_shape(dimensions)
    except LoaderError:
        raise
    except Exception as error:
        is_from_the_disk = isinstance(content, io.BufferedReader) and isinstance(error, OSError) and error.errno
        if is_from_the_disk:  # It is tried again.
            raise
        raise SampleError(
            f"a FileType failed on {label}: {type(error).__name__}: {error}. If that file is damaged, have your "
            "function raise loaders.errors.DamagedContent"
        ) from error
    dtype: Any = file_type.dtype
    return [int(dtype.is_floating_point), *dimensions]


def _check_shape(shape: Any) -> None:
    if not shape:
        raise SettingError("a FileType's array needs at least one axis")
    if min(shape) < 1:
        raise DamagedContent(f"has the shape {tuple(shape)}, which holds no values")
