"""Describes each entry of a batch."""

from __future__ import annotations

from collections import Counter
from typing import Any, Sequence

import numpy as np
import torch

from loaders.cli.check.inspection import Sample
from loaders.cli.check.subject import Subject
from loaders.fields.field import Entry

_MOST_TEXTS_COUNTED = 50  # A column with more is no set of classes.


def describe_entries(subject: Subject, samples: Sequence[Sample]) -> list[dict[str, Any]]:
    described = []
    for name, forms in subject.entries().items():
        dtype = str(forms[0].dtype or "list").replace("torch.", "")
        facts: dict[str, Any] = {"name": name, "shape": _shape(forms), "dtype": dtype}
        if name in subject.columns and samples:
            facts.update(_column(subject, name, forms[0], samples))
        if name in subject.looks and subject.looks[name].optional:
            facts["present"] = _share_present(subject, name, samples)
        described.append(facts)
    return described


def _shape(forms: Sequence[Entry]) -> list[int | None] | None:
    """Returns one row's shape, with None for a side that differs between buckets."""
    if forms[0].dtype is None or len({len(form.shape) for form in forms}) > 1:
        return None
    return [sides[0] if len(set(sides)) == 1 else None for sides in zip(*(form.shape for form in forms))]


def _column(subject: Subject, name: str, form: Entry, samples: Sequence[Sample]) -> dict[str, Any]:
    column = subject.columns[name]
    cells = (column.of(sample.number) for sample in samples)
    if form.dtype is None:
        counts = Counter(cell if isinstance(cell, str) else None for cell in cells)
        return {} if None in counts or len(counts) > _MOST_TEXTS_COUNTED else {"classes": dict(counts.most_common())}
    if not form.shape and (column.classes or form.dtype == torch.bool):
        numbers = Counter(cells)
        return {"classes": {each: numbers[n] for n, each in enumerate(column.classes or ("false", "true"))}}
    ends = np.array([(np.min(cell), np.max(cell)) for cell in cells] if form.shape else list(cells))
    return {"range": [ends.min().item(), ends.max().item()]}


def _share_present(subject: Subject, name: str, samples: Sequence[Sample]) -> float:
    if subject.looks[name].channel:  # Only decoding shows whether an alpha channel hides anything.
        having = [sample.masks[name] is not None for sample in samples if sample.masks]
    else:
        picks = (subject.catalog.find(sample.number) for sample in samples)
        having = [any(table.files[slot][row] for slot in table.slots[name]) for _, table, row in picks]
    return sum(having) / (len(having) or 1)
