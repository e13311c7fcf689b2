"""Says in words what a layout's notation means."""

from collections.abc import Iterable

from ..ir.layout.intermediate import OwnerLayout, RelayLayout
from ..ir.layout.layout import Layout, SubarrayLayout, nesting_of, placements_of
from ..ir.layout.placements import Cyclic, Partial, Placement, Replicate, Strided, Zigzag
from .units import printable


def in_words(layout: Layout) -> str:
    """Return a sentence such as "S(0),R: dim 0 is split over dp; it is copied over tp."."""
    return f"{layout}: {_meaning(layout)}."


def glossary(layouts: Iterable[Layout]) -> list[str]:
    """Explain the layouts that take more than S, R and P: nested ones, and the planner's own."""
    unusual = (
        layout
        for layout in layouts
        if isinstance(layout, OwnerLayout | RelayLayout) or (layout.mesh and ")[" in str(layout))
    )
    return list(dict.fromkeys(map(in_words, unusual)))


def _meaning(layout: Layout) -> str:
    if isinstance(layout, OwnerLayout):
        return "each element is on just one of the ranks that want it"
    if isinstance(layout, RelayLayout):
        return "each element is on one rank of every node that has it"
    if isinstance(layout, SubarrayLayout):
        return f"those indices of a larger tensor, in which {_meaning(layout.base)}"
    if layout.mesh is None:
        return "each rank holds the ranges of indices that are listed for it"
    placements = placements_of(layout)
    names = layout.mesh.names or [f"mesh axis {axis}" for axis in range(len(placements))]
    clauses = [
        f"dim {dim} is split "
        + ", and each part again ".join(_manner(placements[a]) + f"over {names[a]}" for a in axes)
        for dim, axes in enumerate(nesting_of(layout))
        if axes
    ]
    for name, placement in zip(names, placements, strict=True):
        if isinstance(placement, Replicate):
            clauses.append(f"it is copied over {name}")
        elif isinstance(placement, Partial):
            clauses.append(f"its {placement.op} over {name} has yet to be taken")
    return printable("; ".join(clauses))


def _manner(split: Placement) -> str:
    """Say how a split deals out indices, unless it gives each rank one interval."""
    if isinstance(split, Cyclic):
        return f"cyclically, in blocks of {split.block}, "
    if isinstance(split, Strided):
        return f"within each of {split.factor} pieces "
    return "from both ends " if isinstance(split, Zigzag) else ""
