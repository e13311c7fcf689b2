"""A plan or a layout as a file, in the format that its name asks for."""

from pathlib import Path

from ..ir.dtypes import dtype_of
from ..ir.errors import ShardplanError
from ..ir.files import PathLike
from ..ir.layout.layout import Layout
from .answer import answer
from .comparison import Comparison, compare
from .dot import plan_dot
from .model import PlanView
from .page import layout_page, plan_page
from .svg import layout_svg, plan_svg

PICTURES = {".html": "html", ".htm": "html", ".svg": "svg", ".dot": "dot", ".gv": "dot"}


def format_of(path: PathLike) -> str:
    found = PICTURES.get(Path(path).suffix.lower())
    if found is None:
        raise ShardplanError(
            f"The name {str(path)!r} gives no format to draw in; end it in .html, .svg or .dot."
        )
    return found


def plan_document(
    view: PlanView,
    kind: str,
    query: str | None = None,
    comparison: Comparison | None = None,
    rank: int | None = None,
) -> str:
    """Draw the tensors that `query` finds. A page has all, and opens on those and on `rank`."""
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
    return (
        layout_page(layout, dtype and dtype_of(dtype).name, rank)
        if kind == "html"
        else layout_svg(layout)
    )
