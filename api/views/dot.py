"""Writes a plan's graph of buffers and steps in Graphviz's DOT format."""

from collections.abc import Sequence

from ..ir.plan import buffer_node
from . import facts
from .model import PlanView, TensorGroup
from .units import duration, size


def plan_dot(view: PlanView, tensor_groups: Sequence[TensorGroup]) -> str:
    """Return the graph, with a cluster for each group that shows the path of its first tensor."""
    graph = view.priced.schedule.graph
    lines = ["digraph plan {", "  rankdir=LR; node [fontname=Helvetica]; fontname=Helvetica;"]
    lines.append(f"  label={_quoted(*facts.heading(view))};")
    for number, tensors in enumerate(tensor_groups):
        caption = [view.title_of(tensors), f"{len(tensors.names):,} x {tensors.form}"]
        title = caption if view.has_many else []
        lines += [f"  subgraph cluster{number} {{", f"    label={_quoted(*title)};"]
        labels = {}
        for name, buffer in zip(tensors.buffer_titles, tensors.buffers, strict=True):
            label = _quoted(f"{name}, {buffer.dtype}", facts.layout_text(buffer.layout))
            labels[buffer_node(buffer)] = f"shape=box, label={label}"
        for step in tensors.step_views:
            (node,) = graph.predecessors(buffer_node(step.result))
            cost = f"{size(step.total_bytes)}, {duration(step.seconds)} predicted"
            labels[node] = f"label={_quoted(step.title, cost)}"
        # Nodes are numbered, because buffer names can contain any text from the user.
        ids = {node: f"node{number}_{place}" for place, node in enumerate(labels)}
        lines += (f"    {ids[node]} [{label}];" for node, label in labels.items())
        lines += (
            f"    {ids[a]} -> {ids[b]};" for a in ids for b in graph.successors(a) if b in ids
        )
        lines.append("  }")
    return "\n".join([*lines, "}\n"])


def _quoted(*lines: str) -> str:
    """Quote lines as a label. Graphviz interprets backslashes and entities even inside quotes."""
    escaped = (
        line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines
    )
    return '"' + "\\n".join(escaped) + '"'
