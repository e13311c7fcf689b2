"""Checks a caller's arrays against a plan, and caches the outcome by their metadata."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from itertools import chain, compress, pairwise, repeat
from typing import Any

from ...ir.caches import cached
from ...ir.dtypes import DTYPES
from ...ir.errors import ShardplanError, brief, suggest
from ...ir.layout.layout import Shape
from ...ir.steps import Buffer
from ..arrays import library_of
from ..arrays.library import SIGNATURES, Library, Metadata, dtype_name, order_of
from ..arrays.numpy import NUMPY
from ..lowering.aliasing import Extent, Overlaps, check_aliasing, find_overlaps
from ..lowering.program import strides_in
from .executable import Executable, remember

INPUTS, OUTPUTS = 0, 1
# Arrays that are checked at every run, as parameters are, seldom take turns with many others.
_SETS_KEPT = 8

Counts = tuple[int, ...]
"""For each tensor of the plan, how many input (or output) arrays a rank passes."""


@cached(64)
def _is_mapping(kind: type) -> bool:
    """Tell whether a class is a Mapping. It is cached, since checks against an ABC are slow."""
    return issubclass(kind, Mapping)


def listed(shards: Any) -> list[Any]:
    """Flatten None, a shard, a sequence of shards or a mapping of those into a list of shards."""
    if type(shards) in SIGNATURES:
        return [shards]
    if isinstance(shards, (list, tuple)):
        return list(shards)
    if _is_mapping(shards.__class__):
        return [shard for value in shards.values() for shard in listed(value)]
    return [] if shards is None else [shards]


def map_shards(function: Callable[[Any], Any], result: Any) -> Any:
    """Apply a function to each shard of a run's result."""
    if type(result) is list:
        return list(map(function, result))
    if type(result) is dict:
        return {name: map_shards(function, value) for name, value in result.items()}
    return None if result is None else function(result)


def is_named(executable: Executable, given: Any) -> bool:
    """Tell whether shards are passed and returned as {name: shard}."""
    return executable.named or _is_mapping(given.__class__)


def _in_order(given: Any, executable: Executable, rank: int) -> tuple[list[Any], Counts]:
    """List a rank's inputs or outputs in the order of the plan's tensors, with a count for each."""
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


def _titles(executable: Executable, rank: int, side: int, counts: Counts) -> tuple[str, ...]:
    """Return the name by which error messages refer to each of a rank's inputs or outputs."""
    if (found := executable.titles.get(key := (rank, side, counts))) is None:
        title = f"Rank {rank}'s {('input', 'out')[side]}"
        each = (
            f"{title} {brief(name)}" if executable.named else title for name in executable.names
        )
        found = tuple(chain.from_iterable(map(repeat, each, counts)))
        remember(executable.titles, key, found)
    return found


def _check_side(
    described: Sequence[Metadata], counts: Counts, executable: Executable, rank: int, side: int
) -> list[bool]:
    """Check the shapes and dtypes of a rank's inputs or outputs, and flag those that are shards.

    A rank that holds nothing of a tensor may pass an empty array in place of None. That is not a
    shard.
    """
    is_shard: list[bool] = []
    titles = _titles(executable, rank, side, (1,) * len(counts))
    for number, (tensor, shards) in enumerate(
        zip(executable.tensors, executable.shards_by_tensor(rank), strict=True)
    ):
        arrays = described[len(is_shard) : len(is_shard) + counts[number]]
        buffer = tensor.target if side else tensor.source
        _check_shards(arrays, shards[side], buffer, side, titles[number])
        is_shard += [bool(shards[side])] * len(arrays)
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
    """Return a single shard bare, several as a list, and no shard as None."""
    return outputs[0] if len(outputs) == 1 else outputs or None


def result_of(outputs: list[Any], executable: Executable, rank: int, named: bool) -> Any:
    """Arrange a rank's new outputs in the form that `execute` returns."""
    if not named:
        return as_result(outputs)
    each = iter(outputs)
    return {
        name: as_result([next(each) for _ in shards.outputs])
        for name, shards in zip(executable.names, executable.shards_by_tensor(rank), strict=True)
        if shards.outputs
    } or None


def checked_shards(given: Any, executable: Executable, rank: int, side: int = INPUTS) -> list[Any]:
    """Check the shapes and dtypes of a rank's inputs or outputs, and return them as a list."""
    shards, counts = _in_order(given, executable, rank)
    described = [(tuple(shard.shape), (), shard.dtype, shard.device) for shard in shards]
    return list(compress(shards, _check_side(described, counts, executable, rank, side)))


class Binding:
    """The result of checking a rank's arrays against a plan.

    It is valid for any arrays with the same shapes, strides, dtypes and devices, and keeps no array
    alive.
    """

    def __init__(
        self,
        executable: Executable,
        rank: int,
        library: Library | None,
        input_counts: Counts,
        output_counts: Counts | None,
        described: tuple[Metadata, ...],
    ) -> None:
        """Check the arrays. `described` has the metadata of the inputs, and then of any `out`."""
        self.library, self.device = library, _device_of_the_run(described, sum(input_counts), rank)
        self.is_shard = _check_side(described, input_counts, executable, rank, INPUTS)
        self.inputs, names = sum(self.is_shard), _titles(executable, rank, INPUTS, input_counts)
        self.new_outputs = [
            (shape, tensor.target.dtype)
            for tensor, shards in zip(
                executable.tensors, executable.shards_by_tensor(rank), strict=True
            )
            for shape in shards.outputs
        ]
        """The shape and dtype of each output that a run must allocate."""
        if output_counts is not None:
            self.is_shard += _check_side(
                described[len(names) :], output_counts, executable, rank, OUTPUTS
            )
            names += _titles(executable, rank, OUTPUTS, output_counts)
            self.new_outputs = []
        self._described = list(compress(described, self.is_shard))
        self._names = list(compress(names, self.is_shard))
        self._passed: dict[tuple[int, ...], Overlaps] = {}
        self.are_all_shards = all(self.is_shard)
        self.prepared: dict[Hashable, Any] = {}
        """What runs on such arrays need, for each transport and way of overlapping."""
        if library is None and any(dtype not in DTYPES for _, dtype in self.new_outputs):
            self.library, self.device = NUMPY, "cpu"  # torch has no such dtype
        self.is_in_fortran_order = order_of(self._described) == "F"
        self.strides = (
            *(strides for _, strides, _, _ in self._described),
            *(strides_in(executable.order, shape) for shape, _ in self.new_outputs),
        )

    def overlaps(self, addresses: tuple[int, ...]) -> Overlaps:
        """Find the inputs and outputs that share memory, and raise if two outputs do.

        `addresses` has that of each shard's first element.
        """
        if self.new_outputs:
            return ()
        if (overlaps := self._passed.get(addresses)) is not None:
            return overlaps
        if self._passed:  # no output overlaps itself, so only the distances matter
            pairs = zip(addresses, self._reaches, strict=True)
            spans = sorted([(address + low, address + high) for address, (low, high) in pairs])
            if all(a[1] <= b[0] for a, b in pairwise(spans)):
                return remember(self._passed, addresses, (), _SETS_KEPT)
        extents = self._extents(addresses)
        check_aliasing(extents[self.inputs :], self._names[self.inputs :])
        overlaps = find_overlaps(extents, self.inputs)
        return remember(self._passed, addresses, overlaps, _SETS_KEPT)

    def _extents(self, addresses: Sequence[int]) -> list[Extent]:
        return [
            Extent.of(address, shape, strides, dtype.itemsize)
            for address, (shape, strides, dtype, _) in zip(addresses, self._described, strict=True)
        ]

    @cached_property
    def _reaches(self) -> list[tuple[int, int]]:
        """Where each shard's bytes start and stop, counted from its first element."""
        return [(one.address, one.stop) for one in self._extents([0] * len(self._described))]


def _device_of_the_run(described: Sequence[Metadata], inputs: int, rank: int) -> Any:
    """Return the device that a rank's arrays are on. Host inputs may go to `out` on a GPU."""
    devices = [device for *_, device in described]
    if len(devices) > inputs:
        devices = [device for device in devices[:inputs] if str(device) != "cpu"] + devices[inputs:]
    if len(set(devices)) > 1:
        raise ShardplanError(
            f"Rank {rank}'s tensors are on {' and '.join(sorted(set(map(str, devices))))}, "
            "but a run uses one device; move them together."
        )
    return next(iter(devices), None)


def bind(
    executable: Executable, rank: int, local: Any, out: Any, library: Library | None = None
) -> tuple[Binding, list[Any]]:
    """Check a rank's arguments. Return their binding, and the shards of `local` and then `out`."""
    inputs, input_counts = _in_order(local, executable, rank)
    outputs, output_counts = ([], None) if out is None else _in_order(out, executable, rank)
    arrays: list[Any] = []
    described: tuple[Metadata, ...] = ()
    if given := inputs + outputs:
        library = library or library_of(given[0], f"Rank {rank}'s shard")
        arrays += map(library.accept_input, inputs, _titles(executable, rank, INPUTS, input_counts))
        if output_counts:
            arrays += map(
                library.accept_output, outputs, _titles(executable, rank, OUTPUTS, output_counts)
            )
        described = tuple(map(library.metadata, arrays))
    key = rank, library, input_counts, output_counts, described
    binding = executable.bindings.get(key)
    binding = binding or remember(executable.bindings, key, Binding(executable, *key))
    return binding, list(compress(arrays, binding.is_shard))


def signed(given: Any, executable: Executable, rank: int) -> tuple[list[Any], Hashable]:
    """List a rank's inputs or outputs, with a key that is equal only for the same memory and form.

    The key is None if an array must be checked at every run.
    """
    if signature := SIGNATURES.get(type(given)):
        return [given], signature(given)
    if given is None:
        return [], ()
    arrays, counts = _in_order(given, executable, rank)
    signatures = [SIGNATURES.get(type(array), _no_signature)(array) for array in arrays]
    return arrays, (counts, *signatures) if all(signatures) else None


def _no_signature(array: Any) -> None:
    return None
