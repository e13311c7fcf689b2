"""Checks a caller's shards against a plan, whatever array library they come from."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from ..ir.dtypes import DTYPES
from ..ir.errors import ShardplanError, brief, suggest
from ..ir.steps import Buffer
from .lowering import Lowering
from .program import Shape

Array = TypeVar("Array")
INPUTS, OUTPUTS = 0, 1


def listed(shards: Any) -> list[Any]:
    """None, one shard, several, or any of those for each name, as a list."""
    if isinstance(shards, list | tuple):
        return list(shards)
    if isinstance(shards, Mapping):
        return [shard for own in shards.values() for shard in listed(own)]
    return [] if shards is None else [shards]


def is_named(lowering: Lowering, *given: Any) -> bool:
    return lowering.has_names or any(isinstance(one, Mapping) for one in given)


def describe(lowering: Lowering, rank: int, side: int, tensor: int) -> str:
    """How an error speaks of one tensor's shards."""
    name = f" {brief(lowering.tensors[tensor].name)}" if lowering.has_names else ""
    return f"Rank {rank}'s {('input', 'out')[side]}{name}"


def read_side(
    given: Any, lowering: Lowering, rank: int, side: int, accept: Callable[[Any, str], Array]
) -> list[Array]:
    """All of a rank's inputs or outputs, in the order of the plan's tensors."""
    tensors, own = lowering.tensors, [given]
    if is_named(lowering, given):
        own = _in_order(given, [tensor.name for tensor in tensors], rank)
    arrays = []
    for number, (tensor, shards) in enumerate(zip(tensors, lowering.by_tensor(rank), strict=True)):
        buffer, what = (
            tensor.target if side else tensor.source,
            describe(lowering, rank, side, number),
        )
        arrays += _read_shards(own[number], shards[side], buffer, side, what, accept)
    return arrays


def _in_order(given: Any, names: Sequence[str], rank: int) -> list[Any]:
    if given is None:
        return [None] * len(names)
    if not isinstance(given, Mapping):
        raise ShardplanError(
            f"Rank {rank} passes a {type(given).__name__}, but the plan's tensors have "
            "names; pass {name: shard}."
        )
    for name in sorted(given.keys() - names, key=str):
        raise ShardplanError(
            f"Rank {rank} passes {brief(name)}, which is not in the plan"
            f"{suggest(str(name), names)}; leave it out, or plan it too."
        )
    return list(map(given.get, names))


def _read_shards(
    given: Any,
    shapes: Sequence[Shape],
    buffer: Buffer,
    side: int,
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
                    f"{('source', 'target')[side]}, whose ranks are "
                    f"{brief(list(buffer.layout.ranks))}; pass None."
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
        if (dtype := dtype_name(array.dtype)) != buffer.dtype:
            replan = f", or plan with dtype={dtype!r}" if dtype in DTYPES else ""
            raise ShardplanError(
                f"{what} has dtype {dtype}, but the plan is for {buffer.dtype}; cast it{replan}."
            )
    return arrays


@lru_cache(maxsize=64)
def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def as_result(outputs: list[Array]) -> Array | list[Array] | None:
    return outputs[0] if len(outputs) == 1 else outputs or None


def new_outputs(
    lowering: Lowering, rank: int, named: bool, empty: Callable[[Shape, str], Array]
) -> tuple[list[Array], Any]:
    """Fresh outputs, and the result that the caller gets them in."""
    made = {
        tensor.name: [empty(shape, tensor.target.dtype) for shape in shards.outputs]
        for tensor, shards in zip(lowering.tensors, lowering.by_tensor(rank), strict=True)
    }
    outputs = [array for own in made.values() for array in own]
    if not named or not outputs:
        return outputs, as_result(outputs)
    return outputs, {name: as_result(own) for name, own in made.items() if own}
