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
_ZIGZAG = sorted(range(64), key=lambda n: (n // 8 + n % 8, n // 8 if (n // 8 + n % 8) % 2 else n % 8))
_DCT = np.cos(np.outer(range(8), np.arange(8) + 0.5) * np.pi / 8) * np.array([[8**-0.5]] + [[0.5]] * 7)


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def jpeg(image, sampling, step=4, restart=0, codes="short", padding="1"):
    """`step` is the finest quantiser. `codes` gives common symbols "short" or "long" codes, or is a seed."""
    start, blocks = framed(image, sampling, step, 0xC0)
    mcus = list(zip(*blocks))
    intervals = [list(_symbols(each)) for each in in_intervals(mcus, restart)]
    return start + scan(intervals, range(len(sampling)), (0, 63, 0), restart, codes, padding) + END


def framed(image, sampling, step, marker):
    """Returns a file's segments up to its frame, and each component's (MCUs, blocks, 64) coefficients."""
    factors = [(1, 1)] if len(sampling) == 1 else sampling
    quantisers = np.minimum(255, step + np.arange(64) * (step - 1) // 8)
    planes = np.atleast_3d(np.asarray(image.convert("L" if len(sampling) == 1 else "YCbCr"), float))
    blocks = [_blocks(planes[..., n], each, factors, quantisers) for n, each in enumerate(factors)]
    frame = struct.pack(">BHHB", 8, image.height, image.width, len(sampling))
    frame += b"".join(bytes([n + 1, across << 4 | down, 0]) for n, (across, down) in enumerate(sampling))
    return b"\xff\xd8" + segment(0xDB, bytes([0, *quantisers.tolist()])) + segment(marker, frame), blocks


def in_intervals(mcus, restart):
    count = restart or len(mcus)
    return [mcus[start : start + count] for start in range(0, len(mcus), count)]


def scan(intervals, components, selection, restart, codes, padding="1"):
    """A scan with its tables. Each interval has (table, symbol, further bits), where the table may be None."""
    uses = collections.Counter(each[:2] for interval in intervals for each in interval if each[0] is not None)
    tables = {table: _code(table, uses, codes) for table in sorted({table for table, _ in uses})}
    parts = []
    for table, code in tables.items():
        counts = collections.Counter(map(len, code.values()))
        parts.append(segment(0xC4, bytes([table, *[counts[length] for length in range(1, 17)], *code])))
    parts.append(segment(0xDD, struct.pack(">H", restart)))
    selectors = [byte for n in components for byte in (n + 1, 0x11 * n)]
    parts.append(segment(0xDA, bytes([len(components), *selectors, *selection])))
    tables[None] = {None: ""}
    for number, interval in enumerate(intervals):
        bits = "".join(tables[table][symbol] + value for table, symbol, value in interval)
        bits += padding * (-len(bits) % 8)
        if number:
            parts.append(bytes([0xFF, 0xD0 + (number - 1) % 8]))
        parts.append(int(bits, 2).to_bytes(len(bits) // 8, "big").replace(b"\xff", b"\xff\0"))
    return b"".join(parts)


def coded(table, zeros, value):
    size = abs(value).bit_length()
    return table, zeros << 4 | size, format((value - (value < 0)) % (1 << size), f"0{size}b") if size else ""


def _blocks(plane, own, factors, quantisers):
    """(MCUs, blocks, 64) coefficients in zigzag order."""
    (across, down), (widest, tallest) = own, np.max(factors, axis=0)
    plane = np.pad(plane - 128, [(0, -plane.shape[0] % (8 * tallest)), (0, -plane.shape[1] % (8 * widest))], "edge")
    shape = (plane.shape[0] // (8 * tallest), down, 8, tallest // down, -1, across, 8, widest // across)
    squares = plane.reshape(shape).mean(axis=(3, 7)).transpose(0, 3, 1, 4, 2, 5)
    return np.rint((_DCT @ squares @ _DCT.T).reshape(-1, down * across, 64)[..., _ZIGZAG] / quantisers).astype(int)


def _symbols(mcus):
    """(table, symbol, the value's bits). Every component has tables of its own."""
    previous = [0, 0, 0]
    for mcu in mcus:
        for component, blocks in enumerate(mcu):
            for dc, *ac in blocks.tolist():
                yield coded(component, 0, dc - previous[component])
                previous[component], zeros = dc, 0
                for value in ac:
                    if value:
                        yield from [coded(16 + component, 15, 0)] * (zeros // 16)
                        yield coded(16 + component, zeros % 16, value)
                    zeros = 0 if value else zeros + 1
                if zeros:
                    yield coded(16 + component, 0, 0)


def _code(table, uses, kind):
    """Symbol -> bits, in the order of the codes. The code of all ones stays unused."""
    symbols = [symbol for (each, symbol), _ in uses.most_common() if each == table]
    if kind == "long":
        symbols.reverse()
    elif kind != "short":
        np.random.RandomState(kind).shuffle(symbols)
    growth = 1 if kind == "long" else 0.4
    code, used = {}, 0
    for rank, symbol in enumerate(symbols):
        length = min(16, max([1 + int(rank * growth), *map(len, code.values())]))
        while used + (1 << 16 - length) + max(len(symbols) - rank, (1 << 16 - length) // 2) > 1 << 16:
            length += 1
        code[symbol], used = format(used >> 16 - length, f"0{length}b"), used + (1 << 16 - length)
    return code


def chunk(name, body=b""):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def filtered(pixels, filters):
    """(H, W, C) bytes -> a PNG's rows, which take the filters in turn."""
    padded = np.pad(pixels.astype(int), [(1, 0), (1, 0), (0, 0)])
    left, above, corner = neighbours = padded[1:, :-1], padded[:-1, 1:], padded[:-1, :-1]
    paeth = np.choose(np.abs(left + above - corner - np.array(neighbours)).argmin(axis=0), neighbours)
    guesses = [0 * left, left, above, (left + above) // 2, paeth]
    return b"".join(
        bytes([kind]) + (pixels[y] - guesses[kind % 5][y]).astype(np.uint8).tobytes()
        for y, kind in zip(range(len(pixels)), itertools.cycle(filters))
    )


def png(pixels, colour_type, filters=(4,), before=b"", after=b"", piece=1 << 16, compress=zlib.compress):
    """`before` and `after` are chunks around the pixels, which come in chunks of `piece` bytes."""
    header = chunk(b"IHDR", struct.pack(">IIBBxxx", pixels.shape[1], len(pixels), 8, colour_type))
    stream = compress(filtered(pixels, filters))
    pieces = b"".join(chunk(b"IDAT", stream[start : start + piece]) for start in range(0, len(stream), piece))
    return b"\x89PNG\r\n\x1a\n" + header + before + pieces + after + chunk(b"IEND")
