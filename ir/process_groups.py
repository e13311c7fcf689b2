"""The process groups that a plan may use, and which of them carry a step."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from .geometry.columns import Flags, Ints, ints
from .layout.mesh import Mesh
from .routing import Routing


class Cover(NamedTuple):
    """Disjoint process groups, chosen so that each of a step's groups lies inside one of them."""

    number: Ints
    """Each rank's process group, or -1 if it is in none of them."""
    exact: bool
    """Whether they equal the step's groups, with no extra ranks."""


class ProcessGroups:
    """The process groups that a plan may use, by number. Number 0 is the world.

    `labels[axis, rank]` is the number of the rank's group along a mesh axis, or -1, and `sizes` has
    each group's size. A group is usable only if all its ranks are among the `participants`.
    """

    def __init__(self, labels: Ints, sizes: Ints, participants: Ints) -> None:
        self.sizes = sizes
        present = np.zeros(labels.shape, bool)
        present[:, participants[participants < labels.shape[1]]] = True
        whole = np.bincount(labels[present & (labels >= 0)], minlength=len(sizes)) == sizes
        self._labels = np.where(whole[labels] & present, labels, -1)

    @classmethod
    def listed(
        cls, groups: Sequence[Sequence[int]], axes: Iterable[range], participants: Sequence[int]
    ) -> "ProcessGroups":
        """Build from lists of ranks. Each range in `axes` numbers a set of disjoint groups."""
        sizes, rows = ints(list(map(len, groups))), []
        ranks = max(len(groups[0]), max(participants) + 1)
        for axis in axes:
            members = np.fromiter(chain.from_iterable(groups[n] for n in axis), np.int64)
            rows.append(np.full(ranks, -1))
            rows[-1][members[members < ranks]] = np.repeat(axis, sizes[axis])[members < ranks]
        return cls(np.array(rows), sizes, ints(participants))

    @classmethod
    def of_meshes(
        cls, meshes: Iterable[Mesh], participants: Ints, world_size: int
    ) -> "ProcessGroups":
        """Build the world group, and the groups along each axis of the meshes."""
        rows, sizes = [np.zeros(int(participants[-1]) + 1, np.int64)], [world_size]
        for mesh in meshes:
            grid = ints(mesh.ranks).reshape(mesh.shape)
            for axis, size in enumerate(mesh.shape):
                if size > 1:
                    lines = grid.swapaxes(axis, -1).reshape(-1, size)
                    rows.append(np.full(len(rows[0]), -1))
                    rows[-1][lines] = len(sizes) + np.arange(len(lines))[:, None]
                    sizes += [size] * len(lines)
        return cls(np.array(rows), ints(sizes), participants)

    @cached_property
    def usable(self) -> frozenset[int]:
        """The numbers of the groups whose members all take part."""
        return frozenset(self._labels[self._labels >= 0].tolist())

    def smallest(self, ranks: Sequence[int] | Ints) -> int | None:
        """Return the number of the smallest group that contains these ranks, or None."""
        (number,) = self._smallest(ints(ranks), np.zeros(len(ranks), np.int64), 1).tolist()
        return None if number < 0 else int(number)

    def covering(self, routing: Routing) -> Cover | None:
        """Return the smallest process groups that contain a routing's groups, or None."""
        count = len(routing.groups)
        members = np.flatnonzero(routing.group_of < count)
        group = routing.group_of[members]
        numbers = self._smallest(members, group, count)
        if numbers.min() < 0:
            return None
        exact = bool((self.sizes[numbers] == np.bincount(group)).all())
        inside = self._inside(numbers)
        if inside.sum(axis=0).max() > 1:
            if (whole := self.smallest(members)) is None:
                return None
            inside, exact = self._inside(ints([whole])), False
        return Cover(np.where(inside, self._labels, -1).max(axis=0), exact)

    def _inside(self, numbers: Ints) -> Flags:
        """Return, for each axis and rank, whether the rank's group is among `numbers`."""
        chosen = np.zeros(len(self.sizes) + 1, bool)  # the last entry is for -1
        chosen[numbers] = True
        return chosen[self._labels]

    def _smallest(self, members: Ints, group: Ints, count: int) -> Ints:
        """Return the smallest process group around each of `count` sets of ranks, or -1.

        `members` lists the ranks, and `group` says which set each is in.
        """
        any_member = np.empty(count, np.int64)
        any_member[group] = members
        holding = self._labels[:, any_member]
        axes, strays = np.nonzero(self._labels[:, members] != holding[:, group])
        holding[axes, group[strays]] = -1
        # On a tie, prefer a mesh's group to the world: the user may have configured it.
        order = np.where(holding >= 0, 2 * self.sizes[holding] + (holding == 0), np.inf)
        smallest: Ints = holding[order.argmin(axis=0), np.arange(count)]
        return smallest
