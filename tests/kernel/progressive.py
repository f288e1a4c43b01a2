"""Writes progressive JPEGs with any legal script of scans, as annex G of ITU-T T.81 describes them."""

import math
import random
from typing import NamedTuple

from tests.kernel import writers

LONGEST_RUN = 32767


class Scan(NamedTuple):
    components: tuple
    first: int
    last: int
    low_bit: int = 0
    refines: bool = False
    restart: int = 0


def plain_script(components, low_bit=0):
    """One band for each component, in as many refining scans as its lowest bit needs."""
    bands = [(tuple(range(components)), 0, 0), *(((n,), 1, 63) for n in range(components))]
    return [Scan(*band, bit, bit < low_bit) for bit in range(low_bit, -1, -1) for band in bands]


def random_script(components, seed):
    """Bands are split and joined between one bit and the next, and any scan may have its own restart interval."""
    draw = random.Random(seed)
    restarts = draw.choice([[0], [0, 1, 2, 7, 40]])
    unsent = None
    low_bits = [[unsent] * 64 for _ in range(components)]
    script = []
    while waiting := [(n, place) for n in range(components) for place in range(64) if low_bits[n][place] != 0]:
        component, first = draw.choice(waiting + [each for each in waiting if each[1] == 0] * 20)
        own = low_bits[component]
        if own[0] is unsent:
            first = 0
        last, before, chosen = first, own[first], [component]
        if first == 0:
            alike = [n for n in range(components) if low_bits[n][0] == before]
            chosen = [n for n in alike if n == component or draw.random() < 0.7]
        else:
            reach = 0.85 if len(script) < 15 else 1
            while first > 1 and own[first - 1] == before and draw.random() < reach:
                first -= 1
            while last < 63 and own[last + 1] == before and draw.random() < reach:
                last += 1
        low_bit = draw.choice([0, 0, 1, 2, 3]) if before is unsent else before - 1
        for n in chosen:
            low_bits[n][first : last + 1] = [low_bit] * (last + 1 - first)
        script.append(Scan(tuple(chosen), first, last, low_bit, before is not unsent, draw.choice(restarts)))
    return script


def jpeg(image, sampling, script, step=4, codes="short", longest_run=LONGEST_RUN):
    """It has the coefficients that `writers.jpeg` gives the same picture."""
    start, blocks = writers.framed(image, sampling, step, 0xC2)
    parts = [start]
    for scan in script:
        if len(scan.components) > 1:
            mcus = [[(n, block) for n in scan.components for block in blocks[n][at]] for at in range(len(blocks[0]))]
        else:
            (n,) = scan.components
            mcus = [[(n, block)] for block in _row_by_row(blocks[n], image, sampling, n)]
        symbols = _ac_symbols if scan.first else _dc_symbols
        intervals = [
            list(symbols([each for mcu in interval for each in mcu], scan, longest_run))
            for interval in writers.in_intervals(mcus, scan.restart)
        ]
        bits = (scan.low_bit + 1) * scan.refines << 4 | scan.low_bit
        parts.append(writers.scan(intervals, scan.components, (scan.first, scan.last, bits), scan.restart, codes))
    return b"".join(parts) + writers.END


def _row_by_row(blocks, image, sampling, component):
    """A scan of one component leaves out the blocks that only fill up an MCU."""
    if len(sampling) == 1:
        return blocks[:, 0]
    across, down = sampling[component]
    widest, tallest = map(max, zip(*sampling))
    mcu_columns = math.ceil(image.width / (8 * widest))
    grid = blocks.reshape(-1, mcu_columns, down, across, 64).swapaxes(1, 2).reshape(-1, mcu_columns * across, 64)
    rows, columns = math.ceil(image.height * down / (8 * tallest)), math.ceil(image.width * across / (8 * widest))
    return grid[:rows, :columns].reshape(-1, 64)


def _dc_symbols(blocks, scan, longest_run):
    previous = [0, 0, 0]
    for component, block in blocks:
        level = int(block[0]) >> scan.low_bit
        yield (None, None, str(level & 1)) if scan.refines else writers.coded(component, 0, level - previous[component])
        previous[component] = level


def _ac_symbols(blocks, scan, longest_run):
    table = 16 + scan.components[0]
    run, run_corrections = 0, ""

    def end_run():
        nonlocal run, run_corrections
        if run:
            yield table, (run.bit_length() - 1) << 4, format(run, "b")[1:] + run_corrections
        run, run_corrections = 0, ""

    for _, block in blocks:
        band = block[scan.first : scan.last + 1].tolist()
        levels = [int(math.copysign(abs(value) >> scan.low_bit, value)) for value in band]
        is_new = [abs(level) == 1 if scan.refines else level != 0 for level in levels]
        zeros, corrections = 0, ""
        for place, level in enumerate(levels):
            if not level:
                zeros += 1
                continue
            if any(is_new[place:]):
                yield from end_run()
                for _ in range(zeros // 16):
                    yield table, 0xF0, corrections
                    zeros, corrections = zeros - 16, ""
            if is_new[place]:
                *symbol, value = writers.coded(table, zeros, level)
                yield (*symbol, value + corrections)
                zeros, corrections = 0, ""
            else:
                corrections += str(level & 1)
        if zeros or corrections:
            run, run_corrections = run + 1, run_corrections + corrections
        if run == longest_run:
            yield from end_run()
    yield from end_run()
