"""Writes docs/reference.md from the public docstrings.

python -m tools.reference
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any, Callable, NamedTuple

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference.md"
_WIDTH = 120
_LISTS = "Args", "Attributes", "Raises"  # sections of "name: text"

_INTRODUCTION = """\
# Reference

`make reference` writes this page from the docstrings, which `help()` also shows. Import each name from `loaders`,
unless its section says otherwise.

The tests run every example. Those that use `demo_folder()` run as they are, and in the others a name such as `photos/`
stands for your own data."""


class Section(NamedTuple):
    """One part of the page."""

    title: str
    names: str  # within `loaders`, with spaces between them
    remark: str = ""


SECTIONS = (
    Section("The loader", "Loader Report fields.stats.Stats"),
    Section("Data", "Source Picture FileType Shards GeneratedData SyntheticData demo_folder"),
    Section(
        "Settings",
        "Crop Buckets Packs Captions Split Cache Encoder Decoding ErrorBudget",
        "These classes cannot be changed once they are made. A bad value is a `SettingError` at once.",
    ),
    Section(
        "Tokenizers", "tokenizers.SimpleTokenizer tokenizers.YttmTokenizer", "Import these from `loaders.tokenizers`."
    ),
    Section(
        "Diagnostics",
        "diagnostics.check diagnostics.Checkup diagnostics.Finding diagnostics.measure diagnostics.Measurement "
        "diagnostics.describe diagnostics.Description diagnostics.list_caches diagnostics.CacheItem",
        "Import these from `loaders.diagnostics`. They do from Python what the `loaders` command does.",
    ),
    Section(
        "Errors",
        "LoaderError errors.SettingError errors.DatasetError errors.StorageError errors.SampleError "
        "errors.StateError errors.CacheError errors.DeviceError errors.TokenizerError",
        "Import these from `loaders.errors`.",
    ),
    Section(
        "Drop-ins for DALL-E",
        "get_data TextImageDataset",
        "The drop-ins keep their originals' names, arguments and output. [Moving](moving.md) lists where they differ.",
    ),
    Section(
        "Drop-ins for EveryDream",
        "EveryDreamBatch compat.everydream.DataLoaderMultiAspect compat.everydream.ImageTrainItem "
        "compat.everydream.get_aspect_buckets",
        "Import all but the first from `loaders.compat.everydream`.",
    ),
    Section(
        "Drop-ins for TiM",
        "T2ILoader T2IDatasetMS bucket_collate_fn get_packed_batch_sampler compat.tim.get_train_sampler "
        "compat.tim.resize_arr",
        "Import the last two from `loaders.compat.tim`.",
    ),
    Section("Drop-ins for PhotoDoodle", "make_train_dataset collate_fn"),
    Section(
        "Drop-ins for SD-Latent-Interposer",
        "LatentDataset compat.interposer.Shard",
        "Import `Shard` from `loaders.compat.interposer`.",
    ),
)


def page() -> str:
    """Returns the whole reference as Markdown."""
    blocks = [_INTRODUCTION]
    for section in SECTIONS:
        blocks += [f"## {section.title}", section.remark]
        for path in section.names.split():
            blocks += _paragraphs(path)
    return "\n\n".join(filter(None, blocks)) + "\n"


def members(cls: type) -> dict[str, Callable[..., Any]]:
    """Returns the methods and properties that this package gives a class. Of a dataclass, only fields are public."""
    if dataclasses.is_dataclass(cls):
        return {}
    functions: dict[str, Callable[..., Any]] = {}
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith("loaders."):
            continue
        for name, value in vars(base).items():
            function = _function_of(value)
            if inspect.isfunction(function) and not function.__name__.startswith("_"):
                functions[name] = function
    return functions


def _function_of(member: Any) -> Any:
    """Returns a property's getter, or any other member of a class as it is."""
    if isinstance(member, functools.cached_property):
        return member.func
    return getattr(member, "fget", member)


def _paragraphs(path: str) -> list[str]:
    """Returns the paragraphs about a class with its members, or about a function."""
    module, _, name = f"loaders.{path}".rpartition(".")
    value = getattr(importlib.import_module(module), name)
    if not inspect.isclass(value):
        return [f"### `{name}`", _signature(name, value), _as_markdown(value)]
    blocks = [f"### `{name}`"]
    if "\nArgs:" in inspect.cleandoc(value.__doc__ or ""):
        blocks.append(_signature(name, value.__init__))
    blocks.append(_as_markdown(value))
    for member, function in sorted(members(value).items()):
        blocks.append(f"#### `{name}.{member}`")
        if inspect.isfunction(inspect.getattr_static(value, member)):  # and not a property
            blocks.append(_signature(member, function))
        blocks.append(_as_markdown(function))
    return blocks


def _signature(name: str, function: Callable[..., Any]) -> str:
    """Returns a call with its defaults, as a block of code."""
    parts = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        if parameter.default is not parameter.empty:
            parts.append(f"{parameter.name}={_as_typed(parameter.default)}")
        elif parameter.name != "self":
            parts.append(str(parameter.replace(annotation=parameter.empty)))
    lines = textwrap.wrap(f"{name}({', '.join(parts)})", _WIDTH, subsequent_indent="    ")
    return "\n".join(["```python", *lines, "```"])


def _as_typed(default: Any) -> str:
    """Returns a default as a user would type it."""
    if dataclasses.is_dataclass(default):
        return f"{type(default).__name__}()"
    return repr(default).replace("'", '"')


def _as_markdown(value: Any) -> str:
    """Turns a docstring's indented sections into lists and paragraphs."""

    def section(match: re.Match[str]) -> str:
        title = match[1]
        body = textwrap.dedent(match[2]).strip()
        if title == "Example":
            return f"{body}\n\n"
        if title in _LISTS:
            body = re.sub(r"(?m)^(\*{0,2}\w+)( \(\w+\))?: ", r"- `\1`\2: ", body).replace("\n    ", "\n  ")
        return f"**{title.replace('Args', 'Arguments')}**\n\n{body}\n\n"

    docstring = inspect.cleandoc(value.__doc__ or "")
    return re.sub(r"(?m)^(\w+):\n((?:    .*\n|\n)+)", section, docstring + "\n").strip()


if __name__ == "__main__":
    PAGE.write_bytes(page().encode())
