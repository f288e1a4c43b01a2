"""`check`'s flags, and the loader that they describe."""

from __future__ import annotations

import argparse
from typing import Any, Sequence

from loaders import Buckets, Captions, Decoding, ErrorBudget, Loader, Shards, Source
from loaders.cli import flags
from loaders.cli.imports import import_function
from loaders.errors import SettingError
from loaders.extras import import_extra
from loaders.sources.demo import demo_folder
from loaders.sources.detect import LAYOUTS
from loaders.storage.urls import absolute

_NUMBERS = {
    "image_size": (1, 256, "side of the square, or of the buckets' area"),
    "batch_size": (1, 32, "samples a step, over all ranks"),
    "text_len": (1, 77, "the token limit"),
    "tiny": (1, 64, "images with a side under this are listed"),
    "max_pixels": (1, Decoding.max_pixels, "larger images count as damaged"),
    "seed": (0, 0, "of the page's batches"),
    "workers": (0, None, "threads (default: one for each usable CPU)"),
}


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = flags.Parser(
        prog="loaders check",
        description="Accounts for every file of a dataset, and shows what would be trained on. No model is loaded. "
        "Exits with 0 if it passes, 1 if samples are damaged, missing or unpaired, and 2 if it cannot be opened.",
    )
    add = parser.add_argument
    add("dataset", nargs="?", help="a folder, a manifest, or shards' glob or URL (default: the demo set)")
    add("--deep", action="store_true", help="decode every file")
    add("--ray", metavar="ADDRESS", help=flags.RAY_HELP)
    add("--strict", action="store_true", help="fail on warnings too")
    add("--json", action="store_true", help="print the report as one JSON object")
    add("--html", metavar="FILE", help="write a page with plots and real batches")
    add("--layout", help=f"{', '.join(LAYOUTS)}, or your own as MODULE:FUNCTION (default: detected)")
    for name in ("images", "masks", "latents"):
        add(f"--{name}", action="append", metavar="NAME", help=f"a column or subfolder of {name}; may be repeated")
    add("--text", metavar="NAME", help="the captions' column or subfolder")
    add("--root", help="where a manifest's relative paths start")
    add(
        "--lines",
        choices=("random", "first", "all"),
        help="what to take of a caption file (default: the layout's rule)",
    )
    add("--keep-uncaptioned", action="store_true", help="use images that have no caption")
    add("--buckets", nargs="?", const="true", default="true", metavar="BOOL", help="aspect buckets (default: true)")
    add("--no-enlarge", action="store_true", help="give small images smaller buckets")
    add("--tokenizer", default="simple", help="simple, a YouTokenToMe model, or hf:NAME (default: simple)")
    for name, (_, default, meaning) in _NUMBERS.items():
        add(flags.flag(name), metavar="N", help=meaning + f" (default: {default})" * (default is not None))
    parsed = parser.parse_all(arguments)
    for name, (least, default, _) in _NUMBERS.items():
        text = getattr(parsed, name)
        setattr(parsed, name, default if text is None else flags.at_least(least)(flags.flag(name), text))
    parsed.buckets = flags.boolean("--buckets", parsed.buckets)
    if parsed.no_enlarge and not parsed.buckets:
        raise SettingError("--no-enlarge chooses among buckets, so it needs --buckets")
    dataset = demo_folder() if parsed.dataset is None else flags.path("DATASET", parsed.dataset)
    parsed.dataset = absolute(dataset)
    return parsed


def build_loader(parsed: argparse.Namespace) -> Loader:
    def places(kind: str) -> Any:
        names = getattr(parsed, f"{kind}s")
        if names and len(names) > 1:
            return {f"{kind} {name}": name for name in names}
        return names and names[0]

    root = parsed.root and absolute(parsed.root)  # A layout's module may change the working folder.
    source = Source(
        parsed.dataset,
        places("image"),
        places("mask"),
        places("latent"),
        parsed.text,
        import_function("--layout", parsed.layout) if ":" in (parsed.layout or "") else parsed.layout,
        root,
        shards=Shards(ray=parsed.ray),
    )
    keeps_uncaptioned = parsed.keep_uncaptioned or (parsed.latents and not parsed.text)
    return Loader(
        source,
        parsed.batch_size,
        image_size=parsed.image_size,
        buckets=parsed.buckets and Buckets(enlarge=not parsed.no_enlarge),
        dtype="float32" if parsed.latents else "uint8",
        decoding=Decoding(max_pixels=parsed.max_pixels),
        errors=ErrorBudget(share=1),
        tokenizer=_hugging_face(parsed.tokenizer[3:]) if parsed.tokenizer.startswith("hf:") else parsed.tokenizer,
        text_len=parsed.text_len,
        captions=Captions(parsed.lines, missing="empty" if keeps_uncaptioned else "skip"),
        seed=parsed.seed,
        workers=parsed.workers,
        world_size=1,
    )


def _hugging_face(name: str) -> Any:
    transformers = import_extra("transformers", "hf", "--tokenizer hf:NAME")
    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise SettingError(f"--tokenizer hf:{name} cannot be loaded: {' '.join(str(error).split())}") from error
