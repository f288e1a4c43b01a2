"""Describes each entry of a batch."""

from __future__ import annotations

from collections import Counter
from typing import Any, Sequence

import numpy as np
import torch

from loaders.diagnostics.checking.inspection import SampleFacts
from loaders.diagnostics.checking.subject import Subject
from loaders.fields.field import Entry
from loaders.fields.value import Value

_MOST_TEXTS_COUNTED = 50  # A column with more is no set of classes.


def describe_entries(subject: Subject, inspected: Sequence[SampleFacts]) -> list[dict[str, Any]]:
    """Returns each entry's name, shape and type, with a column's values or an optional picture's share."""
    descriptions = []
    for name, forms in subject.entries().items():
        dtype = str(forms[0].dtype or "list").replace("torch.", "")
        description: dict[str, Any] = {"name": name, "shape": _shape(forms), "dtype": dtype}
        if name in subject.columns and inspected:
            description.update(_values(subject.columns[name], forms[0], inspected))
        if name in subject.layers and subject.layers[name].options.optional:
            description["present"] = _share_present(subject, name, inspected)
        descriptions.append(description)
    return descriptions


def _shape(forms: Sequence[Entry]) -> list[int | None] | None:
    """Returns one row's shape, with None for a side that differs between buckets. A list has no shape."""
    shapes = [form.shape for form in forms]
    if forms[0].dtype is None or len(set(map(len, shapes))) > 1:
        return None
    return [sides[0] if len(set(sides)) == 1 else None for sides in zip(*shapes)]


def _values(column: Value, form: Entry, inspected: Sequence[SampleFacts]) -> dict[str, Any]:
    """Returns how often each of a column's classes occurs, or else the range of its numbers."""
    cells = (column.of(facts.sample) for facts in inspected)
    if form.dtype is None:
        texts = Counter(cell if isinstance(cell, str) else None for cell in cells)
        if None in texts or len(texts) > _MOST_TEXTS_COUNTED:
            return {}
        return {"classes": dict(texts.most_common())}
    if form.shape:
        numbers = np.array([(np.min(cell), np.max(cell)) for cell in cells])
    elif column.classes or form.dtype == torch.bool:
        counts = Counter(cells)
        names = column.classes or ("false", "true")
        return {"classes": {name: counts[index] for index, name in enumerate(names)}}
    else:
        numbers = np.array(list(cells))
    return {"range": [numbers.min().item(), numbers.max().item()]}


def _share_present(subject: Subject, name: str, inspected: Sequence[SampleFacts]) -> float:
    """Returns the share of the samples that have an optional picture or mask."""
    if subject.layers[name].options.channel:  # Only decoding shows whether an alpha channel hides anything.
        has_it = [facts.masks[name] is not None for facts in inspected if facts.masks]
    else:
        picks = (subject.catalog.find(facts.sample) for facts in inspected)
        has_it = [any(table.files[slot][row] for slot in table.slots[name]) for _, table, row in picks]
    return has_it.count(True) / (len(has_it) or 1)
