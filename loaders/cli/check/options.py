"""`check`'s flags, and the loader that they describe."""

from __future__ import annotations

import argparse
from typing import Any, Sequence

from loaders import Buckets, Captions, Decoding, ErrorBudget, Loader, Shards, Source
from loaders.cache.prepare import Preparable
from loaders.cli import flags
from loaders.cli.imports import import_function, users_loader
from loaders.errors import SettingError
from loaders.extras import import_extra
from loaders.sources.demo import demo_folder
from loaders.sources.source import LAYOUTS
from loaders.storage.urls import absolute

_NUMBERS = {
    "image_size": (1, 256, "side of the square, or of the buckets' area"),
    "batch_size": (1, 32, "samples a step, over all ranks"),
    "text_len": (1, 77, "the token limit"),
    "tiny": (1, 64, "images with a side under this are listed"),
    "max_pixels": (1, Decoding.max_pixels, "larger images count as damaged"),
    "seed": (0, 0, "of the page's batches"),
    "workers": (0, None, "threads (default: one for each usable CPU)"),
    "limit": (1, None, "keep only the first so many samples"),
}
_GO_WITH_LOADER = ("loader", "deep", "ray", "strict", "json", "html", "tiny", "validation", "workers")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = flags.Parser(
        prog="loaders check",
        description="Accounts for every file of a dataset, and shows what would be trained on. No model is loaded. "
        "Exits with 0 if it passes, 1 if samples are damaged, missing or unpaired, and 2 if it cannot be opened.",
    )
    add = parser.add_argument
    add("dataset", nargs="?", help="a folder, a manifest, a kohya TOML, or shards' glob or URL (default: the demo set)")
    flags.add_loader_flag(parser, "for any other setting")
    add("--validation", metavar="SHARE", help="look for duplicates across a Split that holds out this share")
    add("--deep", action="store_true", help="decode every file")
    add("--ray", metavar="ADDRESS", help=flags.RAY_HELP)
    add("--strict", action="store_true", help="fail on warnings too")
    add("--json", action="store_true", help="print the report as one JSON object")
    add("--html", metavar="FILE", help="write a page with plots and real batches")
    add("--layout", help=f"{', '.join(LAYOUTS)}, or your own as MODULE:FUNCTION (default: detected)")
    for name in ("images", "masks", "latents"):
        add(
            f"--{name}",
            action="append",
            metavar="NAME",
            help=f"a column, subfolder or pattern of {name}; may be repeated",
        )
    add("--text", metavar="NAME", help="the captions' column or subfolder")
    add("--columns", action="append", metavar="NAME", help="a column to deliver, such as label; may be repeated")
    add("--key", metavar="NAME", help="the column that identifies a sample")
    add("--join", metavar="TABLE", help="a table whose columns are added by key")
    add("--caption", metavar="TEXT", help="one caption for all samples; it may hold {column}")
    add("--encoding", metavar="NAME", help="of captions and tables that are not UTF-8, such as gbk")
    add("--root", help="where a manifest's relative paths start")
    add(
        "--lines",
        choices=("random", "first", "all"),
        help="what to take of a caption file (default: the layout's rule)",
    )
    add("--keep-uncaptioned", action="store_true", help="use images that have no caption")
    add("--buckets", nargs="?", const="true", default="true", metavar="BOOL", help="aspect buckets (default: true)")
    add("--no-enlarge", action="store_true", help="give small images smaller buckets")
    add("--tokenizer", default="simple", help="simple, a YouTokenToMe model, hf:NAME, or none (default: simple)")
    for name, (_, default, meaning) in _NUMBERS.items():
        add(flags.flag(name), metavar="N", help=meaning + f" (default: {default})" * (default is not None))
    parsed = parser.parse_all(arguments)
    if parsed.loader is not None:
        flags.refuse_beside_loader(parser.given(parsed), _GO_WITH_LOADER)
    if parsed.validation is not None:
        parsed.validation = flags.share("--validation", parsed.validation)
    for name, (least, default, _) in _NUMBERS.items():
        text = getattr(parsed, name)
        setattr(parsed, name, default if text is None else flags.at_least(least)(flags.flag(name), text))
    parsed.buckets = flags.boolean("--buckets", parsed.buckets)
    if parsed.no_enlarge and not parsed.buckets:
        raise SettingError("--no-enlarge chooses among buckets, so it needs --buckets")
    if parsed.loader is None:
        parsed.dataset = absolute(demo_folder() if parsed.dataset is None else flags.path("DATASET", parsed.dataset))
    return parsed


def build_loader(parsed: argparse.Namespace) -> Preparable:
    if parsed.loader is None:
        return _from_flags(parsed)
    return users_loader(parsed.loader)


def _from_flags(parsed: argparse.Namespace) -> Loader:
    def places(kind: str) -> Any:
        names = getattr(parsed, f"{kind}s")
        if names and len(names) > 1:
            return {f"{kind} {name}": name for name in names}
        return names and names[0]

    # A layout's module may change the working folder.
    root, join = (path and absolute(path) for path in (parsed.root, parsed.join))
    source = Source(
        parsed.dataset,
        places("image"),
        places("mask"),
        places("latent"),
        parsed.text,
        import_function("--layout", parsed.layout) if ":" in (parsed.layout or "") else parsed.layout,
        root,
        shards=Shards(ray=parsed.ray),
        join=join,
        **{name: getattr(parsed, name) for name in ("columns", "key", "caption", "limit", "encoding")},
    )
    keeps_uncaptioned = parsed.keep_uncaptioned or not (source.pictures or parsed.text)
    return Loader(
        source,
        parsed.batch_size,
        image_size=parsed.image_size,
        buckets=parsed.buckets and Buckets(enlarge=not parsed.no_enlarge),
        decoding=Decoding(max_pixels=parsed.max_pixels),
        errors=ErrorBudget(share=1),
        tokenizer=_tokenizer(parsed.tokenizer),
        text_len=parsed.text_len,
        captions=Captions(parsed.lines, missing="empty" if keeps_uncaptioned else "skip"),
        seed=parsed.seed,
        workers=parsed.workers,
        world_size=1,
    )


def _tokenizer(name: str) -> Any:
    return None if name == "none" else _hugging_face(name[3:]) if name.startswith("hf:") else name


def _hugging_face(name: str) -> Any:
    transformers = import_extra("transformers", "hf", "--tokenizer hf:NAME")
    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise SettingError(f"--tokenizer hf:{name} cannot be loaded: {' '.join(str(error).split())}") from error
