"""The flags and the output that the benchmarks share."""

from __future__ import annotations

import argparse
import contextlib
import os
import platform
import statistics
from importlib import metadata
from pathlib import Path
from typing import Iterable

from benchmarks.harness import Turn

FOLDERS = {
    "coco": "pairs of .jpg and .txt, about 640x480",
    "photos": "pairs of .jpg and .txt, about 3000x2000",
    "web": "pairs of .jpg and .txt, 256 px on the short side",
    "png": "pairs of .png and .txt, about 1000x1000",
    "tiny": "pairs of .jpg and .txt, with pictures so small that decoding costs next to nothing",
    "progressive": "pairs like --coco's, saved as progressive JPEG",
}
_LIBRARIES = (
    "torch",
    "torchvision",
    "pillow",
    "zlib-ng",
    "simplejpeg",
    "spdl",
    "nvidia-dali-cuda130",
    "nvidia-dali-cuda120",
)


def make_parser(description: str, parts: Iterable[str], rounds: int) -> argparse.ArgumentParser:
    """Returns a parser with `--only`, which chooses among the parts, and `--rounds`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=list(parts), nargs="+", default=list(parts))
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser


def add_folders(parser: argparse.ArgumentParser, *names: str, required: bool = True) -> None:
    for name in names:
        parser.add_argument(f"--{name}", type=Path, required=required, help=FOLDERS[name])


def print_setup(rounds: int) -> None:
    """Prints the machine's size and the libraries' versions."""
    versions = [f"Python {platform.python_version()}"]
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    print(f"{os.cpu_count()} CPUs, median of {rounds} rounds")
    print(", ".join(versions), flush=True)


def print_row(*cells: str) -> None:
    """Prints a row of a Markdown table."""
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_rates(title: str, turns: dict[str, list[Turn]]) -> None:
    print_header(title, "Samples/s")
    for name, loader_turns in turns.items():
        print_row(name, spread(rates(loader_turns)))


def spread(values: list[float], digits: int = 1) -> str:
    """Returns the median and the range as text."""
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def rates(turns: list[Turn]) -> list[float]:
    return [turn.rate for turn in turns]


def median_rate(turns: list[Turn]) -> float:
    return statistics.median(rates(turns))


def round_ratios(turns: list[Turn], others: list[Turn]) -> list[float]:
    """Returns one loader's rate over another's, in each round."""
    return [turn.rate / other.rate for turn, other in zip(turns, others)]


def check_ratio(turns: dict[str, list[Turn]], name: str, other: str, bound: float) -> bool:
    """Prints and returns whether one loader is at least `bound` times as fast as another, in the median round."""
    ratios = round_ratios(turns[name], turns[other])
    return at_least(f"{name} over {other}, {spread(ratios, 2)}", statistics.median(ratios), bound)


def at_least(what: str, value: float, bound: float) -> bool:
    """Prints and returns whether a value reaches its bound."""
    return _print_verdict(f"{what}: {value:,.2f}, bound at least {bound:g}", value >= bound)


def at_most(what: str, value: float, bound: float) -> bool:
    """Prints and returns whether a value stays within its bound."""
    return _print_verdict(f"{what}: {value:,.2f}, bound at most {bound:g}", value <= bound)


def _print_verdict(text: str, is_met: bool) -> bool:
    print(f"  {text}: {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def exit_code(bounds_met: list[bool]) -> int:
    return 0 if all(bounds_met) else 1
