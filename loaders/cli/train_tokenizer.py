"""`train-tokenizer`: learns a BPE model from a dataset's captions."""

from __future__ import annotations

import itertools
import logging
from pathlib import Path
from typing import Iterator, Sequence

from tqdm import tqdm

from loaders import Source, demo_folder
from loaders.building.opening import open_source
from loaders.cli.flags import Flag, count, parse_flags, path, with_defaults
from loaders.cli.settings import SETTINGS
from loaders.errors import DamagedContent, SettingError
from loaders.printable import printable
from loaders.sources.account import warn_of_case
from loaders.sources.caption_reading import every_caption
from loaders.sources.privacy import write_as_private_as
from loaders.sources.table import SampleTable
from loaders.storage.urls import without_secrets
from loaders.tokenizers.training import train_yttm

log = logging.getLogger("loaders")

_FLAGS = {
    "input_folder": SETTINGS["input_folder"],
    "encoding": SETTINGS["encoding"],
    "output": Flag("the file to write", path, "bpe.model"),
    "vocab_size": Flag("ids in the model", count, 8192),
    "force": Flag("replace the output if it exists", None),
}


def main(arguments: Sequence[str]) -> None:
    description = "Learns a YouTokenToMe model from a dataset's captions."
    given = parse_flags(arguments, _FLAGS, prog="loaders train-tokenizer", description=description)
    settings = with_defaults(given, _FLAGS)
    output = Path(settings.output)
    vocab_size = settings.vocab_size
    if output.exists() and not settings.force:
        raise SettingError(f"{output} exists, and models trained with it need it; pass --force to replace it")
    if not output.parent.is_dir():
        raise SettingError(f"cannot write {output}: the folder {output.parent} does not exist")

    source = Source(settings.input_folder or demo_folder(), encoding=settings.encoding)
    table = open_source(source, prefers_caption_files=True)
    with tqdm(total=vocab_size, unit="merge", desc="merging", leave=False, disable=None, delay=1) as progress:
        model = train_yttm(_captions(table), vocab_size, progress.update)
    if model.vocab_size < vocab_size:
        log.warning("the captions support only %d of the %d ids asked for", model.vocab_size, vocab_size)
    write_as_private_as([table], output, model.to_text())
    origin = f"the captions of {table.count:,} images in {without_secrets(table.root)}"
    print(printable(f"wrote {output}: {model.vocab_size} ids, from {origin}"))


def _captions(table: SampleTable) -> Iterator[str]:
    """Yields every caption of a dataset, and warns of the files that are damaged."""
    damaged = itertools.count(1)
    for _, lines in every_caption(table):
        if isinstance(lines, DamagedContent):
            warn_of_case(next(damaged), f"skipping {lines}", "damaged captions")
        else:
            yield from lines
