"""The `train-tokenizer` subcommand."""

from __future__ import annotations

import itertools
import logging
from pathlib import Path
from typing import Iterator, Sequence

from tqdm import tqdm

from loaders.building.opening import open_source
from loaders.cli import flags
from loaders.cli.output import write_result
from loaders.cli.settings import SETTINGS
from loaders.errors import DamagedContent, SettingError
from loaders.sources.account import warn_of_case
from loaders.sources.caption_reading import every_caption
from loaders.sources.demo import demo_folder
from loaders.sources.source import Source
from loaders.sources.table import SampleTable
from loaders.tokenizers.training import train_yttm

log = logging.getLogger("loaders")


def main(arguments: Sequence[str]) -> None:
    parser = flags.Parser(
        prog="loaders train-tokenizer", description="Learns a YouTokenToMe model from a dataset's captions."
    )
    parser.add_argument("--input-folder", help=SETTINGS["input_folder"].help)
    parser.add_argument("--encoding", help=SETTINGS["encoding"].help)
    parser.add_argument("--output", type=Path, default="bpe.model", help="the file to write (default: %(default)s)")
    parser.add_argument("--vocab-size", default="8192", help="ids in the model (default: %(default)s)")
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
    parsed = parser.parse_all(arguments)
    vocab_size = flags.at_least(1)("--vocab-size", parsed.vocab_size)
    output: Path = parsed.output
    if output.exists() and not parsed.force:
        raise SettingError(f"{output} exists, and models trained with it need it; pass --force to replace it")
    if not output.parent.is_dir():
        raise SettingError(f"cannot write {output}: the folder {output.parent} does not exist")

    folder = demo_folder() if parsed.input_folder is None else flags.path("--input-folder", parsed.input_folder)
    table = open_source(Source(folder, encoding=parsed.encoding), prefers_caption_files=True)
    with tqdm(total=vocab_size, unit="merge", desc="merging", leave=False, disable=None, delay=1) as progress:
        model = train_yttm(_captions(table), vocab_size, progress.update)
    if model.vocab_size < vocab_size:
        log.warning("the captions support only %d of the %d ids asked for", model.vocab_size, vocab_size)
    write_result(output, model.to_text())
    print(f"wrote {output}: {model.vocab_size} ids, from the captions of {table.count:,} images in {table.root}")


def _captions(table: SampleTable) -> Iterator[str]:
    damaged = itertools.count(1)
    for _, lines in every_caption(table):
        if isinstance(lines, DamagedContent):
            warn_of_case(next(damaged), f"skipping {lines}", "damaged captions")
        else:
            yield from lines
