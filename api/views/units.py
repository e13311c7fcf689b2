"""Formats sizes, times, shapes and lists of ranks as text."""

import math
import re
from collections.abc import Iterable, Sequence

from ..ir.layout.mesh import Mesh

BOTTLENECKS = {
    "latency": "the latency of each step",
    "messages": "the number of messages",
    "intra": "the links inside a node",
    "inter": "the NICs between nodes",
    "copies": "local copies",
}


def size(count: float) -> str:
    """Format a number of bytes in binary units, such as "1.5 MiB"."""
    for power, unit in ((50, "PiB"), (40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.4g} {unit}"
    return f"{count:.0f} B"


def size_in_both(count: int) -> str:
    """Format bytes in binary units, and from 1 GB on in decimal units too, as vendors do."""
    for power, unit in ((15, "PB"), (12, "TB"), (9, "GB")):
        if count >= 10**power and count % 2**30:
            return f"{size(count)} ({count / 10**power:.4g} {unit})"
    return size(count)


def duration(seconds: float) -> str:
    if seconds >= 1 or seconds == 0:
        return f"{seconds:.4g} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.4g} ms"
    return f"{seconds * 1e6:.4g} us" if seconds >= 1e-6 else f"{seconds * 1e9:.4g} ns"


def rate(bytes_per_second: float) -> str:
    if bytes_per_second >= 1e9:
        return f"{bytes_per_second / 1e9:.4g} GB/s"
    return f"{bytes_per_second / 1e6:.4g} MB/s"


def ratio(value: float, base: float) -> str:
    """Format `value / base`, with enough digits that only equal values show as 1.00x."""
    if not base:
        return "-"
    if math.isclose(value, base, rel_tol=0 if isinstance(value, int) else 1e-9):
        return "1.00x"
    for digits in (2, 3, 4) if value < 100 * base else (0,):
        if round(value / base, digits) != 1:
            return f"{value / base:,.{digits}f}x"
    return ">1x" if value > base else "<1x"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 rank" or "2,048 ranks"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def ranks_text(ranks: Sequence[int], most: int | None = 6) -> str:
    """Format ranks in the given order, with runs as 0-3 and equal steps as 0,4..28.

    After `most` entries, the remaining ranks are only counted.
    """
    words: list[str] = []
    first = 0
    while first < len(ranks):
        if len(words) == most:
            return f"{','.join(words)} and {len(ranks) - first:,} more"
        step, last = ranks[min(first + 1, len(ranks) - 1)] - ranks[first], first
        while step > 0 and last + 1 < len(ranks) and ranks[last + 1] - ranks[last] == step:
            last += 1
        if last - first < (2 if step == 1 else 3):
            last, word = first, ""
        else:
            word = f"-{ranks[last]}" if step == 1 else f",{ranks[first + 1]}..{ranks[last]}"
        words.append(f"{ranks[first]}{word}")
        first = last + 1
    return ",".join(words)


def ranks_title(ranks: Sequence[int], most: int | None = 6) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {ranks_text(ranks, most)}"


def groups_text(groups: Sequence[Sequence[int]]) -> str:
    """Format the number and size of a step's process groups, like "4 x 8"."""
    sizes = sorted(set(map(len, groups)))
    fewest = f"{sizes[0]}-" if len(sizes) > 1 else ""
    return f"{len(groups)} x {fewest}{sizes[-1]}" if groups else "-"


def ranks_legend(texts: Iterable[str]) -> list[str]:
    """Return lines that explain the ".." abbreviations of ranks and indices in `texts`."""
    joined, lines = "\n".join(texts), []
    if found := re.search(r"(\d+),(\d+)\.\.(\d+)", joined):
        step = int(found[2]) - int(found[1])
        lines.append(f"{found[0]} means the ranks from {found[1]} to {found[3]} in steps of {step}")
    if found := re.search(r"\d+:\d+ & \d+:\d+ \.\. \d+:\d+", joined):
        lines.append(f"{found[0]} means these runs of indices, and those between at equal steps")
    return lines


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "0-d"


def mesh_text(mesh: Mesh) -> str:
    return shape_text(mesh.shape) + (f" ({printable(', '.join(mesh.names))})" if mesh.names else "")


def printable(text: str) -> str:
    """Replace control characters with spaces, as a terminal obeys them and XML forbids them."""
    return "".join(character if character.isprintable() else " " for character in text)
