"""A plan's graph for Graphviz."""

from collections.abc import Sequence

from . import facts
from .model import Family, PlanView
from .svg import titles_of
from .units import duration, size


def plan_dot(view: PlanView, families: Sequence[Family]) -> str:
    """A chain of buffers and steps for each family of tensors."""
    lines = ["digraph plan {", "  rankdir=LR; node [fontname=Helvetica]; fontname=Helvetica;"]
    lines.append(f"  label={_quoted(*facts.heading(view))};")
    for number, family in enumerate(families):
        count = f"{len(family.names):,} x {family.form}"
        lines.append(f"  subgraph cluster{number} {{")
        lines.append(f"    label={_quoted(*[family.title, count] * view.has_many)};")
        chain = []
        for place, (title, buffer) in enumerate(
            zip(titles_of(family), family.buffers, strict=True)
        ):
            for stage in family.stages[place - 1 : place] if place else ():
                chain.append(f"step{number}_{place}")
                cost = f"{size(stage.total_bytes)}, {duration(stage.seconds)} predicted"
                lines.append(f"    {chain[-1]} [label={_quoted(stage.kind, cost)}];")
            chain.append(f"buffer{number}_{place}")
            label = _quoted(f"{title}, {buffer.dtype}", facts.placed(buffer.layout))
            lines.append(f"    {chain[-1]} [shape=box, label={label}];")
        lines += [f"    {' -> '.join(chain)};", "  }"]
    return "\n".join([*lines, "}\n"])


def _quoted(*lines: str) -> str:
    """Graphviz reads backslashes and character entities even in a quoted label."""
    escaped = (
        line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines
    )
    return '"' + "\\n".join(escaped) + '"'
