"""Writes a file whole, or not at all."""

from __future__ import annotations

import os
import uuid
from pathlib import Path

from loaders import system


def write_whole(path: str | os.PathLike[str], data: bytes) -> None:
    """Safe when several ranks or hosts write the same file at once."""
    draft = Path(path).with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.write_bytes(data)
        system.replace(draft, path)
    finally:
        if draft.exists():
            draft.unlink()
