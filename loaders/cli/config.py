"""YAML config files, and the presets that ship with the package."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path
from typing import Any, Mapping

import yaml

from loaders.checks import MAX_STEPS, suggestion, whole_number
from loaders.cli import flags
from loaders.cli.settings import SETTINGS
from loaders.errors import SettingError
from loaders.storage.urls import is_url

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds configs/ and tokenizers/ side by side under bundled/; a checkout has them at its top.
_TOP = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
PRESETS = {path.stem: path for path in sorted(_TOP.glob("configs/*.yml"))}
CONFIG = flags.Flag(f"a YAML file or a preset ({', '.join(PRESETS)}); flags beat it")

# A flag also beats the file's other ways of saying the same thing.
_RIVALS = (("input_folder", "generated_data", "synthetic_data"), ("steps", "epochs"), ("byteio", "fp16"))
# A no-break space, in UTF-8, where YAML needs a plain one: before a key, after it, or after its colon.
_NO_BREAK_SPACE = re.compile(rb"(?m)^[^#\n]*?(?:^|:) *\xc2\xa0|^[\w-]+\xc2\xa0")


def with_config(given: Mapping[str, Any], table: Mapping[str, flags.Flag]) -> argparse.Namespace:
    """Returns each setting from the flags that were given, or else from `--config`, or else its default."""
    config = read_config(given["config"]) if given.get("config") else {}
    for rivals in _RIVALS:
        if any(map(given.get, rivals)):
            config = {name: value for name, value in config.items() if name not in rivals}
    settings = flags.with_defaults({**config, **given}, table)
    whole_number("steps", settings.steps or 1, limit=MAX_STEPS)
    whole_number("epochs", settings.epochs or 1, limit=MAX_STEPS)
    if settings.cache_budget is not None and not settings.cache:
        raise SettingError("--cache-budget needs --cache DIR")
    return settings


def read_config(name: str) -> dict[str, Any]:
    """Returns the settings of a file or a preset. Relative paths in it start from the file's folder."""
    path = Path(name) if os.path.isfile(name) else PRESETS.get(name)
    if not path:
        hint = suggestion(name, PRESETS)
        raise SettingError(f"config {name!r} is neither a file nor a preset ({', '.join(PRESETS)}){hint}")
    settings: dict[str, Any] = {}
    for key, value in _read_nodes(path):
        where = f"{path}, line {key.start_mark.line + 1}"
        setting = _setting_of(key, where)
        if setting in settings:
            raise SettingError(f"{where}: {setting} is set twice")
        settings[setting] = _value_of(value, SETTINGS[setting], f"{where}: {setting}", path.parent)
    return settings


def _setting_of(key: yaml.Node, where: str) -> str:
    """Returns the name of the setting that a key stands for. `where` names its file and line."""
    if not isinstance(key, yaml.ScalarNode):
        raise SettingError(f"{where}: a key must be a name, such as batch_size")
    setting = key.value.replace("-", "_")
    if setting not in SETTINGS:
        hint = suggestion(setting.lower(), SETTINGS) or "; the keys are the flags that --help lists"
        raise SettingError(f"{where}: unknown key {key.value!r}{hint}")
    return setting


def _value_of(node: yaml.Node, flag: flags.Flag, name: str, folder: Path) -> Any:
    """Parses a value as its flag would. An empty one is the default, and a relative path starts from `folder`."""
    if not isinstance(node, yaml.ScalarNode):
        raise SettingError(f"{name} must be a single value")
    if node.tag == "tag:yaml.org,2002:null":
        return flag.default
    assert flag.parse  # No setting is a switch.
    value = flag.parse(name, node.value)
    if flag.parse is flags.path and not is_url(value):
        return os.path.join(folder, os.path.expanduser(value))
    return value


def _read_nodes(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    """Returns the file's keys and values as YAML nodes.

    `safe_load` would hide a repeated key, and read 010 as 8.
    """
    try:
        content = path.read_bytes()
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}") from error
    if _NO_BREAK_SPACE.search(content):
        raise SettingError(f"{path} holds a no-break space, as text from a web page may; retype the spaces")
    try:
        document = yaml.compose(content, yaml.SafeLoader)
    except yaml.reader.ReaderError as error:
        raise SettingError(f"{path}: {error.reason}; save it as UTF-8 text") from error
    except yaml.MarkedYAMLError as error:
        mark: Any = error.problem_mark
        raise SettingError(f"{path}, line {mark.line + 1}: not valid YAML: {error.problem}") from error
    except RecursionError:
        raise SettingError(f"{path} is nested too deeply; it must hold lines of the form 'batch_size: 32'") from None
    except (ValueError, OverflowError) as error:  # such as an escape that is out of range
        raise SettingError(f"{path}: not valid YAML: {error}") from error
    if not isinstance(document, yaml.MappingNode):
        raise SettingError(f"{path} must hold lines of the form 'batch_size: 32'")
    return document.value
