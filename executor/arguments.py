"""Checks a caller's shards against a layout, whatever array library they come from."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..ir.dtypes import DTYPES
from ..ir.errors import ShardplanError, brief
from ..ir.steps import Buffer
from .program import Shape

Array = TypeVar("Array")


def listed(shards: Any) -> list[Any]:
    """None, one shard or several, as a list."""
    return list(shards) if isinstance(shards, list | tuple) else [] if shards is None else [shards]


def read_shards(
    given: Any,
    shapes: Sequence[Shape],
    buffer: Buffer,
    what: str,
    accept: Callable[[Any, str], Array],
) -> list[Array]:
    """One array for each shape. `accept` checks that a value is an array, and may unwrap it."""
    arrays: list[Any] = [accept(value, what) for value in listed(given)]
    if not shapes:
        for array in arrays:
            if 0 not in array.shape:
                raise ShardplanError(
                    f"{what} has shape {tuple(array.shape)}, but that rank is not in the "
                    f"{buffer.name}, whose ranks are {brief(list(buffer.layout.ranks))}; pass None."
                )
        return []
    if len(arrays) != len(shapes):
        found = "None" if given is None else f"{len(arrays)} shard{'s' * (len(arrays) != 1)}"
        due = f"one of shape {shapes[0]}" if len(shapes) == 1 else f"a list of {len(shapes)}"
        raise ShardplanError(
            f"{what} is {found}, but layout {buffer.layout} gives that rank {len(shapes)}; "
            f"pass {due}."
        )
    for array, shape in zip(arrays, shapes, strict=True):
        if array.shape != shape:
            raise ShardplanError(
                f"{what} has shape {tuple(array.shape)}, but layout {buffer.layout} of "
                f"{buffer.layout.shape} gives that rank {shape}; pass a shard of that shape."
            )
        dtype = str(array.dtype).removeprefix("torch.")
        if dtype != buffer.dtype:
            replan = f", or plan with dtype={dtype!r}" if dtype in DTYPES else ""
            raise ShardplanError(
                f"{what} has dtype {dtype}, but the plan is for {buffer.dtype}; cast it{replan}."
            )
    return arrays


def as_result(outputs: list[Array]) -> Array | list[Array] | None:
    return outputs[0] if len(outputs) == 1 else outputs or None
