"""Finds tensors by name patterns, and abbreviates lists of names as such patterns."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..ir.errors import ShardplanError, brief, suggest
from ..job import INDEX
from .units import printable

NUMBER = re.compile(r"([0-9]+)")
_RANGES = r"\{[0-9]{1,9}(?:[-,][0-9]{1,9})*\}"
_WILDCARD = re.compile(rf"([*?]+|{_RANGES})")


def group_by_form(names: Iterable[str]) -> dict[str, list[str]]:
    """Group names by their form, which is the printable name with every number set to 0."""
    groups = defaultdict(list)
    for name in map(printable, names):
        groups[NUMBER.sub("0", name)].append(name)
    return groups


def patterns_of(names: Iterable[str], all_names: dict[str, list[str]]) -> list[str]:
    """Return patterns that match exactly `names` among `all_names`, which are grouped by form."""
    patterns = []
    for group in group_by_form(names).values():
        columns = [set(column) for column in zip(*map(NUMBER.split, group), strict=True)]
        starred = "".join("*" if len(column) > 1 else min(column) for column in columns)
        fits, fits_a_form = (_regex(text, ()) for text in (starred, NUMBER.sub("0", starred)))
        rivals = (
            name for form in filter(fits_a_form.fullmatch, all_names) for name in all_names[form]
        )
        if len(group) == 1 or sum(1 for _ in filter(fits.fullmatch, rivals)) == len(group):
            patterns.append(starred)
        elif math.prod(map(len, columns)) == len(group):
            patterns.append(
                "".join(_ranges(column) if len(column) > 1 else min(column) for column in columns)
            )
        else:
            patterns += group
    return patterns


def _ranges(texts: Iterable[str]) -> str:
    """Format numbers as a pattern of ranges, such as {0-3,7}."""
    numbers = set(map(int, texts))
    firsts, lasts = (sorted(n for n in numbers if n + way not in numbers) for way in (-1, 1))
    runs = (f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
    return f"{{{','.join(runs)}}}"


def _regex(pattern: str, numbers: Iterable[str]) -> re.Pattern[str]:
    """Compile a name pattern. A range such as {0-3} matches those of `numbers` that lie in it."""
    parts = _WILDCARD.split(pattern.replace(INDEX, "*"))
    parts[::2] = map(re.escape, parts[::2])
    for place, wildcard in list(enumerate(parts))[1::2]:
        if wildcard.startswith("{"):
            runs = [list(map(int, run.split("-"))) for run in wildcard[1:-1].split(",")]
            in_range = (n for n in numbers if any(run[0] <= int(n) <= run[-1] for run in runs))
            parts[place] = f"(?<![0-9])(?:{'|'.join(in_range) or '(?!)'})"
        else:
            parts[place] = "." * wildcard.count("?") + ".*" * ("*" in wildcard)
    # A final number must end there, so that layers.1 does not match layers.10.
    return re.compile("".join(parts) + "(?![0-9])" * bool(re.search(r"[0-9}]$", pattern)))


def matching(names: Sequence[str], query: str, owner: str = "plan") -> set[str]:
    """Return the names that `query` selects. It is a name, or patterns separated by commas.

    A pattern that matches no whole name may match part of one. `owner` is what the error message
    calls the holder of the tensors.
    """
    if query in names:
        return {query}
    shown, found = {name: printable(name) for name in names}, set[str]()
    numbers = set(re.findall("[0-9]{1,18}", " ".join(names))) if "{" in query else ()
    parts = [query] if query in shown.values() else re.split(r",\s*(?![-,0-9]*\})", query.strip())
    for part in filter(None, parts):
        regex = _regex(part, numbers)
        for fits in (part.__eq__, regex.fullmatch, regex.search):
            if matches := {name for name, text in shown.items() if fits(text)}:
                break
        else:
            examples = patterns_of(names, group_by_form(names))
            raise ShardplanError(
                f"The {owner} has no tensor {brief(part)}{suggest(part, names)}; "
                f"name one, or a pattern such as {brief(examples)}."
            )
        found |= matches
    return found or set(names)
