"""Random chains of the operations that a conversion may use, written as Python."""

import math
import random

import torch

SHAPES = [(12,), (4, 6), (6, 4), (8, 3), (2, 3, 4), (12, 2), (4, 4, 2), (5, 7), (24,), (1, 6), ()]


def reshaped(rng, x):
    left, shape = x.numel(), []
    for _ in range(rng.randrange(3)):
        shape.append(rng.choice([n for n in range(1, left + 1) if not left % n]))
        left //= shape[-1]
    return [f"x.reshape({[*shape, left]})"]


def permuted(rng, x):
    return [f"x.permute({rng.sample(range(x.ndim), x.ndim)}){rng.choice(['', '.contiguous()'])}"]


def chunked(rng, x):
    dim, parts = rng.randrange(x.ndim), rng.randint(2, 3)
    return [f"x.chunk({parts}, {dim})[{n}]" for n in range(len(x.chunk(parts, dim)))]


def interleaved(rng, x):
    before = ":, " * rng.randrange(x.ndim)
    return [f"x[{before}0::2]", f"x[{before}1::2]"]


def shuffled(rng, x):
    dim = rng.randrange(x.ndim)
    order = rng.sample(range(x.shape[dim]), x.shape[dim])
    along = [-1 if other == dim else 1 for other in range(x.ndim)]
    ways = [
        f"x[{':, ' * dim}{order}]",
        f"x.index_select({dim}, torch.tensor({order}, device=x.device))",
        f"x[{':, ' * dim}torch.arange({len(order)}, device=x.device).remainder(2).argsort()]",
        f"scattered(x, {dim}, {order})",
        f"x.flip({dim})",
        f"x.flip({[*range(x.ndim)]})",
        f"x.roll({rng.randint(-3, 3)}, {dim})",
        f"x.roll({rng.randint(-3, 3)})",
        f"x.gather({dim}, torch.tensor({order}).view({along}).expand(x.shape))",
    ]
    return [rng.choice(ways)]


def scattered(x, dim, order):
    out = torch.empty_like(x)
    out[(slice(None),) * dim + (order,)] = x
    return out


def padded(rng, x):
    widths = [rng.randint(-1, 2) * (x.shape[-1] > 2), rng.randint(0, 2)]
    ways = [
        f"torch.nn.functional.pad(x, {widths}, value={rng.choice([0, -1])})",
        "torch.cat([x, x.new_zeros(2, *x.shape[1:])])",
        "torch.cat([torch.full((1, *x.shape[1:]), -2.0, dtype=x.dtype), x])",
        "assigned(x)",
    ]
    return [rng.choice(ways)]


def assigned(x):
    out = torch.zeros(2 * len(x) + 1, *x.shape[1:], dtype=x.dtype, device=x.device)
    out[1::2] = x
    out[0] = -3
    return out


def repeated(rng, x):
    dim = rng.randrange(x.ndim)
    ways = [
        f"x.repeat({[rng.randint(1, 2) for _ in range(x.ndim + rng.randrange(2))]})",
        f"x.repeat_interleave(2, {dim})",
        "x.expand(2, *x.shape)",
        f"x[{':, ' * dim}{[rng.randrange(x.shape[dim]) for _ in range(3)]}]",
    ]
    return [rng.choice(ways)]


def sliced(rng, x):
    dim = rng.randrange(x.ndim)
    mask = [rng.random() < 0.7 for _ in range(x.shape[dim])]
    ways = [f"x.select({dim}, -1)", f"x[{':, ' * dim}1:]", f"x[{':, ' * dim}torch.tensor({mask})]"]
    return [rng.choice(ways)]


def cast(rng, x):
    return [rng.choice(["x.double()", "x.float()", "x.double().clone()"])]


ONE_TO_ONE = [reshaped, reshaped, permuted, permuted, chunked, interleaved, shuffled, padded]


def joined(rng, name, tensors):
    """An expression that joins a tensor to another, and that other's name."""
    other = rng.choice(sorted(tensors))
    x, y = tensors[name], tensors[other]
    if other == name:
        return None
    if x.shape == y.shape and x.ndim:
        how = rng.choice(["cat", "stack"])
        return f"torch.{how}([x, {other}], {rng.randrange(x.ndim)})", other
    return f"torch.cat([x.flatten(), {other}.flatten()])", other


def chain(seed, operations):
    """The shapes of a random function's inputs, and its text."""
    rng = random.Random(seed)
    first = rng.choice(SHAPES)
    shapes = {name: rng.choice([first, rng.choice(SHAPES)]) for name in "abc"[: rng.randint(1, 3)]}
    tensors, lines = numbered(shapes), [f"{name} = t[{name!r}]" for name in shapes]
    for step in range(rng.randint(1, 6)):
        name = rng.choice(sorted(tensors))
        x, used = tensors[name], [name]
        if rng.random() < 0.3 and (join := joined(rng, name, tensors)):
            texts, used = [join[0]], [name, join[1]]
        elif 0 < x.numel() < 300:
            texts = (rng.choice(operations) if x.ndim else reshaped)(rng, x)
        else:
            continue
        made = {f"r{step}{n}": text for n, text in enumerate(texts)}
        lines += [f"x = {name}", *(f"{new} = {text}" for new, text in made.items())]
        results = {new: eval(text, globals(), tensors | {"x": x}) for new, text in made.items()}
        tensors = {n: t for n, t in tensors.items() if n not in used} | results
    lines.append(f"return dict({', '.join(f'{name}={name}' for name in tensors)})")
    return shapes, "def convert(t):\n    " + "\n    ".join(lines)


def function_of(text):
    exec(text, globals(), names := {})
    return names["convert"]


def numbered(shapes):
    """Tensors in which no two elements are equal, and all are positive."""
    return {
        name: torch.arange(math.prod(shape), dtype=torch.float32).view(shape) + 1000 * number + 1
        for number, (name, shape) in enumerate(shapes.items())
    }
