"""Picks the renderer for a plan, a layout or a comparison: for a file, or for a notebook."""

from html import escape
from pathlib import Path

from rich.console import Console

from ..ir.dtypes import dtype_of
from ..ir.errors import ShardplanError
from ..ir.files import PathLike
from ..ir.layout.layout import Layout
from ..ir.plan import Plan
from .comparison import HEADER, Comparison, compare, notes_on, rows_of
from .dot import plan_dot
from .facts import answer
from .model import PlanView
from .page import html_table, layout_page, paragraphs, plan_page
from .svg import layout_svg, plan_svg
from .terminal import describe, describe_comparison, draw_layout

FORMATS = {".html": "html", ".htm": "html", ".svg": "svg", ".dot": "dot", ".gv": "dot"}

Shown = Layout | Plan | Comparison


def format_of(path: PathLike) -> str:
    """Return "html", "svg" or "dot" from a file name's suffix."""
    found = FORMATS.get(Path(path).suffix.lower())
    if found is None:
        raise ShardplanError(
            f"The name {str(path)!r} has no known picture format; end it in .html, .svg or .dot."
        )
    return found


def plan_document(
    view: PlanView,
    kind: str,
    query: str | None = None,
    comparison: Comparison | None = None,
    rank: int | None = None,
) -> str:
    """Return a plan in the format `kind`, showing the tensors that match `query`.

    An HTML page contains all tensors, and opens with those and `rank` selected.
    """
    if kind == "dot":
        return plan_dot(view, view.select(query))
    comparison = comparison or compare(view.plan)
    if kind == "svg":
        return plan_svg(view, view.select(query), answer(view, comparison))
    return plan_page(view, comparison, query, rank)


def layout_document(
    layout: Layout, kind: str, dtype: str | None = None, rank: int | None = None
) -> str:
    if kind == "dot":
        raise ShardplanError("A layout has no graph of steps; end the name in .svg or .html.")
    if kind == "svg":
        return layout_svg(layout)
    return layout_page(layout, dtype and dtype_of(dtype).name, rank)


def as_text(shown: Shown) -> str:
    """Return the plain text that IPython prints for an object."""
    console = Console(width=80, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        if isinstance(shown, Layout):
            console.print(draw_layout(shown))
        elif isinstance(shown, Plan):
            console.print(describe(PlanView(shown)))
        else:
            console.print(describe_comparison(PlanView(shown.plan), shown))
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def as_html(shown: Shown) -> str:
    """Return the HTML that a notebook displays for an object."""
    if isinstance(shown, Layout):
        return layout_svg(shown)
    if isinstance(shown, Comparison):
        notes = paragraphs(["Times are predicted.", *notes_on(shown)])
        return html_table(HEADER, rows_of(shown)) + notes
    # An iframe keeps the page's styles and ids from clashing with the notebook's.
    page = escape(plan_document(PlanView(shown), "html"))
    style = "width:100%;height:820px;border:0;resize:vertical"
    frame = f'<iframe title="shardplan" sandbox="allow-scripts" style="{style}" srcdoc="{page}">'
    return f"<div>{frame}</iframe></div>"


# Comparison cannot define these itself, because the renderers import its module.
Comparison.__repr__ = as_text  # type: ignore[method-assign,assignment]
Comparison._repr_html_ = as_html  # type: ignore[attr-defined]
