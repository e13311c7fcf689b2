"""Job files: the meshes, topology and tensors of a whole transfer."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt, ValidationError

from .ir.errors import ShardplanError, about, brief, suggest
from .ir.files import PathLike, check_version, first_fault, parse_data, reading
from .ir.layout.layout import Layout
from .ir.layout.mesh import Mesh, parse_ranks
from .ir.limits import MAX_TENSORS, at_most
from .ir.plan import Objective, Plan
from .ir.serialize import Frozen, LayoutsOfAFile, Wholes
from .ir.sizes import byte_count
from .ir.steps import DTypeName
from .ir.topology import Topology, topology_from_data, topology_named
from .planner import checked_problems, plan_many

_REMEDY = "see docs/jobs.md for the keys"
_INDEX = "{i}"


class _Mesh(Frozen):
    shape: Wholes
    names: tuple[str, ...] | None = None
    ranks: Any = None


class _Side(Frozen):
    mesh: str
    placements: Any
    dtype: DTypeName | None = None


class _Tensor(Frozen):
    name: Annotated[str, Field(min_length=1)]
    shape: Wholes
    src: _Side
    dst: _Side
    dtype: DTypeName | None = None
    repeat: Annotated[StrictInt, Field(ge=1)] | None = None


class _File(Frozen):
    format_version: Literal[1, "1"] = 1
    meshes: dict[str, _Mesh]
    tensors: Annotated[tuple[_Tensor, ...], Field(min_length=1)]
    dtype: DTypeName = "float32"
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
    for tensor in file.tensors:
        with about(f"Tensor {brief(tensor.name)}"):
            src, dst = (
                seen.get((tensor.shape, side), partial(_layout, tensor, side, meshes))
                for side in (tensor.src, tensor.dst)
            )
            before, after = (
                side.dtype or tensor.dtype or file.dtype for side in (tensor.src, tensor.dst)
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


def _layout(tensor: _Tensor, side: _Side, meshes: dict[str, Mesh]) -> Layout:
    if side.mesh not in meshes:
        raise ShardplanError(
            f"The mesh {brief(side.mesh)} is not among the meshes{suggest(side.mesh, meshes)}; "
            f"use one of {brief(list(meshes))}."
        )
    return Layout(tensor.shape, meshes[side.mesh], side.placements)


def _names(tensor: _Tensor) -> Iterator[str]:
    if tensor.repeat is None:
        if _INDEX in tensor.name:
            raise ShardplanError(f"Its name has {_INDEX} but it has no repeat; add the count.")
        yield tensor.name
    else:
        pattern = tensor.name if _INDEX in tensor.name else f"{tensor.name}.{_INDEX}"
        yield from (pattern.replace(_INDEX, str(index)) for index in range(tensor.repeat))
