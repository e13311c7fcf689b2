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
    """A line for each value of `by`, which defaults to all that a sweep varies beside `x`."""
    for column in (x, y, *[by] * (by is not None)):
        if column not in frame.columns:
            raise ShardplanError(
                f"The frame has no column {brief(column)}{suggest(str(column), frame.columns)}; "
                f"use one of {', '.join(frame.columns)}."
            )
    ax, frame = _axes(ax), frame.assign(**{x: frame[x].fillna("none")})
    settings = frame.loc[:, : "route" if "route" in frame.columns else x].astype(str)
    varied = [c for c in settings if settings[c].groupby(frame[x]).nunique().max() > 1]
    varied = [by] if by else [c for c in varied if c not in ("ranks", "tensor_bytes")]
    labels = frame[varied].map(str).agg(", ".join, axis=1) if varied else [y] * len(frame)
    is_number = frame[x].dtype.kind in "iuf"
    for label, rows in frame.groupby(labels, sort=False):
        rows = rows.sort_values(x) if is_number else rows
        places = rows[x] if is_number else rows[x].map(_plain)
        ax.plot(places, rows[y], marker="o", label=_plain(label))
    if is_number and frame[x].min() > 0:
        ax.set_xscale("log", base=2)
    if frame[y].min() > 0 and frame[y].max() > 10 * frame[y].min():
        ax.set_yscale("log")
    for axis, column in ((ax.xaxis, x), (ax.yaxis, y)):
        _label(axis, column, frame[column].dtype.kind in "iuf")
    if varied:
        ax.legend(title=_plain(", ".join(varied)))
    return ax


def plot_steps(plan: Plan, ax: Any = None) -> Any:
    """The predicted time of each step alone. For a model, the costliest tensors come first."""
    view, ax = PlanView(plan), _axes(ax)
    bars = [
        (f"{family.title}: " * view.has_many + f"{number} {stage.kind}", stage.seconds)
        for family in view.families
        for number, stage in enumerate(family.stages, 1)
    ][:_MOST_BARS]
    ax.barh(range(len(bars)), [seconds for _, seconds in bars])
    ax.set_yticks(range(len(bars)), [_plain(name) for name, _ in bars])
    ax.invert_yaxis()
    _label(ax.xaxis, "seconds", True)
    return ax


def plot_traffic(plan: Plan, ax: Any = None) -> Any:
    """The bytes from each rank, or group of ranks, to each."""
    view, ax = PlanView(plan), _axes(ax)
    image = ax.imshow(view.traffic(view.loads, view.sides), cmap="Blues", vmin=0)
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


def _plain(text: object) -> str:
    """matplotlib reads what lies between dollar signs as mathematics, and hides a label from _."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped
