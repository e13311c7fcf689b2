"""Job files: the meshes, topology and tensors of a whole transfer."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt, ValidationError

from .ir.dtypes import dtype_of
from .ir.errors import ShardplanError, about, brief, suggest
from .ir.files import PathLike, check_version, first_fault, parse_data, reading
from .ir.layout.ends import End, pasted_dtypes, read_ends
from .ir.layout.layout import Layout
from .ir.layout.mesh import Mesh, parse_ranks
from .ir.limits import MAX_TENSORS, at_most
from .ir.plan import Objective, Plan
from .ir.serialize import Frozen, LayoutsOfAFile, shards_in
from .ir.sizes import byte_count
from .ir.steps import DTypeName
from .ir.topology import Topology, topology_from_data, topology_named
from .planner import checked_problems, plan_many

_REMEDY = "see docs/jobs.md for the keys"
INDEX = "{i}"


def _or_just(field: str) -> BeforeValidator:
    """Let text stand for a table with that one field."""
    return BeforeValidator(lambda value: {field: value} if isinstance(value, str) else value)


class _Mesh(Frozen):
    shape: Any
    names: tuple[str, ...] | None = None
    ranks: Any = None


class _Side(Frozen):
    mesh: str | None = None
    placements: Any
    dtype: DTypeName | None = None


class _Tensor(Frozen):
    name: Annotated[str, Field(min_length=1)]
    shape: Any = None
    src: Annotated[_Side, _or_just("placements")]
    dst: Annotated[_Side, _or_just("placements")]
    dtype: DTypeName | None = None
    repeat: Annotated[StrictInt, Field(ge=1)] | None = None


class _File(Frozen):
    format_version: Literal[1, "1"] = 1
    meshes: dict[str, Annotated[_Mesh, _or_just("shape")]] = Field(default_factory=dict)
    tensors: Annotated[tuple[_Tensor, ...], Field(min_length=1)]
    dtype: DTypeName | None = None
    topology: Any = None
    objective: Objective = "time"
    memory_limit: Any = None


@dataclass(frozen=True, repr=False)
class Job:
    """The arguments of `plan_many`. Vary them with `dataclasses.replace`, or in `plan`."""

    tensors: dict[str, tuple[Layout, Layout]]
    dtype: dict[str, tuple[str, str]]
    topology: Topology | None = None
    objective: Objective = "time"
    memory_limit: int | str | None = None

    @staticmethod
    def load(path: PathLike) -> "Job":
        """Read JSON if the name ends in .json, and TOML otherwise."""
        with reading(path) as content:
            return job_from_data(parse_data(path, content, "job"), Path(path).parent)

    def plan(self, **options: Any) -> Plan:
        """`options` are those of `plan_many`, and replace the job's. A topology may be a name."""
        if isinstance(options.get("topology"), str):
            options["topology"] = topology_named(options["topology"])
        return plan_many(**vars(self) | options)

    def __repr__(self) -> str:
        return f"Job({brief(list(self.tensors))})"


def job_from_data(data: Any, folder: Path) -> Job:
    check_version(data, "job", newest=1)
    try:
        file = _File.model_validate(data)
    except ValidationError as error:
        raise first_fault(error, "job", _REMEDY) from None
    count = sum(tensor.repeat or 1 for tensor in file.tensors)
    at_most(count, MAX_TENSORS, "The number of tensors", "move them in several jobs")
    seen, meshes = LayoutsOfAFile(), {}
    for name, mesh in file.meshes.items():
        meshes[name] = _mesh(name, mesh)
        seen.count(len(meshes[name].ranks))
    tensors, dtypes = {}, {}
    built: dict[str, tuple[Layout, Layout]] = {}
    counted: set[Layout] = set()
    for tensor in file.tensors:
        with about(f"Tensor {brief(tensor.name)}"):
            if (alike := repr((tensor.shape, tensor.src, tensor.dst))) not in built:
                ends = (_end(side, meshes) for side in (tensor.src, tensor.dst))
                built[alike] = read_ends(tensor.shape, *ends)
                seen.count(sum(map(shards_in, set(built[alike]) - counted)))
                counted.update(built[alike])
            src, dst = built[alike]
            before, after = (
                dtype_of(side.dtype or tensor.dtype or file.dtype or pasted_dtypes(*own)[0]).name
                for side, own in ((tensor.src, (src, dst)), (tensor.dst, (dst, src)))
            )
            for name in _names(tensor):
                if name in tensors:
                    raise ShardplanError(f"The name {brief(name)} is taken; give each its own.")
                tensors[name], dtypes[name] = (src, dst), (before, after)
    topology = file.topology
    if topology is not None:
        is_named = isinstance(topology, str)
        topology = topology_named(topology, folder) if is_named else topology_from_data(topology)
    limit = None if file.memory_limit is None else byte_count(file.memory_limit, "The memory limit")
    job = Job(tensors, dtypes, topology, file.objective, limit)
    checked_problems(**vars(job))
    return job


def _mesh(name: str, given: _Mesh) -> Mesh:
    with about(f"Mesh {brief(name)}"):
        ranks = parse_ranks("ranks", given.ranks) if isinstance(given.ranks, str) else given.ranks
        return Mesh(given.shape, given.names, ranks)


def _end(side: _Side, meshes: dict[str, Mesh]) -> End:
    if side.mesh is None or side.mesh in meshes:
        return End(side.placements, None if side.mesh is None else meshes[side.mesh])
    if "=" in side.mesh or "(" in side.mesh:
        return End(side.placements, side.mesh)
    raise ShardplanError(
        f"The mesh {brief(side.mesh)} is not among the meshes{suggest(side.mesh, meshes)}; "
        f"use one of {brief(list(meshes))}, or write it like dp=4,tp=2."
    )


def _names(tensor: _Tensor) -> Iterator[str]:
    if tensor.repeat is None:
        if INDEX in tensor.name:
            raise ShardplanError(f"Its name has {INDEX} but it has no repeat; add the count.")
        yield tensor.name
    else:
        pattern = tensor.name if INDEX in tensor.name else f"{tensor.name}.{INDEX}"
        yield from (pattern.replace(INDEX, str(index)) for index in range(tensor.repeat))
