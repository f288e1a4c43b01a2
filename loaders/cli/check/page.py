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
from loaders.diagnostics import Checkup
from loaders.errors import LoaderError
from loaders.printable import printable

_LONGEST_SIDE = 320  # of a picture, in pixels
_LONGEST_CELL = 80  # of a column, in characters


def format_page(report: dict[str, Any], checkup: Checkup) -> str:
    """Returns the page, with the report and the first batches, or else why they could not be loaded."""
    batches = []
    failure = None
    try:
        batches = checkup.preview()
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
        batches=batches,
        failure=failure,
    )


def _cell(value: Any) -> str:
    """Returns one row's value of a column, as a short text."""
    if not isinstance(value, torch.Tensor):
        return f"{value}"[:_LONGEST_CELL]
    if value.ndim:
        return f"array of {tuple(value.shape)}"
    return sections.number(value.item())


def _data_url(planes: torch.Tensor) -> str:
    """Returns a picture or a mask, given as floats in 0..1, as a small JPEG within a URL."""
    levels = (planes * 255).round().to(torch.uint8)
    pixels = levels.expand(3, -1, -1).permute(1, 2, 0).contiguous()
    picture = Image.fromarray(pixels.numpy())
    out = io.BytesIO()
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    picture.save(out, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(out.getvalue()).decode()}"
