"""Reads trainers' settings, which come as namespaces or as mappings."""

from __future__ import annotations

from typing import Any, Mapping

from loaders.errors import SettingError


def read_setting(config: Any, name: str, default: Any = None) -> Any:
    """Dots in `name` step into nested settings. None counts as absent."""
    for part in name.split("."):
        config = config.get(part) if isinstance(config, Mapping) else getattr(config, part, None)
    return default if config is None else config


def required_setting(config: Any, name: str) -> Any:
    value = read_setting(config, name)
    if value is None:
        raise SettingError(f"the setting {name} is required")
    return value
