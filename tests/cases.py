"""Problems from public bug reports and from the benchmark."""

import json
import math
import re
from pathlib import Path

import pytest

import shardplan as sp

from oracle import layout_of

CASES = [
    pytest.param(case, id=f"{path.stem}:{case['id']}")
    for path in sorted(Path(__file__).with_name("cases").glob("*.json"))
    for case in json.loads(path.read_text())
]


def plan_of(problem, **options):
    src, dst = (layout_of(problem["shape"], problem[side]) for side in ("src", "dst"))
    return sp.plan(src, dst, problem["dtype"], **options)


def squeezed_plan(problem, squeeze, **options):
    """A plan in 1/squeeze of the scratch that it would take, or in the least that it can."""
    plan = plan_of(problem, **options)
    if squeeze == 1:
        return plan
    limit = plan.cost.scratch_bytes // squeeze
    try:
        return plan_of(problem, memory_limit=limit, **options)
    except sp.ShardplanError as error:
        return plan_of(problem, memory_limit=least_limit(error), **options)


def least_limit(error):
    return int(re.search(r"at least ([\d,]+)", str(error))[1].replace(",", ""))


def problem_of(shape, mesh, src, dst, dtype="float32", dst_mesh=None, dst_ranks=None):
    return {
        "shape": shape,
        "dtype": dtype,
        "src": {"mesh": mesh, "placements": src},
        "dst": {"mesh": dst_mesh or mesh, "ranks": dst_ranks, "placements": dst},
    }


def scaled_down(case, elements=2**16):
    shape = list(case["shape"])
    while math.prod(shape) > elements:
        shape[shape.index(max(shape))] //= 2
    return {**case, "shape": shape}


AWKWARD = "</script><script>x='\"'</script>[bold]&lt;\\N$x$"


def awkward_plan():
    """With a name that is markup in every format, for a tensor, a mesh axis and a note."""
    mesh = sp.Mesh((2,), names=(AWKWARD,))
    pair = sp.Layout((8, 8), mesh, "S(0)"), sp.Layout((8, 8), mesh, "S(1)")
    return sp.plan_many({f"{AWKWARD}\x1b": pair}, topology=sp.Topology(note=AWKWARD))


def in_stages():
    """A model with names as in real checkpoints, whose layers lie on two pipeline stages."""

    def ends(rows, first):
        mesh = sp.Mesh((2,), ranks=[first, first + 1])
        return [sp.Layout((rows, 8), mesh, text) for text in ("S(0)", "S(1)")]

    name = "model.layers.{}.self_attn.k_proj.weight"
    layers = {name.format(n): ends(8, 0 if n in (0, 1, 2, 11) else 2) for n in range(12)}
    return sp.plan_many(layers | dict.fromkeys("abcde", ends(4, 0)))


STAGE_TITLES = {
    "model.layers.{0-2,11}.self_attn.k_proj.weight": 4,
    "model.layers.{3-10}.self_attn.k_proj.weight": 8,
    "a, b, c, ...": 5,
}
STAGE_QUERIES = {"layers.1": 1, "layers.*.k_proj": 12, "layers.{1-3,10}, e": 5, "layers.1?.s": 2}
