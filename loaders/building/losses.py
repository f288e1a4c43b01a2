"""Adds up what the sources have lost by the time they are open, and holds it against the error budget."""

from __future__ import annotations

from fractions import Fraction
from typing import Collection, Sequence

from loaders.errors import DamagedContent, DatasetError, Unclear
from loaders.running.budget import GO_ON, ErrorBudget, Loss
from loaders.sources import account
from loaders.sources.account import Skipped, Stage, example, summarize
from loaders.sources.captions import NO_CAPTIONS
from loaders.sources.catalog import Catalog
from loaders.sources.remedies import add_lines
from loaders.sources.source import Source

_UNUSABLE = (*account.OF_SAMPLES, account.NO_FIRST_FILE)


def checked_loss(
    sources: Sequence[Source],
    catalog: Catalog,
    surveys: Sequence[Sequence[Stage]],
    excluded: Collection[str],
    budget: ErrorBudget,
) -> Loss:
    """Returns the loss of all sources together. Files that the user has `excluded` cost nothing.

    `surveys` has each source's further stages, in which headers were read.
    """
    problems: dict[str, DamagedContent] = {}
    count = 0
    announced = Fraction()
    for number, (source, table) in enumerate(zip(sources, catalog.tables)):
        stages = []
        for skipped, passed in (*table.account.stages, *surveys[number]):
            files = _of_kinds(skipped, _UNUSABLE)
            stages.append(Stage([file for file in files if catalog.label(number, file.path) not in excluded], passed))
        files = [file for stage in stages for file in stage.skipped]
        weights = table.account.weights
        usable = _share_left(stages, _UNUSABLE, weights)
        needs_whole_shard = budget.share < 1 and not table.account.has_whole_shard
        if 1 - usable > budget.most or needs_whole_shard:
            raise _mostly_lost(source, files, usable)
        for path, reason in _of_kinds(files, account.LOST):
            label = catalog.label(number, path)
            problems[label] = DamagedContent(reason, label)
            count += weights.get(path, 1)
        announced += table.count / _share_left(stages, account.LOST, weights)
    used = sum(table.count for table in catalog.tables)
    loss = Loss(problems, count, 1 - used / announced)
    budget.enforce(loss)
    return loss


def _of_kinds(skipped: Sequence[Skipped], kinds: Collection[str]) -> list[Skipped]:
    return [file for file in skipped if file.kind in kinds]


def _share_left(stages: Sequence[Stage], kinds: Collection[str], weights: dict[str, int]) -> Fraction:
    """Returns the share of samples that no stage has lost for these kinds of reason.

    Each stage sees only what earlier filters have let through, so their shares multiply. A file's weight is the
    number of samples that it stands for.
    """
    share = Fraction(1)
    for skipped, passed in stages:
        if lost := sum(weights.get(path, 1) for path, _ in _of_kinds(skipped, kinds)):
            share *= Fraction(passed, passed + lost)
    return share


def _mostly_lost(source: Source, files: list[Skipped], usable: Fraction) -> DatasetError:
    """Returns the error for a source that has lost too much to be used."""
    extent = "none of its shards is whole"
    if 2 * usable < 1:
        extent = f"{float(1 - usable):.0%} of its samples cannot be used"
    message = f"too much of {source.name} is lost: {extent}. Skipped: {summarize(files)}{example(files)}. {GO_ON}"
    if _of_kinds(files, account.UNCAPTIONED):
        return add_lines(Unclear(f"{message}. Pictures can also be used without captions", NO_CAPTIONS), source)
    return DatasetError(message)
