"""Writes JPEGs and PNGs in ways that Pillow cannot: any sampling, any Huffman codes, any filters."""

import collections
import itertools
import struct
import zlib

import numpy as np

# Blocks across and down in an MCU, for each component.
RARE_SAMPLINGS = {
    "4:1:1": [(4, 1), (1, 1), (1, 1)],
    "4:1:0": [(4, 2), (1, 1), (1, 1)],
    "thirds": [(3, 1), (1, 1), (3, 1)],
    "tall thirds": [(2, 3), (1, 3), (1, 1)],
    "unlike colour planes": [(2, 2), (2, 1), (1, 1)],
    "coarse brightness": [(1, 1), (2, 2), (1, 2)],
}
SAMPLINGS = {
    "grey": [(1, 1)],
    "grey 2x2": [(2, 2)],
    "4:4:4": [(1, 1)] * 3,
    "4:2:2": [(2, 1), (1, 1), (1, 1)],
    "4:4:0": [(1, 2), (1, 1), (1, 1)],
    "4:2:0": [(2, 2), (1, 1), (1, 1)],
    "FFmpeg's 4:4:4": [(1, 2)] * 3,
    "FFmpeg's 4:2:2": [(2, 2), (1, 2), (1, 2)],
    **RARE_SAMPLINGS,
}
END = b"\xff\xd9"
PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type
AC_TABLES = 16  # A component's DC table has its index, and its AC table this much more.
SIXTEEN_ZEROS = 0xF0  # an AC symbol
_CODE_SPACE = 1 << 16  # A Huffman code of n bits takes 2 ** (16 - n) of it.
_DCT = np.cos(np.outer(range(8), np.arange(8) + 0.5) * np.pi / 8) * np.array([[8**-0.5]] + [[0.5]] * 7)


def _zigzag_key(index):
    """Coefficients come by diagonals, which run down and up by turns."""
    row, column = divmod(index, 8)
    diagonal = row + column
    return diagonal, row if diagonal % 2 else column


_ZIGZAG = sorted(range(64), key=_zigzag_key)


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def jpeg(image, sampling, step=4, restart=0, codes="short", padding="1"):
    """Returns a baseline file.

    `step` is the finest quantiser. `codes` gives common symbols "short" or "long" codes, or is a seed.
    """
    start, blocks = framed(image, sampling, step, 0xC0)
    mcus = list(zip(*blocks))
    intervals = [list(_symbols(interval)) for interval in in_intervals(mcus, restart)]
    return start + scan(intervals, range(len(sampling)), (0, 63, 0), restart, codes, padding) + END


def framed(image, sampling, step, marker):
    """Returns a file's segments up to its frame, and each component's (MCUs, blocks, 64) coefficients."""
    is_grey = len(sampling) == 1
    factors = [(1, 1)] if is_grey else sampling
    quantisers = np.minimum(255, step + np.arange(64) * (step - 1) // 8)
    planes = np.atleast_3d(np.asarray(image.convert("L" if is_grey else "YCbCr"), float))
    blocks = [_blocks(planes[..., component], factors, component, quantisers) for component in range(len(factors))]
    frame = struct.pack(">BHHB", 8, image.height, image.width, len(sampling))
    for component, (across, down) in enumerate(sampling):
        frame += bytes([component + 1, across << 4 | down, 0])
    return b"\xff\xd8" + segment(0xDB, bytes([0, *quantisers.tolist()])) + segment(marker, frame), blocks


def in_intervals(mcus, restart):
    """Returns the MCUs in restart intervals of this length, or in one if that is 0."""
    count = restart or len(mcus)
    return [mcus[start : start + count] for start in range(0, len(mcus), count)]


def scan(intervals, components, selection, restart, codes, padding="1"):
    """Returns a scan with its tables. Each interval has (table, symbol, further bits), where the table may be None."""
    uses = collections.defaultdict(collections.Counter)
    for table, symbol, _ in itertools.chain(*intervals):
        if table is not None:
            uses[table][symbol] += 1
    tables = {table: _huffman_code(uses[table], codes) for table in sorted(uses)}

    parts = []
    for table, code in tables.items():
        counts = collections.Counter(map(len, code.values()))
        parts.append(segment(0xC4, bytes([table, *[counts[length] for length in range(1, 17)], *code])))
    parts.append(segment(0xDD, struct.pack(">H", restart)))
    selectors = [byte for component in components for byte in (component + 1, 0x11 * component)]
    parts.append(segment(0xDA, bytes([len(components), *selectors, *selection])))

    tables[None] = {None: ""}
    for index, interval in enumerate(intervals):
        bits = "".join(tables[table][symbol] + value for table, symbol, value in interval)
        bits += padding * (-len(bits) % 8)
        if index:
            parts.append(bytes([0xFF, 0xD0 + (index - 1) % 8]))
        parts.append(int(bits, 2).to_bytes(len(bits) // 8, "big").replace(b"\xff", b"\xff\0"))
    return b"".join(parts)


def coded(table, zeros, value):
    """Returns the (table, symbol, further bits) of a value that follows so many zeros."""
    if value == 0:
        return table, zeros << 4, ""
    size = abs(value).bit_length()
    if value < 0:
        value += (1 << size) - 1
    return table, zeros << 4 | size, format(value, f"0{size}b")


def _blocks(plane, factors, component, quantisers):
    """Returns a component's (MCUs, blocks, 64) coefficients in zigzag order."""
    across, down = factors[component]
    widest, tallest = np.max(factors, axis=0)
    height, width = plane.shape
    plane = np.pad(plane - 128, [(0, -height % (8 * tallest)), (0, -width % (8 * widest))], "edge")
    # Each side is split into MCUs, their blocks, a block's pixels, and the pixels that each of those averages.
    shape = (len(plane) // (8 * tallest), down, 8, tallest // down, -1, across, 8, widest // across)
    squares = plane.reshape(shape).mean(axis=(3, 7)).transpose(0, 3, 1, 4, 2, 5)
    coefficients = (_DCT @ squares @ _DCT.T).reshape(-1, down * across, 64)
    return np.rint(coefficients[..., _ZIGZAG] / quantisers).astype(int)


def _symbols(mcus):
    """Yields each (table, symbol, further bits) of a baseline interval. Every component has tables of its own."""
    previous = [0, 0, 0]
    for mcu in mcus:
        for component, blocks in enumerate(mcu):
            for dc, *ac in blocks.tolist():
                yield coded(component, 0, dc - previous[component])
                previous[component] = dc
                yield from _ac_symbols(AC_TABLES + component, ac)


def _ac_symbols(table, values):
    zeros = 0
    for value in values:
        if value == 0:
            zeros += 1
            continue
        yield from [(table, SIXTEEN_ZEROS, "")] * (zeros // 16)
        yield coded(table, zeros % 16, value)
        zeros = 0
    if zeros:
        yield coded(table, 0, 0)  # the end of the block


def _huffman_code(uses, kind):
    """Returns each symbol's bits, in the order of the codes. The code of all ones stays unused."""
    symbols = [symbol for symbol, _ in uses.most_common()]
    if kind == "long":
        symbols.reverse()
    elif kind != "short":
        np.random.RandomState(kind).shuffle(symbols)
    growth = 1 if kind == "long" else 0.4
    code = {}
    used = 0
    length = 1
    for rank, symbol in enumerate(symbols):
        length = min(16, max(length, 1 + int(rank * growth)))
        space = _CODE_SPACE >> length
        while used + space + max(len(symbols) - rank, space // 2) > _CODE_SPACE:  # The others must still fit.
            length += 1
            space //= 2
        code[symbol] = format(used // space, f"0{length}b")
        used += space
    return code


def chunk(name, body=b""):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def filtered(pixels, filters):
    """Returns (H, W, C) bytes as a PNG's rows, which take the filters in turn."""
    padded = np.pad(pixels.astype(int), [(1, 0), (1, 0), (0, 0)])
    left = padded[1:, :-1]
    above = padded[:-1, 1:]
    corner = padded[:-1, :-1]
    neighbours = np.array([left, above, corner])
    nearest = np.abs(left + above - corner - neighbours).argmin(axis=0)
    paeth = np.choose(nearest, neighbours)
    guesses = [np.zeros_like(left), left, above, (left + above) // 2, paeth]
    rows = []
    for y, kind in zip(range(len(pixels)), itertools.cycle(filters)):
        differences = pixels[y] - guesses[kind % 5][y]
        rows.append(bytes([kind]) + differences.astype(np.uint8).tobytes())
    return b"".join(rows)


def png(pixels, colour_type, filters=(4,), before=b"", after=b"", piece=1 << 16, compress=zlib.compress):
    """Returns a file. `before` and `after` are chunks around the pixels, which come in chunks of `piece` bytes."""
    header = chunk(b"IHDR", struct.pack(">IIBBxxx", pixels.shape[1], len(pixels), 8, colour_type))
    stream = compress(filtered(pixels, filters))
    pieces = b"".join(chunk(b"IDAT", stream[start : start + piece]) for start in range(0, len(stream), piece))
    return b"\x89PNG\r\n\x1a\n" + header + before + pieces + after + chunk(b"IEND")
