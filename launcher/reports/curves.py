"""The charts, as inline SVG.

Titles and legends are HTML. So no text of a user's reaches matplotlib, which would read `$` as maths and has
no Chinese glyphs.
"""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator
from numpy.typing import NDArray

from psenet.launcher.reports.history import PALETTE, Run
from psenet.launcher.reports.markup import Html, note, swatch, tag

#: A longer curve is drawn as the means of this many stretches at most, each long enough to calm the noise.
MAX_POINTS = 250
_LEAST_STRETCH = 8
_GREY = "#808896"
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.edgecolor": _GREY,
    "axes.labelcolor": _GREY,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": _GREY,
    "grid.alpha": 0.2,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "ytick.major.size": 0,
    "lines.linewidth": 1.5,
}


@dataclass(frozen=True)
class _Line:
    label: str
    colour: str
    steps: NDArray[np.float64]
    values: NDArray[np.float64]
    #: As matplotlib spells it.
    style: str = "-"


def curves(runs: Sequence[Run]) -> Html:
    charts = {
        "Loss": _training(runs, loss="total", loss_text="text", loss_kernel="kernels"),
        "Hmean": _evaluations(runs),
        "Learning rate": _training(runs, lr=""),
        "Images a second": _training(runs, images_per_second=""),
        "Text IoU in training": _training(runs, iou_text=""),
        "Kernel IoU in training": _training(runs, iou_kernel=""),
    }
    figures = [_chart(title, list(lines), runs) for title, lines in charts.items()]
    hints = ["The horizontal axis counts steps."]
    if any(run.restarts for run in runs):
        hints.append("A dotted line marks a restart.")
    if any(len(run.columns["step"]) > MAX_POINTS for run in runs):
        hints.append("Curves are means over stretches of steps, and the shading spans each stretch's values.")
    return tag("section", tag("h2", "Curves"), note(" ".join(hints)), tag("div", figures, class_="charts"))


def _training(runs: Sequence[Run], **labels: str) -> Iterator[_Line]:
    """One run shows all these columns, and several show the first."""
    if len(runs) > 1:
        lines = [(run, next(iter(labels)), run.name, run.colour) for run in runs]
    else:
        lines = [(runs[0], *column, colour) for column, colour in zip(labels.items(), PALETTE, strict=False)]
    for run, key, label, colour in lines:
        known = np.isfinite(run.columns[key])
        if known.any():
            yield _Line(label, colour, run.columns["step"][known], run.columns[key][known])


def _evaluations(runs: Sequence[Run]) -> Iterator[_Line]:
    def line(run: Run, split: str, key: str, label: str, colour: str) -> _Line:
        steps, values = np.array([(row["step"], row[key]) for row in run.scores(split)], float).T
        return _Line(label, colour, steps, values, "o-" if split == "val" else "D--")

    for run in runs:
        splits = [split for split in ("val", "test") if run.scores(split)]
        if len(runs) > 1:
            yield from (line(run, split, "hmean", f"{run.name} ({split})", run.colour) for split in splits[:1])
            continue
        wanted = [(split, key) for split in splits[:1] for key in ("hmean", "precision", "recall")]
        wanted += [(split, "hmean") for split in splits[1:]]
        for (split, key), colour in zip(wanted, PALETTE, strict=False):
            yield line(run, split, key, f"{split} {key}", colour)


def _chart(title: str, lines: Sequence[_Line], runs: Sequence[Run]) -> Html:
    legend = tag("span", (swatch(line.colour, line.label) for line in lines if line.label), class_="legend")
    plot = _plot(title, lines, runs) if lines else tag("p", "Nothing is recorded yet.", class_="empty")
    return tag("figure", tag("figcaption", tag("h3", title), legend), plot, class_="card")


def _plot(title: str, lines: Sequence[_Line], runs: Sequence[Run]) -> Html:
    # The salt keeps ids apart between charts, and the same from one report to the next.
    with matplotlib.style.context(["default", _STYLE, {"svg.hashsalt": title}]):
        figure = Figure(figsize=(5.6, 2.6))
        axes = figure.add_axes((0.1, 0.1, 0.87, 0.86))
        for line in reversed(lines):  # the first lies on top
            _draw(axes, line)
        for run in runs:
            colour = run.colour if len(runs) > 1 else _GREY
            marks = axes.vlines(run.restarts, 0, 1, colour, ":", transform=axes.get_xaxis_transform(), linewidth=1.2)
            marks.set_gid("restarts" if run.restarts else None)
        axes.set_xlim(0, 1.02 * max(1, *(run.step for run in runs)))
        axes.set_ylim(0, 1.05 * max(line.values.max() for line in lines) or 1)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{step:,.0f}"))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))
        figure.savefig(file := io.StringIO(), format="svg", transparent=True)
    return _inline(file.getvalue(), title)


def _draw(axes: Axes, line: _Line) -> None:
    steps, values = line.steps, line.values
    if len(steps) > MAX_POINTS:
        starts = np.linspace(0, len(steps), min(MAX_POINTS, len(steps) // _LEAST_STRETCH), endpoint=False).astype(int)
        lengths = np.diff(starts, append=len(steps))
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        steps, values = (np.add.reduceat(column, starts) / lengths for column in (steps, values))
        axes.fill_between(steps, low, high, color=line.colour, alpha=0.16, linewidth=0)
    style = "o" if len(steps) == 1 and line.style == "-" else line.style
    axes.plot(steps, values, style, color=line.colour, markersize=4, clip_on=False)


def _inline(document: str, title: str) -> Html:
    """Drops the prologue and the metadata, and lets the page set the size and the font."""
    view = document.partition('viewBox="')[2].partition('"')[0]
    drawing = document.partition("</metadata>")[2].rpartition("</svg>")[0]
    drawing = re.sub(r"\s+", " ", re.sub(r"font-family: [^;\"]*;?", "", drawing))
    return tag("svg", Html(drawing), viewBox=view, role="img", aria_label=title)
