"""Runs a plan on NumPy inputs, in the simulator or on four ranks of any backend."""

import math
from functools import partial

import numpy as np

import shardplan as sp

from oracle import numpy_dtype
from workers import each


def views_in(arena, shapes, rng):
    """Disjoint views of a flat array, in any order, some transposed and some with gaps."""
    views, start = {}, rng.choice([0, 0, 1, 3])
    for number in rng.sample(range(len(shapes)), len(shapes)):
        shape, step = shapes[number], rng.choice([1, 1, 1, 2])
        flat = arena[start : start + step * math.prod(shape) : step]
        if len(shape) > 1 and rng.random() < 0.25:
            views[number] = flat.reshape((shape[-1], *shape[1:-1], shape[0])).swapaxes(0, -1)
        else:
            views[number] = flat.reshape(shape)
        start += step * math.prod(shape)
    return [views[number] for number in range(len(shapes))]


def run_plan(place, saved, inputs, strided):
    plan, own = sp.Plan.from_json(saved), inputs.get(place.rank)
    local, out = place.give(np.empty(0) if own is None else own, strided), None
    if strided:
        target = plan.tensors[0].target
        zeros = partial(np.zeros, dtype=numpy_dtype(target.dtype))
        out = place.give(each(zeros, target.layout.local_shape(place.rank)), strided)
    result = sp.execute(plan, local, out, place.group)
    assert result is out or not strided
    assert own is None or each(np.ndarray.tobytes, place.take(local)) == each(
        np.ndarray.tobytes, own
    )
    return place.take(result)


def move(backend, plan, strided, inputs):
    if backend is None:
        order = partial(np.asarray, order="F" if strided else "C")
        return sp.simulate(plan, {rank: each(order, own) for rank, own in inputs.items()})
    results = backend.run(run_plan, plan.to_json(), inputs, strided)
    return {rank: result for rank, result in enumerate(results) if result is not None}
