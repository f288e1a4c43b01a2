"""Which of an epoch's earlier sources are which of today's."""

from __future__ import annotations

import itertools
import logging
from collections import defaultdict
from typing import Any, Iterator, NamedTuple, Sequence

from loaders.errors import StateError
from loaders.resume.keys import BY_NAME, BY_PATH, NUMBERED
from loaders.resume.sets import Sketch, SourceSketch, pairs_in, with_keys
from loaders.sources.catalog import Catalog

log = logging.getLogger("loaders")


class _Pair(NamedTuple):
    """An earlier source, and one of today's that it could be."""

    old: SourceSketch
    new: SourceSketch

    @property
    def rows(self) -> tuple[str, ...]:
        return self.old.blocks, self.old.selection, self.new.blocks, self.new.selection

    @property
    def has_same_name(self) -> bool:
        return self.old.name == self.new.name

    @property
    def shares_a_block(self) -> bool:
        return not set(self.old.blocks.split()).isdisjoint(self.new.blocks.split())

    @property
    def agreeing(self) -> list[bool]:
        """For each key whose caption both describe, whether that is the same."""
        captions = pairs_in(self.new.captions)
        return [captions[key] == digest for key, digest in pairs_in(self.old.captions).items() if key in captions]

    @property
    def has_other_captions(self) -> bool:
        return bool(self.agreeing) and not any(self.agreeing)


def may_be_replaced(old: SourceSketch, new: SourceSketch) -> bool:
    """Whether a source has both another path and other captions, so that only its keys suggest that it is the same."""
    return old.path != new.path and _Pair(old, new).has_other_captions


def continued(today: Sketch, earlier: Sequence[Sketch], ids: Sequence[int], catalog: Catalog) -> Sketch:
    """Returns today's set as a changed epoch knows it: each source with its id, and with the keys that it had.

    Records may now be known by their paths, where the epoch began by knowing them by their names or numbers.
    """
    kinds = {source.id: source.key for sketch in earlier for source in sketch.sources}
    sources = []
    for source, own, table in zip(today.sources, ids, catalog.tables):
        if source.key == BY_PATH and kinds.get(own) in (BY_NAME, NUMBERED):
            source = with_keys(source, table, kinds[own])
        sources.append(source._replace(id=own))
    return today._replace(sources=tuple(sources))


def source_ids(today: Sketch, earlier: Sequence[Sketch], catalog: Catalog) -> list[int]:
    """Returns an id for each of today's sources: that of the likest earlier one, or else a new one.

    Raises StateError where either would be a guess.
    """
    # The earlier sources that are not matched yet, each as it was last described.
    old = {source.id: (source, settings) for sketch in earlier for source, settings in _with_settings(sketch)}
    if len(old) == len(today.sources) == 1:
        if may_be_replaced(earlier[-1].sources[0], today.sources[0]):
            raise StateError(
                f"{catalog.tables[0].root} has keys that the saved source had, but another path and other captions, so "
                "it may be another dataset. If it is the same, load the state with it at its old path"
            )
        return list(old)
    ids: dict[int, int] = {}  # by place
    unused = itertools.count(max(old) + 1)
    paths = {source.path for source, table in zip(today.sources, catalog.tables) if table.layout != "records"}
    for pairs in _by_likeness(list(old.values()), today, paths):
        while pairs := [each for each in pairs if each.old.id in old and each.new.id not in ids]:
            pair = pairs[0]
            root = catalog.tables[pair.new.id].root
            rivals = [each for each in pairs[1:] if each.old is pair.old or each.new is pair.new]
            if any(rival.rows != pair.rows or not rival.has_same_name for rival in rivals):
                raise StateError(
                    f"several sources are like {root}, and it is unclear which of them is which; change the list of "
                    "sources, their paths and their samples in separate steps"
                )
            ids[pair.new.id] = pair.old.id
            del old[pair.old.id]
            if pair.old.path != pair.new.path:
                log.info("%s is taken for an earlier source that has moved", root)
    just_gone = [source for source in earlier[-1].sources if source.id in old]
    for place, (source, table) in enumerate(zip(today.sources, catalog.tables)):
        if place not in ids:
            _check_is_new(source, just_gone, table.root)
            ids[place] = next(unused)
            log.info("%s is a new source, so none of its samples counts as seen", table.root)
    return [ids[place] for place in today.ids]


def _check_is_new(source: SourceSketch, just_gone: Sequence[SourceSketch], root: str) -> None:
    """Refuses a source that resembles one which it replaces, though too little to be taken for it."""
    pairs = (_Pair(old, source) for old in just_gone)
    if any(pair.has_same_name or pair.shares_a_block for pair in pairs):
        raise StateError(
            f"{root} may be a new source, or an earlier one with other samples, captions or another path. If it is "
            "new, continue without either of them first, and add it in a second step from that loader's state. If it "
            "is the same, change its path and its samples in separate steps, and keep its captions until the epoch ends"
        )


def _by_likeness(earlier: Sequence[tuple[SourceSketch, Any]], today: Sketch, paths: set[str]) -> list[list[_Pair]]:
    """Returns the pairs that could be one source, in groups of equal likeness, with the likest first.

    `paths` are those of today's sources that have one. A name alone, such as "train", is enough only if no source has
    kept its path, as on another machine.
    """
    has_run_moved = paths.isdisjoint(source.path for source, _ in earlier)
    groups = defaultdict(list)
    for (old, old_settings), (new, settings) in itertools.product(earlier, _with_settings(today)):
        pair = _Pair(old, new)
        has_path = new.path in paths
        if pair.has_other_captions and not (has_path and old.path == new.path):
            continue  # These may be other samples under the same keys.
        are_records_alike = not has_path and any(pair.agreeing)  # Folders often share a caption, such as a class's.
        has_same_rows = (old.blocks, old.selection) == (new.blocks, new.selection)
        is_name_confirmed = old.path == new.path or has_run_moved or pair.shares_a_block or are_records_alike
        if not has_same_rows and not (pair.has_same_name and is_name_confirmed):
            continue
        likeness = (
            old.path == new.path,
            pair.has_same_name,
            has_same_rows,
            are_records_alike,
            old.contents == new.contents,
            old_settings.get("where") == settings.get("where"),
            old_settings == settings,
        )
        groups[likeness].append(pair)
    return [groups[likeness] for likeness in sorted(groups, reverse=True)]


def _with_settings(sketch: Sketch) -> Iterator[tuple[SourceSketch, Any]]:
    """Yields each source with its own settings. Generated data has none."""
    settings = (sketch.made_with or {}).get("sources", ())
    return itertools.zip_longest(sketch.sources, settings, fillvalue={})  # type: ignore[arg-type]
