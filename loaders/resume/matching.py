"""Finds which of an epoch's earlier sources are which of today's."""

from __future__ import annotations

import itertools
import logging
from collections import defaultdict
from typing import Any, Iterator, Mapping, NamedTuple, Sequence, Tuple

from loaders.errors import StateError
from loaders.resume.keys import BY_NAME, BY_PATH, NUMBERED
from loaders.resume.sets import SetDescription, SourceDescription, pairs_in, with_keys
from loaders.sources.catalog import Catalog

log = logging.getLogger("loaders")

_WithSettings = Tuple[SourceDescription, Mapping[str, Any]]  # a source, and its part of `Arrangement.made_with`


class _Pair(NamedTuple):
    """An earlier source, and one of today's that it could be."""

    old: SourceDescription
    new: SourceDescription  # Its id is still its index among today's.

    @property
    def rows(self) -> tuple[str, ...]:
        """The digests of both sources' rows. Between pairs that have the same, it hardly matters which is taken."""
        return self.old.blocks, self.old.selection, self.new.blocks, self.new.selection

    @property
    def has_same_path(self) -> bool:
        return self.old.path == self.new.path

    @property
    def has_same_name(self) -> bool:
        return self.old.name == self.new.name

    @property
    def has_same_rows(self) -> bool:
        return self.old.blocks == self.new.blocks and self.old.selection == self.new.selection

    @property
    def shares_a_block(self) -> bool:
        return not set(self.old.blocks.split()).isdisjoint(self.new.blocks.split())

    @property
    def captions_agree(self) -> list[bool]:
        """For each key whose caption both describe, whether that is the same."""
        captions = pairs_in(self.new.captions)
        return [captions[key] == digest for key, digest in pairs_in(self.old.captions).items() if key in captions]

    @property
    def has_other_captions(self) -> bool:
        """Whether some captions can be compared, and all of those differ."""
        return bool(self.captions_agree) and not any(self.captions_agree)


def may_be_replaced(old: SourceDescription, new: SourceDescription) -> bool:
    """Whether a source has both another path and other captions, so that only its keys suggest that it is the same."""
    return old.path != new.path and _Pair(old, new).has_other_captions


def continued(
    today: SetDescription, earlier: Sequence[SetDescription], ids: Sequence[int], catalog: Catalog
) -> SetDescription:
    """Returns today's set as a changed epoch knows it: each source with its id, and with the keys that it had.

    Records may today be known by their paths, where the epoch began by knowing them by their names or numbers.
    """
    kinds = {source.id: source.key for description in earlier for source in description.sources}
    sources = []
    for source, source_id, table in zip(today.sources, ids, catalog.tables):
        if source.key == BY_PATH and kinds.get(source_id) in (BY_NAME, NUMBERED):
            source = with_keys(source, table, kinds[source_id])
        sources.append(source._replace(id=source_id))
    return today._replace(sources=tuple(sources))


def source_ids(today: SetDescription, earlier: Sequence[SetDescription], catalog: Catalog) -> list[int]:
    """Returns an id for each of today's sources: that of the likest earlier one, or else a new one.

    Raises StateError where either would be a guess.
    """
    # Each earlier source by its id, with its settings, as it was last described.
    old = {source.id: (source, settings) for description in earlier for source, settings in _with_settings(description)}
    if len(old) == len(today.sources) == 1:
        if may_be_replaced(earlier[-1].sources[0], today.sources[0]):
            raise StateError(
                f"{catalog.tables[0].root} has keys that the saved source had, but another path and other captions, so "
                "it may be another dataset. If it is the same, load the state with it at its old path"
            )
        return list(old)
    ids = _matched(_by_likeness(list(old.values()), today, catalog), catalog)
    just_gone = [source for source in earlier[-1].sources if source.id not in ids.values()]
    unused_ids = itertools.count(max(old) + 1)
    for index, (source, table) in enumerate(zip(today.sources, catalog.tables)):
        if index not in ids:
            _check_is_new(source, just_gone, table.root)
            ids[index] = next(unused_ids)
            log.info("%s is a new source, so none of its samples counts as seen", table.root)
    return [ids[index] for index in today.ids]


def _matched(groups: Sequence[Sequence[_Pair]], catalog: Catalog) -> dict[int, int]:
    """Returns the earlier id of each of today's sources that has one, by its index. The likest pairs choose first."""
    ids: dict[int, int] = {}

    def is_free(pair: _Pair) -> bool:
        return pair.new.id not in ids and pair.old.id not in ids.values()

    for group in groups:
        for pair in filter(is_free, group):
            root = catalog.tables[pair.new.id].root
            rivals = [
                other for other in group if other is not pair and (other.old is pair.old or other.new is pair.new)
            ]
            if any(rival.rows != pair.rows or not rival.has_same_name for rival in filter(is_free, rivals)):
                raise StateError(
                    f"several sources are like {root}, and it is unclear which of them is which; change the list of "
                    "sources, their paths and their samples in separate steps"
                )
            ids[pair.new.id] = pair.old.id
            if not pair.has_same_path:
                log.info("%s is taken for an earlier source that has moved", root)
    return ids


def _check_is_new(source: SourceDescription, just_gone: Sequence[SourceDescription], root: str) -> None:
    """Refuses a source that resembles one which it replaces, though too little to be taken for it."""
    pairs = (_Pair(old, source) for old in just_gone)
    if any(pair.has_same_name or pair.shares_a_block for pair in pairs):
        raise StateError(
            f"{root} may be a new source, or an earlier one with other samples, captions or another path. If it is "
            "new, continue without either of them first, and add it in a second step from that loader's state. If it "
            "is the same, change its path and its samples in separate steps, and keep its captions until the epoch ends"
        )


def _by_likeness(earlier: Sequence[_WithSettings], today: SetDescription, catalog: Catalog) -> list[list[_Pair]]:
    """Returns the pairs that could be one source, in groups of equal likeness, with the likest first.

    A name alone, such as "train", is enough only if no source has kept its path, as on another machine.
    """
    paths = {source.path for source, table in zip(today.sources, catalog.tables) if table.layout != "records"}
    has_run_moved = paths.isdisjoint(source.path for source, _ in earlier)
    groups = defaultdict(list)
    for (old, old_settings), (new, settings) in itertools.product(earlier, _with_settings(today)):
        pair = _Pair(old, new)
        is_records = new.path not in paths  # Those have only a name, where other sources have a real path.
        if pair.has_other_captions and (is_records or not pair.has_same_path):
            continue  # These may be other samples under the same keys.
        are_records_alike = is_records and any(pair.captions_agree)  # Folders often share a caption, such as a class's.
        is_name_confirmed = pair.has_same_path or has_run_moved or pair.shares_a_block or are_records_alike
        if pair.has_same_rows or (pair.has_same_name and is_name_confirmed):
            likeness = (  # The weightiest evidence comes first.
                pair.has_same_path,
                pair.has_same_name,
                pair.has_same_rows,
                are_records_alike,
                old.contents == new.contents,
                old_settings.get("where") == settings.get("where"),
                old_settings == settings,
            )
            groups[likeness].append(pair)
    return [groups[likeness] for likeness in sorted(groups, reverse=True)]


def _with_settings(description: SetDescription) -> Iterator[_WithSettings]:
    """Yields each source with its settings. Generated data has none."""
    settings = (description.made_with or {}).get("sources", ())
    return zip(description.sources, itertools.chain(settings, itertools.repeat({})))
