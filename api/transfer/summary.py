"""Words what a transfer or a pull moves."""

from collections.abc import Sequence

from ..views.units import counted, size


def summary(tensors: int, total_bytes: int, whole: Sequence[str]) -> str:
    lines = [f"{counted(tensors, 'tensor')}, {size(total_bytes)} in each run."]
    lines += (f"Sent whole, as its loader does more than copy: {name}" for name in whole)
    return "\n".join(lines) + "\n"
