"""Studies plans without running them: comparisons, frames, sweeps, plots. Times are predicted."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Unpack

import numpy as np

from .ir.dtypes import DTypeOrPair
from .ir.errors import ShardplanError, about, brief
from .ir.files import PathLike, check_suffix, write
from .ir.layout.ends import End, read_ends
from .ir.layout.layout import Layout, pasted_of
from .ir.layout.mesh import Mesh
from .ir.layout.notation import read_pasted
from .ir.limits import at_most
from .ir.plan import Objective, Plan
from .ir.topology import Topology
from .job import PlanOptions
from .planner import plan as make_plan
from .planner import verify
from .views import comparison, documents
from .views.comparison import Comparison, data_frame
from .views.model import PlanView, RankBins
from .views.plots import plot_steps, plot_sweep, plot_traffic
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
_MOST_ENDPOINTS = 2048

Label = TypeVar("Label", bound=Hashable)
T = TypeVar("T")
Choices: TypeAlias = T | list[T] | Mapping[str, T] | Mapping[int, T]
"""One value, a list of values to try, or a mapping from labels to such values."""
MeshLike: TypeAlias = Mesh | tuple[int, ...] | str | None
Placements: TypeAlias = str | tuple[object, ...]


def compare(plan: Plan, dtensor: bool = False) -> Comparison:
    """Compare a plan's cost with the usual routes for its move, and with the lower bound.

    `dtensor=True` adds the routes of DTensor's planners, which imports torch.
    """
    verify(plan)
    if not dtensor:
        return comparison.compare(plan)
    from .pytorch.dtensor.dtensor_plans import dtensor_plans

    return comparison.compare(plan, [dtensor_plans])


def draw(shown: Plan | Layout, path: PathLike) -> None:
    """Draw a plan or a layout to a file, whose suffix picks the format: .html, .svg or .dot."""
    kind = documents.format_of(path)
    if isinstance(shown, Layout):
        write(path, documents.layout_document(shown, kind, pasted_of(shown).dtype))
    else:
        write(path, documents.plan_document(PlanView(shown), kind))


def trace(plan: Plan, path: PathLike) -> None:
    """Write the predicted schedule for Perfetto, with a track for each rank."""
    check_suffix(path, ".json")
    write(path, plan_trace(PlanView(plan)))


def per_step(plan: Plan) -> "pd.DataFrame":
    """Return a frame with a row for each step, and its cost if it ran alone."""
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
    return data_frame(rows, columns=[*columns, *plan.cost.model_dump()])


def per_rank(plan: Plan) -> "pd.DataFrame":
    """Return a frame with the bytes that each rank holds, sends and receives.

    `scratch_bytes` is an upper bound on the rank's peak scratch memory.
    """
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
    return data_frame({name: values[view.participants] for name, values in columns.items()})


def per_link(plan: Plan, by: str = "rank") -> "pd.DataFrame":
    """Return a frame with the bytes from each sender to each receiver, by "rank" or by "node"."""
    if by not in ("rank", "node"):
        raise ShardplanError(f"by={brief(by)} is unknown; use 'rank' or 'node'.")
    view = PlanView(plan)
    bins = RankBins(view.participants, view.node, view.ranks, by_node=by == "node")
    remedy = "use by='node'" if by == "rank" else "use per_rank"
    at_most(bins.count, _MOST_ENDPOINTS, f"The number of {by}s to list in pairs", remedy)
    matrix, first = bins.traffic(view.volumes), np.array([members[0] for members in bins.members])
    names, (senders, receivers) = view.node[first] if by == "node" else first, matrix.nonzero()
    near = view.node[first[senders]] == view.node[first[receivers]]
    ends = {"sender": names[senders], "receiver": names[receivers]}
    return data_frame(
        ends | {"link": np.where(near, "intra", "inter"), "bytes": matrix[senders, receivers]}
    )


def costs(plans: Mapping[Label, Plan], name: str = "plan") -> "pd.DataFrame":
    """Return a frame with the cost of each of {label: plan}. Labels go in the column `name`."""
    if not isinstance(plans, Mapping):
        raise ShardplanError(f"The plans {brief(plans)} are not a mapping; pass {{label: plan}}.")
    return data_frame([{name: label, **_figures(plan)} for label, plan in plans.items()])


def rank_targets(
    src: Layout, targets: Iterable[Layout | Placements], **options: Unpack[PlanOptions]
) -> "pd.DataFrame":
    """Plan a move from `src` to each target, and return a frame of costs, the cheapest first.

    A target is a layout, or placements on the source's mesh. The frame's index is its position in
    `targets`. `options` are those of `plan`.
    """
    if isinstance(targets, str | Layout) or not (listed := list(targets)):
        raise ShardplanError(f"The targets are {brief(targets)}; give a list of at least one.")
    plans = []
    for target in listed:
        with about(f"Target {brief(target)}"):
            dst: Any = target
            if not isinstance(target, Layout) and isinstance(src, Layout) and src.mesh:
                dst = Layout(src.shape, src.mesh, read_pasted(target).beside(pasted_of(src)))
            plans.append(make_plan(src, dst, **options))
    frame = data_frame([{"target": p.tensors[0].target.layout, **_figures(p)} for p in plans])
    measures = ["seconds", "total_bytes"]
    return frame.sort_values(measures[:: 1 if plans[0].objective == "time" else -1], kind="stable")


def sweep(
    *,
    shape: Choices[tuple[int, ...] | str | None] = None,
    mesh: Choices[MeshLike] = None,
    src: Choices[Placements],
    dst: Choices[Placements],
    dst_mesh: Choices[MeshLike] = None,
    dtype: "Choices[DTypeOrPair | None]" = None,
    topology: Choices[Topology | str | None] = None,
    objective: Choices[Objective] = "time",
    memory_limit: Choices[int | str | None] = None,
    baselines: bool = False,
) -> "pd.DataFrame":
    """Plan every combination of the arguments, and return a frame with the cost of each.

    Pass a list, or {label: value}, of the values to try. Anything else counts as one value. A mesh
    may be given by its shape, and a topology by a preset's name. `baselines=True` adds a row for
    each of the usual routes.
    """
    given: dict[str, object] = {"shape": shape, "mesh": mesh, "src": src, "dst": dst}
    given |= {"dst_mesh": dst_mesh, "dtype": dtype, "topology": topology}
    given |= {"objective": objective, "memory_limit": memory_limit}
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
    return data_frame(rows)


def _choices(given: Any) -> Sequence[tuple[Any, Any]]:
    """Return the (label, value) pairs to try for one argument of `sweep`."""
    if isinstance(given, Mapping):
        return list(given.items())
    return [(_label(value), value) for value in (given if isinstance(given, list) else [given])]


def _label(value: Any) -> Any:
    if isinstance(value, Mesh):
        moved = value.ranks != tuple(range(len(value.ranks)))
        return mesh_text(value) + f" on {ranks_text(value.ranks)}" * moved
    if isinstance(value, tuple):
        is_shape = all(isinstance(n, int) for n in value)
        return shape_text(value) if is_shape else ",".join(map(str, value))
    if isinstance(value, str | int | None):
        return value
    return getattr(value, "note", None) or str(value)


def _plan_for(shape: Any, mesh: Any, src: Any, dst: Any, dst_mesh: Any, **options: Any) -> Plan:
    held, wanted = (m if isinstance(m, Mesh | None) else Mesh(m) for m in (mesh, dst_mesh))
    return make_plan(*read_ends(shape, End(src, held), End(dst, wanted)), **options)


def _figures(plan: Plan, route: comparison.RouteCost | None = None) -> dict[str, Any]:
    """Return a frame's cost columns for a plan, or for one of its baselines."""
    if not isinstance(plan, Plan):
        raise ShardplanError(f"{brief(plan)} is not a Plan; make one with shardplan.plan().")
    steps, cost = route or (len(plan.steps), plan.cost)
    floor = {"floor_seconds": plan.floor.seconds, "floor_bytes": plan.floor.total_bytes}
    return {"steps": steps, **cost.model_dump(), **floor}
