"""Has one rank of a host read what several there want, and pass it on to the others."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from torch import Tensor

from ..executor import Communicator, prepare_run
from ..ir.dtypes import DTYPES
from ..ir.geometry.index_sets import even_share
from ..ir.layout.boxes import Box
from ..ir.layout.layout import Layout, Shape
from ..planner import plan_many
from ..shards import Part, size_of

# A smaller box is read whole by one rank.
_WORTH_CUTTING = 2**20

Wants = list[tuple[Shape, Box, str, list[int]]]
"""A rank's boxes, each in its shape, with a dtype and the numbers of the tensors that it is of."""


class _Share(NamedTuple):
    """A part of a box that the rank `reader` reads, and then sends to the `others`."""

    tensor: int
    box: Box
    part: Box
    dtype: str
    reader: int
    others: tuple[int, ...]


class Sharing:
    """The boxes that one rank reads itself, and the plan that shares them within its host."""

    def __init__(
        self,
        boxes: Mapping[int, Sequence[Box]],
        neighbours: Mapping[int, Wants],
        communicator: Communicator,
        memory_limit: int | None,
        least_bytes: int,
    ) -> None:
        """`neighbours` has what each rank of this host wants, or is empty if none shares.

        Nothing is shared either if all that they have in common is under `least_bytes`.
        """
        self._boxes, self._communicator, rank = boxes, communicator, communicator.rank
        shares = {str(number): share for number, share in enumerate(_shares(neighbours))}
        sizes = (math.prod(size_of(one.part)) * DTYPES[one.dtype].size for one in shares.values())
        shares = shares if sum(sizes) >= least_bytes else {}
        self._own = {
            k: share for k, share in shares.items() if rank in (share.reader, *share.others)
        }
        self._index = {
            n: _first_places(boxes[n]) for n in {one.tensor for one in self._own.values()}
        }
        shared = {(one.tensor, self._index[one.tensor][one.box]) for one in self._own.values()}
        self._parts = {
            n: [(k, box) for k, box in enumerate(own) if (n, k) not in shared]
            for n, own in boxes.items()
        }
        """For each tensor, the parts that this rank reads, each with the index of its box."""
        for tensor, box, part, _, reader, _ in self._own.values():
            if reader == rank:
                self._parts[tensor].append((self._index[tensor][box], part))
        self.to_read = {n: [part for _, part in own] for n, own in self._parts.items() if own}

        @cache
        def on(size: tuple[int, ...], ranks: tuple[int, ...]) -> Layout:
            return Layout.from_boxes(size, {rank: [((0,) * len(size), size)] for rank in ranks})

        ends = {
            key: (on(size_of(share.part), (share.reader,)), on(size_of(share.part), share.others))
            for key, share in shares.items()
        }
        dtypes = {key: share.dtype for key, share in shares.items()}
        self._plan = plan_many(ends, dtypes, memory_limit=memory_limit) if shares else None

    def views_to_read(self, views: Mapping[int, Sequence[Tensor]]) -> dict[int, list[Tensor]]:
        """Narrow the views of all of this rank's boxes to those of `to_read`."""
        return {
            n: [part_of(views[n][k], self._boxes[n][k], part) for k, part in self._parts[n]]
            for n in self.to_read
        }

    def pass_on(self, views: Mapping[int, Sequence[Tensor]]) -> None:
        """Send the other ranks their parts, and receive this rank's. All ranks call this."""
        if not (self._plan and self._own):
            return
        sides: tuple[dict[str, Tensor], dict[str, Tensor]] = {}, {}
        for key, (tensor, box, part, _, reader, _) in self._own.items():
            view = views[tensor][self._index[tensor][box]]
            sides[reader != self._communicator.rank][key] = part_of(view, box, part)
        if run := prepare_run(self._plan, lambda: sides, self._communicator, check=False):
            run.complete()


def _first_places(boxes: Sequence[Box]) -> dict[Box, int]:
    return {box: number for number, box in reversed(list(enumerate(boxes)))}


def _shares(neighbours: Mapping[int, Wants]) -> Iterator[_Share]:
    """Divide each box that several ranks want among them, so that all read about as much."""
    wanted = defaultdict(list)
    for rank, wants in neighbours.items():
        for shape, box, dtype, numbers in wants:
            wanted[shape, box, dtype].append((rank, numbers))
    load: Counter[int] = Counter()
    for (_, box, dtype), by_rank in wanted.items():
        holders = defaultdict(list)
        for rank, numbers in by_rank if len(by_rank) > 1 else ():
            for number in numbers:
                holders[number].append(rank)
        size = math.prod(size_of(box)) * DTYPES[dtype].size
        for tensor, ranks in holders.items():
            parts = _cut(box, len(ranks) if size >= _WORTH_CUTTING else 1)
            for part in parts if len(ranks) > 1 else ():
                reader = min(ranks, key=load.__getitem__)
                load[reader] += size // len(parts)
                yield _Share(
                    tensor, box, part, dtype, reader, tuple(r for r in ranks if r != reader)
                )


def part_of(view: Tensor, box: Box, part: Box) -> Tensor:
    """Return the view of `part`, from that of a box around it."""
    return view if part == box else view[Part(box, 0).narrowed(part).slices]


def _cut(box: Box, parts: int) -> list[Box]:
    """Cut a box evenly along its first dim."""
    lower, upper = box
    if parts == 1:
        return [box]
    extent = upper[0] - lower[0]
    edges = (even_share(extent, parts, index) for index in range(min(parts, extent)))
    return [((lower[0] + a, *lower[1:]), (lower[0] + b, *upper[1:])) for a, b in edges]
