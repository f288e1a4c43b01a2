"""How much damage a run puts up with."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Mapping

from loaders.checks import number, whole_number
from loaders.errors import DatasetError

_EXAMPLES = 5


@dataclass(frozen=True)
class ErrorBudget:
    """A run stops once more than `count` different samples are bad, and also more than `share` of those met.

    ErrorBudget(0, 0) stops at the first, and ErrorBudget(share=1) never does.
    """

    count: int = 50
    share: float = 0.1

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", whole_number("ErrorBudget.count", self.count, 0))
        object.__setattr__(self, "share", number("ErrorBudget.share", self.share, 0, 1))

    def enforce(self, problems: Mapping[str, str], bad: int, total: int) -> None:
        """`problems` is sample -> "file: cause". `bad` of the `total` met were among them."""
        if len(problems) > self.count and bad > self.share * total:
            causes = Counter(problem.rpartition(": ")[2] for problem in problems.values())
            raise DatasetError(
                f"{len(problems):,} samples are bad, {bad / total:.0%} of the {total:,} met, which is past {self}. "
                f"Commonest causes: {'; '.join(f'{cause} ({times})' for cause, times in causes.most_common(3))}. "
                f"First files: {'; '.join(list(problems.values())[:_EXAMPLES])}. "
                "`loaders check --deep` lists them all; to go on regardless, raise the error budget"
            )


class DamageLedger:
    """Adds up batches in their order, so the step at which a run stops does not depend on the workers."""

    def __init__(self, budget: ErrorBudget) -> None:
        self._budget = budget
        self._problems: dict[str, str] = {}
        self._replaced = self.samples = 0

    def add(self, problems: Mapping[str, str], replaced: int) -> None:
        self._problems.update(problems)
        self._replaced += replaced
        self._budget.enforce(self._problems, self._replaced, self.samples)
