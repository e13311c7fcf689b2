"""Plans, and their versioned JSON."""

import json
from collections.abc import Callable
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, StrictBool, ValidationError, ValidationInfo, model_validator

from .caches import collector_paused
from .errors import ShardplanError, brief
from .files import check_version, first_fault, parse_json
from .limits import MAX_FILE_BYTES, at_most
from .records import MAY_BE_DEFERRED, Deferred, distinct, read_records, write_records
from .serialize import Frozen, LayoutsOfAFile, as_json, shards_in
from .steps import Buffer, Bytes, Cost, Floor, Order, Step, Tensor
from .topology import Topology

if TYPE_CHECKING:
    import networkx as nx

PLAN_VERSION = 2
Objective = Literal["time", "bytes"]
_PLAIN_BYTES = 2**25
_REMEDY = "save it again with 'shardplan plan -o' or Plan.to_json()"


class Plan(Frozen):
    """The steps that take tensors from their source layouts to their targets, in running order.

    If `named`, callers pass and receive {name: shard} and not a single shard. With `is_adjoint` it
    is the backward pass of another: it sends values back along the same routes, and sums them.
    `order` says whether messages and new results are in C or Fortran order.
    """

    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    reversal: ClassVar[Callable[["Plan"], "Plan"]]
    """Builds a plan's adjoint."""
    migration: ClassVar[Callable[[dict[str, Any], LayoutsOfAFile], dict[str, Any]]]
    """Upgrades the fields of a version 1 plan."""
    repricing: ClassVar[Callable[["Plan"], "Plan"]]
    """Predicts a saved plan's times again. The planner supplies all three."""

    format_version: Literal[2]
    named: StrictBool = False
    is_adjoint: Annotated[StrictBool, Field(alias="adjoint")] = False
    order: Order = "C"
    tensors: Annotated[tuple[Tensor, ...], Field(min_length=1), *MAY_BE_DEFERRED]
    steps: Annotated[tuple[Step, ...], *MAY_BE_DEFERRED]
    topology: Topology
    objective: Objective
    memory_limit: Bytes | None = None
    cost: Cost
    floor: Floor

    @model_validator(mode="before")
    @classmethod
    def _from_other_forms(cls, data: Any, info: ValidationInfo) -> Any:
        """Convert a version 1 file, or a large plan saved as records, to the fields above."""
        if isinstance(data, dict) and data.get("format_version") == 1:
            return cls.migration(data, LayoutsOfAFile.of(info))
        if isinstance(data, dict) and "records" in data and not {"tensors", "steps"} & data.keys():
            rest = {field: value for field, value in data.items() if field != "records"}
            return rest | read_records(data["records"], LayoutsOfAFile.of(info))
        return data

    @property
    def participants(self) -> tuple[int, ...]:
        """The ranks of the sources and the targets."""
        ends = {end.layout for t in distinct(self.tensors) for end in (t.source, t.target)}
        return tuple(sorted(set().union(*(end.ranks for end in ends))))

    @property
    def adjoint(self) -> "_Adjoint":
        """`plan.adjoint()` returns the plan from the targets back to the sources.

        Where this plan copies an element to several places, the adjoint adds them up: ghost cells
        to their owners, or the gradients of replicas. An element that it leaves out becomes 0.
        """
        return _Adjoint(self)

    def graph(self) -> "nx.DiGraph[str]":
        """Return the data flow as a DAG, in which each node has a `buffer` or a `step` attribute.

        An edge into a step lists the `moves` that read that buffer.
        """
        import networkx as nx  # slow to load, and layouts alone do not need it

        graph: nx.DiGraph[str] = nx.DiGraph()

        def add(buffer: Buffer) -> str:
            graph.add_node(node := buffer_node(buffer), buffer=buffer)
            return node

        for number, step in enumerate(self.steps, 1):
            graph.add_node(node := step_node(number), step=step)
            for move in step.moves:
                graph.add_edge(read := add(move.input), node)
                graph.edges[read, node].setdefault("moves", []).append(move)
                graph.add_edge(node, add(move.output))
        for tensor in self.tensors:
            source, target = add(tensor.source), add(tensor.target)
            if not graph.in_degree(target):
                graph.add_edge(source, target)
        return graph

    def to_json(self) -> str:
        """Return the plan as JSON for `from_json`. A very large plan is written in compact form."""
        records = write_records(self.tensors, self.steps) if self._is_large() else None
        apart = {"tensors", "steps"} if records else None
        data = self.model_dump(mode="json", exclude_none=True, exclude=apart)
        text = json.dumps(data | {"records": records} if records else data, separators=(",", ":"))
        at_most(len(text), MAX_FILE_BYTES, "The plan's size in bytes", "plan fewer tensors at once")
        layouts = {end.layout for t in distinct(self.tensors) for end in (t.source, t.target)}
        layouts.update(step.moves[0].output.layout for step in distinct(self.steps))
        LayoutsOfAFile().count(sum(map(shards_in, layouts)))  # refuses what could not be read
        return text

    def _is_large(self) -> bool:
        """Tell whether writing each tensor and step out would take over `_PLAIN_BYTES`."""
        if len(self.tensors) == 1 or isinstance(self.tensors, Deferred):
            return len(self.tensors) > 1
        ends = (end for t in self.tensors for end in (t.source, t.target))
        moved = (end for step in self.steps for m in step.moves for end in (m.input, m.output))
        ranks = (6 * len(group) for step in self.steps for group in step.groups)
        sizes = chain((100 + len(as_json(end.layout)) for end in chain(ends, moved)), ranks)
        return any(size > _PLAIN_BYTES for size in accumulate(sizes))

    @classmethod
    def from_json(cls, text: str | bytes, *, reprice: bool = True) -> "Plan":
        """Read a plan that `to_json` wrote. This checks its form; `verify` checks its contents.

        Its times are predicted again, as the cost model may have changed since it was saved. For
        a plan that is only to be run, `reprice=False` skips that and keeps the saved times.
        """
        if not isinstance(text, str | bytes):
            raise ShardplanError(
                f"The plan {brief(text)} is not JSON text; pass the contents of the file."
            )
        at_most(len(text), MAX_FILE_BYTES, "The plan's size in bytes", "check that it is a plan")
        return plan_from_data(parse_json(text, "plan", _REMEDY), reprice)


class _Adjoint:
    """The method `Plan.adjoint`. Its truth value is that of the saved field of the same name."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def __call__(self) -> Plan:
        return Plan.reversal(self._plan)

    def __bool__(self) -> bool:
        return self._plan.is_adjoint


def buffer_node(buffer: Buffer) -> str:
    """Return the name of a buffer's node in `Plan.graph`."""
    return f"buffer {buffer.name}"


def step_node(number: int) -> str:
    """Return the name of a step's node in `Plan.graph`. Steps are numbered from 1."""
    return f"step {number}"


def check_is_plan(value: object) -> None:
    if not isinstance(value, Plan):
        raise ShardplanError(
            f"{brief(value)} is not a Plan; make one with shardplan.plan() or Plan.from_json()."
        )


@collector_paused()
def plan_from_data(data: Any, reprice: bool = True) -> Plan:
    """Build a plan from parsed JSON, as `Plan.from_json` does from text."""
    check_version(data, "plan", PLAN_VERSION)
    try:
        plan = Plan.model_validate(data, context=LayoutsOfAFile())
    except ValidationError as error:
        raise first_fault(error, "plan", _REMEDY) from None
    return Plan.repricing(plan) if reprice else plan
