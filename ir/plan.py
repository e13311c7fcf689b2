"""Plans, and their versioned JSON."""

import json
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, ValidationError

from .display import Displayed
from .errors import ShardplanError, brief
from .files import check_version, first_fault, parse_json
from .limits import MAX_FILE_BYTES, at_most
from .serialize import Frozen, LayoutsOfAFile
from .steps import Buffer, Bytes, Cost, Floor, Step
from .topology import Topology

if TYPE_CHECKING:
    import networkx as nx

Objective = Literal["time", "bytes"]
_REMEDY = "save it again with 'shardplan plan -o' or Plan.to_json()"


class Tensor(Frozen):
    """One tensor's source and target. If no step writes the target, they place elements alike."""

    name: str
    source: Buffer
    target: Buffer


class Plan(Frozen, Displayed):
    """Steps that take tensors from their sources to their targets, in the order that they run."""

    format_version: Literal[1]
    tensors: Annotated[tuple[Tensor, ...], Field(min_length=1)]
    steps: tuple[Step, ...]
    topology: Topology
    objective: Objective
    memory_limit: Bytes | None = None
    cost: Cost
    floor: Floor

    @property
    def participants(self) -> tuple[int, ...]:
        """The ranks of the sources and the targets."""
        ends = {end.layout for tensor in self.tensors for end in (tensor.source, tensor.target)}
        return tuple(sorted({rank for end in ends for rank in end.ranks}))

    def graph(self) -> "nx.DiGraph[str]":
        """The DAG. A node has either a `buffer` or a `step` attribute; edges follow the data."""
        import networkx as nx  # a third of the command's start-up time

        graph: nx.DiGraph[str] = nx.DiGraph()

        def node(buffer: Buffer) -> str:
            graph.add_node(f"buffer {buffer.name}", buffer=buffer)
            return f"buffer {buffer.name}"

        for number, step in enumerate(self.steps, 1):
            graph.add_node(f"step {number}", step=step)
            for move in step.moves:
                nx.add_path(graph, [node(move.input), f"step {number}", node(move.output)])
        for tensor in self.tensors:
            source, target = node(tensor.source), node(tensor.target)
            if not graph.in_degree(target):
                graph.add_edge(source, target)
        return graph

    def to_json(self) -> str:
        return json.dumps(self.model_dump(mode="json", exclude_none=True), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Plan":
        """Read a plan. This checks its form; `verify` checks that it is right."""
        if not isinstance(text, str | bytes):
            raise ShardplanError(
                f"The plan {brief(text)} is not JSON text; pass the contents of the file."
            )
        at_most(len(text), MAX_FILE_BYTES, "The plan's size in bytes", "check that it is a plan")
        return plan_from_data(parse_json(text, "plan", _REMEDY))


def has_names(plan: Plan) -> bool:
    """Whether its tensors go by name, as plan_many's do even if there is only one."""
    first = plan.tensors[0]
    return len(plan.tensors) > 1 or first.source.name == f"{first.name}/source"


def plan_from_data(data: Any) -> Plan:
    check_version(data, "plan")
    try:
        return Plan.model_validate(data, context=LayoutsOfAFile())
    except ValidationError as error:
        raise first_fault(error, "plan", _REMEDY) from None
