"""What each policy, inference method, model and arm is called in a figure, and how it looks."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import LinearSegmentedColormap, to_hex

Look = dict[str, Any]
"""Keyword arguments for matplotlib, each of its own type."""
LineStyle = str | tuple[float, tuple[float, ...]]
Looks = dict[str, Look]


class _Known(NamedTuple):
    words: str
    colour: str
    line: LineStyle
    marker: str


_KNOWN = {
    # Policies
    "greedy": _Known("Greedy", "#888888", ":", "v"),
    "epsilon": _Known("ε-greedy", "#D6604D", "--", "s"),
    "decaying": _Known("Decaying ε-greedy", "#762A83", (0, (3, 1, 1, 1, 1, 1)), "D"),
    "ucb": _Known("UCB", "#2166AC", "-.", "^"),
    "thompson": _Known("Thompson", "#4DAC26", "-", "o"),
    "ordinal": _Known("Ordinal Thompson", "#E08214", (0, (7, 1.5)), "P"),
    "ordinal-greedy": _Known("Ordinal greedy", "#5C3A00", (0, (4, 1, 1, 1)), "d"),
    "oracle": _Known("Oracle", "#000000", (0, (1, 0.8)), "*"),
    "fixed": _Known("Fixed choice", "#8C510A", (0, (2, 3)), "X"),
    "uniform": _Known("Uniformly random", "#9DB4C8", (0, (4, 4)), "h"),
    "clinical": _Known("Clinical formula", "#01665E", (0, (5, 3)), "<"),
    "pharmacogenetic": _Known("Pharmacogenetic formula", "#C51B7D", (0, (6, 1, 1, 1)), ">"),
    # Inference methods
    "laplace": _Known("Laplace", "#12B5D6", "-", "o"),
    "nuts": _Known("NUTS", "#14144B", "--", "v"),
    "ep": _Known("Expectation propagation", "#D9B000", "-.", "s"),
    "variational": _Known("Variational", "#F768A1", ":", "^"),
    "nested": _Known("Nested Laplace", "#7F0A2A", (0, (3, 1, 1, 1, 1, 1)), "D"),
    "svi": _Known("Stochastic variational", "#75750A", (0, (2, 3)), "P"),
    "smc": _Known("SMC", "#1B7837", (0, (5, 3)), "*"),
    "conjugate": _Known("Exact posterior", "#3F6470", (0, (7, 1.5)), "X"),
    # Models
    "logistic model": _Known("Logistic model", "#9C8CF0", "-", "o"),
    "ordinal model": _Known("Ordinal model", "#B33A00", (0, (7, 1.5)), "P"),
}
_ALIASES = {"nestedlaplace": "nested"} | {each.words.lower(): key for key, each in _KNOWN.items()}
# The three lengths share no factor, so no two of the first 396 names look alike.
_SPARE_COLOURS = (
    *("#D633D6", "#5A4FCF", "#E3242B", "#A67C00", "#009E8E", "#6BAED6"),
    *("#2F4F1F", "#FF9478", "#4A4A4A", "#C49BD9", "#A9B800"),
)
_LINES = ("-", "--", "-.", ":")
# No name above has any of these dashes or marks, so a user's own stays apart in greyscale too.
_SPARE_LINES = (0, (11, 2)), (0, (1, 1, 1, 3)), (0, (8, 1.5, 3, 1.5)), (0, (2, 0.8))
_MARKERS = "p8Hx+1234"
_ARM_RAMP = LinearSegmentedColormap.from_list("arms", ["#D6A77A", "#A3617A", "#40263F"])


def looks(names: Iterable[object]) -> Looks:
    """The colour, line style and marker that the plots give to each name.

    The policies of the commands and the inference methods, such as `"thompson"` and `"NUTS"`, look
    the same in every figure. Other names take spare colours, in the order given.

    Args:
        names: The policies or fits that share a figure.

    Returns:
        For each name, `color`, `linestyle` and `marker`, as `Axes.plot` takes them.

    Examples:
        >>> pb.plots.looks(["thompson"])
        {'thompson': {'color': '#4DAC26', 'linestyle': '-', 'marker': 'o'}}
    """
    spare = zip(*map(itertools.cycle, (_SPARE_COLOURS, _SPARE_LINES, _MARKERS)), strict=False)
    unused = dict(_KNOWN)
    styles = {}
    for name in map(str, names):
        if known := unused.pop(_ALIASES.get(name.lower(), name.lower()), None):
            styles[name] = _look(known.colour, known.line, known.marker)
        else:
            styles[name] = _look(*next(spare))
    return styles


def arm_looks(arms: Iterable[object]) -> Looks:
    """Arms run from light to dark in their order, in tones that nothing else has."""
    names = list(map(str, arms))
    shades = _ARM_RAMP(np.linspace(1, 0, len(names))[::-1])
    each = zip(names, shades, itertools.cycle(_LINES), itertools.cycle("os^vPX"))
    return {name: _look(to_hex(shade), line, marker) for name, shade, line, marker in each}


def _look(colour: str, line: LineStyle, marker: str) -> Look:
    return {"color": colour, "linestyle": line, "marker": marker}


def unmarked(look: Look) -> Look:
    return {"color": look["color"], "linestyle": look["linestyle"]}


def words(name: object) -> str:
    """A command's key in words. Any other name is the user's, and stays as it is."""
    key = str(name)
    if key.startswith("fixed:"):
        return f"Always {key.removeprefix('fixed:')}"
    return _KNOWN[key].words if key in _KNOWN else key
