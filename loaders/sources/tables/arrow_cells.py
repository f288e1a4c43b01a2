"""Arrow's cells as files and arrays, for Parquet and for `datasets` alike."""

from __future__ import annotations

import contextlib
import json
from typing import Any, Mapping

import numpy as np

from loaders.errors import DamagedContent
from loaders.sources.columns import IN_LISTS
from loaders.sources.tables.parquet_file import import_pyarrow

_NUMPY_TYPES = {"bool": np.bool_, "float": np.float64, "double": np.float64, "int32": np.int64, "int64": np.int64}


def content_of(cell: Any) -> Any:
    """A scalar -> a file's bytes, a path, an array of numbers, a list of files, or None."""
    if not cell.is_valid:
        return None
    if hasattr(cell, "as_buffer"):  # Bytes and text are the usual case, and looking at a type is slow.
        return cell.as_py()
    declared = cell.type
    shape, kind = getattr(declared, "shape", None), stored_type(declared)
    cell = cell if kind is declared else cell.value
    if is_struct(kind):
        return cell["bytes"].as_py() or (cell["path"].as_py() if kind.get_field_index("path") >= 0 else None)
    if not is_list(kind):
        return cell.as_py()
    if not holds_numbers(kind):
        return list(map(content_of, cell.values))
    values, sides = cell.values, [len(cell.values)]
    while is_list(values.type):
        inner = values.flatten()
        sides.append(len(inner) // max(1, len(values)))
        if values.null_count or any(len(row) != sides[-1] for row in _uneven_rows(values)):
            raise DamagedContent("its rows differ in length")
        values = inner
    if values.null_count:
        raise DamagedContent("some of its numbers are missing")
    return values.to_numpy(zero_copy_only=False).reshape(
        shape if shape and len(sides) == 1 and None not in shape else sides
    )


def _uneven_rows(values: Any) -> list[Any]:
    """The shortest and the longest."""
    if not hasattr(values, "offsets") or not len(values):
        return []
    lengths = np.diff(values.offsets.to_numpy())
    return [values[int(lengths.argmin())], values[int(lengths.argmax())]]


def stored_type(kind: Any) -> Any:
    return getattr(kind, "storage_type", kind)


def is_struct(kind: Any) -> bool:
    return str(kind).startswith("struct<")


def is_list(kind: Any) -> bool:
    return str(stored_type(kind)).startswith(("list<", "large_list<", "fixed_size_list<"))


def holds_bytes(kind: Any) -> bool:
    """Alone, or as `{bytes, path}`."""
    if is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind[kind.get_field_index("bytes")].type
    return str(kind) in ("binary", "large_binary", "binary_view")


def holds_files(kind: Any) -> bool:
    return holds_bytes(kind) or (is_list(kind) and holds_bytes(stored_type(kind).value_type))


def holds_numbers(kind: Any) -> bool:
    """In lists of any depth."""
    inner = stored_type(kind)
    while is_list(inner):
        inner = stored_type(inner.value_type)
    types = import_pyarrow("Parquet").types
    return is_list(kind) and bool(types.is_integer(inner) or types.is_floating(inner) or types.is_boolean(inner))


def bulky_columns(schema: Any) -> list[str]:
    """Returns the columns of files or arrays, which are read only if they are asked for by name."""
    return [field.name for field in schema if holds_files(field.type) or holds_numbers(field.type)]


def leaf(column: Any, name: str) -> Any:
    """Returns a field of a column of `{bytes, path}`, or None. A column of bytes alone is its own "bytes"."""
    if not is_struct(column.type):
        return column if name == "bytes" else None
    return dict(zip([field.name for field in column.type], column.flatten())).get(name)


def lengths_and_paths(column: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns each embedded file's length, or 0, and its path, or None."""
    import pyarrow.compute

    lengths = np.asarray(pyarrow.compute.binary_length(leaf(column, "bytes")).fill_null(0))
    paths = leaf(column, "path")
    return lengths, np.full(len(column), None) if paths is None else np.asarray(paths, object)


def cells_of(column: Any) -> Any:
    """Returns a column's cells for `typed`. Lists of numbers become arrays, which take a tenth of the memory."""
    if str(column.type) in _NUMPY_TYPES and not column.null_count:
        return np.asarray(column).astype(_NUMPY_TYPES[str(column.type)], copy=False)
    if str(column.type) in ("string", "large_string"):
        return np.asarray(column, object)
    if holds_numbers(column.type):
        with contextlib.suppress(DamagedContent):
            return list(map(content_of, column))
    cells = list(column.to_pylist())
    if str(column.type).startswith("decimal"):
        return [None if cell is None else float(cell) for cell in cells]
    if getattr(column.type, "extension_name", None) == "arrow.json":
        with contextlib.suppress(ValueError, RecursionError):
            return [cell and json.loads(cell) for cell in cells]
    return cells


def class_names(schema: Any) -> dict[str, list[str]]:
    """Column -> the names of its classes, which `datasets` keeps beside a ClassLabel's numbers."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return classes_among(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def classes_among(features: Mapping[str, Any], outer: str = "") -> dict[str, list[str]]:
    """`features` are those of `datasets`, as JSON. A nested column's name has dots, and a list's ends in `IN_LISTS`."""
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
