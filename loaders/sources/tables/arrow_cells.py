"""Reads Arrow's cells as values, files and arrays, for Parquet and for `datasets` alike.

pyarrow is optional, so its objects are typed `Any`. A `kind` is one of its data types.
"""

from __future__ import annotations

import contextlib
import json
from typing import Any, Mapping, Sequence

import numpy as np

from loaders.errors import DamagedContent
from loaders.sources.columns import IN_LISTS

_NUMPY_TYPES = {"bool": np.bool_, "float": np.float64, "double": np.float64, "int32": np.int64, "int64": np.int64}


def content_of(cell: Any) -> Any:
    """Returns what an Arrow scalar holds: a file's bytes, a path, an array of numbers, a list of files, or None."""
    if not cell.is_valid:
        return None
    if hasattr(cell, "as_buffer"):  # Bytes and text are the usual case, and looking at a type is slow.
        return cell.as_py()
    declared = cell.type
    kind = _stored_type(declared)
    if kind is not declared:
        cell = cell.value
    if is_struct(kind):
        data = cell["bytes"].as_py()
        if not data and _has_field(kind, "path"):
            return cell["path"].as_py()
        return data or None
    if not is_list(kind):
        return cell.as_py()
    if not holds_numbers(kind):
        return list(map(content_of, cell.values))
    return _as_array(cell.values, getattr(declared, "shape", None))


def _as_array(values: Any, declared_shape: Sequence[int | None] | None) -> np.ndarray:
    """Returns nested lists of numbers as one array. A tensor type stores a flat list, and declares its shape."""
    shape: Any = [len(values)]
    while is_list(values.type):
        inner = values.flatten()
        length = len(inner) // max(1, len(values))
        if values.null_count or not _all_have_length(values, length):
            raise DamagedContent("its rows differ in length")
        shape.append(length)
        values = inner
    if values.null_count:
        raise DamagedContent("some of its numbers are missing")
    if declared_shape and len(shape) == 1 and None not in declared_shape:
        shape = declared_shape
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def _all_have_length(lists: Any, length: int) -> bool:
    if not hasattr(lists, "offsets") or not len(lists):  # Lists of a fixed size have no offsets.
        return True
    return bool((np.diff(lists.offsets.to_numpy()) == length).all())


def _stored_type(kind: Any) -> Any:
    """Returns the type that an extension type is stored as, and any other type as it is."""
    return getattr(kind, "storage_type", kind)


def _has_field(struct: Any, name: str) -> bool:
    return struct.get_field_index(name) >= 0


def is_struct(kind: Any) -> bool:
    return str(kind).startswith("struct<")


def is_list(kind: Any) -> bool:
    return str(_stored_type(kind)).startswith(("list<", "large_list<", "fixed_size_list<"))


def holds_bytes(kind: Any) -> bool:
    """Whether a type's cells are one file's bytes, alone or as `{bytes, path}`."""
    if is_struct(kind) and _has_field(kind, "bytes"):
        kind = kind["bytes"].type
    return str(kind) in ("binary", "large_binary", "binary_view")


def holds_files(kind: Any) -> bool:
    """Whether a type's cells are one file's bytes, or a list of such."""
    return holds_bytes(kind) or (is_list(kind) and holds_bytes(_stored_type(kind).value_type))


def holds_numbers(kind: Any) -> bool:
    """Whether a type's cells are lists of numbers, of any depth."""
    from pyarrow import types

    if not is_list(kind):
        return False
    while is_list(kind):
        kind = _stored_type(_stored_type(kind).value_type)
    return types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)


def bulky_columns(schema: Any) -> list[str]:
    """Returns the columns of files or arrays, which are read only if they are asked for by name."""
    return [field.name for field in schema if holds_files(field.type) or holds_numbers(field.type)]


def leaf(column: Any, name: str) -> Any:
    """Returns a field of a column of `{bytes, path}`, or None. A column of bytes alone is its own "bytes"."""
    if not is_struct(column.type):
        return column if name == "bytes" else None
    names = [field.name for field in column.type]
    return dict(zip(names, column.flatten())).get(name)


def lengths_and_paths(column: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns each embedded file's length, or 0, and its path, or None."""
    import pyarrow.compute

    lengths = np.asarray(pyarrow.compute.binary_length(leaf(column, "bytes")).fill_null(0))
    paths = leaf(column, "path")
    if paths is None:
        return lengths, np.full(len(column), None)
    return lengths, np.asarray(paths, object)


def cells_of(column: Any) -> Any:
    """Returns a column's cells for `typed`. Lists of numbers become arrays, which take a tenth of the memory."""
    type_name = str(column.type)
    if type_name in _NUMPY_TYPES and not column.null_count:
        return np.asarray(column).astype(_NUMPY_TYPES[type_name], copy=False)
    if type_name in ("string", "large_string"):
        return np.asarray(column, object)
    if holds_numbers(column.type):
        with contextlib.suppress(DamagedContent):
            return list(map(content_of, column))
    cells = column.to_pylist()
    if type_name.startswith("decimal"):
        return [None if cell is None else float(cell) for cell in cells]
    if getattr(column.type, "extension_name", None) == "arrow.json":
        with contextlib.suppress(ValueError, RecursionError):
            return [cell and json.loads(cell) for cell in cells]
    return cells


def class_names(schema: Any) -> dict[str, list[str]]:
    """Returns the names of each column's classes, which `datasets` keeps beside a ClassLabel's numbers."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return classes_among(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def classes_among(features: Mapping[str, Any], outer: str = "") -> dict[str, list[str]]:
    """Returns the names of each column's classes, from the features of `datasets` as JSON.

    A nested column's name has dots, and a list's ends in `IN_LISTS`. `outer` starts every name.
    """
    classes = {}
    for name, feature in features.items():
        if isinstance(feature, list) and len(feature) == 1:
            feature = {"_type": "List", "feature": feature[0]}
        if not isinstance(feature, dict):
            continue
        if feature.get("_type") == "ClassLabel":
            classes[outer + name] = list(map(str, feature["names"]))
        elif "_type" not in feature:
            classes.update(classes_among(feature, f"{outer}{name}."))
        elif "feature" in feature:
            classes.update(classes_among({name + IN_LISTS: feature["feature"]}, outer))
    return classes
