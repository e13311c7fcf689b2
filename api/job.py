"""Reads job files, which list the meshes, topology and tensors of a whole transfer."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, Unpack

from pydantic import BeforeValidator, Field, StrictInt, ValidationError

from .ir.dtypes import DTypeOrPair, dtype_of, in_bits
from .ir.errors import ShardplanError, about, brief, suggest, warn
from .ir.files import PathLike, check_version, first_fault, parse_data, reading
from .ir.layout.ends import End, pasted_dtypes, read_ends
from .ir.layout.layout import Layout
from .ir.layout.mesh import Mesh, parse_ranks
from .ir.layout.notation import Pasted
from .ir.limits import MAX_TENSORS, at_most, byte_count
from .ir.plan import Objective, Plan
from .ir.serialize import Frozen, LayoutsOfAFile, shards_in
from .ir.steps import DTypeName, Order
from .ir.topology import Topology, topology_from_data, topology_named
from .planner import checked_problems, plan_many

_REMEDY = "see docs/reference/jobs.md for the keys"
INDEX = "{i}"
"""In the name of a repeated tensor, this stands for the number of the repeat."""


class PlanOptions(TypedDict, total=False):
    """The options of `plan_many`."""

    dtype: "DTypeOrPair | Mapping[str, DTypeOrPair] | None"
    topology: Topology | str | None
    objective: Objective
    memory_limit: int | str | None
    order: Order


def _text_as(field: str) -> BeforeValidator:
    """Return a validator that reads a bare string as a table with only this field."""
    return BeforeValidator(lambda value: {field: value} if isinstance(value, str) else value)


# Version 1 of the format defines i8, u8 and P(), which are refused as ambiguous elsewhere.
_DTypeName = Annotated[DTypeName, BeforeValidator(in_bits)]


def _empty_p_as_sum(pasted: Pasted) -> Pasted:
    given = pasted.placements
    text = ",".join(map(str, given)) if isinstance(given, list) else given
    if not isinstance(text, str) or (spelt := re.sub(r"[Pp]\s*\(\s*\)", "P(sum)", text)) == text:
        return pasted
    warn(
        "In a job file, this P() is a partial sum, and not replicated as in JAX. Write P(sum) or R."
    )
    return pasted._replace(placements=spelt)


class _Mesh(Frozen):
    shape: Any
    names: tuple[str, ...] | None = None
    ranks: Any = None


class _Side(Frozen):
    mesh: str | None = None
    placements: Any
    dtype: _DTypeName | None = None


class _Tensor(Frozen):
    name: Annotated[str, Field(min_length=1)]
    shape: Any = None
    src: Annotated[_Side, _text_as("placements")]
    dst: Annotated[_Side, _text_as("placements")]
    dtype: _DTypeName | None = None
    repeat: Annotated[StrictInt, Field(ge=1)] | None = None
    first: Annotated[StrictInt, Field(ge=0)] = 0


class _File(Frozen):
    format_version: Literal[1, "1"] = 1
    meshes: dict[str, Annotated[_Mesh, _text_as("shape")]] = Field(default_factory=dict)
    tensors: Annotated[tuple[_Tensor, ...], Field(min_length=1)]
    dtype: _DTypeName | None = None
    topology: Any = None
    objective: Objective = "time"
    memory_limit: Any = None


@dataclass(frozen=True, repr=False)
class Job:
    """The tensors and options of a transfer, as `plan_many` takes them.

    To try other options, pass them to `plan`, or use `dataclasses.replace`.
    """

    tensors: dict[str, tuple[Layout, Layout]]
    dtype: dict[str, tuple[str, str]]
    topology: Topology | None = None
    objective: Objective = "time"
    memory_limit: int | str | None = None

    @staticmethod
    def load(path: PathLike) -> "Job":
        """Read a job file: as JSON if its name ends in .json, and otherwise as TOML."""
        with reading(path) as content:
            return job_from_data(parse_data(path, content, "job"), Path(path).parent, is_saved=True)

    def plan(self, **options: Unpack[PlanOptions]) -> Plan:
        """Plan the job. `options` are those of `plan_many`, and override the job's."""
        return plan_many(**{**vars(self), **options})

    def __repr__(self) -> str:
        return f"Job({brief(list(self.tensors))})"


def job_from_data(data: object, folder: Path, is_saved: bool = False) -> Job:
    """Validate a parsed job file and build its job. A topology path is relative to `folder`.

    An ambiguous P() is refused, unless the job `is_saved` and so has to keep opening.
    """
    check_version(data, "job", newest=1)
    try:
        file = _File.model_validate(data)
    except ValidationError as error:
        raise first_fault(error, "job", _REMEDY) from None
    count = sum(tensor.repeat or 1 for tensor in file.tensors)
    at_most(count, MAX_TENSORS, "The number of tensors", "move them in several jobs")
    tensors, dtypes = _tensors_of(file, is_saved)
    topology = file.topology
    if topology is not None:
        is_named = isinstance(topology, str)
        topology = topology_named(topology, folder) if is_named else topology_from_data(topology)
    limit = None if file.memory_limit is None else byte_count(file.memory_limit, "The memory limit")
    job = Job(tensors, dtypes, topology, file.objective, limit)
    checked_problems(**vars(job))
    return job


def _tensors_of(
    file: _File, is_saved: bool
) -> tuple[dict[str, tuple[Layout, Layout]], dict[str, tuple[str, str]]]:
    """Return each tensor's two layouts and two dtypes, by name, with repeats expanded."""
    seen, meshes = LayoutsOfAFile(), {}
    for name, mesh in file.meshes.items():
        meshes[name] = _mesh(name, mesh)
        seen.count(len(meshes[name].ranks))
    tensors, dtypes = {}, {}
    built: dict[str, tuple[Layout, Layout]] = {}
    counted: set[Layout] = set()
    for tensor in file.tensors:
        with about(f"Tensor {brief(tensor.name)}"):
            if (key := repr((tensor.shape, tensor.src, tensor.dst))) not in built:
                ends = _end(tensor.src, meshes), _end(tensor.dst, meshes)
                built[key] = read_ends(tensor.shape, *ends, _empty_p_as_sum if is_saved else None)
                seen.count(sum(map(shards_in, set(built[key]) - counted)))
                counted.update(built[key])
            src, dst = built[key]
            before, after = (
                dtype_of(side.dtype or tensor.dtype or file.dtype or pasted_dtypes(*pair)[0]).name
                for side, pair in ((tensor.src, (src, dst)), (tensor.dst, (dst, src)))
            )
            for name in _names(tensor):
                if name in tensors:
                    raise ShardplanError(f"The name {brief(name)} is taken; rename one tensor.")
                tensors[name], dtypes[name] = (src, dst), (before, after)
    return tensors, dtypes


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
        if tensor.first:
            raise ShardplanError("It has a first number but no repeat; add the count.")
        yield tensor.name
    else:
        pattern = tensor.name if INDEX in tensor.name else f"{tensor.name}.{INDEX}"
        for index in range(tensor.first, tensor.first + tensor.repeat):
            yield pattern.replace(INDEX, str(index))
