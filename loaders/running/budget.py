"""How much loss a run puts up with."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Callable, Mapping, NamedTuple

from loaders.checks import number, whole_number
from loaders.errors import DamagedContent, DatasetError

GO_ON = "To go on regardless, pass errors=ErrorBudget(share=1), or error_budget=1 to get_data and the command"
_EXAMPLES = 5


class Loss(NamedTuple):
    """The samples that are known to be absent or damaged."""

    problems: Mapping[str, DamagedContent] = {}  # by sample or shard
    samples: int = 0
    share: Fraction = Fraction()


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
        return loss.share <= (self.most if loss.samples <= self.count else Fraction(str(self.share)))

    def enforce(self, loss: Loss) -> None:
        """Raises a `DatasetError` unless a run may go on.

        Args:
            loss: What it has lost so far.
        """
        if not self.allows(loss):
            causes = Counter(problem.cause for problem in loss.problems.values())
            limit = f"past {self}" if loss.samples > self.count else "most of the set"
            raise DatasetError(
                f"{loss.samples:,} samples are bad, about {float(loss.share):.0%} of all, which is {limit}. "
                f"Commonest causes: {'; '.join(f'{cause} ({times})' for cause, times in causes.most_common(3))}. "
                f"First files: {'; '.join(map(str, itertools.islice(loss.problems.values(), _EXAMPLES)))}. "
                f"`loaders check --deep` lists them all. {GO_ON}"
            )


def budget_of_share(share: Any) -> ErrorBudget:
    """Returns the budget for an `error_budget` setting. If one is given, it decides alone."""
    return ErrorBudget() if share is None else ErrorBudget(0, number("error_budget", share, 0, 1))


class DamageLedger:
    """Adds a run's damage to what was lost at its start. It takes batches in their order, whatever the workers do.

    `known_share` tells how much of a whole epoch the samples that were found damaged take up.
    """

    def __init__(self, budget: ErrorBudget, start: Loss = _NO_LOSS, known_share: Callable[[], float] = float) -> None:
        self._budget = budget
        self._start = start
        self._known_share = known_share
        self._problems = dict(start.problems)
        self._rows = self._replaced = 0

    def add(self, rows: int, replaced: int, problems: Mapping[str, DamagedContent]) -> None:
        self._rows += rows
        if not problems:
            return
        self._replaced += replaced
        self._problems.update(problems)
        found = len(self._problems) - len(self._start.problems)
        loss = self._with_start(found, Fraction(self._replaced, self._rows))
        # A few samples say little of the others, and one rank may meet the same few in every epoch.
        if not self._budget.allows(loss) and found <= (self._budget.count or ErrorBudget.count):
            loss = self._with_start(found, Fraction(self._known_share()).limit_denominator(1 << 40))
        self._budget.enforce(loss)

    def _with_start(self, found: int, share: Fraction) -> Loss:
        return Loss(self._problems, self._start.samples + found, 1 - (1 - self._start.share) * (1 - share))
