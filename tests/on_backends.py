"""Runs a plan on NumPy inputs, in the simulator or on four ranks of any backend."""

from functools import partial

import numpy as np

import shardplan as sp

from oracle import numpy_dtype
from workers import each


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
