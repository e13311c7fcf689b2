"""Runs every rank's program in one process, on NumPy."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..ir.errors import ShardplanError, brief
from ..ir.kinds import Kind
from ..ir.plan import Plan
from .arguments import as_result, read_shards
from .backends.numpy_arrays import Array, NumpyArrays, numpy_dtype
from .collectives import Natives
from .lowering import lowering_of
from .program import row_major
from .run import Wait, run

Mail = defaultdict[tuple[int, int], deque[Array]]


class _Simulated(NumpyArrays):
    """A transport that delivers messages between two ranks in the order of posting."""

    def __init__(self, rank: int, mail: Mail) -> None:
        self.rank, self.mail = rank, mail

    def post(self, batch: Sequence[tuple[int, Array, bool]]) -> Wait:
        for peer, flat, sends in batch:
            if sends:
                self.mail[self.rank, peer].append(flat.copy())

        def deliver() -> None:
            for peer, flat, sends in batch:
                if not sends:
                    flat[:] = self.mail[peer, self.rank].popleft().reshape(flat.shape)

        return deliver

    def collective(self, kind: Kind, source: Array, target: Array, root: int) -> Wait:
        raise AssertionError("the simulator asks for no collectives")


def simulate(plan: Plan, shards: Mapping[int, Any]) -> dict[int, Any]:
    """Run a plan on {rank: array} for the source's ranks, and return the same for the target's.

    A rank with several boxes has a list of arrays.
    """
    lowering = lowering_of(plan)
    if not isinstance(shards, Mapping):
        raise ShardplanError(f"The shards {brief(shards)} are no mapping; pass {{rank: array}}.")
    for rank in shards.keys() - set(lowering.participants):
        if shards[rank] is not None:
            raise ShardplanError(
                f"The shards include rank {brief(rank)}, which is not in the source; "
                f"pass only ranks {brief(list(lowering.source.layout.ranks))}."
            )
    mail: Mail = defaultdict(deque)
    dtype = numpy_dtype(lowering.target.dtype)
    runs, results = [], {}
    for rank in lowering.participants:
        shapes = lowering.shards(rank)
        what = f"Rank {rank}'s input"
        inputs = read_shards(shards.get(rank), shapes.inputs, lowering.source, what, _accept)
        outputs = [np.empty(shape, dtype) for shape in shapes.outputs]
        strides = tuple(map(row_major, shapes.inputs + shapes.outputs))
        program = lowering.program(rank, strides, Natives())
        runs.append(run(program, _Simulated(rank, mail), inputs + outputs))
        if outputs:
            results[rank] = as_result(outputs)
    # All ranks post a phase before any of them waits for it.
    with np.errstate(all="ignore"):
        while runs := [one for one in runs if next(one, None) is not None]:
            pass
    return results


def _accept(value: object, what: str) -> Array:
    if not isinstance(value, np.ndarray | np.generic):
        raise ShardplanError(
            f"{what} is a {type(value).__name__}, not a NumPy array; convert it with np.asarray()."
        )
    return np.asarray(value, order="C")
