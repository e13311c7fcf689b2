"""The table of strategies. Each proposes routes, or nothing where it does not apply."""

from collections.abc import Callable, Iterator

from ...ir.geometry.columns import largest
from .by_axis import few_axes_at_a_time, one_axis_at_a_time, through_a_replica
from .context import Context, Proposal
from .cross_node import rail_aligned, striped
from .exhaustive import exhaustive
from .hierarchical import change_of_operation, hierarchical, reduce_to_owners, scatter_then_gather
from .mesh_routes import on_the_mesh, plain_route

Strategy = Callable[[Context], Iterator[Proposal]]


def direct(context: Context) -> Iterator[Proposal]:
    """Go in one exchange, with no layout between."""
    yield []
    volume = context.direct
    # Nothing then gains from a detour, unless a few ranks must send to many.
    if volume and not context.detours_can_help and not context.problem.topology.nccl:
        context.is_settled = largest(volume.sent) <= largest(volume.received)


# The likeliest come first: a tie goes to the earlier one, and on many ranks only the first run.
STRATEGIES: tuple[Strategy, ...] = (
    on_the_mesh,
    plain_route,
    direct,
    change_of_operation,
    reduce_to_owners,
    scatter_then_gather,
    hierarchical,
    striped,
    rail_aligned,
    few_axes_at_a_time,
    one_axis_at_a_time,
    through_a_replica,
    exhaustive,
)
