"""A sheet of captions, each with its real picture and the model's."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import Sequence

import torch
from PIL import Image, ImageDraw

_SIDE, _CAPTION, _GAP, _COLUMNS = 128, 30, 8, 4


def save_grid(path: Path, captions: Sequence[str], real: torch.Tensor, drawn: torch.Tensor) -> None:
    width, height = 2 * _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    sheet = Image.new("RGB", (_COLUMNS * width, -(-len(captions) // _COLUMNS) * height), "lightgrey")
    for number, (caption, *pair) in enumerate(zip(captions, real.cpu(), drawn.cpu())):
        left, top = number % _COLUMNS * width + _GAP // 2, number // _COLUMNS * height + _GAP // 2
        for place, planes in enumerate(pair):
            picture = Image.fromarray(planes.permute(1, 2, 0).contiguous().numpy())
            sheet.paste(picture.resize((_SIDE, _SIDE), Image.Resampling.NEAREST), (left + place * _SIDE, top))
        lines = textwrap.fill(caption.encode("ascii", "replace").decode(), 44, max_lines=2)
        ImageDraw.Draw(sheet).text((left, top + _SIDE + 2), lines, "black")
    sheet.save(path)
