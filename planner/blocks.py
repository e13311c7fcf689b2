"""Plans very many tensors as a block of some of each kind, which is then repeated."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import zip_longest

from ..ir.limits import MAX_PHASES, at_most
from .candidate import Bucket, Candidate
from .problem import Problem, by_problem

# Up to this many tensors, the passes place each one.
_MOST_TO_PLACE = 2**13
_BLOCK = 2**10


class Blocks:
    """Divides the tensors of each problem evenly among `count` blocks. The first is the fullest."""

    def __init__(self, tensors: Mapping[str, Problem]) -> None:
        self._tensors, self.first, self.count = tensors, tensors, 1
        if len(tensors) <= _MOST_TO_PLACE:
            return
        self._alike = by_problem(tensors)
        sizes = list(map(len, self._alike.values()))
        most = min(len(tensors) // _BLOCK, max(sizes))

        def gaps(count: int) -> int:
            return sum(-size % count for size in sizes)

        self.count = min(range(most, most * 3 // 4, -1), key=gaps)
        self.first = {
            name: problem for problem, names in self._alike.items() for name in names[:: self.count]
        }

    def phases(self, block: Candidate) -> int:
        return self.count * _length(block)

    def repeated(self, block: Candidate) -> Candidate:
        """Return the candidate for all tensors. A block starts once the one before has ended."""
        at_most(self.phases(block), MAX_PHASES, "The number of phases", "raise the memory limit")
        length, buckets = _length(block), []
        in_turn = {
            names[first]: names[first : first + self.count]
            for names in self._alike.values()
            for first in range(0, len(names), self.count)
        }
        for problem, names, stages, chunks, start in block.buckets:
            for number, own in enumerate(zip_longest(*map(in_turn.__getitem__, names))):
                present = tuple([name for name in own if name is not None])
                buckets.append(Bucket(problem, present, stages, chunks, start + number * length))
        return replace(block, tensors=self._tensors, buckets=tuple(buckets))


def _length(block: Candidate) -> int:
    return max((interval.stop for interval in block.estimate.intervals), default=0)
