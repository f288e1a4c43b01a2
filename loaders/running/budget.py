"""`ErrorBudget`: how much loss a run puts up with, and the ledger that holds a run's losses against it."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np

from loaders.checks import number, whole_number
from loaders.errors import DamagedContent, DatasetError
from loaders.plan.arrangement import Arrangement
from loaders.sources.catalog import Catalog

GO_ON = "To go on regardless, pass errors=ErrorBudget(share=1), or error_budget=1 to get_data and the command"
_EXAMPLES = 5


class Loss(NamedTuple):
    """The samples that are known to be absent or damaged."""

    problems: Mapping[str, DamagedContent] = {}  # by sample or shard
    samples: int = 0  # how many
    share: Fraction = Fraction()  # of all


_NO_LOSS = Loss()


@dataclass(frozen=True)
class ErrorBudget:
    """How many lost samples a run puts up with, for `Loader(errors=...)`.

    Samples are lost if they are absent, cut off or damaged, whether that shows at the start or during the run. There,
    another sample takes a damaged one's row. The run stops with a `DatasetError` once it is past both limits. It also
    stops once more than half of a set is lost or has no caption, unless `share` allows that much. Each rank counts its
    own batches. `ErrorBudget(0, 0)` stops at the first lost sample, and `ErrorBudget(share=1)` stops only if no sound
    sample can be found for a row.

    Args:
        count: The number of different samples that may be lost.
        share: The share of the samples, from 0 to 1, that may be lost.

    Example:
        ```python
        from loaders import ErrorBudget, Loader, demo_folder

        strict = Loader(demo_folder(), 8, errors=ErrorBudget(count=0, share=0))
        ```
    """

    count: int = 50
    share: float = 0.1

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", whole_number("ErrorBudget.count", self.count, 0))
        object.__setattr__(self, "share", number("ErrorBudget.share", self.share, 0, 1))

    @property
    def most(self) -> Fraction:
        """The share that may be lost however few samples that is."""
        return Fraction(str(max(0.5, self.share)))

    def allows(self, loss: Loss) -> bool:
        """Returns whether a run may go on.

        Args:
            loss: What it has lost so far.
        """
        if loss.samples <= self.count:
            return loss.share <= self.most
        return loss.share <= Fraction(str(self.share))  # Through text, 0.1 is exactly a tenth.

    def enforce(self, loss: Loss) -> None:
        """Raises a `DatasetError` unless a run may go on.

        Args:
            loss: What it has lost so far.
        """
        if self.allows(loss):
            return
        causes = Counter(problem.cause for problem in loss.problems.values())
        commonest = "; ".join(f"{cause} ({times})" for cause, times in causes.most_common(3))
        first_files = "; ".join(map(str, itertools.islice(loss.problems.values(), _EXAMPLES)))
        limit = f"past {self}" if loss.samples > self.count else "most of the set"
        raise DatasetError(
            f"{loss.samples:,} samples are bad, about {float(loss.share):.0%} of all, which is {limit}. "
            f"Commonest causes: {commonest}. First files: {first_files}. `loaders check --deep` lists them all. {GO_ON}"
        )


def budget_of_share(share: Any) -> ErrorBudget:
    """Returns the budget for an `error_budget` setting. If one is given, it decides alone."""
    return ErrorBudget() if share is None else ErrorBudget(0, number("error_budget", share, 0, 1))


class DamageLedger:
    """Adds a run's damage to what was lost at its `start`. It takes batches in their order, whatever the workers do.

    `known_share` tells how much of a whole epoch the samples that were found damaged take up.
    """

    def __init__(self, budget: ErrorBudget, start: Loss = _NO_LOSS, known_share: Callable[[], float] = float) -> None:
        self._budget = budget
        self._start = start
        self._known_share = known_share
        self._problems = dict(start.problems)
        self._rows = 0
        self._replaced = 0

    def add(self, rows: int, replaced: int, problems: Mapping[str, DamagedContent]) -> None:
        """Takes in a batch of so many rows, and raises a `DatasetError` if the run is then past its budget."""
        self._rows += rows
        if not problems:
            return
        self._replaced += replaced
        self._problems.update(problems)
        found_in_run = len(self._problems) - len(self._start.problems)
        loss = self._with_start(found_in_run, Fraction(self._replaced, self._rows))
        # A few samples say little of the others, and one rank may meet the same few in every epoch.
        are_few = found_in_run <= (self._budget.count or ErrorBudget.count)
        if are_few and not self._budget.allows(loss):
            loss = self._with_start(found_in_run, Fraction(self._known_share()).limit_denominator(1 << 40))
        self._budget.enforce(loss)

    def _with_start(self, samples: int, share: Fraction) -> Loss:
        """Returns the whole loss, given the run's. Its `share` is of what was left after the start."""
        share_left = (1 - self._start.share) * (1 - share)
        return Loss(self._problems, self._start.samples + samples, 1 - share_left)


def share_of_epoch(samples: Sequence[int], arrangement: Arrangement, catalog: Catalog) -> float:
    """Returns the share of an epoch's rows that these samples take up, with their repeats."""
    if arrangement.packs:
        return float(np.isin(arrangement.packs.samples, samples).mean())
    # With `Source(rows=)`, each source is counted by itself and weighs by its rows. Otherwise all count as one.
    weights = arrangement.rows or (1,)
    their_rows = np.zeros(len(weights))
    all_rows = np.zeros(len(weights))
    for bucket in arrangement.buckets:
        for share in bucket.shares:
            source = catalog.find(share.samples.item(0))[0] if arrangement.rows else 0
            their_rows[source] += float(share.repeats) * np.isin(share.samples, samples).sum()
            all_rows[source] += float(share.repeats) * len(share.samples)
    return float(np.average(their_rows / all_rows, weights=weights))
