"""Plots with matplotlib. Each function draws on `ax` or a new figure, and returns the axes."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..ir.errors import ShardplanError, brief, suggest
from ..ir.plan import Plan
from . import require
from .model import PlanView
from .units import duration, size

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

_MOST_BARS = 20
_DASHES: tuple[Any, ...] = ("-", "--", ":", "-.", (0, (8, 2, 1, 2, 1, 2)))


def plot_sweep(
    frame: "pd.DataFrame",
    x: str,
    y: str = "seconds",
    by: str | Sequence[str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot column `y` of a sweep against column `x`.

    There is a line for each value of the columns `by`, and of any other setting that the sweep
    varies. A baseline has the colour of its setting, and a line style of its own.
    """
    by_columns = [by] if isinstance(by, str) else list(by or ())
    for column in (x, y, *by_columns):
        if column not in frame.columns:
            raise ShardplanError(
                f"The frame has no column {brief(column)}{suggest(str(column), frame.columns)}; "
                f"use one of {', '.join(frame.columns)}."
            )
    ax, is_number = _axes(ax), frame[x].dtype.kind in "iuf" and not frame[x].hasnans
    places = frame[x] if is_number else frame[x].map(_tick)
    settings = frame.loc[:, : "route" if "route" in frame.columns else x].map(_tick)
    varied = [c for c in settings if settings[c].groupby(places).nunique().max() > 1]
    varied = [c for c in varied if c not in ("ranks", "tensor_bytes", *by_columns)]
    labels = frame[by_columns + varied].map(_tick)
    names = labels.agg(", ".join, axis=1) if len(labels.columns) else places.map(lambda _: y)
    for name, rows in frame.groupby(names, sort=False):
        rows = rows.sort_values(x) if is_number else rows
        ax.plot(places[rows.index], rows[y], marker="o", label=name)
    if "route" in labels.columns and len(labels.columns) > 1:
        handles = _style_by_route(ax, labels.drop_duplicates())
    else:
        handles = ax.get_legend_handles_labels()[0]
    if is_number and frame[x].min() > 0:
        ax.set_xscale("log", base=2)
    if frame[y].min() > 0 and frame[y].max() > 10 * frame[y].min():
        ax.set_yscale("log")
    _label(ax.xaxis, x, is_number)
    _label(ax.yaxis, y, frame[y].dtype.kind in "iuf")
    if len(labels.columns):
        beside: dict[str, Any] = (
            {"loc": "upper left", "bbox_to_anchor": (1, 1)} if len(handles) > 4 else {}
        )
        ax.legend(handles=handles, title=_escaped(", ".join(labels.columns)), **beside)
    return ax


def _style_by_route(ax: "Axes", labels: "pd.DataFrame") -> list["Artist"]:
    """Colour the last lines by setting and dash them by route, and return a legend's entries.

    `labels` has a row for each of those lines.
    """
    from matplotlib.lines import Line2D

    settings = labels.drop(columns="route").agg(", ".join, axis=1)
    colours = {setting: f"C{n}" for n, setting in enumerate(settings.unique())}
    dashes = dict(zip(labels["route"].unique(), itertools.cycle(_DASHES)))
    lines = ax.get_lines()[-len(labels) :]
    for line, setting, route in zip(lines, settings, labels["route"], strict=True):
        line.set(color=colours[setting], linestyle=dashes[route], markersize=3)
    return [
        *(Line2D([], [], color=colour, label=setting) for setting, colour in colours.items()),
        *(Line2D([], [], color="k", linestyle=dash, label=route) for route, dash in dashes.items()),
    ]


def plot_steps(plan: Plan, ax: "Axes | None" = None) -> "Axes":
    """Plot each step's predicted time with each tensor moved alone, the costliest first."""
    view, ax = PlanView(plan), _axes(ax)
    bars: list[tuple[str, float]] = []
    for tensors in view.tensor_groups:
        prefix = f"{view.title_of(tensors)}:\n" if view.has_many else ""
        for number, step in enumerate(tensors.step_views, 1):
            bars.append((f"{prefix}step {number}, {step.title}", step.seconds))
    del bars[_MOST_BARS:]
    ax.barh(range(len(bars)), [seconds for _, seconds in bars])
    ax.set_yticks(range(len(bars)), [_escaped(name) for name, _ in bars])
    if view.has_many and len(bars) > 12:
        ax.tick_params("y", labelsize=120 / len(bars))  # so that labels of two lines fit
    ax.invert_yaxis()
    _label(ax.xaxis, "seconds", True)
    return ax


def plot_traffic(plan: Plan, ax: "Axes | None" = None) -> "Axes":
    """Plot the bytes from each rank to each other as a heat map. Large meshes are binned."""
    view, ax = PlanView(plan), _axes(ax)
    matrix = view.bins.traffic(view.volumes)
    image = ax.imshow(matrix, cmap="Blues", vmin=0, vmax=max(matrix.max(), 1))
    ax.figure.colorbar(image, ax=ax, format=lambda value, _: size(value))
    ticks = range(0, view.bins.count, -(-view.bins.count // 8))
    for axis, role in ((ax.yaxis, "sender"), (ax.xaxis, "receiver")):
        axis.set_ticks(ticks, [str(view.bins.members[tick][0]) for tick in ticks])
        axis.set_label_text(role if view.bins.are_ranks else f"{role}s, from rank")
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    pyplot = require("matplotlib.pyplot", "notebook", "A plot")
    return ax or pyplot.subplots(layout="constrained")[1]


def _label(axis: "Axis", column: str, is_number: bool) -> None:
    title = "predicted time" if column == "seconds" else column.replace("_", " ")
    axis.set_label_text(_escaped(title))
    if is_number and column.endswith(("seconds", "bytes")):
        unit = duration if column.endswith("seconds") else size
        axis.set_major_formatter(lambda value, _: unit(value))


def _tick(value: object) -> str:
    """Format a value as a label. pandas stores a column of ints and None as floats and NaN."""
    if value is None or value != value:
        return "none"
    return _escaped(f"{value:,.0f}" if isinstance(value, float) and value.is_integer() else value)


def _escaped(text: object) -> str:
    """Escape a label. matplotlib reads $...$ as maths, and hides labels that start with "_"."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped
