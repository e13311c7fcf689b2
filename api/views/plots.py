"""Small matplotlib plots. Each draws on `ax`, or on a new figure, and returns the axes."""

from typing import Any

from ..extras import require
from ..ir.errors import ShardplanError, brief, suggest
from ..ir.plan import Plan
from .model import PlanView
from .units import duration, size

_MOST_BARS = 20


def plot_sweep(
    frame: Any, x: str, y: str = "seconds", by: str | None = None, ax: Any = None
) -> Any:
    """A line for each value of `by` and of whatever else a sweep varies beside `x`."""
    for column in (x, y, *[by] * (by is not None)):
        if column not in frame.columns:
            raise ShardplanError(
                f"The frame has no column {brief(column)}{suggest(str(column), frame.columns)}; "
                f"use one of {', '.join(frame.columns)}."
            )
    ax, is_number = _axes(ax), frame[x].dtype.kind in "iuf" and frame[x].notna().all()
    places = frame[x] if is_number else frame[x].map(_tick)
    settings = frame.loc[:, : "route" if "route" in frame.columns else x].map(_tick)
    varied = [c for c in settings if settings[c].groupby(places).nunique().max() > 1]
    varied = [c for c in varied if c not in ("ranks", "tensor_bytes", by)]
    labels = frame[[by] * (by is not None) + varied].map(_tick)
    names = labels.agg(", ".join, axis=1) if len(labels.columns) else places.map(lambda _: y)
    for name, rows in frame.groupby(names, sort=False):
        rows = rows.sort_values(x) if is_number else rows
        ax.plot(places[rows.index], rows[y], marker="o", label=name)
    if is_number and frame[x].min() > 0:
        ax.set_xscale("log", base=2)
    if frame[y].min() > 0 and frame[y].max() > 10 * frame[y].min():
        ax.set_yscale("log")
    _label(ax.xaxis, x, is_number)
    _label(ax.yaxis, y, frame[y].dtype.kind in "iuf")
    if len(labels.columns):
        ax.legend(title=_plain(", ".join(labels.columns)))
    return ax


def plot_steps(plan: Plan, ax: Any = None) -> Any:
    """The predicted time of each step alone. For a model, the costliest tensors come first."""
    view, ax = PlanView(plan), _axes(ax)
    bars = [
        (
            f"{view.title_of(tensors)}:\n" * view.has_many + f"step {number}, {step_view.title}",
            step_view.seconds,
        )
        for tensors in view.tensor_groups
        for number, step_view in enumerate(tensors.step_views, 1)
    ][:_MOST_BARS]
    ax.barh(range(len(bars)), [seconds for _, seconds in bars])
    ax.set_yticks(range(len(bars)), [_plain(name) for name, _ in bars])
    if view.has_many and len(bars) > 12:
        ax.tick_params("y", labelsize=120 / len(bars))  # so that labels of two lines fit
    ax.invert_yaxis()
    _label(ax.xaxis, "seconds", True)
    return ax


def plot_traffic(plan: Plan, ax: Any = None) -> Any:
    """The bytes from each rank, or group of ranks, to each."""
    view, ax = PlanView(plan), _axes(ax)
    matrix = view.traffic(view.volumes, view.sides)
    image = ax.imshow(matrix, cmap="Blues", vmin=0, vmax=max(matrix.max(), 1))
    ax.figure.colorbar(image, ax=ax, format=lambda value, _: size(value))
    ticks = range(0, view.sides.count, -(-view.sides.count // 8))
    for axis, role in ((ax.yaxis, "sender"), (ax.xaxis, "receiver")):
        axis.set_ticks(ticks, [str(view.sides.members[tick][0]) for tick in ticks])
        axis.set_label_text(role if view.sides.are_ranks else f"{role}s, from rank")
    return ax


def _axes(ax: Any) -> Any:
    return (
        ax or require("matplotlib.pyplot", "notebook", "A plot").subplots(layout="constrained")[1]
    )


def _label(axis: Any, column: str, is_number: bool) -> None:
    axis.set_label_text(
        _plain("predicted time" if column == "seconds" else column.replace("_", " "))
    )
    for ending, unit in (("seconds", duration), ("bytes", size)):
        if is_number and column.endswith(ending):
            axis.set_major_formatter(lambda value, _, unit=unit: unit(value))


def _tick(value: object) -> str:
    """pandas turns a column of whole numbers and None into floats and NaN."""
    if value is None or value != value:
        return "none"
    return _plain(f"{value:,.0f}" if isinstance(value, float) and value.is_integer() else value)


def _plain(text: object) -> str:
    """matplotlib reads what lies between dollar signs as mathematics, and hides a label from _."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped
