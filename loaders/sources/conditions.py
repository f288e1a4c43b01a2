"""The conditions that `where` puts on a column: a range, a list of allowed values, or one value."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from loaders.checks import instance
from loaders.errors import SettingError

CHOICES = (list, set, frozenset)


def check_conditions(name: str, conditions: Any) -> None:
    instance(name, conditions, Mapping, "a dict")
    for column, rule in conditions.items():
        if not (isinstance(column, str) and _is_rule(rule)):
            raise SettingError(
                f"{name}[{column!r}] must be (low, high), a list of allowed values or one value, not {rule!r}"
            )


def meets(value: Any, rule: Any) -> bool:
    if isinstance(rule, tuple):
        low, high = rule
        return isinstance(value, (int, float)) and (low is None or value >= low) and (high is None or value <= high)
    if isinstance(value, (list, dict)):
        return False
    return bool(value in rule if isinstance(rule, CHOICES) else value == rule)


def _is_rule(rule: Any) -> bool:
    if isinstance(rule, tuple):
        return len(rule) == 2 and all(end is None or isinstance(end, (int, float, np.number)) for end in rule)
    values = rule if isinstance(rule, CHOICES) else [rule]
    return all(value is None or isinstance(value, (str, int, float, np.number)) for value in values)
