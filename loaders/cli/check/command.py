"""Runs `check`."""

from __future__ import annotations

import contextlib
import json
import logging
import logging.handlers
import sys
from typing import Iterator, Sequence

from loaders.cli.check import options
from loaders.cli.check.page import format_page
from loaders.cli.check.text import format_text
from loaders.cli.opening import open_loader
from loaders.cli.output import only_the_report_on_stdout
from loaders.diagnostics import Finding, check
from loaders.printable import printable
from loaders.storage.urls import without_secrets


def main(arguments: Sequence[str]) -> int:
    settings = options.parse(arguments)
    with _kept_warnings() as records, only_the_report_on_stdout():
        if settings.loader is None:
            options.settle_loader_arguments(settings)
        checkup = check(
            open_loader(settings, through_get_data=False),
            deep=settings.deep,
            validation=settings.validation,
            tiny=settings.tiny,
            folder=settings.input_folder,
            workers=settings.workers,
            ray=settings.ray,
        )
    # The sources' warnings are about layouts and skipped files, which the report has anyway.
    messages = {record.getMessage() for record in records if record.name != "loaders.sources"}
    checkup.findings += [Finding("messages", detail=message, data=message) for message in sorted(messages)]
    report = checkup.as_dict(settings.strict)
    report["dataset"] = without_secrets(settings.loader or settings.input_folder)
    print(json.dumps(report) if settings.json else format_text(report))
    if settings.html:
        with _kept_warnings():  # The report has them already.
            checkup.write(settings.html, format_page(report, checkup))
        print(printable(f"wrote {settings.html}"), file=sys.stderr)
    return 0 if report["ok"] else 1


@contextlib.contextmanager
def _kept_warnings() -> Iterator[list[logging.LogRecord]]:
    """Keeps this package's warnings in a list, instead of printing them."""
    keeper = logging.handlers.BufferingHandler(sys.maxsize)
    keeper.setLevel(logging.WARNING)
    log = logging.getLogger("loaders")
    propagated = log.propagate
    log.addHandler(keeper)
    log.propagate = False
    try:
        yield keeper.buffer
    finally:
        log.removeHandler(keeper)
        log.propagate = propagated
