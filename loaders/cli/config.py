"""YAML config files, and the presets that ship with the package."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path
from typing import Any

import yaml

from loaders.checks import suggestion, whole_number
from loaders.cli import flags
from loaders.cli.settings import SETTINGS, add_settings, given_settings
from loaders.errors import SettingError
from loaders.parallel.cpus import default_workers
from loaders.storage.urls import is_url

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds configs/ and tokenizers/ side by side under bundled/; a checkout has them at its top.
_PRESETS = (_PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent) / "configs"
# A flag also beats the file's other ways of saying the same thing.
_RIVALS = (("input_folder", "generated_data", "synthetic_data"), ("steps", "epochs"), ("byteio", "fp16"))
_NULL_TAG = "tag:yaml.org,2002:null"
_MOST_BYTES, _LONGEST_VALUE = 1 << 18, 1 << 13


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", help=f"a YAML file or a preset ({', '.join(preset_names())}); flags beat it")
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    add_settings(parser)


def chosen_settings(parsed: argparse.Namespace) -> dict[str, Any]:
    config, given = read_config(parsed.config) if parsed.config else {}, given_settings(parsed)
    for rivals in _RIVALS:
        if any(given.get(name) for name in rivals):
            config = {name: value for name, value in config.items() if name not in rivals}
    settings = {**{name: setting.default for name, setting in SETTINGS.items()}, **config, **given}
    for name in ("steps", "epochs"):
        whole_number(name, settings[name] or 1)
    if settings["dataloader_workers"] is None:
        settings["dataloader_workers"] = default_workers(settings["worker_processes"])
    if settings["cache_budget"] is not None and not settings["cache"]:
        raise SettingError("--cache-budget needs --cache DIR")
    return settings


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.yml"))


def read_config(name: str) -> dict[str, Any]:
    """`name` is a preset or a file. Relative paths in it start from the file's folder."""
    path = _locate(name)
    settings: dict[str, Any] = {}
    seen = set()
    for key, value in _entries(path):
        where = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise SettingError(f"{where}: a key must be a name, such as batch_size")
        setting = str(key.value).replace("-", "_")
        if setting not in SETTINGS:
            hint = suggestion(setting.lower(), SETTINGS) or "; the keys are the flags that --help lists"
            raise SettingError(f"{where}: unknown key {key.value!r}{hint}")
        if setting in seen:
            raise SettingError(f"{where}: {setting} is set twice")
        seen.add(setting)
        if not isinstance(value, yaml.ScalarNode):
            raise SettingError(f"{where}: {setting} must be a single value")
        if len(value.value) > _LONGEST_VALUE:
            raise SettingError(f"{where}: {setting} is over {_LONGEST_VALUE:,} characters long")
        if value.tag != _NULL_TAG:
            parse = SETTINGS[setting].parse
            settings[setting] = parse(f"{where}: {setting}", value.value)
            if parse is flags.path and not is_url(settings[setting]):
                settings[setting] = os.path.join(path.parent, os.path.expanduser(settings[setting]))
    return settings


def _locate(name: str) -> Path:
    if os.path.isfile(name):
        return Path(name)
    presets = preset_names()
    if name not in presets:
        hint = suggestion(name, presets)
        raise SettingError(f"config {name!r} is neither a file nor a preset ({', '.join(presets)}){hint}")
    return _PRESETS / f"{name}.yml"


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    """Nodes keep line numbers, repeated keys and the text as typed; YAML's own typing reads 010 as 8."""
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > _MOST_BYTES:
        raise SettingError(f"{path} is over {_MOST_BYTES:,} bytes, which is too long for a config")
    if re.search(rb"(?m)^[^#\n]*?(?:^|:) *\xc2\xa0|^[\w-]+\xc2\xa0", content):
        raise SettingError(f"{path} holds a no-break space, as text from a web page may; retype the spaces")
    try:
        document = yaml.compose(content, Loader=yaml.SafeLoader)
    except RecursionError:
        raise SettingError(f"{path} is nested too deeply; it must hold lines of the form 'batch_size: 32'") from None
    except (ValueError, OverflowError) as error:  # PyYAML lets these out for an escape or a version out of range.
        raise SettingError(f"{path}: not valid YAML: {error}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SettingError(f"{path}{line}: not valid YAML: {error.problem}") from error
    except yaml.YAMLError as error:
        raise SettingError(f"{path}: {str(error).splitlines()[0]}; save it as UTF-8 text") from error
    if not isinstance(document, yaml.MappingNode):
        raise SettingError(f"{path} must hold lines of the form 'batch_size: 32'")
    return list(document.value)
