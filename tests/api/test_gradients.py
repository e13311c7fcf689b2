"""Gradients of execute and the collectives, against autograd on the full tensor."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import shardplan as sp

from cases import plan_of, problem_of, squeezed_plan
from strategies import options, problems, sides_of, squeezes
from tiers import examples
from workers import subgroup


def random(seed, shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-4, 5, tuple(shape), generator=generator).double()


def part(full, shard):
    return full[np.ix_(*shard.indices)] if shard.indices else full


def gradient_matches(rank, problem, saved, replicated_loss):
    """The loss is a weighted sum of squares, so the second derivative is not zero either."""
    src, dst = sides_of(problem)
    leaves = {key: random(n, src.shape).requires_grad_() for n, key in enumerate(src.weights)}
    stacked = torch.stack([leaves[key] * weight for key, weight in src.weights.items()])
    full = {"max": stacked.amax, "min": stacked.amin}.get(src.op, stacked.sum)(0)

    def weights(number, shard):
        return part(random(99 if replicated_loss else 100 + number, src.shape), shard)

    losses = [(part(full, s) ** 2 * weights(n, s)).sum() for n, s in enumerate(dst.shards)]
    loss = (full**2 * random(99, src.shape)).sum() if replicated_loss else sum(losses)
    first = torch.autograd.grad(loss, list(leaves.values()), create_graph=True)
    second = torch.autograd.grad(
        sum((g * random(7, src.shape)).sum() for g in first), list(leaves.values())
    )

    own = [shard for shard in src.shards if shard.rank == rank]
    local = [part(leaves[s.summand].detach(), s).clone().requires_grad_() for s in own]
    local = local or [torch.empty(0, dtype=torch.float64, requires_grad=True)]
    result = sp.execute(sp.Plan.from_json(saved), local, replicated_loss=replicated_loss)
    if result is None:
        return []
    results = result if isinstance(result, list) else [result]
    mine = [weights(n, s) for n, s in enumerate(dst.shards) if s.rank == rank] or [1]
    loss = sum((y**2 * w).sum() for y, w in zip(results, mine, strict=True))
    found = torch.autograd.grad(loss, local, create_graph=True)
    probes = [part(random(7, src.shape), shard) for shard in own] or [1]
    again = torch.autograd.grad(
        sum((g * p).sum() for g, p in zip(found, probes, strict=True)), local
    )
    return [
        (
            (shard.summand, tuple(map(tuple, shard.indices))),
            np.stack([t.detach().numpy() for t in got]),
            np.stack(
                [
                    part(g[list(leaves).index(shard.summand)].detach(), shard).numpy()
                    for g in (first, second)
                ]
            ),
        )
        for shard, *got in zip(own, found, again, strict=False)
    ]


@examples(200)
@given(
    problem=problems(pending_target=False),
    chosen=options(),
    squeeze=squeezes(),
    replicated=st.booleans(),
)
def test_random_pairs(workers, problem, chosen, squeeze, replicated):
    problem = {**problem, "dtype": "float64"}
    assume(sides_of(problem)[0].op != "product")
    plan = squeezed_plan(problem, 1 if replicated else min(squeeze, 2), **chosen)
    assume(not plan.memory_limit or sides_of(problem)[0].op in (None, "sum"))
    replicas = {}
    for rows in workers.run(gradient_matches, problem, plan.to_json(), replicated):
        for key, found, expected in rows:
            replicas.setdefault(key, (expected, []))[1].append(found)
    for expected, found in replicas.values():
        # By default the replicas of an input hold summands of its gradient.
        for whole in found if replicated else [sum(found)]:
            np.testing.assert_allclose(whole, expected, atol=1e-9)


def is_the_adjoint(rank, saved):
    plan = sp.Plan.from_json(saved)
    shape = plan.tensors[0].source.layout.local_shape(rank)
    x = random(rank, (0,) if shape is None else shape).requires_grad_()
    y = sp.execute(plan, x)
    if y is None:
        return 0, 0
    probe = random(50 + rank, y.shape)
    y.backward(probe)
    return float((y.detach() * probe).sum()), float((x.detach() * x.grad).sum())


@pytest.mark.parametrize(
    "problem",
    [
        problem_of([9, 7], [2, 2], "R,S(0)", "P,P(avg)", "float64"),
        problem_of([9, 7], [2, 4], "P,S(0)", "P(avg,weights=[0,3]),S(1)", "float64"),
        problem_of([9, 7], [2, 2, 2], "P,P,R", "P,R,S(0)", "float64"),
        problem_of(
            [9, 7], [3], "P(avg)", "P,R", "float64", dst_mesh=[2, 2], dst_ranks=[2, 3, 4, 5]
        ),
    ],
)
def test_pending_targets_with_a_different_gradient_on_every_rank(workers, problem):
    forward, backward = np.sum(workers.run(is_the_adjoint, plan_of(problem).to_json()), axis=0)
    assert forward == pytest.approx(backward) and forward


def corner_cases(rank):
    if rank >= 4:
        return
    x = torch.ones(2, requires_grad=True)
    gather = plan_of(problem_of([8], [4], "S(0)", "R"))
    handles = [sp.execute(gather, x * factor, async_op=True) for factor in (1, 10)]
    second, first = (handles[n].wait() for n in ((0, 1) if rank % 2 else (1, 0)))
    (first.sum() + second.sum()).backward()
    assert x.grad.tolist() == [44, 44]
    with pytest.raises(sp.ShardplanError, match="no_grad"):
        sp.execute(gather, x, out=torch.empty(8))
    with pytest.raises(sp.ShardplanError, match="has no gradient"):
        sp.execute(plan_of(problem_of([2], [4], "P(product)", "R")), x).sum().backward()
    x.grad = None
    mean = sp.execute(plan_of(problem_of([8], [4], "S(0)", "P(avg)")), x, replicated_loss=True)
    sp.collectives.all_reduce(
        mean, "avg", subgroup_of_four[0], replicated_loss=True
    ).sum().backward()
    assert x.grad.tolist() == [1, 1]


def gradient_through_a_cast(rank, op, dtypes, replicated_loss):
    plan = sp.plan(*(sp.Layout((8,), sp.Mesh((8,)), p) for p in (f"P({op})", "R")), dtypes)
    x = torch.full((8,), float(rank), dtype=dtypes[0], requires_grad=True)
    (3 * sp.execute(plan, x, replicated_loss=replicated_loss)).sum().backward()
    return x.grad.unique().item()


@pytest.mark.parametrize("replicated_loss", [False, True])
@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)]
)
@pytest.mark.parametrize(("op", "shares"), [("sum", [1] * 8), ("max", [0] * 7 + [1])])
def test_casts(workers, op, shares, dtypes, replicated_loss):
    due = [3 * share * (1 if replicated_loss else 8) for share in shares]
    assert workers.run(gradient_through_a_cast, op, dtypes, replicated_loss) == due


subgroup_of_four = []


def make_group(rank):
    subgroup_of_four[:] = [subgroup(0, 1, 2, 3)]


def test_corner_cases(workers):
    workers.run(make_group)
    assert workers.run(corner_cases) == [None] * 8


MEMBERS = (1, 2, 5, 7)
SIZES = [3, 0, 4, 1]
SENDS = [[1, 0, 2, 0], [0, 0, 0, 0], [1, 1, 1, 1], [0, 1, 0, 0]]


def only(rank, value):
    return [value if n == rank else None for n in range(4)]


def chunks(x, dim):
    return [x.narrow(dim, min(2 * n, 5), min(2, max(5 - 2 * n, 0))) for n in range(4)]


# For each: whether inputs are uneven, the call on one rank, and all results from all inputs.
COLLECTIVES = {
    "all_reduce": (False, lambda c, x, r, g: c.all_reduce(x, group=g), lambda xs: [sum(xs)] * 4),
    "max": (
        False,
        lambda c, x, r, g: c.all_reduce(x, "max", g),
        lambda xs: [torch.stack(xs).amax(0)] * 4,
    ),
    "min": (
        False,
        lambda c, x, r, g: c.reduce(x, 3, "min", g),
        lambda xs: only(3, torch.stack(xs).amin(0)),
    ),
    "reduce": (False, lambda c, x, r, g: c.reduce(x, 2, group=g), lambda xs: only(2, sum(xs))),
    "reduce_scatter": (
        False,
        lambda c, x, r, g: c.reduce_scatter(x, 0, SIZES, group=g),
        lambda xs: sum(xs).split(SIZES),
    ),
    "broadcast": (
        True,
        lambda c, x, r, g: c.broadcast(x if r == 2 else None, 2, g),
        lambda xs: [xs[2]] * 4,
    ),
    "scatter": (True, lambda c, x, r, g: c.scatter(x, 2, -1, group=g), lambda xs: chunks(xs[2], 1)),
    "all_gather": (
        True,
        lambda c, x, r, g: c.all_gather(x, group=g),
        lambda xs: [torch.cat(xs)] * 4,
    ),
    "gather": (True, lambda c, x, r, g: c.gather(x, 1, group=g), lambda xs: only(1, torch.cat(xs))),
    "all_to_all": (
        True,
        lambda c, x, r, g: c.all_to_all(x, 1, 0, group=g),
        lambda xs: chunks(torch.cat(xs), 1),
    ),
    "all_to_all on one dim": (
        True,
        lambda c, x, r, g: c.all_to_all(x, sizes=SENDS[r], group=g),
        lambda xs: [torch.cat([x.split(SENDS[n])[r] for n, x in enumerate(xs)]) for r in range(4)],
    ),
    "send and recv": (
        True,
        lambda c, x, r, g: c.send(x, 0, g) if r == 2 else c.recv(2, g) if r == 0 else x[:0] * 0,
        lambda xs: only(0, xs[2]),
    ),
}


def collective_matches(rank, name):
    group = subgroup(*MEMBERS)
    if rank not in MEMBERS:
        return
    rank, (uneven, call, reference) = MEMBERS.index(rank), COLLECTIVES[name]
    xs = [random(n, (SIZES[n] if uneven else 8, 5)).requires_grad_() for n in range(4)]
    ys = reference(xs)
    sum((y * random(10 + n, y.shape)).sum() for n, y in enumerate(ys) if y is not None).backward()

    x = xs[rank].detach().requires_grad_()
    y = call(sp.collectives, x, rank, group)
    assert not y.numel() if ys[rank] is None else torch.equal(y, ys[rank])
    y.backward(random(10 + rank, y.shape))
    found, expected = (torch.zeros_like(x) if t.grad is None else t.grad for t in (x, xs[rank]))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", COLLECTIVES)
def test_collectives(workers, name):
    assert workers.run(collective_matches, name) == [None] * 8


def mistakes(rank):
    x, odd, c = torch.ones(2, 3), rank == 5, sp.collectives
    box = {"offsets": (2 * rank, 0)}
    messages = []
    for call in [
        lambda: c.all_reduce(x[:1] if odd else x),
        lambda: c.all_gather(x[:, :1] if odd else x),
        lambda: c.all_gather(x) if odd else c.all_reduce(x),
        lambda: c.all_reduce(x, "mean" if odd else "sum"),
        lambda: c.all_gather(x, replicated_loss=odd),
        lambda: sp.layout_from_local([x], offsets=6 if odd else [(2 * rank, 0)]),
        lambda: c.broadcast(None if odd else x, 5),
        lambda: sp.layout_from_local(x.double() if odd else x, "S(0)"),
        lambda: sp.layout_from_local(x.to("meta") if odd else x, "S(0)"),
        lambda: sp.layout_from_local(x.clone().requires_grad_(odd), "S(0)"),
        lambda: sp.layout_from_local(x.to_sparse() if odd else x, "S(0)"),
        lambda: sp.layout_from_local(x, "S(0)", shape=(16, 3 + odd)),
        lambda: sp.layout_from_local(x[:, :1] if odd else x, "S(0)"),
        lambda: sp.layout_from_local(x[:1] if odd else x, **box),
        lambda: sp.layout_from_local(torch.ones(2 + odd, 3), **box),
    ]:
        with pytest.raises(sp.ShardplanError) as error:
            call()
        messages.append(str(error.value))
    return messages


def test_mistakes_raise_the_same_error_on_every_rank(workers):
    messages, *others = workers.run(mistakes)
    assert others == [messages] * 7
    expected = [
        "shape: (2, 3) on ranks 0, 1, 2, 3, 4, 6, 7 but (1, 3) on rank 5",
        "shape outside dim 0",
        "'all_gather' on rank 5",
        "On rank 5: The op 'mean'",
        "replicated_loss: False on ranks",
        "On rank 5: The offset is 6",
        "Rank 5 passes None",
        "'float64' on rank 5",
        "'meta' on rank 5",
        "True on rank 5",
        "Rank 5's tensor is sparse",
        "(16, 4) on rank 5",
        "Rank 5 holds shape (2, 1)",
        "No rank holds [11:12, 0:3]",
        "ranks 5 and 6 overlap",
    ]
    for message, words in zip(messages, expected, strict=True):
        assert words in message


def layouts_from_shapes(rank):
    grid, column = sp.Mesh((2, 4)), rank % 4
    built = [
        sp.layout_from_local(torch.ones(2, 3), "S(0)"),
        sp.layout_from_local(torch.ones(3, rank), "S(-1)"),
        sp.layout_from_local(torch.ones(column + 1, 2), "P,S(0)", grid),
        sp.layout_from_local(torch.ones(rank), "S(0),S(0)", grid),
        sp.layout_from_local(
            [torch.ones(1), torch.ones(2)] if rank == 3 else None,
            offsets=[(2,), (0,)] if rank == 3 else None,
        ),
    ]
    triangle = {r: [((r * (r - 1) // 2,), (r * (r + 1) // 2,))] for r in range(8)}
    assert built == [
        sp.Layout((16, 3), sp.Mesh((8,)), "S(0)"),
        sp.Layout((3, 28), sp.Mesh((8,)), f"S(1,sizes={list(range(8))})"),
        sp.Layout((10, 2), grid, "P,S(0,sizes=[1,2,3,4])"),
        sp.Layout.from_boxes((28,), triangle),
        sp.Layout.from_boxes((3,), {3: [((2,), (3,)), ((0,), (2,))]}),
    ]


def test_layouts_from_local_tensors(workers):
    assert workers.run(layouts_from_shapes) == [None] * 8
