"""A loader's first batches, as pictures for the page."""

from __future__ import annotations

import base64
import io
import itertools
from typing import Any, Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element

import torch
from PIL import Image

from loaders.cli.check.markup import tag

_BATCHES, _ROWS = 4, 16
_LONGEST_SIDE = 320
_CAPTION_SHOWN = 600


def contact_sheet(batches: Iterable[dict[str, Any]], entries: Sequence[str]) -> Iterator[Element]:
    """`batches` hold uint8 pictures under `entries`."""
    for step, batch in enumerate(itertools.islice(batches, _BATCHES), 1):
        rows, _, height, width = batch[entries[0]].shape
        shown = f"the first {_ROWS} of {rows:,}" if rows > _ROWS else f"{rows}"
        yield tag("h3", f"Step {step}: {height} × {width}, {shown} samples")
        yield tag("div", *(_figure(batch, entries, row) for row in range(min(rows, _ROWS))), class_="sheet")


def _figure(batch: dict[str, Any], entries: Sequence[str], row: int) -> Element:
    pictures = (tag("img", src=_data_url(batch[name][row]), alt=name, title=name) for name in entries)
    caption = " ".join(batch["caption"][row].split("\n"))
    text = caption[:_CAPTION_SHOWN] + "…" * (len(caption) > _CAPTION_SHOWN) if caption else tag("i", "no caption")
    return tag("figure", *pictures, tag("figcaption", tag("p", text), tag("small", batch["key"][row])))


def _data_url(planes: torch.Tensor) -> str:
    picture, out = Image.fromarray(planes.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy()), io.BytesIO()
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    picture.save(out, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(out.getvalue()).decode()}"
