"""A report as one HTML page, with no scripts and nothing to fetch. The markup is in templates/."""

from __future__ import annotations

import base64
import io
import os
from typing import Any

import jinja2
import torch
from PIL import Image

from loaders.cli.check import plots, sections
from loaders.cli.check.subject import Subject
from loaders.errors import LoaderError
from loaders.printable import printable

_BATCHES = 4
_LONGEST_SIDE = 320
_LONGEST_CELL = 80


def format_page(report: dict[str, Any], subject: Subject) -> str:
    shown = []
    failure = None
    try:
        if subject.aligned:
            shown = list(subject.first_batches(_BATCHES))
    except LoaderError as error:
        failure = str(error)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,  # Macros give Markup.
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(data_url=_data_url, cell=_cell, thousands="{:,}".format)
    return templates.get_template("page.html").render(
        name=os.path.basename(report["dataset"]),
        report=report,
        sections=sections,
        charts=plots.charts(report),
        batches=shown,
        pictures=list(subject.formats),
        planes=subject.planes,
        columns=list(subject.columns),
        failure=failure,
    )


def _cell(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return f"{value}"[:_LONGEST_CELL]
    return f"array of {tuple(value.shape)}" if value.ndim else sections.number(value.item())


def _data_url(unit_planes: torch.Tensor) -> str:
    planes = (unit_planes * 255).round().to(torch.uint8)
    picture = Image.fromarray(planes.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())
    out = io.BytesIO()
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    picture.save(out, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(out.getvalue()).decode()}"
