"""Writes a file whole, or not at all."""

from __future__ import annotations

import os
import uuid
from pathlib import Path

from loaders import system
from loaders.storage.privacy import EVERYONE, Readers


def write_whole(path: str | os.PathLike[str], data: bytes, readers: Readers = EVERYONE) -> None:
    """Writes a file that only `readers` can read. It is safe when several ranks or hosts write it at once."""
    draft = Path(path).with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.touch(readers.file_mode, exist_ok=False)
        readers.restrict(str(draft))
        draft.write_bytes(data)
        system.replace(draft, path)
    finally:
        if draft.exists():
            draft.unlink()
