"""Shows an end under other names and shapes, by tracing a function of whole tensors."""

from collections.abc import Mapping
from typing import Any

from ...ir.errors import ShardplanError, brief
from ...ir.files import PathLike
from ...types import Convert, Converted, SourceLike


def converted(end: "SourceLike | PathLike", convert: Convert) -> Converted:
    """Return `end` as `convert` shows it, for use as a source or as a destination.

    `convert` is a function from {name: whole tensor} to {name: whole tensor} that only rearranges,
    pads and casts. It is traced and never gets data, so each shard moves straight to its place. As
    a source, the end offers the function's results. As a destination, it takes them. `end` may also
    be the path of a checkpoint.
    """
    if not callable(convert):
        raise ShardplanError(
            f"convert is {brief(convert)}; pass a function from tensors by name to tensors by name."
        )
    return Converted(end, convert)


def under(prefix: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Return the tensors whose names start with a prefix, without that."""
    return {name[len(prefix) :]: one for name, one in tensors.items() if name.startswith(prefix)}


def after(inner: Mapping[str, Convert], outer: Convert) -> Convert:
    """Return the function that converts the tensors under some prefixes, and then all of them."""

    def convert(tensors: dict[str, Any]) -> Any:
        results = {name: one for name, one in tensors.items() if not name.startswith((*inner,))}
        for prefix, first in inner.items():
            results |= {prefix + n: one for n, one in dict(first(under(prefix, tensors))).items()}
        return outer(results)

    return convert if inner else outer
