"""Tells a dataset's splits apart by their paths, as Hugging Face does."""

from __future__ import annotations

import re

_TRAIN = re.compile(r"(?i)(?:^|[-._ 0-9/])train(?:ing)?[-._ 0-9/]")
_HELD_OUT = re.compile(r"(?i)(?:^|[-._ 0-9/])(?:validation|valid|dev|val|test|testing|eval|evaluation)[-._ 0-9/]")


def is_training(path: str) -> bool:
    return bool(_TRAIN.search(path))


def is_held_out(path: str) -> bool:
    return bool(_HELD_OUT.search(path)) and not is_training(path)


def is_split_folder(name: str) -> bool:
    return bool(_TRAIN.fullmatch(f"{name}/") or _HELD_OUT.fullmatch(f"{name}/"))
