"""Renders a plan or a layout as one self-contained HTML page."""

from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from string import Template

import numpy as np

from ..ir.layout.layout import Layout
from . import facts
from .comparison import HEADER, OURS, Comparison, has_floor, notes_on, rows_of, verdict
from .model import PlanView
from .page_data import layout_data, plan_data
from .svg import HATCH
from .units import duration, ranks_legend, shape_text, size

_PLAN_PARTS = (
    "answer",
    "totals",
    "step_header",
    "no_step",
    "on_nccl",
    "pace",
    "memory",
    "routes",
    "assumptions",
)
_MOST_BARS = 120


def html_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """Return a table whose first `text_columns` columns align left, and the others right."""

    def row(cells: Sequence[str], tag: str) -> str:
        padded = [*cells, *[""] * (len(header) - len(cells))]
        sides = ["left"] * text_columns + ["right"] * len(header)
        parts = (
            f'<{tag} style="text-align:{side}">{escape(cell)}</{tag}>'
            for cell, side in zip(padded, sides, strict=False)
        )
        return f"<tr>{''.join(parts)}</tr>"

    head = f"<thead>{row(header, 'th')}</thead>" * any(header)
    return f"<table>{head}<tbody>{''.join(row(cells, 'td') for cells in rows)}</tbody></table>"


def paragraphs(lines: Iterable[str]) -> str:
    return "".join(f"<p>{escape(line)}</p>" for line in lines)


def _scrolling(label: str, table: str) -> str:
    """Wrap a table so that it scrolls sideways, also with the keyboard."""
    return f'<div class="scroll" tabindex="0" role="group" aria-label="{label}">{table}</div>'


def _page(title: str, ends: Sequence[str], data: str, **parts: str) -> str:
    """Fill in the page's template. `ends` describe the source and target, and `parts` are HTML."""
    assets = files(__package__) / "assets"
    page, style, *scripts = (
        (assets / name).read_text("utf-8")
        for name in ("page.html", "page.css", "words.js", "search.js", "ranks.js", "page.js")
    )
    return Template(page).substitute(
        dict.fromkeys(_PLAN_PARTS, "") | parts,
        style=style,
        script="\n".join(scripts),
        hatch=HATCH,
        title=escape(title),
        ends=paragraphs([*ends, *ranks_legend(ends)]),
        data=data,
    )


def layout_page(layout: Layout, dtype: str | None, rank: int | None) -> str:
    title = f"{shape_text(layout.shape)} {dtype or 'tensor'}"
    data = layout_data(layout, dtype, rank)
    return _page(title, [facts.layout_text(layout)], data, for_plans="hidden", for_models="hidden")


def plan_page(view: PlanView, comparison: Comparison, query: str | None, rank: int | None) -> str:
    (title, *ends), (header, *totals) = facts.heading(view), facts.totals(view)
    assumed = html_table(("", ""), facts.assumptions(view.plan.topology), 2)
    return _page(
        title,
        ends,
        plan_data(view, query, rank),
        for_plans="",
        for_models="" if view.has_many else "hidden",
        answer=paragraphs(facts.answer(view, comparison)),
        totals=_scrolling("Totals", html_table(("cost", *header[1:]), totals))
        + paragraphs([*verdict(comparison)[1:2], *facts.floor_notes(view)]),
        step_header="".join(f"<th>{title or '#'}</th>" for title in facts.STEP_HEADER),
        no_step=facts.NO_STEP,
        on_nccl=facts.ON_NCCL,
        pace=paragraphs(facts.overlap_notes(view)),
        memory=_memory(view),
        routes=_route_bars(comparison)
        + _scrolling("Baselines", html_table(HEADER, rows_of(comparison)))
        + paragraphs(notes_on(comparison)),
        assumptions=_scrolling("Assumptions", assumed),
    )


def _bar(name: str, share: float, figure: str, kind: str = "") -> str:
    return (
        f'<span>{escape(name)}</span><span class="track"><i class="{kind}" '
        f'style="width:{100 * share:.2f}%"></i></span><span>{escape(figure)}</span>'
    )


def _route_bars(comparison: Comparison) -> str:
    times = {name: route.cost.seconds for name, route in comparison.routes.items() if route}
    if has_floor(comparison.plan):
        times["floor"] = comparison.plan.floor.seconds
    bars = (
        _bar(name, seconds / (max(times.values()) or 1), duration(seconds), "ours" * (name == OURS))
        for name, seconds in times.items()
    )
    return f'<div class="bars">{"".join(bars)}</div>'


def _memory(view: PlanView) -> str:
    """Return bars of the scratch memory against its limit, for the plan and for each phase."""
    limit, stated = view.plan.memory_limit, view.plan.cost.scratch_bytes
    peaks = [int(phase.scratch.max()) for phase in view.timeline]
    most = max(limit or 0, stated, *peaks, 1)
    bars = _bar("whole plan", stated / most, size(stated), "ours")
    if limit is not None:
        bars += _bar("limit", limit / most, size(limit), "limit")
    chart, notes = "", [facts.SCRATCH]
    if len(peaks) > 1:
        merged = [int(part.max()) for part in np.array_split(peaks, min(len(peaks), _MOST_BARS))]
        columns = (
            f'<i style="height:{100 * n / most:.1f}%" title="{size(n)}"></i>' for n in merged
        )
        top = f"the top is {'the limit, ' * (most == limit)}{size(most)}"
        chart = f'<div class="phases{" limited" * (most == limit)}">{"".join(columns)}</div>'
        notes.insert(0, f"Each of {len(peaks):,} phases, from first to last; {top}. {facts.PHASE}")
    return f'<div class="bars">{bars}</div>{chart}{paragraphs(notes)}'
