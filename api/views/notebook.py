"""How layouts, plans and comparisons display themselves."""

from html import escape

from rich.console import Console

from ..ir.layout.layout import Layout
from ..ir.plan import Plan
from .comparison import HEADER, Comparison, notes_on, rows_of
from .documents import plan_document
from .model import PlanView
from .page import html_table, paragraphs
from .svg import layout_svg
from .terminal import describe, describe_comparison, draw_layout

Shown = Layout | Plan | Comparison


def as_text(shown: Shown) -> str:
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
    if isinstance(shown, Layout):
        return layout_svg(shown)
    if isinstance(shown, Comparison):
        notes = paragraphs(["Times are predicted.", *notes_on(shown)])
        return html_table(HEADER, rows_of(shown)) + notes
    # A frame keeps the page's styles and ids apart from the notebook's.
    page = escape(plan_document(PlanView(shown), "html"))
    style = "width:100%;height:820px;border:0;resize:vertical"
    frame = f'<iframe title="shardplan" sandbox="allow-scripts" style="{style}" srcdoc="{page}">'
    return f"<div>{frame}</iframe></div>"


# Attached here, as the terminal and the page themselves show comparisons.
Comparison.__repr__ = as_text  # type: ignore[method-assign,assignment]
Comparison._repr_html_ = as_html  # type: ignore[attr-defined]
