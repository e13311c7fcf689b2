"""Checks a caller's shards against a plan, whatever array library they come from."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, compress
from typing import Any

from ...ir.caches import cached
from ...ir.dtypes import DTYPES
from ...ir.errors import ShardplanError, brief, suggest
from ...ir.layout.layout import Shape
from ...ir.steps import Buffer
from ..arrays.library import Metadata, dtype_name
from .executable import Executable

INPUTS, OUTPUTS = 0, 1

Counts = tuple[int, ...]
"""How many arrays a rank passes on one side, for each tensor of the plan."""


@cached(64)
def _is_mapping(kind: type) -> bool:
    """Tell whether a class is a mapping. Asking the abstract class each time is slow."""
    return issubclass(kind, Mapping)


def listed(shards: Any) -> list[Any]:
    """Return None, one shard, several, or any of those for each name, as a list."""
    if isinstance(shards, (list, tuple)):
        return list(shards)
    if _is_mapping(shards.__class__):
        return [shard for own in shards.values() for shard in listed(own)]
    return [] if shards is None else [shards]


def map_shards(function: Callable[[Any], Any], result: Any) -> Any:
    """Apply a function to each shard of a run's result."""
    if type(result) is list:
        return list(map(function, result))
    if type(result) is dict:
        return {name: map_shards(function, own) for name, own in result.items()}
    return None if result is None else function(result)


def is_named(executable: Executable, given: Any) -> bool:
    return executable.named or _is_mapping(given.__class__)


def in_order(given: Any, executable: Executable, rank: int) -> tuple[list[Any], Counts]:
    """List all of a rank's inputs or outputs in the order of the plan's tensors, with counts."""
    if not is_named(executable, given):
        values = listed(given)
        return values, (len(values),)
    names = executable.names
    if given is None:
        return [], (0,) * len(names)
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
    by_tensor = list(map(listed, map(given.get, names)))
    return list(chain.from_iterable(by_tensor)), tuple(map(len, by_tensor))


def _title(executable: Executable, rank: int, side: int, tensor: int) -> str:
    name = f" {brief(executable.names[tensor])}" if executable.named else ""
    return f"Rank {rank}'s {('input', 'out')[side]}{name}"


def titles(executable: Executable, rank: int, side: int, counts: Counts) -> tuple[str, ...]:
    """Return how an error speaks of each array of one side."""
    return tuple(
        _title(executable, rank, side, tensor)
        for tensor, count in enumerate(counts)
        for _ in range(count)
    )


def check_side(
    described: Sequence[Metadata], counts: Counts, executable: Executable, rank: int, side: int
) -> list[bool]:
    """Check one side's arrays, and tell which are shards. An empty one stands for None."""
    is_shard: list[bool] = []
    for number, (tensor, shards) in enumerate(
        zip(executable.tensors, executable.shards_by_tensor(rank), strict=True)
    ):
        own = described[len(is_shard) : len(is_shard) + counts[number]]
        buffer = tensor.target if side else tensor.source
        _check_shards(own, shards[side], buffer, side, _title(executable, rank, side, number))
        is_shard += [bool(shards[side])] * len(own)
    return is_shard


def _check_shards(
    described: Sequence[Metadata], shapes: Sequence[Shape], buffer: Buffer, side: int, what: str
) -> None:
    if not shapes:
        for shape, *_ in described:
            if 0 not in shape:
                raise ShardplanError(
                    f"{what} has shape {tuple(shape)}, but that rank is not in the "
                    f"{('source', 'target')[side]}, whose ranks are "
                    f"{brief(list(buffer.layout.ranks))}; pass None."
                )
        return
    if (count := len(described)) != len(shapes):
        found = f"{count} shard{'s' * (count != 1)}" if count else "None or an empty list"
        due = f"one of shape {shapes[0]}" if len(shapes) == 1 else f"a list of {len(shapes)}"
        raise ShardplanError(
            f"{what} is {found}, but layout {buffer.layout} gives that rank {len(shapes)}; "
            f"pass {due}."
        )
    for (shape, _, element, _), due_shape in zip(described, shapes, strict=True):
        if shape != due_shape:
            raise ShardplanError(
                f"{what} has shape {tuple(shape)}, but layout {buffer.layout} of "
                f"{buffer.layout.shape} gives that rank {due_shape}; pass a shard of that shape."
            )
        if (dtype := dtype_name(element)) != buffer.dtype:
            replan = f", or plan with dtype={dtype!r}" if dtype in DTYPES else ""
            raise ShardplanError(
                f"{what} has dtype {dtype}, but the plan is for {buffer.dtype}; cast it{replan}."
            )


def as_result(outputs: list[Any]) -> Any:
    """Return one shard as itself, several as a list, and none as None."""
    return outputs[0] if len(outputs) == 1 else outputs or None


def result_of(outputs: list[Any], executable: Executable, rank: int, named: bool) -> Any:
    """Arrange a rank's fresh outputs as its caller gets them."""
    if not named:
        return as_result(outputs)
    each = iter(outputs)
    return {
        name: as_result([next(each) for _ in shards.outputs])
        for name, shards in zip(executable.names, executable.shards_by_tensor(rank), strict=True)
        if shards.outputs
    } or None


def checked_shards(given: Any, executable: Executable, rank: int, side: int = INPUTS) -> list[Any]:
    """List a rank's shards of one side, after checking just their shapes and dtypes."""
    shards, counts = in_order(given, executable, rank)
    described = [(tuple(one.shape), (), one.dtype, one.device) for one in shards]
    return list(compress(shards, check_side(described, counts, executable, rank, side)))
