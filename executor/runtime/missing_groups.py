"""Warns where a step runs as messages only because the caller has no process group for it."""

from ...ir.assumed_groups import calls_on_nccl
from ...ir.calls import NO_GROUP, OTHER_GROUPS
from ...ir.errors import brief, warn
from ...ir.plan import Plan
from ..lowering.builder import Lowering
from .communicator import Communicator


def warn_of_missing_groups(plan: Plan, lowering: Lowering, communicator: Communicator) -> None:
    """Warn of a plan's first such step, unless this job has been told of the same groups."""
    obstacles = lowering.unexplained
    forced = [n for n, why in obstacles.items() if why in (NO_GROUP, OTHER_GROUPS)]
    obstacles.clear()
    if not forced:
        return
    assumed = calls_on_nccl(plan)
    lost = [number for number in forced if assumed[number - 1].collective]
    missing = {plan.steps[number - 1].groups for number in lost}
    if missing <= communicator.world.missing_groups:
        return
    communicator.world.missing_groups |= missing
    ranks = list(plan.steps[lost[0] - 1].groups[0])
    warn(
        f"Step {lost[0]} runs as messages and not as one {assumed[lost[0] - 1].collective}, as no "
        f"process group has just the ranks {brief(ranks)}. On NCCL that is slower, and takes "
        "memory for connections; pass a DeviceMesh with that group as group=."
    )
