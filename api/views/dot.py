"""A plan's graph for Graphviz."""

from collections.abc import Sequence

from ..ir.plan import buffer_node
from . import facts
from .model import PlanView, TensorGroup
from .svg import titles_of
from .units import duration, size


def plan_dot(view: PlanView, tensor_groups: Sequence[TensorGroup]) -> str:
    """Draw the plan's graph: for each group of tensors, the part that its first one passes."""
    graph = view.priced.schedule.graph
    lines = ["digraph plan {", "  rankdir=LR; node [fontname=Helvetica]; fontname=Helvetica;"]
    lines.append(f"  label={_quoted(*facts.heading(view))};")
    for number, tensors in enumerate(tensor_groups):
        title = (
            [view.title_of(tensors), f"{len(tensors.names):,} x {tensors.form}"]
            if view.has_many
            else []
        )
        lines += [f"  subgraph cluster{number} {{", f"    label={_quoted(*title)};"]
        labels = {}
        for name, buffer in zip(titles_of(tensors), tensors.buffers, strict=True):
            label = _quoted(f"{name}, {buffer.dtype}", facts.placed(buffer.layout))
            labels[buffer_node(buffer)] = f"shape=box, label={label}"
        for step in tensors.step_views:
            (node,) = graph.predecessors(buffer_node(step.result))
            cost = f"{size(step.total_bytes)}, {duration(step.seconds)} predicted"
            labels[node] = f"label={_quoted(step.title, cost)}"
        # A buffer's name is a user's text, so nodes go by number.
        ids = {node: f"node{number}_{place}" for place, node in enumerate(labels)}
        lines += (f"    {ids[node]} [{label}];" for node, label in labels.items())
        lines += (
            f"    {ids[a]} -> {ids[b]};" for a in ids for b in graph.successors(a) if b in ids
        )
        lines.append("  }")
    return "\n".join([*lines, "}\n"])


def _quoted(*lines: str) -> str:
    """Graphviz reads backslashes and character entities even in a quoted label."""
    escaped = (
        line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines
    )
    return '"' + "\\n".join(escaped) + '"'
