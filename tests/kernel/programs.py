"""Builds the kernel's C tests, and generates their seeds.

python -m tests.kernel.programs jpeg|png|lines CORPUS [libFuzzer's flags]

That fuzzes one parser, and CORPUS keeps its progress.
"""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from tests.helpers import ROOT, encoded, exif, picture, write_files
from tests.kernel import progressive, writers

HERE = Path(__file__).parent
SOURCES = [path for path in sorted((ROOT / "kernel").glob("*.c")) if path.name != "module.c"]
STRICT = ["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wvla", "-Werror", "-ffp-contract=off"]
SANITIZED = ["-O2", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DKERNEL_CHECKS_BOUNDS"]


def build(compiler, main, folder, *flags):
    """Compiles one of the C files here with the kernel, and returns the program's path."""
    program = Path(folder, f"{main}-{compiler}")
    sources = [HERE / f"{main}.c", *SOURCES]
    subprocess.run([compiler, *STRICT, f"-I{ROOT / 'kernel'}", *sources, *flags, "-lm", "-o", program], check=True)
    return program


def build_fuzzer(kind, folder):
    libraries = ["-ljpeg"] if kind == "jpeg" else []
    return build("clang", f"fuzz_{kind}", folder, *SANITIZED, "-fsanitize=fuzzer", *libraries)


def jpeg_seeds():
    random = np.random.RandomState(0)
    settings = itertools.product(writers.SAMPLINGS.values(), [(1, 0, "short"), (9, 1, "long"), (40, 3, 7)])
    for number, (sampling, options) in enumerate(settings):
        yield writers.jpeg(picture(*random.randint(5, 40, 2), number, grain=1 + number % 5), sampling, *options)
    for subsampling, quality in itertools.product(range(3), (5, 75, 100)):
        image = picture(*random.randint(5, 150, 2), grain=12)
        yield encoded(image, subsampling=subsampling, quality=quality, optimize=quality == 75, exif=exif(6))
    yield encoded(Image.new("RGB", (300, 9)), comment="plain", icc_profile=b"a profile")
    for number, (sampling, codes) in enumerate(itertools.product(writers.SAMPLINGS.values(), ["short", "long", 7])):
        image = picture(*random.randint(5, 40, 2), number, grain=1 + number % 5)
        script = progressive.random_script(len(sampling), number)
        yield progressive.jpeg(image, sampling, script, [1, 9, 40][number // 2 % 3], codes)
    for subsampling, quality in itertools.product(range(3), (5, 75, 100)):
        image = picture(*random.randint(5, 100, 2), grain=12)
        yield encoded(image, subsampling=subsampling, quality=quality, progressive=True)


def png_seeds():
    """Yields pictures in the form that `try_png` reads."""
    random = np.random.RandomState(0)
    for (colour_type, channels), side in itertools.product(writers.PNG_CHANNELS.items(), (1, 7, 33, 70)):
        pixels = random.randint(0, 256, (side, 71 - side, channels), np.uint8)
        yield bytes([colour_type, 71 - side, 255]) + writers.filtered(pixels, random.randint(0, 5, 9).tolist())


def lines_seeds():
    return [b"a fox", b"A fox in snow.\r\nIt looks up at a\r\n\r\n  bird: an owl \n", b"A fox\n" * 17, b"tag\n" * 5]


def write_seeds(kind, folder):
    seeds = {"jpeg": jpeg_seeds, "png": png_seeds, "lines": lines_seeds}[kind]()
    return write_files(folder, {f"{kind}-{number:02d}": seed for number, seed in enumerate(seeds)})


if __name__ == "__main__":
    kind = sys.argv[1]
    corpus = Path(sys.argv[2])
    fuzzer = build_fuzzer(kind, write_seeds(kind, corpus / kind).parent)
    os.execv(fuzzer, [fuzzer, corpus / kind, f"-artifact_prefix={corpus}/", "-timeout=10", *sys.argv[3:]])
