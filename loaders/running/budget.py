"""How much damage a run puts up with."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import dataclass
from typing import Callable, Mapping

from loaders.checks import number, whole_number
from loaders.errors import DatasetError

log = logging.getLogger("loaders")

_EXAMPLES = 5
_MOST = 0.5


@dataclass(frozen=True)
class ErrorBudget:
    """How many damaged samples a run puts up with, for `Loader(errors=...)`.

    A damaged sample is logged, and another takes its row. The run stops with a `DatasetError` once it is past both
    limits. Each rank counts its own batches, and files that are absent at the start are judged by the same limits.
    `ErrorBudget(0, 0)` stops at the first bad sample, and `ErrorBudget(share=1)` stops only if no sound sample can be
    found for a row.

    Args:
        count: The number of different samples that may be bad. While it has its default, a set that is too small to
            pass it also stops, once most of an epoch is known to be bad.
        share: The share of the rows so far, from 0 to 1, that may have needed another sample.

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

    def enforce(self, problems: Mapping[str, str], bad: int, total: int, different: int | None = None) -> None:
        """`problems` is sample -> "file: cause". `bad` of the `total` met were among them.

        `different` counts the bad samples where one problem can stand for many.
        """
        different = len(problems) if different is None else different
        if different > self.count and bad > self.share * total:
            raise DatasetError(
                f"{different:,} samples are bad, {bad / total:.0%} of the {total:,} met, which is past {self}. "
                f"{_described(problems)}; to go on regardless, raise the error budget"
            )


class DamageLedger:
    """Adds up batches in their order, so the step at which a run stops does not depend on the workers.

    damaged_share: how much of a whole epoch the samples that were found bad take up. One rank's own slots cannot say,
        since it may meet the same few in every epoch.
    stops: whether a set that is mostly bad ends the run, or gets a warning.
    """

    def __init__(
        self, budget: ErrorBudget, damaged_share: Callable[[], float] | None = None, stops: bool = False
    ) -> None:
        self._budget, self._damaged_share = budget, damaged_share
        self._stops = stops and budget.count == ErrorBudget.count
        self._problems: dict[str, str] = {}
        self._replaced = self.samples = 0

    def add(self, problems: Mapping[str, str], replaced: int) -> None:
        self._problems.update(problems)
        self._replaced += replaced
        self._budget.enforce(self._problems, self._replaced, self.samples)
        limit = max(_MOST, self._budget.share)
        is_suspect = len(self._problems) <= ErrorBudget.count and self._replaced > limit * self.samples
        if is_suspect and self._damaged_share and (share := self._damaged_share()) > limit:
            message = (
                f"this run is mostly substitutes: {len(self._problems)} samples are bad, and they are {share:.0%} of "
                f"an epoch. {_described(self._problems)}"
            )
            if self._stops:
                raise DatasetError(f"{message}; to go on regardless, pass errors=ErrorBudget(share=1)")
            log.warning("%s; to stop such a run, lower the error budget's count", message)
            self._damaged_share = None


def _described(problems: Mapping[str, str]) -> str:
    causes = Counter(problem.rpartition(": ")[2] for problem in problems.values())
    return (
        f"Commonest causes: {'; '.join(f'{cause} ({times})' for cause, times in causes.most_common(3))}. "
        f"First files: {'; '.join(list(problems.values())[:_EXAMPLES])}. `loaders check --deep` lists them all"
    )
