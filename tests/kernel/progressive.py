"""Writes progressive JPEGs with any legal script of scans, as annex G of ITU-T T.81 describes them."""

import itertools
import math
import random
from typing import NamedTuple

import numpy as np

from tests.kernel import writers

LONGEST_RUN = 32767


class Scan(NamedTuple):
    components: tuple
    first: int  # the first and last coefficient of its band
    last: int
    low_bit: int = 0
    refines: bool = False
    restart: int = 0


def plain_script(components, low_bit=0):
    """Returns a script with one band for each component, in as many refining scans as its lowest bit needs."""
    dc_band = (tuple(range(components)), 0, 0)
    ac_bands = [((component,), 1, 63) for component in range(components)]
    return [Scan(*band, bit, bit < low_bit) for bit in range(low_bit, -1, -1) for band in [dc_band, *ac_bands]]


def random_script(components, seed):
    """Returns a script whose bands are split and joined between one bit and the next.

    Any scan may have its own restart interval.
    """
    draw = random.Random(seed)
    restarts = draw.choice([[0], [0, 1, 2, 7, 40]])
    sent = [[None] * 64 for _ in range(components)]  # each coefficient's lowest bit so far
    script = []
    while waiting := [(n, index) for n in range(components) for index in range(64) if sent[n][index] != 0]:
        waiting_dc = [(n, index) for n, index in waiting if index == 0]
        component, first = draw.choice(waiting + waiting_dc * 20)
        if sent[component][0] is None:  # The DC coefficient must come first.
            first = 0
        before = sent[component][first]
        if first == 0:
            last = 0
            alike = [n for n in range(components) if sent[n][0] == before]
            chosen = [n for n in alike if n == component or draw.random() < 0.7]
        else:
            chance = 0.85 if len(script) < 15 else 1
            first, last = _band_around(first, sent[component], chance, draw)
            chosen = [component]
        refines = before is not None
        low_bit = before - 1 if refines else draw.choice([0, 0, 1, 2, 3])
        for n in chosen:
            sent[n][first : last + 1] = [low_bit] * (last + 1 - first)
        script.append(Scan(tuple(chosen), first, last, low_bit, refines, draw.choice(restarts)))
    return script


def _band_around(index, sent, chance, draw):
    """Returns the ends of a band of AC coefficients that are sent equally far. It takes each next one by chance."""
    first = last = index
    while first > 1 and sent[first - 1] == sent[index] and draw.random() < chance:
        first -= 1
    while last < 63 and sent[last + 1] == sent[index] and draw.random() < chance:
        last += 1
    return first, last


def jpeg(image, sampling, script, step=4, codes="short", longest_run=LONGEST_RUN):
    """Returns a file with the coefficients that `writers.jpeg` gives the same picture."""
    start, blocks = writers.framed(image, sampling, step, 0xC2)
    parts = [start]
    for scan in script:
        intervals = []
        for mcus in writers.in_intervals(_mcus(scan, blocks, image, sampling), scan.restart):
            in_order = list(itertools.chain(*mcus))
            symbols = _ac_symbols(in_order, scan, longest_run) if scan.first else _dc_symbols(in_order, scan)
            intervals.append(list(symbols))
        high_bit = scan.low_bit + 1 if scan.refines else 0
        selection = (scan.first, scan.last, high_bit << 4 | scan.low_bit)
        parts.append(writers.scan(intervals, scan.components, selection, scan.restart, codes))
    return b"".join(parts) + writers.END


def _mcus(scan, blocks, image, sampling):
    """Returns a scan's MCUs, each a list of (component, block)."""
    if len(scan.components) == 1:
        (component,) = scan.components
        return [[(component, block)] for block in _row_by_row(blocks[component], image, sampling, component)]
    return [
        [(component, block) for component in scan.components for block in blocks[component][mcu]]
        for mcu in range(len(blocks[0]))
    ]


def _row_by_row(blocks, image, sampling, component):
    """Returns the blocks for a scan of one component, which leaves out those that only fill up an MCU."""
    if len(sampling) == 1:
        return blocks[:, 0]
    across, down = sampling[component]
    widest, tallest = np.max(sampling, axis=0)
    mcu_columns = math.ceil(image.width / (8 * widest))
    grid = blocks.reshape(-1, mcu_columns, down, across, 64).swapaxes(1, 2).reshape(-1, mcu_columns * across, 64)
    rows = math.ceil(image.height * down / (8 * tallest))
    columns = math.ceil(image.width * across / (8 * widest))
    return grid[:rows, :columns].reshape(-1, 64)


def _dc_symbols(blocks, scan):
    previous = [0, 0, 0]
    for component, block in blocks:
        level = int(block[0]) >> scan.low_bit
        if scan.refines:
            yield None, None, str(level & 1)
        else:
            yield writers.coded(component, 0, level - previous[component])
        previous[component] = level


def _ac_symbols(blocks, scan, longest_run):
    """Yields a band's symbols. A run is of blocks that end with nothing new. Corrections refine known coefficients."""
    table = writers.AC_TABLES + scan.components[0]
    run = 0
    run_corrections = ""

    def end_run():
        nonlocal run, run_corrections
        if run:
            yield table, (run.bit_length() - 1) << 4, format(run, "b")[1:] + run_corrections
        run = 0
        run_corrections = ""

    for _, block in blocks:
        band = block[scan.first : scan.last + 1].tolist()
        levels = [int(math.copysign(abs(value) >> scan.low_bit, value)) for value in band]
        is_new = [abs(level) == 1 if scan.refines else level != 0 for level in levels]
        zeros = 0
        corrections = ""
        for index, level in enumerate(levels):
            if not level:
                zeros += 1
                continue
            if any(is_new[index:]):
                yield from end_run()
                for _ in range(zeros // 16):
                    yield table, writers.SIXTEEN_ZEROS, corrections
                    zeros -= 16
                    corrections = ""
            if is_new[index]:
                *symbol, value = writers.coded(table, zeros, level)
                yield (*symbol, value + corrections)
                zeros = 0
                corrections = ""
            else:
                corrections += str(level & 1)
        if zeros or corrections:
            run += 1
            run_corrections += corrections
        if run == longest_run:
            yield from end_run()
    yield from end_run()
