"""Lays a model's weights out over GPUs, given sizes such as "fsdp=32,ep=8"."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..ir.caches import cached
from ..ir.errors import ShardplanError, brief, suggest
from ..ir.layout.layout import Layout, Shape
from ..ir.layout.mesh import Mesh
from ..ir.limits import MAX_RANKS, at_most
from .weights import Model, Weight

AXES = ("replicas", "pp", "fsdp", "ep", "tp")
"""The axes from the outermost to the innermost, whose ranks are neighbours."""
_OTHER_NAMES = {"dp": "replicas", "replica": "replicas"}


class Axis(NamedTuple):
    """A mesh axis of one weight. It splits `dim`, or with None holds copies."""

    name: str
    size: int
    dim: int | None = None
    fused: int = 1
    is_last: bool = False
    """Whether it splits its dim after all other axes. Otherwise inner axes split first."""


@dataclass(frozen=True)
class Parallelism:
    """The size of each axis of a trainer or of its servers. The sizes multiply."""

    sizes: Mapping[str, int]

    @staticmethod
    def parse(text: str) -> "Parallelism":
        """Read text such as "replicas=16,tp=8", in which the order does not matter."""
        sizes = {}
        for entry in str(text).split(","):
            found = re.fullmatch(r"\s*(\w+)\s*=\s*0*([1-9][0-9]{0,8})\s*", entry)
            if not found:
                raise ShardplanError(
                    f"{brief(entry)} is not an axis with a size of at least 1; write it like "
                    "fsdp=32,ep=8 or replicas=16,tp=8."
                )
            if (name := _OTHER_NAMES.get(found[1].lower(), found[1].lower())) not in AXES:
                raise ShardplanError(
                    f"The axis {brief(name)} is unknown{suggest(name, AXES)}; "
                    f"use {', '.join(AXES)}."
                )
            if name in sizes:
                raise ShardplanError(f"The axis {name} is given twice; give it once.")
            sizes[name] = int(found[2])
        at_most(math.prod(sizes.values()), MAX_RANKS, "The number of GPUs", "use fewer")
        return Parallelism(sizes)

    def __str__(self) -> str:
        return ",".join(f"{name}={self[name]}" for name in AXES if name in self.sizes)

    def __getitem__(self, name: str) -> int:
        return self.sizes.get(name, 1)

    @property
    def gpus(self) -> int:
        return math.prod(self.sizes.values())

    def check(self, model: Model) -> None:
        """Raise an error if an axis means nothing for the model, or does not divide it."""
        weights, pp, ep, tp = model.weights, self["pp"], self["ep"], self["tp"]
        experts = {weight.shape[0] for weight in weights.values() if weight.is_expert}
        if ep > 1 and not experts:
            raise ShardplanError(f"{model.name} has no routed experts for ep to deal out; drop ep.")
        for count in experts:
            _check_divides("ep", ep, count, "experts")
        if pp > 1 and not model.layers:
            raise ShardplanError(f"transformers has no pipeline plan for {model.name}; drop pp.")
        if pp > (model.layers or 1):
            raise ShardplanError(f"pp={pp} is more than the {model.layers} layers; lower it.")
        splits = {name: weight for name, weight in weights.items() if weight.split}
        if tp > 1 and not splits:
            raise ShardplanError(
                f"transformers has no tensor-parallel plan for {model.name}; drop tp, or give "
                "'shardplan job' the checkpoint and rules for its placements."
            )
        if misfit := _misfit(model, tp):
            sizes = (str(n) for n in range(1, (model.heads or tp) + 1) if not _misfit(model, n))
            raise ShardplanError(
                f"tp={tp} does not divide {misfit}; use one of {', '.join(sizes)}."
            )

    def ranks_by_layer(self, ranks: Sequence[int], layers: int) -> list[tuple[int, ...]]:
        """Return each layer's ranks. As in transformers, the first stages get the spare layers."""
        grid = np.reshape(ranks, (self["replicas"], self["pp"], -1))
        found = []
        for stage, own in enumerate(np.array_split(range(layers), self["pp"])):
            found += [tuple(grid[:, stage].ravel().tolist())] * len(own)
        return found

    def axes_of(self, weight: Weight) -> tuple[Axis, ...]:
        """Return the mesh axes of a weight within its pipeline stage."""
        fsdp, ep, tp, split = self["fsdp"], self["ep"], self["tp"], weight.split
        axes = [Axis("replicas", self["replicas"])]
        if weight.is_expert:
            # Like torchtitan, split inside each expert once there are more ranks than experts.
            axes += Axis("fsdp", fsdp, int(fsdp * ep > weight.shape[0])), Axis("ep", ep, 0)
        elif fsdp > 1:
            axes.append(Axis("fsdp", fsdp * ep, 0 if weight.shape else None))
        else:
            axes.append(Axis("ep", ep))
        if split is None:
            axes.append(Axis("tp", tp))
        elif split.heads and split.heads < tp:
            axes += Axis("heads", split.heads, split.dim), Axis("tp", tp // split.heads)
        else:
            axes.append(Axis("tp", tp, split.dim, split.fused))
        return tuple(axes)


def _misfit(model: Model, tp: int) -> str | None:
    """Name a size of the model that tensor parallelism cannot split evenly, if there is one."""
    if (model.heads or tp) % tp:
        return f"the {model.heads} attention heads"
    for name, weight in model.weights.items():
        if not (split := weight.split):
            continue
        if split.heads and tp % split.heads and split.heads % tp:
            return f"the {split.heads} heads of {name}"
        # Engines pad the vocabulary, and nothing else.
        extent = weight.shape[split.dim]
        if not split.heads and extent != model.vocabulary and extent % (tp * split.fused):
            return f"the size {extent // split.fused} of {name}"
    return None


def _check_divides(axis: str, size: int, count: int, what: str) -> None:
    if count % size:
        divisors = [str(n) for n in range(1, count + 1) if count % n == 0]
        raise ShardplanError(
            f"{axis}={size} does not divide the {count} {what}; use one of {', '.join(divisors)}."
        )


@cached(1024)
def layout_of(shape: Shape, axes: tuple[Axis, ...], ranks: tuple[int, ...]) -> Layout:
    """Build the layout of a tensor over these axes. Axes of one rank are left out."""
    kept = [axis for axis in axes if axis.size > 1] or [Axis("replicas", 1)]
    in_turn = [axis for axis in reversed(kept) if not axis.is_last]
    in_turn += (axis for axis in kept if axis.is_last)
    placements = []
    for axis in kept:
        if axis.dim is None:
            placements.append("R")
            continue
        turn = [other for other in in_turn if other.dim == axis.dim].index(axis)
        split = f"_S({axis.dim},{axis.fused})" if axis.fused > 1 else f"S({axis.dim})"
        placements.append(f"{split}[{turn}]")
    mesh = Mesh([axis.size for axis in kept], [axis.name for axis in kept], ranks)
    return Layout(shape, mesh, ",".join(placements))
