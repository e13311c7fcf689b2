"""What layouts mean, worked out index by index, with none of shardplan's geometry."""

import itertools
import math
import re
from dataclasses import dataclass
from functools import reduce

import ml_dtypes
import numpy as np

import shardplan as sp

UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "product": np.multiply}


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def chunk(indices, parts):
    size = -(-len(indices) // parts)
    return [indices[n * size : (n + 1) * size] for n in range(parts)]


def deal(name, numbers, indices, ranks):
    if name == "S":
        return np.split(indices, np.cumsum(numbers)[:-1]) if numbers else chunk(indices, ranks)
    if name == "_S":
        pieces = [chunk(piece, ranks) for piece in chunk(indices, numbers[0])]
        return [np.concatenate(column) for column in zip(*pieces, strict=True)]
    if name == "B":
        return np.array_split(indices, ranks)
    if name == "C":
        turn = np.arange(len(indices)) // numbers[0] % ranks
        return [indices[turn == rank] for rank in range(ranks)]
    halves = np.array_split(indices, 2 * ranks)
    return [np.concatenate([halves[n], halves[-1 - n]]) for n in range(ranks)]


@dataclass
class Shard:
    rank: int
    indices: list
    summand: tuple = ()
    weight: float = 1.0

    def of(self, full):
        return np.asarray(full[np.ix_(*self.indices)])


class Side:
    """A side as the case files write it: {"mesh", "ranks", "placements"} or {"boxes"}."""

    def __init__(self, shape, spec):
        self.shape, self.spec, self.op = tuple(shape), spec, None
        self.shards = list(self._in_boxes() if "boxes" in spec else self._on_mesh())
        self.weights = {shard.summand: shard.weight for shard in self.shards}

    def _in_boxes(self):
        for rank, boxes in self.spec["boxes"].items():
            for lower, upper in boxes:
                yield Shard(int(rank), list(map(np.arange, lower, upper)))

    def _on_mesh(self):
        mesh = self.spec["mesh"]
        words = re.findall(r"(_S|[A-Z])(?:\(([^)]*)\))?(?:\[(\d)\])?", self.spec["placements"])
        axes = [(n, [int(x) for x in re.findall(r"-?\d+", a)], a, o) for n, a, o in words]
        splitting = [axis for axis, (name, *_) in enumerate(axes) if name not in "RP"]
        order = sorted(splitting, key=lambda axis: int(axes[axis][3] or axis))
        if not any(word[2] for word in words) and (spelt := self._spelt_order(axes, splitting)):
            order = spelt
            axes = [
                ("S", n[:1], a, o) if name == "_S" else (name, n, a, o) for name, n, a, o in axes
            ]
        ranks = self.spec.get("ranks") or range(math.prod(mesh))
        for rank, place in zip(ranks, itertools.product(*map(range, mesh)), strict=True):
            shard = Shard(rank, [np.arange(extent) for extent in self.shape])
            for axis in order:
                name, (dim, *numbers), *_ = axes[axis]
                shard.indices[dim] = deal(name, numbers, shard.indices[dim], mesh[axis])[
                    place[axis]
                ]
            for axis, (name, weights, arguments, _) in enumerate(axes):
                if name == "P":
                    op = arguments.split(",")[0] or "sum"
                    self.op = op.replace("avg", "sum")
                    shard.summand += (place[axis],)
                    if op == "avg":
                        weights = weights or [1] * mesh[axis]
                        shard.weight *= weights[place[axis]] / sum(weights)
            yield shard

    def _spelt_order(self, axes, splitting):
        """The order, if any, in which each factor is the product of the later axes outside it."""
        mesh, ndim = self.spec["mesh"], len(self.shape)
        if not any(name == "_S" for name, *_ in axes):
            return None
        for order in itertools.permutations(splitting):
            if all(
                (axes[axis][1][1] if axes[axis][0] == "_S" else 1)
                == math.prod(
                    mesh[outer]
                    for outer in order[:depth]
                    if outer > axis and (axes[outer][1][0] - axes[axis][1][0]) % ndim == 0
                )
                for depth, axis in enumerate(order)
            ):
                return order
        return None

    def layout(self):
        return layout_of(self.shape, self.spec)

    def scatter(self, dtype, seed=0):
        """Each rank's shards of random summands, and the full tensor that they stand for."""
        rng = np.random.default_rng(seed)
        dtype = numpy_dtype(dtype)
        if self.op is None:
            raw = rng.integers(
                0, 2 if dtype.kind == "b" else 256, (*self.shape, dtype.itemsize), "u1"
            )
            summands = {(): raw.view(dtype).reshape(self.shape)}
            return self._by_rank(summands), summands[()]
        return self.scatter_numbers(dtype, seed)

    def scatter_numbers(self, dtype, seed=0):
        """As `scatter`, with small whole numbers, which any order of reducing keeps exact."""
        rng = np.random.default_rng(seed)
        dtype = numpy_dtype(dtype) if isinstance(dtype, str) else dtype
        low, high = (1, 3) if self.op == "product" else (-9, 10)
        if self.op is None:
            low, high = -999, 1000
        if dtype.kind == "b":
            low, high = 0, 2
        summands = {
            summand: np.asarray(rng.integers(low, high, self.shape)).astype(dtype)
            if weight
            else np.full(self.shape, np.nan, dtype)
            for summand, weight in self.weights.items()
        }
        return self._by_rank(summands), self._reduce(summands)

    def _by_rank(self, summands):
        held = {}
        for shard in self.shards:
            held.setdefault(shard.rank, []).append(shard.of(summands[shard.summand]))
        return {rank: own[0] if len(own) == 1 else own for rank, own in held.items()}

    def _reduce(self, summands):
        terms = [
            summands[key] if weight == 1 else summands[key].astype("complex128") * weight
            for key, weight in self.weights.items()
            if weight
        ]
        return np.asarray(reduce(UFUNCS[self.op or "sum"], terms))

    def gather(self, results, dtype):
        """The full tensor that the results stand for. Replicas must agree bit for bit."""
        assert set(results) == {shard.rank for shard in self.shards}
        left = {r: list(v) if isinstance(v, list) else [v] for r, v in results.items()}
        summands = {key: np.zeros(self.shape, numpy_dtype(dtype)) for key in self.weights}
        pairs = [(shard, left[shard.rank].pop(0)) for shard in self.shards]
        assert not any(left.values())
        for shard, result in pairs:
            assert result.shape == tuple(map(len, shard.indices))
            assert result.dtype == numpy_dtype(dtype)
            summands[shard.summand][np.ix_(*shard.indices)] = result
        for shard, result in pairs:
            assert shard.of(summands[shard.summand]).tobytes() == result.tobytes()
        return self._reduce(summands)


def layout_of(shape, spec):
    if "boxes" in spec:
        boxes = {int(rank): own for rank, own in spec["boxes"].items()}
        return sp.Layout.from_boxes(shape, boxes, strict=spec.get("strict", True))
    return sp.Layout(shape, sp.Mesh(spec["mesh"], ranks=spec.get("ranks")), spec["placements"])


def check_values(src, dst, dtype, move):
    """`move` takes {rank: shards} of the source to those of the target."""
    computes = src.op or dst.op
    inputs, full = (src.scatter_numbers if computes else src.scatter)(dtype)
    result = dst.gather(move(inputs), dtype)
    averages = any(weight != 1 for side in (src, dst) for weight in side.weights.values())
    element = numpy_dtype(dtype)
    if not computes:
        assert result.tobytes() == full.tobytes()
    elif element.kind in "biu" or (element.itemsize > 2 and not averages and not dst.op):
        np.testing.assert_array_equal(result, full)
    else:
        tolerance = 8 * float(ml_dtypes.finfo(element).eps)
        result, full = (array.astype("complex128") for array in (result, full))
        np.testing.assert_allclose(result, full, tolerance, 9 * tolerance, equal_nan=False)


def floor_elements(src, dst):
    """The fewest transfers, counted element by element."""
    total = 0
    summands = sum(weight > 0 for weight in src.weights.values())
    for index in np.ndindex(*src.shape):
        holders, wanters = (
            {
                shard.rank
                for shard in side.shards
                if shard.weight
                and all(i in own for i, own in zip(index, shard.indices, strict=True))
            }
            for side in (src, dst)
        )
        if summands == 1:
            total += len(wanters - holders)
        else:
            total += summands - 1 + len(wanters) - bool(wanters & holders)
    return total
