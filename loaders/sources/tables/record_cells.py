"""The cells of users' records: summed up for the columns at the start, and in full when a sample is loaded."""

from __future__ import annotations

import io
import os
from typing import Any, Mapping

import numpy as np
import xxhash
from PIL import Image

from loaders import system
from loaders.memory import widened

_LARGEST_KEPT = 4096  # numbers in a cell of a column


class Content:
    """Stands for a cell that is too large to keep, such as a picture, and is fetched when it is needed."""

    def __init__(self, length: int = 0, path: str | None = None, filename: str = "") -> None:
        self.length = length  # in bytes, pixels or numbers
        self.path = path  # what its record calls it
        self.filename = filename  # where a PIL image was opened

    def __repr__(self) -> str:
        return "<a picture or an array>"


def summary_of(cell: Any) -> Any:
    """Returns a cell as plain Python values and small arrays, with `Content` for whatever is large."""
    if cell is None or type(cell) in (str, int, float, bool):
        return cell
    cell = _unpacked(cell)
    if isinstance(cell, (list, tuple)):
        return list(map(summary_of, cell))
    if isinstance(cell, (bytes, bytearray, memoryview)):
        return Content(len(cell))
    if isinstance(cell, Mapping):
        if "bytes" not in cell:
            return {name: summary_of(inner) for name, inner in cell.items()}
        if cell["bytes"]:
            return Content(len(cell["bytes"]), cell.get("path"))
        return cell.get("path")
    if isinstance(cell, Image.Image):
        filename = os.fsdecode(getattr(cell, "filename", ""))
        return Content(cell.width * cell.height, filename=system.slashed(filename))
    if hasattr(cell, "shape") and hasattr(cell, "tolist"):  # an array or a tensor
        count = int(np.prod(cell.shape))
        if count > _LARGEST_KEPT:
            return Content(count)
        return widened(np.array(cell.tolist())) if cell.shape else cell.tolist()
    return os.fspath(cell) if isinstance(cell, os.PathLike) else cell


def as_file(summary: Any) -> Any:
    """Returns a cell's summary as a path, `Content`, None or a list of these. Any array of numbers is `Content`."""
    if isinstance(summary, list) and not _is_list_of_numbers(summary):
        return list(map(as_file, summary))
    if isinstance(summary, dict) and "path" in summary:
        return summary["path"]
    if isinstance(summary, (list, np.ndarray)):
        return Content(len(summary))
    return summary


def content_of(cell: Any) -> Any:
    """Returns a cell as a path, a file's bytes, a PIL image, an array, None, or a list of files."""
    cell = _unpacked(cell)
    if isinstance(cell, Mapping):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, (list, tuple)):
        if _is_list_of_numbers(cell):
            return np.array(_nested_lists(cell))
        return list(map(content_of, cell))
    if isinstance(cell, Image.Image):
        return _file_if_undecoded(cell)
    if isinstance(cell, (bytearray, memoryview)):
        return bytes(cell)
    return os.fspath(cell) if isinstance(cell, os.PathLike) else cell


def digest_of(content: Any) -> int:
    """Returns a hash of what `content_of` gives."""
    if hasattr(content, "detach"):  # a tensor
        content = content.detach().cpu().double().numpy()
    if isinstance(content, bytes):
        data = content
    elif isinstance(content, list):
        data = ascii(list(map(digest_of, content))).encode()
    elif content is None or isinstance(content, str):
        data = ascii(content).encode()
    else:
        data = np.asarray(content).tobytes()
    return xxhash.xxh3_64_intdigest(data)


def _file_if_undecoded(image: Any) -> Any:
    """Returns the bytes or the path of a PIL image that is opened but not yet decoded, and any other as it is.

    Our decoder takes such a file on many threads.
    """
    is_undecoded = getattr(image, "fp", None) and getattr(image, "tile", None)
    if not is_undecoded or image.tell():  # The file would give only its first frame.
        return image
    if isinstance(image.fp, io.BytesIO):
        return image.fp.getvalue()
    if image.filename and isinstance(image.filename, str):
        return os.path.abspath(image.filename)
    return image


def _unpacked(cell: Any) -> Any:
    """Returns an array of texts or objects as a list. pandas holds lists of texts, of files or of lists so."""
    if isinstance(cell, np.ndarray) and cell.dtype.kind in "OU":
        return cell.tolist()
    return cell


def _is_list_of_numbers(cell: Any) -> bool:
    """Whether a list holds numbers or rows of them. Arrays of two or more axes in a list are pictures."""
    if not cell:
        return False
    first = _unpacked(cell[0])
    if isinstance(first, (list, tuple)):
        return _is_list_of_numbers(first)
    return isinstance(first, (int, float, np.number)) or getattr(first, "ndim", None) in (0, 1)


def _nested_lists(cell: Any) -> Any:
    """Returns rows of numbers with pandas' arrays of objects turned into lists at every depth."""
    cell = _unpacked(cell)
    has_rows = isinstance(cell, (list, tuple)) and cell and isinstance(cell[0], np.ndarray)
    return list(map(_nested_lists, cell)) if has_rows else cell
