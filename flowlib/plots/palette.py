"""One colour for each method, the same in every figure.

The main methods take Okabe and Ito's colour-blind-safe set. Every colour shows on a white and on
a near-black page, and figures name each method too, so colour is never the only cue.
"""

import zlib

from matplotlib.colors import LinearSegmentedColormap, to_rgba

INK = "#797979"  # text and axes: the grey with equal contrast on both pages

COLOURS = {
    "truth": "#8c8c8c",
    "NUTS": "#e69f00",
    "NeuTra": "#009e73",
    "infer": "#785ef0",
    "mistake": "#d55e00",
    "flow matching": "#0072b2",
    "by hand": "#d9534f",
    "optimal": "#009e9e",
    "reflow": "#a855c8",
    "score matching": "#b8860b",
    "BNAF": "#cc79a7",
    "IAF": "#56b4e9",
    "planar": "#c4b000",
    "radial": "#dc267f",
    "coupling": "#a0622d",
    "spline": "#2fc9a8",
}


def colour(method: str) -> str:
    """A method's colour, as text such as "#e69f00".

    Args:
        method: A key of `COLOURS`. Any other name gets one of the same colours, and always the
            same one.
    """
    if method in COLOURS:
        return COLOURS[method]
    choices = [value for name, value in COLOURS.items() if name != "truth"]
    checksum = zlib.crc32(str(method).encode())  # Python's `hash` differs between processes
    return choices[checksum % len(choices)]


def shades(method: str) -> LinearSegmentedColormap:
    """A colour map from transparent to a method's colour, so that zero is the page in either theme.

    Args:
        method: As for `colour`.
    """
    transparent = to_rgba(colour(method), alpha=0)
    opaque = to_rgba(colour(method), alpha=1)
    return LinearSegmentedColormap.from_list(method, [transparent, opaque])
