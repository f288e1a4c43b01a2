"""The releases, and the programs that each of them runs.

A module of programs has some of these tables, each from a name to a function of the datasets' folder:

    LOADERS           gives a function that makes a loader, and whose keywords replace the loader's settings
    UNRESIZABLE       gives the same, for a loader that cannot go on at another batch size
    CACHED            gives the same, for a loader with a cache
    DATASETS          gives a map-style dataset
    STATE_IS_ENOUGH   gives a `Change` in mid-epoch
    NEEDS_SET_RECORD  gives a `Change` after which only the set record tells what was seen
"""

import importlib
from typing import NamedTuple

TABLES = ("LOADERS", "UNRESIZABLE", "CACHED", "DATASETS", "STATE_IS_ENOUGH", "NEEDS_SET_RECORD")


class Release(NamedTuple):
    commit: str
    modules: list  # They are imported on demand, since an older release lacks a newer one's names.
    on_change: str  # how its state goes on under other settings

    def programs(self, *tables):
        """The entries of these tables, in all of its modules."""
        modules = [importlib.import_module(f"tests.released.{name}") for name in self.modules]
        entries = [entry for module in modules for table in tables for entry in getattr(module, table, {}).items()]
        assert len(dict(entries)) == len(entries), "two programs have one name"
        return dict(entries)


FIRST = Release("3695c95", ["scenarios"], "next_epoch")
SECOND = Release("ec51e6a", ["scenarios", "sources", "records", "changes"], "continue")
RELEASES = {release.commit: release for release in (FIRST, SECOND)}
