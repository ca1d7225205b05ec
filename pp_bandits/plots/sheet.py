"""A plot's panels, on a new figure or a user's axes, with its heading, letters and legend."""

import itertools
import math
import string
import textwrap
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.container import Container
from matplotlib.figure import Figure
from numpy.typing import NDArray

Panels = Axes | Sequence[Axes] | NDArray[np.object_]
Legend = list[tuple[str, Artist]]
"""Each entry's text, and what it stands beside."""
WIDTH = 6.8
LETTERS_AN_INCH = 14
LINE_HEIGHT = 0.17
MOST_BESIDE = 16
_UNHIDDEN = "\N{ZERO WIDTH SPACE}"
"""matplotlib leaves a label that starts with an underscore out of a legend."""


def rows_for(count: int, columns: int) -> int:
    return math.ceil(count / columns)


def with_interval(label: str, bands: bool, between: str = " ") -> str:
    """An axis label, which says what the bands are if there are any."""
    return f"{label}{between}(95% interval)" if bands else label


def literal(text: object, width: int | None = None) -> str:
    """Users' text, which matplotlib would read as mathematics between dollar signs."""
    lines = str(text).split("\n")
    wrapped = [textwrap.fill(line, width) for line in lines] if width else lines
    return "\n".join(wrapped).replace("$", r"\$")


def from_zero(axes: Axes, axis: Literal["x", "y"], up_to: float = 0) -> None:
    """Start an axis at 0. Fixed limits would collapse it if a user made its scale logarithmic."""
    axes.update_datalim([(0, 0), (up_to, up_to)], updatex=axis == "x", updatey=axis == "y")
    getattr(axes.patch.sticky_edges, axis).extend([0, up_to])
    axes.autoscale(axis=axis)


class Sheet:
    """`count` panels in rows of `columns`, `height` inches in all before the heading and legend.

    `grid` goes to `Figure.subplots`. With `ax`, the layout and the letters are the user's affair.
    """

    def __init__(
        self,
        ax: Panels | None,
        count: int = 1,
        *,
        columns: int | None = None,
        height: float = 3.4,
        width: float = WIDTH,
        **grid: Any,
    ) -> None:
        self.is_ours = ax is None
        self._has_margin = count == 1
        if ax is None:
            self._columns = columns = min(columns or count, count)
            self.figure = Figure(figsize=(width, height), layout="constrained")
            cells = self.figure.subplots(rows_for(count, columns), columns, squeeze=False, **grid)
            self.panels: list[Axes] = cells.ravel().tolist()
            while len(self.panels) > count:
                self.panels.pop().remove()
        else:
            self.panels = np.ravel(np.array(ax, object)).tolist()
            if len(self.panels) != count or not all(isinstance(p, Axes) for p in self.panels):
                wanted = "one matplotlib Axes" if count == 1 else f"{count} matplotlib Axes"
                raise ValueError(f"ax must be {wanted}, one for each panel of this plot")
            self.figure = self.panels[0].figure.figure

    def label(self, *, x: str, y: str = "") -> None:
        """Label the axes that all panels share; on our own figure, only round the outside."""
        bottom = left = self.panels
        if self.is_ours and len(self.panels) > 1:
            # `supxlabel` would take the legend's place.
            bottom = self.panels[-self._columns :]
            left = []
            if y:
                self.figure.supylabel(y)
        for axes in bottom:
            axes.set_xlabel(x)
        if y:
            for axes in left:
                axes.set_ylabel(y)

    def finish(
        self,
        title: str | None,
        *,
        setting: str = "",
        omitted: Sequence[str] = (),
        names: Sequence[str] = (),
        legend: Collection[tuple[str, Artist | Container]] = (),
        legend_title: str | None = None,
    ) -> Figure:
        """`setting` goes under the title, `names` over the panels; `legend` is (text, handle).

        `omitted` says what the figure leaves out, and is shown with or without a title.
        """
        heading = f"{title}\n{setting}".strip() if title else ""
        if self.is_ours:
            heading = "\n".join([heading, *omitted]).strip()
        elif omitted:
            # A user's `set_title` would erase it from the heading.
            legend_title = literal("\n".join(omitted), 36)
        lettered = self.is_ours and len(self.panels) > 1
        names = [*names, *[""] * (len(self.panels) - len(names))]
        for axes, letter, name in zip(self.panels, _letters(), names, strict=False):
            room = int(LETTERS_AN_INCH * 1.1 * axes.bbox.width / self.figure.dpi) + 4
            if lettered:
                # A given height spares matplotlib a search that takes most of the drawing.
                axes.set_title(literal(f"({letter}) {name}", room), loc="left", y=1, pad=4)
                # The factor of very large or small ticks would lie under the letter.
                axes.yaxis.get_offset_text().set(horizontalalignment="right", x=-0.02)
            elif heading and not self.is_ours and axes is self.panels[0]:
                axes.set_title(literal(f"{heading}\n{name}".strip(), room))
            elif name:
                axes.set_title(literal(name, room))
        if heading and self.is_ours:
            text = literal(heading, int(0.95 * LETTERS_AN_INCH * self.figure.get_figwidth()))
            self.figure.suptitle(text)
            self._lengthen(text.count("\n") + 1)
        if legend:
            self._legend(legend, legend_title)
        return self.figure

    def _legend(
        self, entries: Collection[tuple[str, Artist | Container]], title: str | None
    ) -> None:
        texts = [literal(text, 28) for text, _ in entries]
        handles: list[Any] = [handle for _, handle in entries]
        # So that a user who adds a labelled line, and calls `legend` again, keeps these entries.
        for handle, text in zip(handles, texts, strict=True):
            handle.set_label(_UNHIDDEN + text if text.startswith("_") else text)
        lines = [line for text in texts for line in text.split("\n")]
        if not self.is_ours:
            for handle, text in zip(*self.panels[0].get_legend_handles_labels(), strict=True):
                if text.removeprefix(_UNHIDDEN) not in texts:
                    handles.append(handle)
                    texts.append(text)
            # Inside a panel, an entry without a frame could pass for data.
            self.panels[0].legend(handles, texts, title=title, title_fontsize="small", frameon=True)
        elif self._has_margin and len(lines) <= MOST_BESIDE:
            self.panels[0].legend(
                handles, texts, title=title, loc="center left", bbox_to_anchor=(1, 0.5)
            )
        else:
            room = LETTERS_AN_INCH * self.figure.get_figwidth()
            fits_a_row = sum(len(line) + 7 for line in lines) <= room
            columns = len(texts) if fits_a_row else int(room // (max(map(len, lines)) + 7))
            self.figure.legend(
                handles, texts, loc="outside lower center", ncols=columns, title=title
            )
            self._lengthen(rows_for(len(lines), columns) + 1)

    def _lengthen(self, lines: int) -> None:
        self.figure.set_figheight(self.figure.get_figheight() + LINE_HEIGHT * lines)


def _letters() -> Iterator[str]:
    for length in itertools.count(1):
        yield from map("".join, itertools.product(string.ascii_lowercase, repeat=length))
