"""Rules that give a checkpoint's tensors their placements at one end of a job."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..ir.errors import ShardplanError, about, brief
from ..ir.layout.mesh import Mesh
from ..transfer.catalog import TensorInfo
from ..views.names import matching

# A placement has an equals sign only inside brackets, and a mesh only after "on".
_RULE = re.compile(
    r"(?:(?P<pattern>(?:(?!\son\s)[^=({])*)=)?(?P<placements>.*?)(?:\son\s(?P<mesh>.*))?", re.DOTALL
)


class Placed(NamedTuple):
    mesh: Mesh
    placements: str


def place(
    option: str, rules: Sequence[str], tensors: Mapping[str, TensorInfo], mesh: Mesh
) -> dict[str, Placed]:
    """Give each tensor the first rule that finds it. A rule without a pattern takes the rest."""
    found: dict[str, Placed] = {}
    parsed = [rule for rule in map(_RULE.fullmatch, rules) if rule]
    for rule in sorted(parsed, key=lambda rule: rule["pattern"] is None):
        with about(f"{option} {brief(rule[0])}"):
            pattern, placements = rule["pattern"], rule["placements"].strip()
            if not placements or (pattern is not None and not pattern.strip()):
                raise ShardplanError("It is no rule; write PATTERN=PLACEMENTS, like 'mlp=R,S(0)'.")
            names = matching(list(tensors), pattern or "*", "checkpoint") - found.keys()
            if not names:
                raise ShardplanError(
                    "Other rules take all its tensors; put it before them, or drop it."
                )
            own = mesh if rule["mesh"] is None else _over_the_ranks_of(mesh, Mesh(rule["mesh"]))
            found |= dict.fromkeys(names, Placed(own, placements))
    return found


def _over_the_ranks_of(mesh: Mesh, other: Mesh) -> Mesh:
    if len(other.ranks) != len(mesh.ranks):
        raise ShardplanError(
            f"Its mesh has {len(other.ranks):,} ranks, but this end has {len(mesh.ranks):,}; "
            "give it as many."
        )
    return Mesh(other.shape, other.names, mesh.ranks)


def on_every_axis(mesh: Mesh, placement: str) -> Placed:
    return Placed(mesh, ",".join([placement] * len(mesh.shape)))
