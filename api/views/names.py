"""Tensors' names as patterns, and the search that takes those patterns back."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Sequence

from ..ir.errors import ShardplanError, brief, suggest
from ..job import INDEX
from .units import printable


def patterns_of(names: Sequence[str]) -> list[str]:
    """Give names that differ in just their numbers as one, starred where they vary."""
    alike: dict[str, list[list[str]]] = defaultdict(list)
    for name in names:
        alike[re.sub(r"\d+", "0", name)].append(re.split(r"(\d+)", printable(name)))
    return [
        "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in zip(*own, strict=True))
        for own in alike.values()
    ]


def matching(names: Sequence[str], query: str, owner: str = "plan") -> set[str]:
    """Find a name, or else a list of names, parts of names, or patterns with *, ? and {i}."""
    if query in names:
        return {query}
    shown, found = {name: printable(name) for name in names}, set[str]()
    parts = [query] if query in shown.values() else re.split(r",\s*", query.strip())
    for part in parts:
        own = {name for name, text in shown.items() if text == part}
        if not own and part not in ("", "..."):
            pattern = part.replace(INDEX, "*")
            pattern = pattern if "*" in pattern or "?" in pattern else f"*{part}*"
            fits = re.compile(fnmatch.translate(pattern.replace("[", "[[]"))).match
            own = {name for name, text in shown.items() if fits(text)}
            if not own:
                raise ShardplanError(
                    f"The {owner} has no tensor {brief(part)}{suggest(part, names)}; "
                    f"name one, or a pattern such as {brief(patterns_of(names))}."
                )
        found |= own
    return found or set(names)
