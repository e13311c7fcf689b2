"""Random problems, in the form of the case files."""

import itertools
import math

from hypothesis import assume
from hypothesis import strategies as st

import shardplan as sp

from oracle import Side

MESHES = [(2, 2), (4, 2), (2, 2, 2), (3, 2), (2, 4), (4,), (3,), (5,), (8,), (2,), (1, 4), (1,)]
MOVED = ["float32", "bool", "int16", "float8_e4m3fn", "complex64", "bfloat16", "uint64"]
REDUCED = ["float32", "float64", "bfloat16", "int32", "int16"]


def sizes(draw, total, parts):
    cuts = sorted(draw(st.lists(st.integers(0, total), min_size=parts - 1, max_size=parts - 1)))
    return [b - a for a, b in itertools.pairwise([0, *cuts, total])]


@st.composite
def grids(draw, world):
    mesh = draw(st.sampled_from([mesh for mesh in MESHES if math.prod(mesh) <= world]))
    ranks = draw(st.just(range(world)) | st.permutations(range(world)))
    return {"mesh": list(mesh), "ranks": list(ranks)[: math.prod(mesh)]}


@st.composite
def on_mesh(draw, shape, grid, ops):
    mesh = grid["mesh"]
    names = ["S", "R", "_S", "S", "R", "B", "C", "Z", "sizes"] if shape else ["R"]
    names = ["P", "P", "P", *names] if ops else names
    words, axes_of = [], {}
    for axis, ranks in enumerate(mesh):
        name = draw(st.sampled_from(names))
        if name == "P":
            op = draw(st.sampled_from(ops))
            if op == "avg" and draw(st.booleans()):
                op += f",weights={sizes(draw, 7, ranks)}"
            words.append(f"P({op})")
        elif name == "R":
            words.append("R")
        else:
            dim = draw(st.integers(0, len(shape) - 1))
            words.append((name, dim))
            axes_of.setdefault(dim, []).append(axis)
    numbered = draw(st.booleans())
    for dim, axes in axes_of.items():
        for depth, axis in enumerate(draw(st.permutations(axes)) if numbered else axes):
            name, rest = words[axis][0], ""
            if name in ("_S", "C"):
                rest = f",{draw(st.integers(1, 4))}"
            elif name == "sizes":
                name = "S"
                if len(axes) == 1:
                    rest = f",sizes={sizes(draw, shape[dim], mesh[axis])}"
            numbered_here = numbered and f"[{depth}]"
            words[axis] = f"{name}({dim}{rest}){numbered_here or ''}"
    return {**grid, "placements": ",".join(words)}


@st.composite
def in_boxes(draw, shape, world):
    boxes = [([0] * len(shape), list(shape))]
    for _ in range(draw(st.integers(0, 6)) if shape else 0):
        lower, upper = boxes.pop(draw(st.integers(0, len(boxes) - 1)))
        dim = draw(st.integers(0, len(shape) - 1))
        cut = draw(st.integers(lower[dim], upper[dim]))
        boxes.append((lower, [*upper[:dim], cut, *upper[dim + 1 :]]))
        boxes.append(([*lower[:dim], cut, *lower[dim + 1 :]], upper))
    held = {}
    for box in boxes:
        for rank in draw(st.sets(st.integers(0, world - 1), min_size=1, max_size=3)):
            held.setdefault(rank, []).append(box)
    return {"boxes": held}


@st.composite
def problems(draw, world=8, pending_source=True, pending_target=True, least_bytes=0):
    """A dict with shape, dtype, src and dst."""
    extent = st.sampled_from([7, 8, 12, 5, 9, 16, 13, 6, 33, 24, 11, 4, 3, 2, 1, 0])
    shape = [draw(extent) for _ in range(draw(st.sampled_from([2, 2, 1, 3, 2, 1, 2, 3, 0])))]
    if least_bytes:
        shape = [extent or 1 for extent in shape] or [1]
        shape[draw(st.integers(0, len(shape) - 1))] *= -(-least_bytes // math.prod(shape))
    pends = [allowed and draw(st.booleans()) for allowed in (pending_source, pending_target)]
    dtype = draw(st.sampled_from(REDUCED if any(pends) else MOVED))
    sums = ["sum"] if dtype.startswith("int") else ["sum", "avg"]
    families = st.sampled_from([sums, sums, sums, ["max"], ["min"], ["product"]])
    family, grid = draw(families), draw(grids(world))
    sides = []
    for pending in pends:
        if not pending and draw(st.integers(0, 4)) == 4:
            sides.append(draw(in_boxes(shape, world)))
        else:
            sides.append(draw(on_mesh(shape, grid, family if pending else [])))
        if draw(st.integers(0, 2)) == 2:
            grid = draw(grids(world))
        if draw(st.integers(0, 4)) == 4:
            family = draw(families)
    assume(sides[0] != sides[1])
    return {"shape": shape, "dtype": dtype, "src": sides[0], "dst": sides[1]}


@st.composite
def loose_problems(draw):
    """Problems whose target's boxes may overlap or leave gaps."""
    problem = draw(problems(pending_target=False))
    edges = (st.lists(st.integers(0, n), min_size=2, max_size=2) for n in problem["shape"])
    box = st.tuples(*edges).map(lambda own: (list(map(min, own)), list(map(max, own))))
    held = st.dictionaries(st.integers(0, 7), st.lists(box, min_size=1, max_size=3), min_size=1)
    return problem | {"dst": {"boxes": draw(held), "strict": False}}


def sides_of(problem):
    return Side(problem["shape"], problem["src"]), Side(problem["shape"], problem["dst"])


TOPOLOGIES = [
    None,
    sp.Topology(ranks_per_node=2),
    # On these, small tensors take the routes of large ones, or of many ranks.
    sp.Topology(intra=sp.Link(1e3, 1e-6)),
    sp.Topology(ranks_per_node=4, nics_per_node=1, intra=sp.Link(1e3, 1e-6), inter=sp.Link(10, 0)),
    sp.Topology(nodes=[0, 1, 0, 1, 2, 2, 0, 1], intra=sp.Link(1e3, 1e-6), inter=sp.Link(10, 0)),
    sp.Topology(intra=sp.Link(1e12, 0, overhead=1e-3)),
    # Priced as NCCL runs them.
    sp.Topology(nccl={}),
    sp.Topology(ranks_per_node=4, intra=sp.Link(1e3, 0), inter=sp.Link(100, 1e-5), nccl={}),
    sp.Topology(nodes=[0, 1, 0, 1, 2, 2, 0, 1], nics_per_node=1, inter=sp.Link(10, 0), nccl={}),
]


def options():
    return st.fixed_dictionaries(
        {"objective": st.sampled_from(["time", "bytes"]), "topology": st.sampled_from(TOPOLOGIES)}
    )


def squeezes():
    return st.sampled_from([1, 1, 2, 3, 10])


@st.composite
def models(draw, problem_strategy=None):
    """{name: (problem, the target's dtype)}, some of them alike."""
    model = {}
    for number in range(draw(st.integers(1, 4))):
        problem = draw(problems() if problem_strategy is None else problem_strategy)
        floating = problem["dtype"] in ("float32", "float64", "bfloat16")
        targets = ["float64", "float32", "bfloat16"] if floating else [problem["dtype"]]
        entry = problem, draw(st.sampled_from(targets))
        model |= {f"{number}.{copy}": entry for copy in range(draw(st.integers(1, 4)))}
    return model
