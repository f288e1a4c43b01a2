"""Writes a command's result whole, or not at all."""

from __future__ import annotations

import os
from pathlib import Path

from loaders.errors import StorageError


def write_whole(path: Path, text: str) -> None:
    draft = path.parent / f".{path.name}.{os.getpid()}"
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if draft.exists():
            draft.unlink()
