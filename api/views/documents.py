"""A plan or a layout as a file, in the format that its name asks for."""

from pathlib import Path

from ..ir.errors import ShardplanError
from ..ir.files import PathLike
from ..ir.layout.layout import Layout
from .comparison import Comparison, compare, verdict
from .dot import plan_dot
from .model import PlanView
from .page import plan_page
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
    view: PlanView, kind: str, tensor: str | None = None, comparison: Comparison | None = None
) -> str:
    tensor_groups = view.tensor_groups if tensor is None else [view.group_of(tensor)]
    if kind == "dot":
        return plan_dot(view, tensor_groups)
    comparison = comparison or compare(view.plan)
    if kind == "svg":
        return plan_svg(view, tensor_groups, verdict(comparison))
    return plan_page(view, tensor_groups, comparison)


def layout_document(layout: Layout, kind: str) -> str:
    if kind == "dot":
        raise ShardplanError("A layout has no graph of steps; end the name in .svg or .html.")
    head = '<!doctype html><meta charset="utf-8"><title>shardplan</title>\n' * (kind == "html")
    return head + layout_svg(layout)
