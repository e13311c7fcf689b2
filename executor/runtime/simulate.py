"""The simulator, which runs every rank's program in one process, on NumPy."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any, overload

from ...ir.errors import ShardplanError, brief
from ...ir.plan import Plan
from ..arrays.numpy import NUMPY, Array
from ..transports.transport import Posting, Transport, Wait
from .arguments import bind, is_named, listed, result_of
from .executable import Executable
from .interpreter import Pool, Routine

Mail = defaultdict[tuple[int, int], deque[Array]]
"""The queue of messages in flight for each (sender, receiver)."""


class Simulated(Transport):
    """A transport between ranks of one process. All must post a phase before any waits for it."""

    name = "the simulator"

    def __init__(self, mail: Mail, rank: int) -> None:
        super().__init__(mail)
        self.mail, self.rank = mail, rank

    def post(self, group: int, messages: Posting, tag: int = 0) -> Wait:
        for peer, flat, sends in messages:
            if sends:
                self.mail[self.rank, peer].append(flat.copy())

        def deliver() -> None:
            for peer, flat, sends in messages:
                if not sends:
                    flat[:] = self.mail[peer, self.rank].popleft().reshape(flat.shape)

        return deliver


Given = Array | Sequence[Array] | None
"""What one rank passes for a tensor: one shard, one for each of its boxes, or nothing."""
Received = Array | list[Array]
ByRank = Mapping[int, Given] | Mapping[int, Mapping[str, Given]]


@overload
def simulate(plan: Plan, shards: Mapping[int, Given]) -> dict[int, Received]: ...
@overload
def simulate(
    plan: Plan, shards: Mapping[int, Mapping[str, Given]]
) -> dict[int, dict[str, Received]]: ...
@overload
def simulate(
    plan: Plan, shards: Mapping[str, Mapping[int, Given]]
) -> dict[str, dict[int, Received]]: ...
def simulate(
    plan: Plan, shards: ByRank | Mapping[str, Mapping[int, Given]]
) -> dict[int, Received] | dict[int, dict[str, Received]] | dict[str, dict[int, Received]]:
    """Run a plan in this process. Pass {rank: array} for the source, and get it for the target.

    A rank with several boxes has a list of arrays. For a plan of many tensors, pass {rank: {name:
    array}} or {name: {rank: array}}; the result is nested in the same way.
    """
    return _simulate(Executable(plan), shards)


def _simulate(executable: Executable, shards: Mapping[Any, Any]) -> dict[Any, Any]:
    if not isinstance(shards, Mapping):
        raise ShardplanError(f"The shards {brief(shards)} are no mapping; pass {{rank: array}}.")
    if shards and all(isinstance(k, str) and isinstance(v, Mapping) for k, v in shards.items()):
        return _transposed(_simulate(executable, _transposed(shards)))
    for rank in shards.keys() - set(executable.participants):
        if listed(shards[rank]):
            sources = {rank for tensor in executable.tensors for rank in tensor.source.layout.ranks}
            raise ShardplanError(
                f"The shards include rank {brief(rank)}, which is not in the source; "
                f"pass only ranks {brief(sorted(sources))}."
            )
    mail: Mail = defaultdict(deque)
    return run_in_lockstep(
        executable, shards, [Simulated(mail, r) for r in executable.participants]
    )


def run_in_lockstep(
    executable: Executable, shards: Mapping[int, Any], transports: Sequence[Transport]
) -> dict[int, Any]:
    """Run each transport's rank in turn, so that all post a phase before any waits for it."""
    named, runs, results = any(is_named(executable, given) for given in shards.values()), [], {}
    for transport in transports:
        rank = transport.rank
        binding, inputs = bind(executable, rank, shards.get(rank), None, NUMPY)
        outputs = [
            NUMPY.empty(shape, dtype, None, executable.order)
            for shape, dtype in binding.new_outputs
        ]
        results[rank] = result_of(outputs, executable, rank, named)
        program = executable.program(rank, binding.strides, transport.capabilities)
        lowering = executable.lowering(rank, transport.capabilities)
        routine = Routine(program, NUMPY, transport, lowering)
        runs.append(routine.run(inputs + outputs, Pool(NUMPY, None).take(program.scratch_bytes)))
    while runs := [run for run in runs if next(run, None) is not None]:
        pass
    return {rank: result for rank, result in results.items() if result is not None}


def _transposed(nested: Mapping[Any, Mapping[Any, Any]]) -> dict[Any, dict[Any, Any]]:
    result: dict[Any, dict[Any, Any]] = {}
    for outer, entries in nested.items():
        for inner, value in entries.items():
            result.setdefault(inner, {})[outer] = value
    return result
