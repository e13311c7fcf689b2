"""Binds a caller's arrays to a plan. What their outlines decide is worked out only once."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any

from ..ir.errors import ShardplanError
from .arguments import INPUTS, OUTPUTS, Counts, Outline, check_side, in_order, titles
from .footprints import Footprint, check_apart
from .libraries import Library, library_of
from .lowering import Lowering
from .program import row_major


class Binding:
    """Holds for any arrays of the same outlines. It keeps no array alive."""

    def __init__(
        self,
        lowering: Lowering,
        rank: int,
        library: Library | None,
        of_local: Counts,
        of_out: Counts | None,
        outlines: tuple[Outline, ...],
    ) -> None:
        """`outlines` are those of the inputs and then of `out`, if that is given."""
        self.library, self.device = library, _one_device(outlines, rank)
        self.is_shard = check_side(outlines, of_local, lowering, rank, INPUTS)
        self.inputs, names = sum(self.is_shard), titles(lowering, rank, INPUTS, of_local)
        self.fresh = [
            (shape, tensor.target.dtype)
            for tensor, shards in zip(lowering.tensors, lowering.by_tensor(rank), strict=True)
            for shape in shards.outputs
        ]
        """The shape and dtype of each output that a run must make."""
        if of_out is not None:
            self.is_shard += check_side(outlines[len(names) :], of_out, lowering, rank, OUTPUTS)
            names += titles(lowering, rank, OUTPUTS, of_out)
            self.fresh = []
        self._outlines = list(compress(outlines, self.is_shard))
        self._names = list(compress(names, self.is_shard))
        self._apart_at: list[int] = []
        self.strides = (
            *(strides for _, strides, _, _ in self._outlines),
            *(row_major(shape) for shape, _ in self.fresh),
        )

    def check_apart(self, shards: list[Any]) -> None:
        """Outlines and addresses decide this, so the same addresses pass again at once."""
        addresses = list(map(self.library.address, shards)) if self.library else []
        if addresses != self._apart_at:
            footprints = [
                Footprint(address, shape, strides, dtype.itemsize)
                for address, (shape, strides, dtype, _) in zip(
                    addresses, self._outlines, strict=True
                )
            ]
            check_apart(footprints, self.inputs, self._names)
            self._apart_at = addresses


_binding: Callable[..., Binding] = lru_cache(maxsize=1024)(Binding)


def _one_device(outlines: Sequence[Outline], rank: int) -> Any:
    devices = {device for *_, device in outlines}
    if len(devices) > 1:
        raise ShardplanError(
            f"Rank {rank}'s tensors are on {' and '.join(sorted(map(str, devices)))}, "
            "but a run uses one device; move them together."
        )
    return next(iter(devices), None)


def bind(
    lowering: Lowering, rank: int, local: Any, out: Any, library: Library | None = None
) -> tuple[Binding, list[Any]]:
    """Also returns the rank's inputs and then any outputs in `out`, as plain arrays."""
    inputs, of_local = in_order(local, lowering, rank)
    outputs, of_out = ([], None) if out is None else in_order(out, lowering, rank)
    arrays: list[Any] = []
    outlines: tuple[Outline, ...] = ()
    if inputs or outputs:
        library = library or library_of((inputs or outputs)[0], f"Rank {rank}'s shard")
        arrays += map(library.accept_input, inputs, titles(lowering, rank, INPUTS, of_local))
        if of_out:
            arrays += map(library.accept_output, outputs, titles(lowering, rank, OUTPUTS, of_out))
        outlines = tuple(map(library.outline, arrays))
    binding = _binding(lowering, rank, library, of_local, of_out, outlines)
    return binding, list(compress(arrays, binding.is_shard))
