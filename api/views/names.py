"""Tensors' names as patterns, and the search that takes those patterns back."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..ir.errors import ShardplanError, brief, suggest
from ..job import INDEX
from .units import printable

_NUMBER = re.compile(r"([0-9]+)")
_RANGES = r"\{[0-9]{1,9}(?:[-,][0-9]{1,9})*\}"
_WILDCARD = re.compile(rf"([*?]+|{_RANGES})")


def by_form(names: Iterable[str]) -> dict[str, list[str]]:
    """Group the names, as they are printed, that differ in just their numbers."""
    alike = defaultdict(list)
    for name in map(printable, names):
        alike[_NUMBER.sub("0", name)].append(name)
    return alike


def patterns_of(names: Iterable[str], every: dict[str, list[str]]) -> list[str]:
    """Give patterns that find just these names among `every`, which is grouped by form."""
    patterns = []
    for own in by_form(names).values():
        columns = [set(column) for column in zip(*map(_NUMBER.split, own), strict=True)]
        starred = "".join("*" if len(column) > 1 else min(column) for column in columns)
        fits, fits_a_form = (_regex(text, ()) for text in (starred, _NUMBER.sub("0", starred)))
        rivals = (name for form in filter(fits_a_form.fullmatch, every) for name in every[form])
        if len(own) == 1 or sum(1 for _ in filter(fits.fullmatch, rivals)) == len(own):
            patterns.append(starred)
        elif math.prod(map(len, columns)) == len(own):
            patterns.append("".join(_ranges(one) if len(one) > 1 else min(one) for one in columns))
        else:
            patterns += own
    return patterns


def _ranges(texts: Iterable[str]) -> str:
    numbers = set(map(int, texts))
    firsts, lasts = (sorted(n for n in numbers if n + way not in numbers) for way in (-1, 1))
    runs = (f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
    return f"{{{','.join(runs)}}}"


def _regex(pattern: str, numbers: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern. Its ranges stand for those of `numbers` that lie in them."""
    parts = _WILDCARD.split(pattern.replace(INDEX, "*"))
    parts[::2] = map(re.escape, parts[::2])
    for place, wildcard in list(enumerate(parts))[1::2]:
        if wildcard.startswith("{"):
            runs = [list(map(int, run.split("-"))) for run in wildcard[1:-1].split(",")]
            own = (n for n in numbers if any(run[0] <= int(n) <= run[-1] for run in runs))
            parts[place] = f"(?<![0-9])(?:{'|'.join(own) or '(?!)'})"
        else:
            parts[place] = "." * wildcard.count("?") + ".*" * ("*" in wildcard)
    # Or layers.1 would find layers.10 too.
    return re.compile("".join(parts) + "(?![0-9])" * bool(re.search(r"[0-9}]$", pattern)))


def matching(names: Sequence[str], query: str, owner: str = "plan") -> set[str]:
    """Find a name, or else a list of patterns. One that fits no whole name may fit parts."""
    if query in names:
        return {query}
    shown, found = {name: printable(name) for name in names}, set[str]()
    numbers = set(re.findall("[0-9]{1,18}", " ".join(names))) if "{" in query else ()
    parts = [query] if query in shown.values() else re.split(r",\s*(?![-,0-9]*\})", query.strip())
    for part in filter(None, parts):
        regex = _regex(part, numbers)
        for fits in (part.__eq__, regex.fullmatch, regex.search):
            if own := {name for name, text in shown.items() if fits(text)}:
                break
        else:
            examples = patterns_of(names, by_form(names))
            raise ShardplanError(
                f"The {owner} has no tensor {brief(part)}{suggest(part, names)}; "
                f"name one, or a pattern such as {brief(examples)}."
            )
        found |= own
    return found or set(names)
