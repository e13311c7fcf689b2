"""Renders plans and layouts for the terminal. The output needs no colour and fits 80 columns."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Group, JustifyMethod, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ..ir.layout.layout import Layout
from ..ir.topology import Topology
from . import facts, one_rank
from .comparison import HEADER, Comparison, Rejected, notes_on, rows_of, verdict
from .glossary import glossary
from .grid import Grid, index_text, legend
from .model import PlanView, TensorGroup
from .units import counted, duration, ranks_legend, shape_text, size

_MOST_GROUPS, _MOST_ROUTES, _LONGEST_LINE = 12, 8, 300
_ASSUMING = "Predictions assume:"
_ROWS, _COLUMNS, _NARROW_COLUMNS = 8, 4, 8


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> Table:
    """Return a table whose first `text_columns` columns align left. Cells are never markup."""
    result = Table(box=None, pad_edge=False, show_header=any(header))
    for number, title in enumerate(header):
        is_text = number < text_columns
        justify: JustifyMethod = "left" if is_text else "right"
        result.add_column(Text(title), justify=justify, overflow="fold", no_wrap=not is_text)
    for row in rows:
        result.add_row(*map(Text, row))
    return result


def lines(texts: Iterable[str], style: str = "") -> list[Text]:
    """Wrap strings so that rich prints them literally, and not as markup."""
    return [Text(text, style, overflow="fold") for text in texts]


def describe(
    view: PlanView, comparison: Comparison | None = None, query: str | None = None
) -> RenderableType:
    """Describe a plan, with the steps of all tensors or of those that match `query`."""
    first, *more = facts.answer(view, comparison)
    heading, groups = facts.heading(view), view.select(query)
    parts: list[RenderableType] = [*lines([first], "bold"), *lines(more), ""]
    parts += [*lines(heading + ranks_legend(heading)), ""]
    shown = groups[: view.limit(_MOST_GROUPS)]
    # What several steps have in common is said once, after them all.
    ways = Counter(way for tensors in shown for way in facts.ways_of(tensors).values())
    usual = next((way for way, count in ways.most_common(1) if count > 1), None)
    for tensors in shown:
        if view.has_many:
            parts += _group_heading(view, tensors)
        unusual = (pair for pair in facts.ways_of(tensors).items() if pair[1] != usual)
        parts += [_steps(tensors), *lines(f"Step {number} is {way}." for number, way in unusual)]
        if view.has_many:
            parts.append("")
    if usual:
        parts += lines([f"Every {'other ' * (len(ways) > 1)}step that sends is {usual}."])
    if view.plan.cost.total_bytes:
        parts += lines([facts.ON_NCCL])
    header, *totals = facts.totals(view)
    layouts = (buffer.layout for tensors in shown for buffer in tensors.buffers)
    parts += lines(facts.left_out(groups[len(shown) :], "listed"))
    parts += [*lines(facts.overlap_notes(view) + glossary(layouts)), "", table(header, totals)]
    parts += [*lines([*facts.floor_notes(view), facts.SCRATCH]), ""]
    if comparison:
        parts += [*lines(verdict(comparison)[1:]), ""]
    return Group(*parts, _ASSUMING, describe_topology(view.plan.topology))


def _group_heading(view: PlanView, tensors: TensorGroup) -> list[Text]:
    count = f"{len(tensors.names):,} x " * (len(tensors.names) > 1)
    start = f"{count}{tensors.form} from {tensors.first.source.layout}"
    sends = f"{start}; sends {size(tensors.total_bytes)}"
    return lines([view.title_of(tensors)], "bold") + lines([sends])


def describe_rank(view: PlanView, rank: int, query: str | None = None) -> RenderableType:
    """Describe what one rank does: step by step, or in total if no tensor of many is selected."""
    one_rank.check_rank(rank, view.plan.participants)
    groups, texts = view.select(query), []
    if query is None and len(view.plan.tensors) > 1:
        texts = one_rank.describe_totals(view, groups, rank)
        texts.append("Add --tensor NAME for its shards of a tensor, step by step.")
        groups = []
    shown = groups[: view.limit(_MOST_GROUPS)]
    for tensors in shown:
        if view.has_many:
            texts += ["", view.caption_of(tensors)]
        texts += one_rank.describe_steps(tensors, rank)
        if len(tensors.names) > 1:
            texts.append(f"Shards are of one tensor, and traffic of all {len(tensors.names):,}.")
    texts += facts.left_out(groups[len(shown) :], "listed", "--all")
    return _rank_lines(facts.rank_title(view, rank), texts, view.in_full)


def describe_rank_in(layout: Layout, rank: int, dtype: str | None, in_full: bool) -> RenderableType:
    """Describe what one rank holds of a layout."""
    one_rank.check_rank(rank, layout.ranks)
    return _rank_lines(
        f"rank {rank}", one_rank.describe_shards("Layout", layout, rank, dtype), in_full
    )


def _rank_lines(title: str, texts: Sequence[str], in_full: bool) -> RenderableType:
    """Render indented lines under a title, truncating long ones unless `in_full` is set."""
    parts: list[RenderableType] = [*lines([title.capitalize()], "bold")]
    for text in texts:
        if len(text) > _LONGEST_LINE and not in_full:
            cut = max(text.rfind(mark, 0, _LONGEST_LINE) for mark in ", ")
            text = f"{text[:cut]} ... (--all lists the rest)"
        indent = len(text) - len(text.lstrip())
        parts.append(Padding(lines([text.lstrip()])[0], (0, 0, 0, indent), expand=False))
    return Group(*parts, *lines(ranks_legend(texts)))


def _steps(tensors: TensorGroup) -> RenderableType:
    rows = facts.step_rows(tensors)
    return table(facts.STEP_HEADER, rows, 4) if rows else facts.NO_STEP


def describe_rejected(view: PlanView, rejected_routes: Sequence[Rejected]) -> RenderableType:
    if not rejected_routes:
        return "No other route could win, so none was priced."
    parts: list[RenderableType] = ["Routes that lost:"]
    shown = rejected_routes[: view.limit(_MOST_ROUTES)]
    for route, cost, reason, _ in shown:
        figures = f"{size(cost.total_bytes)}, {duration(cost.seconds)}"
        parts += lines([f"- {route}", f"  {figures}: {reason}"])
    if rest := len(rejected_routes) - len(shown):
        parts.append(f"Not listed: {counted(rest, 'more route')}. Use --all.")
    return Group(*parts, *lines(glossary(stop for lost in shown for stop in lost.through)))


def describe_comparison(view: PlanView, comparison: Comparison) -> RenderableType:
    routes, notes = (
        table(HEADER, rows_of(comparison)),
        lines(notes_on(comparison) + facts.floor_notes(view)),
    )
    start = lines([*facts.headline(view, comparison), "", *facts.heading(view), ""])
    return Group(*start, routes, "", *notes, _ASSUMING, describe_topology(view.plan.topology))


def describe_topology(topology: Topology) -> RenderableType:
    return table(("", ""), facts.assumptions(topology), 2)


def draw_layout(layout: Layout, in_full: bool = False) -> RenderableType:
    tiles, marks = _tiles(layout, in_full)
    title = f"{shape_text(layout.shape)} as {facts.layout_text(layout, None if in_full else 16)}"
    notes = ["Each tile lists its ranks.", *marks, *glossary([layout])]
    return Group(*lines([title], "bold"), *tiles, *lines(notes))


def draw_group(view: PlanView, tensors: TensorGroup) -> RenderableType:
    """Draw each layout that a group of tensors passes through."""
    parts: list[RenderableType] = list(
        _group_heading(view, tensors) if view.has_many else lines([tensors.form])
    )
    titles = [f"After step {n}, {step.title}" for n, step in enumerate(tensors.step_views, 1)]
    marks = []
    for title, buffer in zip(["Source", *(titles or ["Target"])], tensors.buffers, strict=True):
        tiles, used = _tiles(buffer.layout, view.in_full)
        where = facts.layout_text(buffer.layout, view.limit(16))
        parts += ["", *lines([f"{title}: {where}"], "bold"), *tiles]
        marks += used
    marks += glossary(buffer.layout for buffer in tensors.buffers)
    return Group(*parts, "", *lines(["Each tile lists its ranks.", *dict.fromkeys(marks)]))


def _tiles(layout: Layout, in_full: bool) -> tuple[list[RenderableType], list[str]]:
    """Draw a layout as tables of cells with their ranks. Return the tables and their legend."""
    if not math.prod(layout.shape):
        return ["It has no elements."], []
    for columns in (_NARROW_COLUMNS, _COLUMNS):
        grid = Grid([layout], _ROWS, columns, elide=True)
        owners = grid.owners(layout)
        widest = max(len(cell.short()) for cell in owners)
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
            tiles.add_row(name, *(Text(next(cells).short(), "bold") for _ in names(grid.across)))
        tables += [*lines([facet] * bool(facet)), tiles]
    counted_only = [(n, cell) for n, cell in enumerate(owners) if cell.short().endswith("ranks")]
    if in_full:
        tables += lines(
            f"{index_text(grid.box(n, n))} {cell.text(None)}" for n, cell in counted_only
        )
    hint = ["Where a tile only counts its ranks, --all lists them."]
    return tables, legend(owners) + hint * bool(counted_only and not in_full)
