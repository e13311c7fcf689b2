"""Says how each step of a plan would run on NCCL, without any process group."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from ..ir.kinds import Kind
from ..ir.layout.mesh import groups_by_axis
from ..ir.plan import Plan
from ..ir.routing import Groups
from ..ir.schedule import Schedule
from .lowering.capabilities import Capabilities
from .lowering.selection import Selector


class StepCall(NamedTuple):
    collective: Kind | None
    """The one call that a step makes in each round, or None."""
    obstacle: str | None
    """Why it is messages. A local step has neither this nor a collective."""


def calls_on_nccl(
    plan: Plan, schedule: Schedule, groups: Sequence[Sequence[int]] = ()
) -> list[StepCall]:
    """Describe each step, given these groups, or else the world and each axis of the meshes."""
    participants = plan.participants
    groups = groups or [range(participants[-1] + 1), *chain.from_iterable(mesh_axes(plan))]
    capabilities = Capabilities(groups, native=range(len(groups)))
    selector, found = Selector(schedule, participants, capabilities), []
    for number, step in enumerate(plan.steps, 1):
        call, obstacle = selector.choose(number, step.groups[0][0] if step.groups else 0)
        found.append(StepCall(call.kind if call else None, obstacle))
    return found


def mesh_axes(plan: Plan) -> list[Groups]:
    """List the groups of ranks along each axis of the meshes of a plan's sources and targets."""
    meshes = dict.fromkeys(end.layout.mesh for t in plan.tensors for end in (t.source, t.target))
    axes = (axis for mesh in meshes if mesh for axis in groups_by_axis(mesh.shape, mesh.ranks))
    return [axis for axis in dict.fromkeys(axes) if len(axis[0]) > 1]
