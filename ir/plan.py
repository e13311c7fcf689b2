"""Plans, and their versioned JSON."""

import json
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, ValidationError

from .errors import ShardplanError, brief
from .limits import MAX_FILE_BYTES, at_most
from .serial import Frozen
from .steps import Buffer, Cost, Floor, Step
from .topology import Topology

if TYPE_CHECKING:
    import networkx as nx

Objective = Literal["time", "bytes"]
_REMEDY = "save it again with 'shardplan plan -o' or Plan.to_json()."


class Tensor(Frozen):
    """One tensor's source and target. If no step writes the target, they place elements alike."""

    name: str
    source: Buffer
    target: Buffer


class Plan(Frozen):
    """Steps that take tensors from their sources to their targets, in the order that they run."""

    format_version: Literal[1]
    tensors: Annotated[tuple[Tensor, ...], Field(min_length=1)]
    steps: tuple[Step, ...]
    topology: Topology
    objective: Objective
    cost: Cost
    floor: Floor

    @property
    def participants(self) -> tuple[int, ...]:
        """The ranks of the sources and the targets."""
        ends = (end for tensor in self.tensors for end in (tensor.source, tensor.target))
        return tuple(sorted({rank for end in ends for rank in end.layout.ranks}))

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
        return self.model_dump_json(exclude_none=True)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Plan":
        """Read a plan. This checks its form; `verify` checks that it is right."""
        if not isinstance(text, str | bytes):
            raise ShardplanError(
                f"The plan {brief(text)} is not JSON text; pass the contents of the file."
            )
        at_most(len(text), MAX_FILE_BYTES, "The plan's size in bytes", "check that it is a plan")
        try:
            # From bytes, json reads every Unicode encoding, with or without a byte order mark.
            data = json.loads(text.encode() if isinstance(text, str) else text)
        except (ValueError, RecursionError) as error:
            raise ShardplanError(f"The plan is not valid JSON ({error}); {_REMEDY}") from None
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise ShardplanError(_first_fault(error)) from None


def _first_fault(error: ValidationError) -> str:
    faults = error.errors()
    for fault in faults:
        if fault["loc"] == ("format_version",) and type(fault["input"]) is int:
            return (
                f"The plan has format version {fault['input']}, but this shardplan reads only "
                f"version 1; upgrade shardplan, or {_REMEDY}"
            )
    fault = faults[0]
    where = brief(".".join(map(str, fault["loc"]))) if fault["loc"] else "its top level"
    if fault["type"] == "missing":
        return f"The plan is damaged, as it lacks {where}; {_REMEDY}"
    cause = fault["msg"][0].lower() + fault["msg"][1:]
    return f"The plan is damaged at {where}, which is {brief(fault['input'])} ({cause}); {_REMEDY}"
