"""Runs `check`."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sys
from pathlib import Path
from typing import Iterator, Sequence

from loaders.cli.check import options
from loaders.cli.check.actions import actions_for
from loaders.cli.check.page import format_page
from loaders.cli.check.report import Options, add_verdict, build_report
from loaders.cli.check.subject import Subject
from loaders.cli.check.text import format_text
from loaders.cli.output import only_the_report_on_stdout, write_result
from loaders.errors import SettingError
from loaders.sources import account


def main(arguments: Sequence[str]) -> int:
    parsed = options.parse(arguments)
    if parsed.html is not None:
        _check_output(parsed.html)
    page = parsed.html and Path(parsed.html).absolute()  # A layout's module may change the working folder.
    with _collected_warnings() as messages, only_the_report_on_stdout():
        subject = Subject(options.build_loader(parsed), parsed.workers)
        name = parsed.loader or parsed.dataset
        report = build_report(
            subject, Options(name, not parsed.loader, parsed.deep, parsed.tiny, parsed.validation, parsed.ray)
        )
    report["messages"] = sorted(set(messages))
    add_verdict(report, parsed.strict)
    report["actions"] = actions_for(report)
    print(json.dumps(report) if parsed.json else format_text(report))
    if parsed.html is not None:
        with _collected_warnings():  # the report has them already
            write_result(page, format_page(report, subject))
        print(f"wrote {parsed.html}", file=sys.stderr)
    return 0 if report["ok"] else 1


def _check_output(path: str) -> None:
    if not path.lower().endswith((".html", ".htm")):  # a slip must not overwrite a dataset's file
        raise SettingError(f"--html must name a file that ends in .html, not {path!r}")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise SettingError(f"cannot write {path}: its folder does not exist")


@contextlib.contextmanager
def _collected_warnings() -> Iterator[list[str]]:
    """Instead of printing them. Those about layouts and skipped files have their own place in the report."""
    messages: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.name != account.log.name:
                messages.append(record.getMessage())

    log, collector = logging.getLogger("loaders"), Collector(logging.WARNING)
    log.addHandler(collector)
    propagated, log.propagate = log.propagate, False
    try:
        yield messages
    finally:
        log.removeHandler(collector)
        log.propagate = propagated
