"""Runs `check`."""

from __future__ import annotations

import contextlib
import json
import logging
import logging.handlers
import sys
from pathlib import Path
from typing import Iterator, Sequence

from loaders.cli.check import options
from loaders.cli.check.kinds import Finding
from loaders.cli.check.page import format_page
from loaders.cli.check.report import as_json, examine
from loaders.cli.check.subject import Subject
from loaders.cli.check.text import format_text
from loaders.cli.opening import open_loader
from loaders.cli.output import only_the_report_on_stdout, write_result
from loaders.printable import printable
from loaders.sources import account


def main(arguments: Sequence[str]) -> int:
    settings = options.parse(arguments)
    with _kept_warnings() as records, only_the_report_on_stdout():
        if settings.loader is None:
            options.describe_loader(settings)
        subject = Subject(open_loader(settings, through_get_data=False), settings.workers)
        report, findings = examine(subject, settings)
    # Warnings about layouts and skipped files have their own place in the report.
    messages = {record.getMessage() for record in records if record.name != account.log.name}
    findings += [Finding("messages", "", message, message) for message in sorted(messages)]
    report.update(as_json(findings, settings.strict))
    print(json.dumps(report) if settings.json else format_text(report))
    if settings.html:
        with _kept_warnings():  # The report has them already.
            write_result(Path(settings.html), format_page(report, subject), subject.catalog.tables)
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
