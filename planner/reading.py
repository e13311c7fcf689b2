"""Plans one rank's reads from a source that takes no part, and so passes nothing on."""

from ..ir.layout.layout import Layout
from ..ir.plan import Plan
from .assembly import assemble
from .candidate import candidate_of
from .passes import run_passes
from .passes.balance_replicas import rotated
from .problem import UNNAMED, checked_problem
from .routes import Route, RouteSearch


def plan_reads(source: Layout, target: Layout, dtype: str, rotation: int = 0) -> Plan:
    """Return the verified plan of one direct step, which starts at the replica `rotation`."""
    problem = checked_problem(source, target, dtype, None, "bytes", None)
    search = RouteSearch(problem)
    (edge,) = search.through([]) or ()
    route = Route((rotated(edge, rotation),), "direct")
    candidate = candidate_of({UNNAMED: problem}, {problem: route}, search.graph.model)
    return assemble(run_passes(candidate, ["staging"]))
