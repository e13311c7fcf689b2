"""Studies plans without running them: comparisons, frames, sweeps, plots. Times are predicted."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, Unpack, cast

import numpy as np

from .capacity.memory import buffers_of, memory_of
from .capacity.parallelism import Parallelism
from .capacity.publishing import price_publishing
from .capacity.sync import Sync
from .capacity.weights import Model, read_model
from .ir.dtypes import DTypeOrPair
from .ir.errors import ShardplanError, about, brief, warn
from .ir.files import PathLike, check_suffix, write
from .ir.layout.ends import End, read_ends
from .ir.layout.layout import Layout, pasted_of
from .ir.layout.mesh import Mesh
from .ir.layout.notation import read_pasted
from .ir.limits import at_most
from .ir.plan import Objective, Plan
from .ir.topology import Topology
from .job import Job, PlanOptions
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
# The ways to state a sweep: the arguments that each needs, and those that it may have.
_FORMS = (
    (("model", "train", "serve"), ()),
    (("job",), ("mesh", "dst_mesh")),
    (("src", "dst"), ("shape", "mesh", "dst_mesh")),
)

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
            plans.append(make_plan(src, dst, **cast(Any, options)))
    frame = data_frame([{"target": p.tensors[0].target.layout, **_figures(p)} for p in plans])
    measures = ["seconds", "total_bytes"]
    return frame.sort_values(measures[:: 1 if plans[0].objective == "time" else -1], kind="stable")


def sweep(
    model: Choices[PathLike | None] = None,
    *,
    train: Choices[str | None] = None,
    serve: Choices[str | None] = None,
    job: Choices[Job | PathLike | None] = None,
    shape: Choices[tuple[int, ...] | str | None] = None,
    mesh: Choices[MeshLike] = None,
    src: Choices[Placements | None] = None,
    dst: Choices[Placements | None] = None,
    dst_mesh: Choices[MeshLike] = None,
    dtype: "Choices[DTypeOrPair | None]" = None,
    topology: Choices[Topology | str | None] = None,
    objective: Choices[Objective | None] = None,
    memory_limit: Choices[int | str | None] = None,
    baselines: bool = False,
    errors: Literal["raise", "skip"] = "raise",
) -> "pd.DataFrame":
    """Plan every combination of the arguments, and return a frame with the cost of each.

    State a `model` (its config, folder or hub name) with `train` and `serve`, as for the command;
    or a `job`, whose meshes `mesh` and `dst_mesh` may replace; or one tensor with `shape`, `mesh`,
    `src` and `dst`. Pass a list, or {label: value}, of the values to try. Anything else counts as
    one value. A mesh may be given by its shape. `baselines=True` adds a row for each of the usual
    routes. `errors="skip"` leaves out, with a warning, a combination that cannot be planned.
    """
    if errors not in ("raise", "skip"):
        raise ShardplanError(f"errors={brief(errors)} is unknown; use 'raise' or 'skip'.")
    stated: dict[str, object] = {"model": model, "train": train, "serve": serve, "job": job}
    stated |= {"shape": shape, "mesh": mesh, "src": src, "dst": dst, "dst_mesh": dst_mesh}
    given = {name: stated[name] for name in _form_of(stated)}
    given |= {"dtype": dtype, "topology": topology}
    given |= {"objective": objective, "memory_limit": memory_limit}
    rows, read = [], cache(read_model)
    for chosen in itertools.product(*map(_choices, given.values())):
        labels, values = (
            dict(zip(given, column, strict=True)) for column in zip(*chosen, strict=True)
        )
        try:
            with about("With " + ", ".join(f"{k}={v}" for k, v in labels.items() if v is not None)):
                plan, more = _planned({k: v for k, v in values.items() if v is not None}, read)
        except ShardplanError as error:
            if errors == "raise":
                raise
            warn(f"Skipped. {error}")
            continue
        groups = PlanView(plan).tensor_groups
        labels |= {
            "dtype": labels["dtype"] or groups[0].first.source.dtype,
            "objective": labels["objective"] or plan.objective,
            "ranks": len(plan.participants),
            "tensor_bytes": sum(group.size_bytes * len(group.names) for group in groups),
        }
        routes = comparison.compare(plan).routes if baselines else {comparison.OURS: None}
        for name, route in routes.items():
            if route or name == comparison.OURS:
                rows.append({**labels, "route": name, **_figures(plan, route), **more})
    return data_frame(rows)


def _form_of(stated: Mapping[str, object]) -> tuple[str, ...]:
    """Return the arguments of `sweep` that belong to the kind of problem that is stated."""
    given = {name for name, value in stated.items() if value is not None}
    for needed, optional in _FORMS:
        if set(needed) <= given <= {*needed, *optional}:
            return tuple(name for name in stated if name in (*needed, *optional))
    raise ShardplanError(
        f"A sweep cannot be stated by {', '.join(sorted(given)) or 'nothing'}; give a model with "
        "train and serve, or a job, or one tensor's shape, mesh, src and dst."
    )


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


def _planned(given: dict[str, Any], read: Callable[[Any], Model]) -> tuple[Plan, dict[str, Any]]:
    """Plan one combination of a sweep. Return the plan, and the further columns of a model."""
    if "model" in given:
        train, serve = (Parallelism.parse(given.pop(side)) for side in ("train", "serve"))
        sync = Sync(read(given.pop("model")), train, serve, **given)
        plan = sync.job.plan()
        trainer, servers = memory_of(sync, buffers_of(plan))
        more = {"train_bytes": trainer.weight_bytes, "serve_bytes": servers.weight_bytes}
        pulls = {f"{way}_seconds": p.pull_seconds for way, p in price_publishing(sync).items()}
        return plan, more | {"fits": trainer.fits and servers.fits} | pulls
    mesh, dst_mesh = given.pop("mesh", None), given.pop("dst_mesh", None)
    if "job" in given:
        job = job if isinstance(job := given.pop("job"), Job) else Job.load(job)
        return _on_meshes(job, mesh, dst_mesh).plan(**given), {}
    held, wanted = (m if isinstance(m, Mesh | None) else Mesh(m) for m in (mesh, dst_mesh))
    ends = End(given.pop("src"), held), End(given.pop("dst"), wanted)
    return make_plan(*read_ends(given.pop("shape", None), *ends), **given), {}


def _on_meshes(job: Job, *meshes: MeshLike) -> Job:
    """Put a job's placements on other meshes. Ends that had no rank in common still have none."""
    sides: list[dict[Layout, Layout]] = []
    old = [set(layouts) for layouts in zip(*job.tensors.values(), strict=True)]
    are_apart = not _ranks_of(old[0]) & _ranks_of(old[1])
    for layouts, mesh in zip(old, meshes, strict=True):
        first = max(_ranks_of(sides[0].values())) + 1 if sides and are_apart else 0
        if mesh is None and first <= min(_ranks_of(layouts)):
            sides.append({layout: layout for layout in layouts})
            continue
        before, *others = {layout.mesh for layout in layouts}
        if before is None or others:
            raise ShardplanError("An end of the job is not on one mesh, so none can replace it.")
        if not isinstance(mesh, Mesh):
            grid = before if mesh is None else Mesh(mesh)
            mesh = Mesh(grid.shape, grid.names, range(first, first + len(grid.ranks)))
        sides.append({layout: Layout(layout.shape, mesh, str(layout)) for layout in layouts})
    tensors = {name: (sides[0][src], sides[1][dst]) for name, (src, dst) in job.tensors.items()}
    return replace(job, tensors=tensors)


def _ranks_of(layouts: Iterable[Layout]) -> set[int]:
    return {rank for layout in layouts for rank in layout.ranks}


def _figures(plan: Plan, route: comparison.RouteCost | None = None) -> dict[str, Any]:
    """Return a frame's cost columns for a plan, or for one of its baselines."""
    if not isinstance(plan, Plan):
        raise ShardplanError(f"{brief(plan)} is not a Plan; make one with shardplan.plan().")
    steps, cost = route or (len(plan.steps), plan.cost)
    floor = {"floor_seconds": plan.floor.seconds, "floor_bytes": plan.floor.total_bytes}
    return {"steps": steps, **cost.model_dump(), **floor}
