"""Study costs offline: comparisons, frames, sweeps and plots. All seconds are predicted."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .extras import require
from .ir.errors import ShardplanError, about, brief
from .ir.files import PathLike, write
from .ir.layout.ends import End, read_ends
from .ir.layout.layout import Layout, pasted_of
from .ir.layout.mesh import Mesh
from .ir.layout.pasted import read_pasted
from .ir.limits import at_most
from .ir.plan import Plan
from .ir.topology import Topology, topology_named
from .planner import plan as make_plan
from .planner import verify
from .views import comparison, documents, notebook  # noqa: F401 (notebook displays comparisons)
from .views.comparison import Comparison
from .views.model import PlanView
from .views.plots import plot_steps, plot_sweep, plot_traffic
from .views.sides import Sides
from .views.trace import plan_trace
from .views.units import mesh_text, ranks_text, shape_text

if TYPE_CHECKING:
    import pandas as pd

__all__ = [
    "compare",
    "costs",
    "draw",
    "per_link",
    "per_rank",
    "per_step",
    "plot_steps",
    "plot_sweep",
    "plot_traffic",
    "rank_targets",
    "sweep",
    "trace",
]
_MOST_SIDES = 2048


def compare(plan: Plan, dtensor: bool = False) -> Comparison:
    """The plan beside the usual routes and the floor. `dtensor` adds DTensor's, and loads torch."""
    verify(plan)
    if not dtensor:
        return comparison.compare(plan)
    from .pytorch.dtensor.dtensor_plans import dtensor_plans

    return comparison.compare(plan, [dtensor_plans])


def draw(shown: Plan | Layout, path: PathLike) -> None:
    """Write a page, a picture or a graph, as the name ends in .html, .svg or .dot."""
    kind = documents.format_of(path)
    if isinstance(shown, Layout):
        write(path, documents.layout_document(shown, kind, pasted_of(shown).dtype))
    else:
        write(path, documents.plan_document(PlanView(shown), kind))


def trace(plan: Plan, path: PathLike) -> None:
    """Write the predicted schedule for Perfetto, with a track for each rank."""
    write(path, plan_trace(PlanView(plan)))


def per_step(plan: Plan) -> "pd.DataFrame":
    """A row for each step, priced alone."""
    verify(plan)
    rows = [
        {
            "step": number,
            "kind": step.kind,
            "tensor": step.moves[0].tensor,
            "tensors": len(step.moves),
            "result": str(step.moves[0].output.layout),
            "groups": len(step.groups),
            "rounds": step.rounds,
            **step.cost.model_dump(),
        }
        for number, step in enumerate(plan.steps, 1)
    ]
    columns = ["step", "kind", "tensor", "tensors", "result", "groups", "rounds"]
    return _frame(rows, [*columns, *plan.cost.model_dump()])


def per_rank(plan: Plan) -> "pd.DataFrame":
    """A row for each rank. Scratch is a bound, for the phase that needs the most."""
    view = PlanView(plan)
    scratch = np.zeros(view.ranks, np.int64)
    for phase in view.timeline:
        np.maximum(scratch, phase.scratch, out=scratch)
    (sent, received), (sent_far, received_far) = view.flow.sum(axis=0), view.flow[1]
    columns = {
        "rank": np.arange(view.ranks),
        "node": view.node,
        "input_bytes": view.held(0),
        "output_bytes": view.held(-1),
        "sent_bytes": sent,
        "received_bytes": received,
        "inter_node_sent_bytes": sent_far,
        "inter_node_received_bytes": received_far,
        "scratch_bytes": scratch,
    }
    return _frame({name: values[view.participants] for name, values in columns.items()})


def per_link(plan: Plan, by: str = "rank") -> "pd.DataFrame":
    """A row for each sender and receiver with traffic. `by` is "rank" or "node"."""
    if by not in ("rank", "node"):
        raise ShardplanError(f"by={brief(by)} is unknown; use 'rank' or 'node'.")
    view = PlanView(plan)
    sides = Sides(view.participants, view.node, view.ranks, by_node=by == "node")
    remedy = "use by='node'" if by == "rank" else "use per_rank"
    at_most(sides.count, _MOST_SIDES, f"The number of {by}s to list in pairs", remedy)
    matrix, first = view.traffic(view.volumes, sides), np.array([own[0] for own in sides.members])
    names, (senders, receivers) = view.node[first] if by == "node" else first, matrix.nonzero()
    near = view.node[first[senders]] == view.node[first[receivers]]
    ends = {"sender": names[senders], "receiver": names[receivers]}
    return _frame(
        ends | {"link": np.where(near, "intra", "inter"), "bytes": matrix[senders, receivers]}
    )


def costs(plans: Mapping[Any, Plan], name: str = "plan") -> "pd.DataFrame":
    """A row for each of {label: plan}, with the labels in the column `name`."""
    if not isinstance(plans, Mapping):
        raise ShardplanError(f"The plans {brief(plans)} are no mapping; pass {{label: plan}}.")
    return _frame([{name: label, **_figures(plan)} for label, plan in plans.items()])


def rank_targets(src: Layout, targets: Iterable[Any], **options: Any) -> "pd.DataFrame":
    """Acceptable targets, the cheapest first, each indexed by its place in `targets`.

    Text means placements on the source's mesh. `options` are those of `plan`.
    """
    if isinstance(targets, str | Layout) or not (listed := list(targets)):
        raise ShardplanError(f"The targets are {brief(targets)}; give a list of at least one.")
    plans = []
    for target in listed:
        with about(f"Target {brief(target)}"):
            dst = target
            if not isinstance(target, Layout) and isinstance(src, Layout) and src.mesh:
                dst = Layout(src.shape, src.mesh, read_pasted(target).beside(pasted_of(src)))
            plans.append(make_plan(src, dst, **options))
    frame = _frame([{"target": p.tensors[0].target.layout, **_figures(p)} for p in plans])
    measures = ["seconds", "total_bytes"]
    return frame.sort_values(measures[:: 1 if plans[0].objective == "time" else -1], kind="stable")


def sweep(
    *,
    shape: Any = None,
    mesh: Any = None,
    src: Any,
    dst: Any,
    dst_mesh: Any = None,
    dtype: Any = None,
    topology: Any = None,
    objective: Any = "time",
    memory_limit: Any = None,
    baselines: bool = False,
) -> "pd.DataFrame":
    """A row for each combination of the arguments, and with `baselines` for each route too.

    Give a list, or {label: value}, of the values to try; anything else is one value. A mesh may be
    its shape, and a topology a preset's name.
    """
    given = {"shape": shape, "mesh": mesh, "src": src, "dst": dst, "dst_mesh": dst_mesh}
    given |= {"dtype": dtype, "topology": topology, "objective": objective}
    given["memory_limit"] = memory_limit
    rows = []
    for chosen in itertools.product(*map(_choices, given.values())):
        labels, values = (
            dict(zip(given, column, strict=True)) for column in zip(*chosen, strict=True)
        )
        with about("With " + ", ".join(f"{k}={v}" for k, v in labels.items() if v is not None)):
            plan = _plan_for(**values)
        labels |= {
            "dtype": labels["dtype"] or plan.tensors[0].source.dtype,
            "ranks": len(plan.participants),
            "tensor_bytes": PlanView(plan).tensor_groups[0].size_bytes,
        }
        routes = comparison.compare(plan).routes if baselines else {comparison.OURS: None}
        for name, route in routes.items():
            if route or name == comparison.OURS:
                rows.append({**labels, "route": name, **_figures(plan, route)})
    return _frame(rows)


def _choices(given: Any) -> Sequence[tuple[Any, Any]]:
    """Each value to try, after its label."""
    if isinstance(given, Mapping):
        return list(given.items())
    return [(_label(value), value) for value in (given if isinstance(given, list) else [given])]


def _label(value: Any) -> Any:
    if isinstance(value, Mesh):
        moved = value.ranks != tuple(range(len(value.ranks)))
        return mesh_text(value) + f" on {ranks_text(value.ranks)}" * moved
    if isinstance(value, tuple):
        return (
            shape_text(value)
            if all(isinstance(n, int) for n in value)
            else ",".join(map(str, value))
        )
    return (
        value if isinstance(value, str | int | None) else getattr(value, "note", None) or str(value)
    )


def _plan_for(
    shape: Any, mesh: Any, src: Any, dst: Any, dst_mesh: Any, topology: Any, **options: Any
) -> Plan:
    held, wanted = (m if isinstance(m, Mesh | None) else Mesh(m) for m in (mesh, dst_mesh))
    cluster: Topology = topology_named(topology) if isinstance(topology, str) else topology
    ends = read_ends(shape, End(src, held), End(dst, wanted))
    return make_plan(*ends, topology=cluster, **options)


def _figures(plan: Plan, route: comparison.Priced | None = None) -> dict[str, Any]:
    if not isinstance(plan, Plan):
        raise ShardplanError(f"{brief(plan)} is no Plan; make one with shardplan.plan().")
    steps, cost = route or (len(plan.steps), plan.cost)
    floor = {"floor_seconds": plan.floor.seconds, "floor_bytes": plan.floor.total_bytes}
    return {"steps": steps, **cost.model_dump(), **floor}


def _frame(data: Any, columns: Sequence[str] | None = None) -> "pd.DataFrame":
    frame: pd.DataFrame = require("pandas", "notebook", "A frame").DataFrame(data, columns=columns)
    return frame
