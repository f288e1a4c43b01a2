"""Reads trainers' settings, which come as namespaces or as mappings."""

from __future__ import annotations

from typing import Any, Mapping

from loaders.checks import truth
from loaders.errors import SettingError


def read_setting(config: Any, name: str, default: Any = None) -> Any:
    """Returns a setting, or the default if it is absent or None. Dots in `name` step into nested settings."""
    for part in name.split("."):
        config = config.get(part) if isinstance(config, Mapping) else getattr(config, part, None)
    return default if config is None else config


def read_switch(config: Any, name: str) -> bool:
    """Returns a setting as a truth value, which is false if it is absent. A word counts as what it says."""
    return truth(name, read_setting(config, name))


def required_setting(config: Any, name: str) -> Any:
    """Returns a setting, or raises SettingError if it is absent or None."""
    value = read_setting(config, name)
    if value is None:
        raise SettingError(f"the setting {name} is required")
    return value
