"""Has the ranks of a job take each step of a publish or a pull together."""

from collections.abc import Callable, Sequence

from ...executor import Communicator, Report, handshake
from ...ir.errors import ShardplanError


def in_step(
    step: Callable[[], Report], ranks: Sequence[int], communicator: Communicator
) -> dict[int, Report]:
    """Return each rank's report of a step. A rank that was interrupted is at another one."""
    reports = handshake(lambda: {"step": step.__name__, "report": step()}, ranks, communicator)
    if len({one.get("step") for one in reports.values()}) > 1:
        raise ShardplanError("A rank has left the call early and begun another; call again on all.")
    return {rank: one["report"] for rank, one in reports.items()}
