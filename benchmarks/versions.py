"""Finds the baseline that this checkout is compared with, and runs either's code."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Iterator

from benchmarks.harness import Call

RELEASE = "ec51e6a"
NOISE = 0.05  # Two runs of the same code differ by this much.
CHECKOUT = Path(__file__).resolve().parent.parent


def add_base_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base", type=Path, help=f"a checkout whose kernel is built (default: commit {RELEASE})")


@contextlib.contextmanager
def baseline(base: Path | None) -> Iterator[Path]:
    """Yields the folder `base`, or without one a compiled copy of the release from this checkout's history."""
    if base:
        yield base.resolve()
        return
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", RELEASE], cwd=CHECKOUT, check=True, stdout=subprocess.PIPE)
        subprocess.run(["tar", "x"], cwd=folder, check=True, input=archive.stdout)
        build = [sys.executable, "setup.py", "build_ext", "--inplace"]
        subprocess.run(build, cwd=folder, check=True, capture_output=True)
        yield Path(folder)


def speed_bound(base: Path | None, gain_over_release: float | None) -> float:
    """Returns the least speed over the baseline. It is a gain only where one is expected over the release."""
    if base is None and gain_over_release is not None:
        return gain_over_release
    return 1 - NOISE


def with_code_of(checkout: Path, call: Call) -> Call:
    """Returns the same call, made with that checkout's `loaders`. It needs a process that has not imported any."""
    return Call("benchmarks.versions:_import_and_call", checkout, call)


def _import_and_call(checkout: Path, call: Call) -> Any:
    sys.path.insert(0, str(checkout))
    package = importlib.import_module("loaders")
    if checkout not in Path(package.__file__).parents:
        raise SystemExit(f"loaders came from {package.__file__}, not from {checkout}")
    return call()
