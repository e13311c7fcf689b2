"""What every strategy is told about a search."""

import math
from collections.abc import Sequence
from functools import cached_property

from ...ir.errors import LimitError
from ...ir.layout.layout import Layout, shard_table
from ...ir.layout.mesh import same_grid
from ...ir.limits import MAX_RANKS
from ..cost.model import Estimate
from ..cost.traffic import PIECES
from ..cost.volume import Volume
from ..problem import Problem, messages_saved
from .derived import owners_between
from .graph import Graph
from .mesh_graph import MeshGraph, mesh_graph
from .specs import Spec, factors_of

# Owners are worked out region by region in Python, so on more ranks an even spread stands in.
FEW_RANKS = 64
_MOST_PRIVATE_COPIES = 2**12
# An axis is factored down to this size where messages cost more than bytes.
NARROW_AXIS = 8
_NEGLIGIBLE = 0.01

Proposal = Sequence[Spec | Layout | None]
"""The layouts between the source and the target. None and repeats are passed over."""


class Context:
    """A problem, its direct edge, and how good the routes are that have been found so far."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.graph = problem, Graph(problem)
        self.held, self.wanted = shard_table(problem.source), shard_table(problem.target)
        self.shortest = math.inf
        """The least weight of any route in one round."""
        self.best: Estimate | None = None
        """The price of the best route, in its best chunks."""
        self.is_settled = False
        """Whether a strategy has found that no later one need run."""
        self._ends: dict[int, tuple[Spec | None, Spec | None]] = {}

    @cached_property
    def direct(self) -> Volume | None:
        """The work of one exchange, or None between partial layouts of different operations."""
        edge = self.graph.edge(self.problem.source, self.problem.target)
        return edge.volume if edge else None

    @cached_property
    def mesh_graph(self) -> MeshGraph | None:
        return mesh_graph(self.problem)

    @property
    def best_seconds(self) -> float:
        return self.best.seconds if self.best else math.inf

    @property
    def detours_can_help(self) -> bool:
        """On one node, reduced values gain from a detour only if it saves messages."""
        if self.direct is None:
            return False
        return bool(self.held.op) or self.problem.nodes is not None or self.is_message_bound

    @cached_property
    def is_message_bound(self) -> bool:
        """Whether two steps would save more in messages than the second adds in latency."""
        if self.direct is None:
            return False
        problem, topology = self.problem, self.problem.topology
        peers = min(len(problem.ranks) - 1, int(self.direct.traffic[:, PIECES].sum(axis=0).max()))
        overhead = max(topology.intra.overhead, topology.inter.overhead * bool(problem.nodes))
        overhead = 2 * topology.nccl.post if topology.nccl else overhead
        saved = messages_saved(peers) * overhead
        return saved > max(problem.least_step_seconds, _NEGLIGIBLE * problem.bound.port_seconds)

    def ends(self, narrow: bool = False) -> tuple[Spec | None, Spec | None]:
        """Return the source and target with their axes factored at node edges, or None for boxes.

        If `narrow`, wide axes are factored too.
        """
        widest = NARROW_AXIS if narrow else MAX_RANKS
        if widest not in self._ends:
            problem = self.problem
            specs = [Spec.of(end) if end.mesh else None for end in (problem.source, problem.target)]
            together = same_grid(problem.source.mesh, problem.target.mesh)
            source, target = (
                spec
                and spec.factored(
                    factors_of(
                        [s for s in specs if s] if together else [spec], problem.nodes, widest
                    )
                )
                for spec in specs
            )
            self._ends[widest] = source, target
        return self._ends[widest]

    @cached_property
    def owners(self) -> Layout | None:
        """The owner layout, unless the target has no replicas or it would be slow to build."""
        problem, wanted = self.problem, self.wanted
        if wanted.op or self.direct is None or self.direct.fan_out < 2:
            return None
        if not (self.held.op and problem.objective == "bytes"):
            if len(problem.ranks) > FEW_RANKS and problem.target.mesh:
                return None
            kept = len(self.direct.routing.local_overlaps[0])
            if not self.held.op and kept * self.direct.fan_out > _MOST_PRIVATE_COPIES:
                return None
        try:
            return owners_between(problem.source, problem.target)
        except LimitError:
            return None
