"""Runs every rank's program in one process, on NumPy."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

from ..ir.errors import ShardplanError, brief
from ..ir.plan import Plan
from .arguments import is_named, listed, result_of
from .backends.numpy_arrays import NumpyArrays
from .backends.pool import Pool
from .binding import bind
from .collectives import Natives
from .libraries import ndarrays
from .libraries.ndarrays import Array
from .lowering import lowering_of
from .run import Wait, run

Mail = defaultdict[tuple[int, int], deque[Array]]


class _Simulated(NumpyArrays):
    """A transport that delivers messages between two ranks in the order of posting."""

    failures: tuple[type[Exception], ...] = ()

    def __init__(self, rank: int, mail: Mail) -> None:
        self.rank, self.mail, self.pool = rank, mail, Pool()

    def post(self, batch: Sequence[tuple[int, Array, bool]]) -> Wait:
        for peer, flat, sends in batch:
            if sends:
                self.mail[self.rank, peer].append(flat.copy())

        def deliver() -> None:
            for peer, flat, sends in batch:
                if not sends:
                    flat[:] = self.mail[peer, self.rank].popleft().reshape(flat.shape)

        return deliver


def simulate(plan: Plan, shards: Mapping[Any, Any]) -> dict[Any, Any]:
    """Run a plan on {rank: array} for the source's ranks, and return the same for the target's.

    A rank with several boxes has a list of arrays. For a plan of many tensors, pass
    {rank: {name: array}} or {name: {rank: array}}; the result is nested alike.
    """
    lowering = lowering_of(plan)
    if not isinstance(shards, Mapping):
        raise ShardplanError(f"The shards {brief(shards)} are no mapping; pass {{rank: array}}.")
    if shards and all(isinstance(k, str) and isinstance(v, Mapping) for k, v in shards.items()):
        return _transposed(simulate(plan, _transposed(shards)))
    for rank in shards.keys() - set(lowering.participants):
        if listed(shards[rank]):
            sources = {rank for tensor in plan.tensors for rank in tensor.source.layout.ranks}
            raise ShardplanError(
                f"The shards include rank {brief(rank)}, which is not in the source; "
                f"pass only ranks {brief(sorted(sources))}."
            )
    mail: Mail = defaultdict(deque)
    named, runs, results = any(is_named(lowering, own) for own in shards.values()), [], {}
    for rank in lowering.participants:
        backend = _Simulated(rank, mail)
        binding, inputs = bind(lowering, rank, shards.get(rank), None, backend.library)
        outputs = [ndarrays.empty(shape, dtype) for shape, dtype in binding.fresh]
        results[rank] = result_of(outputs, lowering, rank, named)
        program = lowering.program(rank, binding.strides, Natives())
        runs.append(run(program, backend, backend.adopt(inputs + outputs, backend.library)))
    # All ranks post a phase before any of them waits for it.
    with backend.lane(()).entered():
        while runs := [one for one in runs if next(one, None) is not None]:
            pass
    return {rank: result for rank, result in results.items() if result is not None}


def _transposed(nested: Mapping[Any, Mapping[Any, Any]]) -> dict[Any, dict[Any, Any]]:
    result: dict[Any, dict[Any, Any]] = {}
    for outer, entries in nested.items():
        for inner, value in entries.items():
            result.setdefault(inner, {})[outer] = value
    return result
