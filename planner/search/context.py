"""The facts about a problem that strategies share, and the state of its search."""

import math
from collections.abc import Sequence
from functools import cached_property

from ...ir.errors import LimitError
from ...ir.layout.layout import Layout, shard_table
from ...ir.layout.mesh import same_grid
from ...ir.limits import MAX_RANKS
from ..cost.model import Estimate
from ..cost.volume import Volume
from ..problem import Problem, messages_saved
from .edges import Graph
from .mesh_search import MeshSearch, mesh_search
from .specs import Spec, factors_of, owners_between

# The owner layout is built region by region in Python. On more ranks an even split replaces it.
FEW_RANKS = 64
_MOST_PRIVATE_COPIES = 2**12
# Where messages cost more than bytes, axes above this size are factored.
NARROW_AXIS = 8
_NEGLIGIBLE = 0.01

Proposal = Sequence[Spec | Layout | None]
"""The layouts between the source and the target. None and repeated layouts are skipped."""


class Context:
    """What a strategy gets: the problem, facts derived from it, and the best price so far."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.graph = problem, Graph(problem)
        self.held, self.wanted = shard_table(problem.source), shard_table(problem.target)
        self.least_weight = math.inf
        """The least weight of any route so far, when run in one round."""
        self.best: Estimate | None = None
        """The price of the best route so far, after chunking."""
        self._ends: dict[int, tuple[Spec | None, Spec | None]] = {}

    @cached_property
    def direct(self) -> Volume | None:
        """The work of one exchange, or None if it would mix operations or overflow float16."""
        edge = self.graph.edge(self.problem.source, self.problem.target)
        return edge.volume if edge else None

    @cached_property
    def mesh_search(self) -> MeshSearch | None:
        return mesh_search(self.problem, self.ends)

    @property
    def seconds_to_beat(self) -> float:
        """The time of the best route so far, plus the model's error if it needs that margin."""
        return self.best.seconds * self.best.margin if self.best else math.inf

    @property
    def detours_can_help(self) -> bool:
        """Whether a detour could pay off: for a reduction, between nodes, or to save messages."""
        if self.direct is None:
            return False
        return bool(self.held.op) or self.problem.nodes is not None or self.is_message_bound

    @property
    def peers_matter(self) -> bool:
        """Whether it matters whom ranks talk to: between nodes, or where messages dominate."""
        return bool(self.direct and (self.problem.nodes or self.is_message_bound))

    @cached_property
    def is_message_bound(self) -> bool:
        """Whether two steps would save more in messages than the second adds in latency."""
        if self.direct is None:
            return False
        problem, topology = self.problem, self.problem.topology
        peers = min(len(problem.ranks) - 1, int(self.direct.peers.sum(axis=0).max()))
        overhead = max(topology.intra.overhead, topology.inter.overhead * bool(problem.nodes))
        overhead = 2 * topology.nccl.post if topology.nccl else overhead
        saved = messages_saved(peers) * overhead
        return saved > max(problem.least_step_seconds, _NEGLIGIBLE * problem.bound.port_seconds)

    def ends(self, narrow: bool = False) -> tuple[Spec | None, Spec | None]:
        """Return the source and target, with mesh axes factored at the node boundary.

        A layout without a mesh gives None. If `narrow`, wide axes are factored too.
        """
        widest = NARROW_AXIS if narrow else MAX_RANKS
        if widest not in self._ends:
            problem = self.problem
            specs = [Spec.of(end) if end.mesh else None for end in (problem.source, problem.target)]
            same_mesh = same_grid(problem.source.mesh, problem.target.mesh)
            both = [spec for spec in specs if spec and same_mesh]
            for side, spec in enumerate(specs[:]):
                if spec:
                    specs[side] = spec.factored(factors_of(both or [spec], problem.nodes, widest))
            self._ends[widest] = specs[0], specs[1]
        return self._ends[widest]

    @cached_property
    def owners(self) -> Layout | None:
        """The owner layout, or None if the target has no replicas or building it would be slow."""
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
