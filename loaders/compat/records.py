"""Opens the JSON Lines files of the trainers whose items are numbered as their records are."""

from __future__ import annotations

from typing import Mapping

from loaders.building.opening import open_source
from loaders.sources import account
from loaders.sources.columns import Columns
from loaders.sources.layouts.manifest import manifest_table
from loaders.sources.request import Request
from loaders.sources.source import Source
from loaders.sources.table import SampleTable


def open_records(columns: Columns, images: Mapping[str, str], text: str, root: str) -> SampleTable:
    """Returns a row for each record. A blank caption is one that is meant, but a record that has none is unusable."""
    table = manifest_table(columns, Request(images, text=text, keep_uncaptioned=True, root=root))
    uncaptioned = [row for row, cell in enumerate(columns[text].texts()) if cell in (None, [])]
    table.lose(uncaptioned, account.NO_CAPTION)
    return open_source(Source(columns.path, held_out=True), table=table)
