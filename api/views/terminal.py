"""Plans and layouts as text. Nothing depends on colour, and all of it fits 80 columns."""

import math
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ..ir.layout.layout import Layout
from ..ir.topology import Topology
from . import facts
from .comparison import HEADER, Comparison, notes_on, rows_of, verdict
from .grid import Grid, legend
from .model import PlanView, TensorGroup, shape_text
from .reasons import Rejected
from .units import counted, duration, size

_MOST_GROUPS = 12
_ROWS, _COLUMNS, _NARROW_COLUMNS = 8, 4, 8


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> Table:
    """Columns past the first `text_columns` hold numbers. Cells are never read as markup."""
    result = Table(box=None, pad_edge=False, show_header=any(header))
    for number, title in enumerate(header):
        is_text = number < text_columns
        result.add_column(
            Text(title),
            justify="left" if is_text else "right",
            overflow="fold",
            no_wrap=not is_text,
        )
    for row in rows:
        result.add_row(*map(Text, row))
    return result


def lines(texts: Iterable[str], style: str = "") -> list[Text]:
    return [Text(text, style, overflow="fold") for text in texts]


def describe(view: PlanView, comparison: Comparison | None = None) -> RenderableType:
    parts: list[RenderableType] = [*lines(facts.heading(view)), ""]
    for tensors in view.tensor_groups[:_MOST_GROUPS]:
        if view.has_many:
            parts += _group_heading(tensors)
        parts += [_steps(tensors), *lines(facts.how_steps_run(tensors))]
        if view.has_many:
            parts.append("")
    if view.plan.cost.total_bytes:
        parts += lines([facts.ON_NCCL])
    if rest := view.tensor_groups[_MOST_GROUPS:]:
        count, sent = sum(len(f.names) for f in rest), sum(f.total_bytes for f in rest)
        parts.append(f"And {counted(count, 'more tensor')}, which send {size(sent)}.")
    header, *totals = facts.totals(view)
    results = (text for tensors in view.tensor_groups for text in facts.spelt(tensors))
    parts += [*lines(facts.pace(view) + facts.glossary(results)), "", table(header, totals)]
    parts += [*lines(facts.on_the_floor(view)), ""]
    if comparison:
        parts += [*lines(verdict(comparison)), ""]
    return Group(*parts, *_estimate(view))


def _group_heading(tensors: TensorGroup) -> list[Text]:
    count = f"{len(tensors.names):,} x " * (len(tensors.names) > 1)
    start = f"{count}{tensors.form} from {tensors.first.source.layout}"
    return [
        *lines([tensors.title], "bold"),
        *lines([f"{start}; sends {size(tensors.total_bytes)}"]),
    ]


def _steps(tensors: TensorGroup) -> RenderableType:
    rows = facts.step_rows(tensors)
    return table(facts.STEP_HEADER, rows, 4) if rows else facts.IDLE


def describe_rejected(rejected_routes: Sequence[Rejected]) -> RenderableType:
    if not rejected_routes:
        return "No other route could win, so none was priced."
    parts: list[RenderableType] = ["Routes that lost:"]
    for route, cost, reason in rejected_routes:
        figures = f"{size(cost.total_bytes)}, {duration(cost.seconds)}"
        parts += lines([f"- {route}", f"  {figures}: {reason}"])
    return Group(*parts, *lines(facts.glossary(one.route for one in rejected_routes)))


def describe_comparison(view: PlanView, comparison: Comparison) -> RenderableType:
    routes, notes = table(HEADER, rows_of(comparison)), lines(notes_on(comparison))
    return Group(*lines(facts.heading(view)), "", routes, "", *notes, *_estimate(view))


def describe_topology(topology: Topology) -> RenderableType:
    return table(("", ""), facts.assumptions(topology), 2)


def _estimate(view: PlanView) -> list[RenderableType]:
    return [facts.bottleneck(view), describe_topology(view.plan.topology)]


def draw_layout(layout: Layout) -> RenderableType:
    tiles, marks = _tiles(layout)
    title = f"{shape_text(layout.shape)} as {facts.placed(layout)}"
    return Group(*lines([title], "bold"), *tiles, *lines(["Each tile lists its ranks.", *marks]))


def draw_group(view: PlanView, tensors: TensorGroup) -> RenderableType:
    parts: list[RenderableType] = list(
        _group_heading(tensors) if view.has_many else lines([tensors.form])
    )
    titles = [
        f"After step {n}, {step_view.kind}" for n, step_view in enumerate(tensors.step_views, 1)
    ]
    marks = []
    for title, buffer in zip(["Source", *(titles or ["Target"])], tensors.buffers, strict=True):
        tiles, used = _tiles(buffer.layout)
        parts += ["", *lines([f"{title}: {facts.placed(buffer.layout)}"], "bold"), *tiles]
        marks += used
    return Group(*parts, "", *lines(["Each tile lists its ranks.", *dict.fromkeys(marks)]))


def _tiles(layout: Layout) -> tuple[list[RenderableType], list[str]]:
    if not math.prod(layout.shape):
        return ["It has no elements."], []
    for columns in (_NARROW_COLUMNS, _COLUMNS):
        grid = Grid([layout], _ROWS, columns, elide=True)
        owners = grid.owners(layout)
        widest = max(len(one.short) for one in owners)
        if 18 + sum(3 + max(widest, len(f"{a}:{b}")) for a, b in grid.bands(grid.across)) <= 80:
            break
    cells, tables = iter(owners), list[RenderableType]()

    def names(dim: int | None) -> list[str]:
        return ["" if dim is None else f"{start}:{stop}" for start, stop in grid.bands(dim)]

    dims = [str(dim) for dim in (grid.down, grid.across) if dim is not None]
    corner = f"dim{'s' * (len(dims) > 1)} " * bool(dims) + " \\ ".join(dims)
    for facet in grid.facets():
        tiles = Table(box=box.SQUARE, show_lines=True, show_header=bool(dims), header_style="")
        tiles.add_column(Text(corner), justify="right", no_wrap=True)
        for name in names(grid.across):
            tiles.add_column(name, justify="center", overflow="fold")
        for name in names(grid.down):
            tiles.add_row(name, *(Text(next(cells).short, "bold") for _ in names(grid.across)))
        tables += [*lines([facet] * bool(facet)), tiles]
    return tables, legend(owners)
