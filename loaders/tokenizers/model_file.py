"""Reads a tokenizer's model file."""

from __future__ import annotations

import gzip
import os
import zlib
from pathlib import Path

from loaders.errors import StorageError, TokenizerError
from loaders.parallel.threads import watched


def read_model_text(path: str | os.PathLike[str]) -> str:
    """The file's UTF-8 text; it may be gzipped."""
    try:
        data = watched(os.fspath(path), Path(path).expanduser().read_bytes)
        return (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).decode("utf-8-sig")
    except StorageError:
        raise
    except UnicodeDecodeError as error:
        raise TokenizerError(f"{path} is not a tokenizer model: it is not UTF-8 text") from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise TokenizerError(f"cannot read the tokenizer model {path}: {cause}") from error
