"""Stacks, halos and owners on device tensors. Functions that take `place` run on four ranks."""

import numpy as np
import pytest
import torch

import shardplan as sp

FULL = np.arange(1.0, 49, dtype="float32").reshape(6, 8)
OLD, NEW = [[0, 1, 1], [2, 0], [3, 4, 5], []], [[5, 1, 0], [2, 2], [4, 3, 1], [0]]


def stack(slots):
    return sp.Layout.from_indices(FULL.shape, dict(enumerate(slots)))


def check(place, found, due):
    np.testing.assert_array_equal(place.take(found), due)


def move_stacks(place):
    held, mesh = place.give(FULL[OLD[place.rank]]), sp.Mesh((4,))
    for dst, due in (
        (stack(NEW), FULL[NEW[place.rank]]),
        (sp.Layout(FULL.shape, mesh, "R"), FULL),
        (sp.Layout(FULL.shape, mesh, "S(1)"), np.split(FULL, 4, axis=1)[place.rank]),
    ):
        check(place, sp.execute(sp.plan(stack(OLD), dst), held, group=place.group), due)
        out = place.give(np.zeros_like(due))
        sp.Transfer({"w": (held, stack(OLD))}, {"w": (out, dst)}, place.group).run()
        check(place, out, due)


def test_stacks_move(device_ranks):
    device_ranks.run(move_stacks)


def unequal_copies(place):
    held = FULL[OLD[place.rank]]
    if place.rank == 0:
        held[2] += 1
    out = place.give(FULL[NEW[place.rank]])
    src, dst = {"w": (place.give(held), stack(OLD))}, {"w": (out, stack(NEW))}
    with pytest.raises(sp.ShardplanError, match="different values"):
        sp.Transfer(src, dst, place.group).run()


def test_copies_on_one_rank_are_compared(device_ranks):
    device_ranks.run(unequal_copies)


def store_stacks(place, folder):
    src = {"w": (place.give(FULL[OLD[place.rank]]), stack(OLD))}
    halo = sp.Layout(FULL.shape, sp.Mesh((4,)), "S(1)").with_halo(1, periodic=True)
    padded = np.pad(FULL, 1, "wrap")[:, 2 * place.rank : 2 * place.rank + 4]
    sp.save(folder, src, place.group)
    with sp.Publisher(src, "127.0.0.1:0", place.group, timeout=30) as publisher:
        publisher.publish()
        for layout, due in ((stack(NEW), FULL[NEW[place.rank]]), (halo, padded)):
            loaded, pulled = (place.give(np.zeros_like(due)) for _ in range(2))
            sp.load(folder, {"w": (loaded, layout)}, place.group)
            check(place, loaded, due)
            dst = {"w": (pulled, layout)}
            with sp.Subscriber(dst, publisher.address, place.group, timeout=30) as subscriber:
                subscriber.pull()
            check(place, pulled, due)


@pytest.mark.full
def test_stacks_are_saved_loaded_and_published(device_ranks, tmp_path):
    device_ranks.run(store_stacks, tmp_path / "saved")


def fill_halos(place):
    blocks = sp.Layout(FULL.shape, sp.Mesh((2, 2)), "B(0),B(1)")
    plan = sp.plan(blocks, blocks.with_halo(1, periodic=True))
    row, column = 3 * (place.rank // 2), 4 * (place.rank % 2)
    own = place.give(FULL[row : row + 3, column : column + 4]).requires_grad_()
    padded = sp.execute(plan, own, group=place.group)
    check(place, padded.detach(), np.pad(FULL, 1, "wrap")[row : row + 5, column : column + 6])
    copies = np.outer([2, 1, 2], [2, 1, 1, 2])
    ones = torch.ones_like(padded)
    check(place, sp.execute(plan.adjoint(), ones, group=place.group), copies)
    padded.backward(ones)
    check(place, own.grad, copies)


def test_halos_are_filled_and_added_back(device_ranks):
    device_ranks.run(fill_halos)


def visit_owners(place):
    rows = sp.Layout(FULL.shape, sp.Mesh((2, 2)), "R,S(0)")
    own = FULL[3 * (place.rank % 2) :][:3]
    grads = {str(n): (place.give(own * n), rows) for n in range(1, 6)}
    mine = sp.owned(grads, place.group)
    there = sp.Transfer(grads, mine, place.group)
    there.run()
    for name, matrix in mine.items():
        check(place, matrix, FULL * int(name))
        matrix.neg_()
    there.reverse().run()
    for name, (shard, _) in grads.items():
        check(place, shard, -own * int(name))
    return len(mine)


def test_matrices_visit_their_owners(device_ranks):
    assert sorted(device_ranks.run(visit_owners)) == [1, 1, 1, 2]
