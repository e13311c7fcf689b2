"""Has the ranks of a job take each step of a publish or a pull together."""

from collections.abc import Callable, Sequence

from ...executor import Communicator, Report, handshake


def in_step(
    step: Callable[[], Report], ranks: Sequence[int], communicator: Communicator
) -> dict[int, Report]:
    """Return each rank's report of a step. If ranks are at different steps, all raise."""
    reports = handshake(lambda: {"report": step()}, ranks, communicator, step.__name__)
    return {rank: one["report"] for rank, one in reports.items()}
