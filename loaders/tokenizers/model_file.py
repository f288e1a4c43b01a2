"""Reads a tokenizer's model file."""

from __future__ import annotations

import gzip
import os
import zlib
from pathlib import Path

from loaders.errors import StorageError, TokenizerError
from loaders.parallel.threads import watched

_GZIP_START = b"\x1f\x8b"


def read_model_text(path: str | os.PathLike[str]) -> str:
    """Returns the UTF-8 text of a file, which may be gzipped."""
    try:
        data = watched(os.fspath(path), Path(path).expanduser().read_bytes)
        if data.startswith(_GZIP_START):
            data = gzip.decompress(data)
        return data.decode("utf-8-sig")
    except StorageError:  # It is an OSError too, but no fault of the file.
        raise
    except UnicodeDecodeError as error:
        raise TokenizerError(f"{path} is not a tokenizer model: it is not UTF-8 text") from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise TokenizerError(f"cannot read the tokenizer model {path}: {cause}") from error
