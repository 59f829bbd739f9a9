"""Draws curves. A job's text never enters a drawing: titles and legends are the page's."""

from __future__ import annotations

import base64
import io
import math
import warnings
from dataclasses import dataclass
from typing import Any, Callable, Sequence

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from trainlaunch.model.record import Record

# They can be told apart with the common kinds of colour blindness.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#7a5195", "#8c6d31", "#333333")
_BLAMED, _BAND, _MEDIAN = "#c62828", "#d5dbe3", "#55606e"
_STYLE = {
    # Text stays text, and the same job gives the same bytes.
    "svg.fonttype": "none",
    "svg.hashsalt": "trainlaunch",
    "font.size": 9,
    "axes.edgecolor": "#9aa4b1",
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": "#eceff3",
    **dict.fromkeys(("axes.labelcolor", "xtick.color", "ytick.color"), "#55606e"),
}
_TIME_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60))
_BUCKETS, _FEW_POINTS = 200, 30
# Beyond it, an axis's own arithmetic would overflow.
_LARGEST_DRAWN = 1e300


@dataclass(frozen=True)
class Line(Record):
    """One curve of a chart."""

    label: str
    x: Sequence[float]
    #: NaN leaves a gap.
    y: Sequence[float]
    #: Why it is drawn by itself even among many, such as "highest".
    remark: str = ""
    is_blamed: bool = False


@dataclass(frozen=True)
class Chart(Record):
    """A drawn chart, and its legend."""

    #: A data: address.
    image: str
    #: Colours and labels.
    legend: Sequence[tuple[str, str]]


def over_time(
    lines: Sequence[Line],
    seconds: float,
    restarts: Sequence[float],
    say: Callable[[float], str] | None,
    since: str = "start",
) -> Chart:
    """The x values are seconds. With ``say``, the y values are amounts, and are drawn from 0."""
    unit, size = next((u for u in _TIME_UNITS if seconds > 3 * u[1]), ("seconds", 1))

    def finish(axes: Any) -> None:
        for time in restarts:
            axes.axvline(time / size, color=_MEDIAN, linestyle=":", linewidth=1)
        axes.set_xlim(0, max(seconds, 1) / size)
        if say:
            axes.set_ylim(0, max(axes.dataLim.y1 * 1.08, 1))
        words = say or "{:.7g}".format
        axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: words(y) if y else "0"))
        axes.set_xlabel(f"{unit} since the {since}")

    return _chart(lines, size, finish)


def in_order(lines: Sequence[Line]) -> Chart:
    """The x values count the y values."""

    def finish(axes: Any) -> None:
        axes.xaxis.set_major_locator(
            MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        )
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.7g}"))
        axes.set_xlabel("values, in the order of the log")

    return _chart(lines, 1, finish)


def sparkline(line: Line, seconds: float, top: float, *, keep_peaks: bool) -> str:
    """An SVG path in a box of 100 by 20. A figure for each of 512 ranks would take minutes."""
    x, y = np.asarray(line.x) / max(seconds, 1), np.asarray(line.y, float) / (top or 1)
    starts = np.unique(np.floor(x * 33), return_index=True)[1]
    if keep_peaks:
        y = np.fmax.reduceat(y, starts)
    else:
        counts = np.add.reduceat(~np.isnan(y), starts)
        y = np.add.reduceat(np.nan_to_num(y), starts) / np.where(counts, counts, np.nan)
    path, after_gap = [], True
    for across, up in zip(x[starts].tolist(), y.tolist()):
        if not math.isnan(up):
            point = f"{100 * across:.0f} {19 - 18 * up:.0f}"
            # A point by itself shows as a dot.
            path.append(f"M{point}h0" if after_gap else f"L{point}")
        after_gap = math.isnan(up)
    return "".join(path)


def _chart(lines: Sequence[Line], x_unit: float, finish: Callable[[Any], None]) -> Chart:
    """Draws a chart.

    Few lines get a colour each. Many become a band, with the remarkable ones on top.
    """
    points = [(np.asarray(line.x) / x_unit, _drawable(line.y)) for line in lines]
    is_crowded = len(lines) > len(_COLOURS)
    colours, legend = iter(_COLOURS), []
    # The user's matplotlibrc has no say.
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(4.4, 2.3), layout="constrained")
        axes = figure.subplots()
        if is_crowded:
            _draw_band(axes, points)
            legend += [(_BAND, f"all {len(lines):,}"), (_MEDIAN, "median")]
        for line, (x, y) in zip(lines, points):
            if is_crowded and not (line.remark or line.is_blamed):
                continue
            colour = _BLAMED if line.is_blamed else next(colours)
            remarks = [line.remark if is_crowded else "", "failed" if line.is_blamed else ""]
            remark = ", ".join(filter(None, remarks))
            legend.append((colour, f"{line.label} ({remark})" if remark else line.label))
            axes.plot(
                *_thinned(x, y),
                color=colour,
                linewidth=1.3 if len(x) < _BUCKETS else 0.7,
                marker="." if len(x) < _FEW_POINTS else "",
                zorder=4 if line.is_blamed else 3,
            )
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        finish(axes)
        nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(svg := io.BytesIO(), format="svg", metadata=nothing)
    return Chart(f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}", legend)


def _drawable(values: Sequence[float]) -> Any:
    y = np.asarray(values, float)
    return np.where(np.abs(y) < _LARGEST_DRAWN, y, np.nan)


def _draw_band(axes: Any, points: Sequence[tuple[Any, Any]]) -> None:
    first, last = min(x[0] for x, _ in points), max(x[-1] for x, _ in points)
    grid = np.linspace(first, last, _BUCKETS)
    table = [np.interp(grid, x, y, left=np.nan, right=np.nan) for x, y in points]
    with warnings.catch_warnings():
        # Between two attempts there are no values.
        warnings.simplefilter("ignore", RuntimeWarning)
        low, median, high = np.nanpercentile(table, [0, 50, 100], axis=0)
    axes.fill_between(grid, low, high, color=_BAND, linewidth=0, zorder=2)
    axes.plot(grid, median, color=_MEDIAN, linewidth=1.3, zorder=5)


def _thinned(x: Any, y: Any) -> tuple[Any, Any]:
    """Keeps the ends, and the lowest and highest point of each bucket, so that no spike is lost."""
    if len(x) <= 4 * _BUCKETS:
        return x, y
    kept = {0, len(x) - 1}
    for bucket in np.array_split(np.arange(len(x)), _BUCKETS):
        is_gap = np.isnan(y[bucket]).all()
        kept.update(bucket[[0] if is_gap else [np.nanargmin(y[bucket]), np.nanargmax(y[bucket])]])
    return x[sorted(kept)], y[sorted(kept)]
