"""Binds a caller's arrays to a plan. What their metadata decides is worked out only once."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

from ...ir.dtypes import DTYPES
from ...ir.errors import ShardplanError
from ..arrays import library_of
from ..arrays.library import Library, Metadata, order_of
from ..arrays.numpy import NUMPY
from ..lowering.program import Interiors, strides_in
from .aliasing import Extent, check_aliasing
from .arguments import INPUTS, OUTPUTS, Counts, check_side, in_order, titles
from .executable import Executable, remember
from .interiors import find_interiors
from .repeats import BUFFERS_KEPT


class Binding:
    """The checked metadata of a rank's arrays. It holds for any like them, and keeps none alive."""

    def __init__(
        self,
        executable: Executable,
        rank: int,
        library: Library | None,
        of_local: Counts,
        of_out: Counts | None,
        described: tuple[Metadata, ...],
    ) -> None:
        """`described` is the metadata of the inputs and then of `out`, if that is given."""
        self.library, self.device = library, _device_of_the_run(described, sum(of_local), rank)
        self.is_shard = check_side(described, of_local, executable, rank, INPUTS)
        self.inputs, names = sum(self.is_shard), titles(executable, rank, INPUTS, of_local)
        self.fresh = [
            (shape, tensor.target.dtype)
            for tensor, shards in zip(
                executable.tensors, executable.shards_by_tensor(rank), strict=True
            )
            for shape in shards.outputs
        ]
        """The shape and dtype of each output that a run must make."""
        if of_out is not None:
            self.is_shard += check_side(described[len(names) :], of_out, executable, rank, OUTPUTS)
            names += titles(executable, rank, OUTPUTS, of_out)
            self.fresh = []
        self._described = list(compress(described, self.is_shard))
        self._names = list(compress(names, self.is_shard))
        self._passed: dict[tuple[int, ...], Interiors] = {}
        if library is None and any(dtype not in DTYPES for _, dtype in self.fresh):
            self.library, self.device = NUMPY, "cpu"  # torch has no such dtype
        self.is_in_fortran_order = order_of(self._described) == "F"
        self.strides = (
            *(strides for _, strides, _, _ in self._described),
            *(strides_in(executable.order, shape) for shape, _ in self.fresh),
        )

    def check_aliasing(self, shards: list[Any], executable: Executable, rank: int) -> Interiors:
        """Refuse an output that overlaps anything but its own interior, and return the interiors.

        The same addresses pass again at once.
        """
        addresses = tuple(map(self.library.address, shards)) if self.library else ()
        if (interiors := self._passed.get(addresses)) is not None:
            return interiors
        extents = [
            Extent.of(address, shape, strides, dtype.itemsize)
            for address, (shape, strides, dtype, _) in zip(addresses, self._described, strict=True)
        ]
        try:
            check_aliasing(extents, self.inputs, self._names)
            interiors = ()
        except ShardplanError:
            interiors = tuple(find_interiors(executable, rank, self._described, addresses))
            if not interiors:
                raise
        if interiors:
            for number, _ in interiors:  # whatever meets it meets its output too
                extents[number] = Extent(0, (0,), (1,), 1)
            check_aliasing(extents, self.inputs, self._names)
        return remember(self._passed, addresses, interiors, BUFFERS_KEPT)


def _device_of_the_run(described: Sequence[Metadata], inputs: int, rank: int) -> Any:
    """Return the one device of a rank's arrays. Inputs in host memory go to that of `out`."""
    devices = [device for *_, device in described]
    if len(devices) > inputs:
        devices = [one for one in devices[:inputs] if str(one) != "cpu"] + devices[inputs:]
    if len(set(devices)) > 1:
        raise ShardplanError(
            f"Rank {rank}'s tensors are on {' and '.join(sorted(set(map(str, devices))))}, "
            "but a run uses one device; move them together."
        )
    return next(iter(devices), None)


def bind(
    executable: Executable, rank: int, local: Any, out: Any, library: Library | None = None
) -> tuple[Binding, list[Any]]:
    """Check a rank's arrays, and list its inputs and then any outputs in `out` as plain arrays."""
    inputs, of_local = in_order(local, executable, rank)
    outputs, of_out = ([], None) if out is None else in_order(out, executable, rank)
    arrays: list[Any] = []
    described: tuple[Metadata, ...] = ()
    if inputs or outputs:
        library = library or library_of((inputs or outputs)[0], f"Rank {rank}'s shard")
        arrays += map(library.accept_input, inputs, _titles(executable, rank, INPUTS, of_local))
        if of_out:
            arrays += map(
                library.accept_output, outputs, _titles(executable, rank, OUTPUTS, of_out)
            )
        described = tuple(map(library.metadata, arrays))
    alike = rank, library, of_local, of_out, described
    binding = executable.bindings.get(alike)
    binding = binding or remember(executable.bindings, alike, Binding(executable, *alike))
    return binding, list(compress(arrays, binding.is_shard))


def _titles(executable: Executable, rank: int, side: int, counts: Counts) -> tuple[str, ...]:
    found = executable.titles.get(alike := (rank, side, counts))
    return found or remember(executable.titles, alike, titles(executable, *alike))
