"""Small ICC profiles, built from published primaries, and the sRGB values that they call for."""

import struct

import numpy as np

D50 = (0.9642, 1.0, 0.8249)
# Rows are red, green and blue in XYZ, adapted to D50.
SRGB = np.array([(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)])
ADOBE_RGB = np.array([(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)])
DISPLAY_P3 = np.array([(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)])
GAMMA = 563 / 256


def _xyz(values):
    return b"XYZ \0\0\0\0" + struct.pack(">3i", *[round(value * 65536) for value in values])


def _curve(gamma):
    return b"curv\0\0\0\0" + struct.pack(">IH2x", 1, round(gamma * 256))


def _profile(kind, space, tags):
    tags = {b"wtpt": _xyz(D50), **tags}
    start = 132 + 12 * len(tags)
    table = struct.pack(">I", len(tags))
    data = b""
    for name, content in tags.items():
        table += name + struct.pack(">II", start + len(data), len(content))
        data += content
    header = struct.pack(">I4xI", start + len(data), 0x02100000) + kind + space + bytes(12) + b"acsp" + bytes(28)
    return (header + _xyz(D50)[8:]).ljust(128, b"\0") + table + data


def rgb_profile(primaries, curve=None):
    colours = {letter + b"XYZ": _xyz(row) for letter, row in zip((b"r", b"g", b"b"), primaries)}
    curves = dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), curve or _curve(GAMMA))
    return _profile(b"mntr", b"RGB XYZ ", {**colours, **curves})


def linear_grey_profile():
    return _profile(b"mntr", b"GRAYXYZ ", {b"kTRC": _curve(1)})


def colourless_cmyk_profile():
    """Returns a profile in which coloured inks print as Lab (50, 0, 0), which is 119 in sRGB."""
    identity = struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    ramp = bytes(range(256))
    paper = bytes((255, 128, 128))
    grey = bytes((128, 128, 128))
    black = bytes((0, 128, 128))
    corners = paper + black + (grey + black) * 7  # Each mix of the coloured inks comes without and with black.
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + corners + ramp * 3
    return _profile(b"prtr", b"CMYKLab ", {b"A2B0": table})


def in_srgb(colour, primaries):
    """Returns the sRGB levels of a colour that is stored with these primaries."""
    linear = ((np.array(colour) / 255) ** GAMMA @ primaries @ np.linalg.inv(SRGB)).clip(0, 1)
    return 255 * np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
