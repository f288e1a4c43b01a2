"""Checks a loader's dataset, measures its speed, and lists what caches hold. The command is built on these names."""

from loaders.diagnostics.checking.checkup import Checkup, check
from loaders.diagnostics.checking.kinds import Finding
from loaders.diagnostics.description import Description, describe
from loaders.diagnostics.inventory import CacheItem, list_caches
from loaders.diagnostics.measuring import Measurement, measure

__all__ = [
    "CacheItem",
    "Checkup",
    "Description",
    "Finding",
    "Measurement",
    "check",
    "describe",
    "list_caches",
    "measure",
]
