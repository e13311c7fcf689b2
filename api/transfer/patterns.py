"""Shell-style patterns of tensor names, as `keep`, `dtype` and `quantize` take them."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from ..ir.errors import ShardplanError, brief

Keep: TypeAlias = str | Iterable[str]
"""Patterns of the destinations, or parts of them, that may lack a source."""


def checked_keep(keep: Any) -> tuple[str, ...]:
    """Check what a caller passes as `keep`."""
    patterns = tuple(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else (keep,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ShardplanError(f"keep is {brief(keep)}; write it like ['head.*'].")
    return patterns


def first_match(name: str, patterns: Iterable[str]) -> str | None:
    return next((pattern for pattern in patterns if fnmatchcase(name, pattern)), None)


def matches_any(pattern: str, names: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names)


def check_all_match(patterns: Iterable[str], names: Collection[str], option: str) -> None:
    """Refuse a pattern that matches no name, as it is most likely misspelt."""
    for pattern in patterns:
        if not matches_any(pattern, names):
            raise ShardplanError(
                f"The pattern {brief(pattern)} in {option} matches none of {brief(list(names))}; "
                "mend it, or leave it out."
            )
