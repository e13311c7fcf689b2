"""Meshes, which arrange ranks in a grid."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..errors import ShardplanError, brief, whole_numbers
from ..limits import MAX_DIMS, MAX_RANK_NUMBER, MAX_RANKS, at_most
from .mesh_notation import entries_of, parse_mesh


class Cartcomm(Protocol):
    """mpi4py's Cartesian communicator."""

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]: ...


def check_rank_numbers(ranks: Sequence[int]) -> None:
    at_most(len(ranks), MAX_RANKS, "The number of ranks", "use fewer")
    at_most(max(ranks, default=0), MAX_RANK_NUMBER, "The highest rank", "use a smaller group")


def _read_ranks(listed: Iterable[int], shape: tuple[int, ...]) -> tuple[int, ...]:
    ranks, size = whole_numbers(listed, "The rank list"), math.prod(shape)
    if len(ranks) != size:
        raise ShardplanError(
            f"The rank list {brief(list(ranks))} has {len(ranks)} entries, but mesh {shape} "
            f"has {size} positions; list one rank for each."
        )
    if len(set(ranks)) != size:
        raise ShardplanError(
            f"Rank {Counter(ranks).most_common(1)[0][0]} is listed twice in "
            f"{brief(list(ranks))}, but can take only one position in a mesh; list each once."
        )
    check_rank_numbers(ranks)
    return ranks


@dataclass(frozen=True, init=False, repr=False)
class Mesh:
    """A grid of ranks. `ranks` lists them row-major, and defaults to 0, 1, 2 and so on.

    `shape` may be text, such as "dp=4,tp=2" or what torch or JAX prints for a mesh. It may also
    be a Cartesian communicator of mpi4py, whose grid and rank numbers the mesh then has.
    """

    shape: tuple[int, ...]
    names: tuple[str, ...] | None
    ranks: tuple[int, ...]

    def __init__(
        self,
        shape: Iterable[int] | str | Cartcomm,
        names: Sequence[str] | None = None,
        ranks: Iterable[int] | None = None,
    ) -> None:
        if isinstance(shape, str):
            written = parse_mesh("The mesh", shape, needs_ranks=ranks is None)
            shape, names = written.shape, written.names if names is None else names
            ranks = written.ranks if ranks is None else ranks
        if hasattr(shape, "Get_topo"):  # MPI numbers a Cartesian grid row-major too
            shape = shape.Get_topo()[0]
        shape = whole_numbers(shape, "The mesh shape", least=1)
        if not shape:
            raise ShardplanError("The mesh shape () has no axis; use (1,) for a single rank.")
        size = math.prod(shape)
        at_most(len(shape), MAX_DIMS, "The number of mesh axes", "merge some")
        at_most(size, MAX_RANKS, f"The number of ranks in mesh {shape}", "use fewer")
        ranks = tuple(range(size)) if ranks is None else _read_ranks(ranks, shape)
        if names is not None and not (
            isinstance(names, list | tuple)
            and all(isinstance(name, str) for name in names)
            and len(set(names)) == len(names) == len(shape)
        ):
            raise ShardplanError(
                f"The names {brief(names)} do not fit mesh {shape}; "
                "give a tuple with one distinct string for each axis."
            )
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "names", None if names is None else tuple(names))
        object.__setattr__(self, "ranks", ranks)

    def __hash__(self) -> int:
        return hash((self.shape, self.names, self.ranks[:64]))

    def __repr__(self) -> str:
        names = f", names={self.names}" if self.names else ""
        is_default = self.ranks == tuple(range(len(self.ranks)))
        return (
            f"Mesh({self.shape}{names}{'' if is_default else f', ranks={brief(list(self.ranks))}'})"
        )


def same_grid(a: Mesh | None, b: Mesh | None) -> bool:
    """Tell whether two meshes have the same shape and ranks. Axis names are ignored."""
    return a is not None and b is not None and (a.shape, a.ranks) == (b.shape, b.ranks)


def parse_ranks(what: str, text: str) -> list[int]:
    """Parse a list of ranks such as 0,2,1,3 or 4-7. `what` names the text in errors."""
    ranks: list[int] = []
    for entry in entries_of(text, ",") or [""]:
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", entry)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        # shardplan prints evenly spaced ranks as 0,8..24, so that form is accepted too.
        if ranks and (ends := re.fullmatch(r"([0-9]{1,18})\.\.([0-9]{1,18})", entry)):
            step = int(ends[1]) - ranks[-1]
            span = range(int(ends[1]), int(ends[2]) + 1, step) if step > 0 else None
        if not span:
            raise ShardplanError(
                f"{what} is {brief(text)}, which is not a list of ranks or ascending ranges; "
                "write it like 0,2,1,3 or 4-7."
            )
        at_most(len(ranks) + len(span), MAX_RANKS, f"The number of ranks in {what}", "use fewer")
        ranks += span
    return ranks


def groups_by_axis(shape: Sequence[int], ranks: Sequence[int]) -> list[tuple[tuple[int, ...], ...]]:
    """Return, for each mesh axis, the groups of ranks that differ only along that axis."""
    grid = np.reshape(ranks, shape)
    lines = (np.moveaxis(grid, axis, -1).reshape(-1, size) for axis, size in enumerate(shape))
    return [tuple(map(tuple, groups.tolist())) for groups in lines]
