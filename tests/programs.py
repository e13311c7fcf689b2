"""The programs that a plan lowers to."""

from shardplan.executor.lowering.program import Batch
from shardplan.executor.lowering.selection import MESSAGES_ONLY
from shardplan.executor.runtime.executable import Executable
from shardplan.ir.geometry.strided_copies import row_major


def programs(plan, gapped=False, capabilities=MESSAGES_ONLY):
    """Each rank's program. If `gapped`, no shard is contiguous."""
    executable = Executable(plan)
    for rank in plan.participants:
        strides = (row_major(shape) for shape in sum(executable.shards(rank), ()))
        strides = tuple(tuple(step * (1 + gapped) for step in own) for own in strides)
        yield executable.program(rank, strides, capabilities)


def messages(program):
    batches = (call for phase in program.phases for call in phase.calls if isinstance(call, Batch))
    return [message for batch in batches for message in batch.messages]
