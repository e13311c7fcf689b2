"""The functions that callers ask for a plan, and the cache of the plans that they return."""

from collections.abc import Mapping
from typing import Any

from ..ir.caches import cached
from ..ir.dtypes import DType, DTypeOrPair, dtypes_of, needs_scaling
from ..ir.errors import brief, warn
from ..ir.layout.ends import pasted_dtypes
from ..ir.layout.layout import Layout
from ..ir.plan import Objective, Plan
from ..ir.steps import Order
from ..ir.topology import Topology
from .candidate import assemble, candidate_of
from .passes import staging
from .passes.many_tensors import rotated
from .pipeline import solve
from .problem import UNNAMED, Problem, checked_options, checked_problem, checked_problems
from .routes import Route, RouteSearch

CACHED_PLANS = 1024


def plan(
    src: Layout,
    dst: Layout,
    dtype: "DTypeOrPair | None" = None,
    topology: Topology | str | None = None,
    objective: Objective = "time",
    memory_limit: int | str | None = None,
    *,
    order: Order = "C",
) -> Plan:
    """Return the cheapest verified plan that takes a tensor from layout `src` to layout `dst`.

    `dtype` may be a pair, the source's and the target's. It defaults to the dtype named in the
    text that the layouts were parsed from, or else float32. `objective` is "time" or "bytes".
    `topology` may be the name of a preset such as "h100", or of a file, and None is one node.
    `memory_limit`, in bytes or as text such as "512MiB", bounds the scratch of every rank. With
    `order="F"`, messages and new results are in Fortran order.
    """
    dtypes = pasted_dtypes(src, dst) if dtype is None else dtype
    # A file may change, and so may a limit that is a tensor, so the cache is keyed by their values.
    topology, limit = checked_options(topology, memory_limit)
    arguments = src, dst, dtypes, topology, objective, limit, order
    try:
        found = _plan_for_arguments(*arguments)
    except TypeError:  # from an unhashable argument, such as a list
        found = None
    found = found or _plan_for_problem(checked_problem(*arguments))
    if isinstance(dtypes, (tuple, list)):
        _warn_of_unscaled_cast("The tensor", *dtypes_of(dtypes))
    return found


@cached(CACHED_PLANS, typed=True)
def _plan_for_arguments(*arguments: Any) -> Plan:
    """Look a plan up by unchecked arguments, as checking them takes a tenth of a small run."""
    return _plan_for_problem(checked_problem(*arguments))


@cached(CACHED_PLANS)
def _plan_for_problem(problem: Problem) -> Plan:
    return solve({UNNAMED: problem}, named=False)


def plan_many(
    tensors: Mapping[str, tuple[Layout, Layout]],
    dtype: "DTypeOrPair | Mapping[str, DTypeOrPair] | None" = None,
    topology: Topology | str | None = None,
    objective: Objective = "time",
    memory_limit: int | str | None = None,
    *,
    order: Order = "C",
) -> Plan:
    """Return one verified plan that moves every tensor in {name: (source layout, target layout)}.

    `dtype` is one dtype, or the source's and the target's, or a mapping from names to either.
    The other options are those of `plan`, and `memory_limit` holds for the whole transfer.
    """
    problems = checked_problems(tensors, dtype, topology, objective, memory_limit, order)
    casts = {(p.dtype, p.target_dtype): name for name, p in reversed(problems.items())}
    for dtypes, name in casts.items():
        _warn_of_unscaled_cast(f"Tensor {brief(name)}", *dtypes)
    return solve(problems, named=True)


def plan_reads(source: Layout, target: Layout, dtype: str, rotation: int = 0) -> Plan:
    """Plan reads from a passive source, such as a file or another job's memory.

    Such a source cannot forward data, so the plan is one direct step. `rotation` chooses which of
    the source's replicas is read first.
    """
    problem = checked_problem(source, target, dtype, None, "bytes", None)
    search = RouteSearch(problem)
    (edge,) = search.through([]) or ()
    route = Route((rotated(edge, rotation),), "direct")
    return assemble(staging(candidate_of({UNNAMED: problem}, {problem: route}, search.graph.model)))


def _warn_of_unscaled_cast(subject: str, source: DType, target: DType) -> None:
    """Warn if a cast quantises floats to one byte without a scale."""
    if needs_scaling(source, target):
        warn(
            f"{subject} is cast from {source.name} to {target.name} with no scale, which rounds "
            "small values to zero and ruins large ones. For weights, quantise them first, and "
            "move the result and its scales."
        )
