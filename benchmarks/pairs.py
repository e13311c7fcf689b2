"""Seeded layout pairs that DTensor can state too."""

import math

import shardplan as sp


def random_pair(rng, shape, grid):
    """Each source axis is R, P or any S with equal chance, and each target axis R or any S."""
    final = ["R", *(f"S({dim})" for dim in range(len(shape)))]
    while True:
        src, dst = ([rng.choice(words) for _ in grid] for words in ([*final, "P"], final))
        if src != dst and all(_is_even(shape, grid, words) for words in (src, dst)):
            return ",".join(src), ",".join(dst)


def _is_even(shape, grid, words):
    return all(
        extent % math.prod(n for n, word in zip(grid, words, strict=True) if word == f"S({dim})")
        == 0
        for dim, extent in enumerate(shape)
    )


def layouts(shape, grid, pair):
    return [sp.Layout(shape, sp.Mesh(grid), text) for text in pair]
