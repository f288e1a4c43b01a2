"""A report as one HTML page, with no scripts and nothing to fetch. The markup is in templates/."""

from __future__ import annotations

import base64
import io
import itertools
import os
from typing import Any, Iterable, Sequence

import jinja2
import torch
from PIL import Image

from loaders.cli.check import plots, sections
from loaders.cli.terminal import printable
from loaders.errors import LoaderError

_BATCHES = 4
_LONGEST_SIDE = 320


def format_page(report: dict[str, Any], batches: Iterable[dict[str, Any]], pictures: Sequence[str]) -> str:
    """`batches` hold uint8 pictures under the names in `pictures`."""
    try:
        shown, failure = list(itertools.islice(batches, _BATCHES)) if pictures else [], None
    except LoaderError as error:
        shown, failure = [], str(error)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,  # Macros give Markup.
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(data_url=_data_url, thousands="{:,}".format)
    return templates.get_template("page.html").render(
        name=os.path.basename(report["dataset"]),
        report=report,
        sections=sections,
        charts=[plots.bucket_chart(report), plots.caption_chart(report)],
        batches=shown,
        pictures=pictures,
        failure=failure,
    )


def _data_url(planes: torch.Tensor) -> str:
    picture, out = Image.fromarray(planes.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy()), io.BytesIO()
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    picture.save(out, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(out.getvalue()).decode()}"
