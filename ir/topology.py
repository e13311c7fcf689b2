"""The cluster that a plan is priced for."""

import math
import numbers
from dataclasses import dataclass

import numpy as np

from .errors import ShardplanError, brief, whole_number
from .limits import MAX_RANK_NUMBER
from .tables import Ints


def _set_quantity(owner: object, field: str, unit: str, may_be_zero: bool) -> None:
    value = getattr(owner, field)
    is_number = isinstance(value, numbers.Real) and math.isfinite(value)
    if not is_number or value < (0 if may_be_zero else 1) or value > 1e30:
        raise ShardplanError(
            f"The {field} is {brief(value)}, but must be a finite number of {unit}, "
            f"at least {0 if may_be_zero else 1}."
        )
    object.__setattr__(owner, field, float(value))


@dataclass(frozen=True)
class Link:
    """Bytes per second in each direction, seconds per step, and seconds per message."""

    bandwidth: float
    latency: float
    overhead: float = 1e-6

    def __post_init__(self) -> None:
        _set_quantity(self, "bandwidth", "bytes per second", may_be_zero=False)
        _set_quantity(self, "latency", "seconds", may_be_zero=True)
        _set_quantity(self, "overhead", "seconds", may_be_zero=True)


@dataclass(frozen=True, kw_only=True)
class Topology:
    """Nodes of consecutive ranks, or one node if `ranks_per_node` is None.

    `inter` describes one NIC, and each rank has its own unless `nics_per_node` is given.
    `copy_bandwidth` is the bytes that a rank can copy in a second.
    """

    ranks_per_node: int | None = None
    intra: Link = Link(bandwidth=3.7e11, latency=3e-6)
    inter: Link = Link(bandwidth=5e10, latency=1.4e-5)
    nics_per_node: int | None = None
    copy_bandwidth: float = 1.5e12

    def __post_init__(self) -> None:
        for field in ("ranks_per_node", "nics_per_node"):
            if getattr(self, field) is not None:
                object.__setattr__(self, field, whole_number(getattr(self, field), field, least=1))
        for link in (self.intra, self.inter):
            if not isinstance(link, Link):
                raise ShardplanError(
                    f"The link {brief(link)} is no Link; build one with Link(bandwidth, latency)."
                )
        _set_quantity(self, "copy_bandwidth", "bytes per second", may_be_zero=False)


def node_of(topology: Topology, ranks: Ints) -> Ints:
    if topology.ranks_per_node is None:
        return np.zeros_like(ranks)
    return ranks // min(topology.ranks_per_node, MAX_RANK_NUMBER + 1)
