"""`check`, and what it returns."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any, Sequence

from loaders import checks
from loaders.diagnostics.checking import copies, figures, findings
from loaders.diagnostics.checking.accounting import account_for
from loaders.diagnostics.checking.inspection import Inspector
from loaders.diagnostics.checking.kinds import ERROR, KINDS, LISTS, WARNING, Finding
from loaders.diagnostics.checking.subject import Subject
from loaders.errors import SettingError
from loaders.sources.privacy import write_as_private_as
from loaders.storage.urls import absolute, is_url

_JSON_VERSION = 3


class Checkup:
    """What `check` returns.

    Attributes:
        findings: All that is wrong or worth knowing, as a list of `Finding`. You may drop those that you accept.

    Example:
        ```python
        import json

        from loaders import Loader, demo_folder
        from loaders.diagnostics import Checkup, check

        checkup: Checkup = check(Loader(demo_folder(), 32))
        report = checkup.as_dict()
        assert report["ok"] and report["samples"] == 512
        checkup.write("check.json", json.dumps(report))

        (batch,) = checkup.preview(steps=1, rows=2)
        for caption, pictures in zip(batch["caption"], batch["pictures"]):
            print(caption, [(name, picture.shape) for name, picture in pictures])
        ```
    """

    def __init__(self, findings: list[Finding], figures: dict[str, Any], subject: Subject) -> None:
        self.findings = findings
        self._figures = figures
        self._subject = subject

    def as_dict(self, strict: bool = False) -> dict[str, Any]:
        """Returns the verdict, the findings and the dataset's figures, as plain JSON values.

        It has the fields that `loaders check --json` prints, except `dataset`. `ok` says whether the check passed.

        Args:
            strict: Whether warnings fail the check too, and not only errors.
        """
        by_kind: dict[str, list[Finding]] = {name: [] for name in KINDS}
        for finding in self.findings:
            by_kind[finding.kind].append(finding)
        counts = Counter(finding.severity for finding in self.findings)
        has_failed = counts[ERROR] or (strict and counts[WARNING])
        return {
            **self._figures,
            "ok": not has_failed,
            "errors": counts[ERROR],
            "warnings": counts[WARNING],
            "actions": [_action(cases) for cases in by_kind.values() if cases and cases[0].advice],
            "findings": [
                {"kind": kind, "path": path, "detail": detail}
                for cases in by_kind.values()
                for kind, path, detail, _ in cases
            ],
            **{name: [case.data for case in self.findings if case.kind in kinds] for name, kinds in LISTS.items()},
        }

    def preview(self, steps: int = 4, rows: int = 16) -> list[dict[str, Any]]:
        """Loads the loader's next batches for people to look at: on the host, and with no cache or `collate_fn`.

        Args:
            steps: The number of batches.
            rows: The most rows of each to give the pictures of.

        Returns:
            For each batch, a dict with its `key` and `caption`, its `columns` by name, and `pictures`. That has a list
            for each of the first rows, with pairs of an entry's name and a (channels, H, W) tensor in 0 to 1. There are
            no batches for latents, or for pictures at their own size.
        """
        subject = self._subject
        if not subject.aligned:
            return []
        return [_for_people(subject, batch, rows) for batch in subject.first_batches(steps)]

    def write(self, path: str | os.PathLike[str], text: str) -> None:
        """Writes a report to a file that is no more readable by others than the dataset, whose content it reveals.

        Args:
            path: The file. One that exists is replaced.
            text: The report, in any form.

        Raises:
            StorageError: The file cannot be written.
        """
        write_as_private_as(self._subject.catalog.tables, path, text)


def _for_people(subject: Subject, batch: dict[str, Any], rows: int) -> dict[str, Any]:
    """Returns a batch as `preview` gives it."""
    pictures = []
    for row in range(min(rows, len(batch["key"]))):
        pictures.append([(name, picture) for name in subject.layers for picture in subject.pictures(batch, name, row)])
    columns = {name: batch[name] for name in subject.columns}
    return {"key": batch["key"], "caption": batch["caption"], "columns": columns, "pictures": pictures}


def _action(cases: Sequence[Finding]) -> dict[str, Any]:
    """Returns what the JSON says to do about the findings of one kind."""
    kind, path, detail, _ = cases[0]
    return {"finding": kind, "count": len(cases), "example": path or detail, **KINDS[kind]._asdict()}


def check(
    loader: Any,
    *,
    deep: bool = False,
    validation: float | None = None,
    tiny: int = 64,
    folder: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    ray: str | None = None,
) -> Checkup:
    """Accounts for every file of a loader's dataset, and finds what would spoil training, as `loaders check` does.

    It reads every header and caption. It does not move the loader, use its cache, or run an encoder. To check a set
    that is too damaged for a loader to be built, give the loader `errors=ErrorBudget(share=1)`.

    Args:
        loader: A `Loader`, or what `get_data` returns.
        deep: Whether to decode every file. Otherwise only suspect ones are, and damage inside a file goes unseen.
        validation: Also looks for copies across a `Split` that holds out this share.
        tiny: A picture with a side under this many pixels is a finding.
        folder: The dataset's folder, to account for every file below it. Without it, or if it is a manifest or a URL,
            only the folders that samples lie in are looked at.
        workers: The number of threads. The default is the loader's number of workers.
        ray: The address of a Ray cluster to inspect the samples on, or "auto".

    Raises:
        SettingError: An argument cannot be used, or the loader's data is generated or synthetic.
        StorageError: So many files cannot be read that the storage must have gone.

    Example:
        ```python
        from loaders import Loader
        from loaders.diagnostics import check

        checkup = check(Loader("photos/", 8), deep=True)
        damaged = [finding.path for finding in checkup.findings if finding.kind == "damaged"]
        loader = Loader("photos/", 8, exclude=damaged)
        ```
    """
    checks.switch("deep", deep)
    checks.whole_number("tiny", tiny)
    checks.share("validation", validation or 0)
    checks.whole_number("workers", workers or 0, 0)
    top = _folder_to_walk(folder)
    subject = Subject(loader, workers)
    inspected, damaged, unusable_pairs = Inspector(subject, deep).inspect(ray)
    used = [facts.sample for facts in inspected]
    split_off = subject.split_off()
    accounts = account_for(top, subject.catalog, set(used), set(split_off), [*subject.skipped, *damaged])
    files = copies.files_to_compare(subject, used, split_off, accounts.held_out, validation)
    all_findings = [
        *findings.of_files(accounts, unusable_pairs),
        *findings.of_pictures(subject, inspected, tiny),
        *findings.of_crops(subject, inspected),
        *findings.of_captions(subject, inspected),
        *copies.find_copies(subject, files),
        *copies.held_out_by_name(subject, used),
    ]
    all_figures = {
        "version": _JSON_VERSION,
        "deep": deep,
        "validation": validation,
        "tiny_side": tiny,
        **figures.of_sources(subject, used),
        **figures.of_files(accounts),
        **figures.of_batches(subject, inspected),
    }
    return Checkup(all_findings, all_figures, subject)


def _folder_to_walk(folder: str | os.PathLike[str] | None) -> str | None:
    """Returns the full path of the dataset's folder, or None if it is given by a manifest, a pattern or a URL."""
    if folder is None or is_url(os.fspath(folder)):
        return None
    path = absolute(folder)
    is_pattern = any(mark in path for mark in "*?[{")
    if not (os.path.exists(path) or is_pattern):
        raise SettingError(f"folder {os.fspath(folder)} does not exist")
    return path if os.path.isdir(path) else None
