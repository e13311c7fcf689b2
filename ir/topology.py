"""The cluster that a plan is priced for: its nodes and links, the presets, and its files."""

import json
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from .errors import ShardplanError, brief, suggest, whole_number, whole_numbers
from .files import (
    PathLike,
    check_suffix,
    check_version,
    first_fault,
    is_json,
    parse_data,
    reading,
    write,
)
from .geometry.columns import Ints, ints, label
from .limits import MAX_RANK_NUMBER, at_most

# The presets' bandwidths are measured ones where such are public. benchmarks/nccl_prices.py fits
# their `nccl` tables, and what a table leaves out is as on H100s.
_MEASURED = "stas00/ml-engineering"
_NCCL = "latencies from NCCL 2.30's tuning tables"
_FITTED = "NCCL fitted to NVIDIA's nccl-tests runs in aiconfigurator"
_AS_H100 = f"{_FITTED}, and between nodes as on H100s"

_A100_NCCL = {
    "launch": 1.14e-5,
    "message_launch": 2.7e-6,
    "intra_hop": 8.15e-7,
    "intra_ramp": 2.45e-5,
    "intra_channel_bandwidth": 2e10,  # from NCCL's tuning.cc
}

PRESETS: dict[str, dict[str, Any]] = {
    "h100": {
        "note": f"8 H100s on NVLink, each with NDR InfiniBand ({_MEASURED}; {_NCCL}; {_FITTED}, "
        "and between nodes to autoparallel's model)",
        "ranks_per_node": 8,
        "nics_per_node": 8,
        "intra": {"bandwidth": 3.68e11, "latency": 3.4e-6},
        "inter": {"bandwidth": 5e10, "latency": 1.4e-5},
        "copy_bandwidth": 1.5e12,
        "nccl": {},
    },
    "h200": {
        "note": f"8 H200s on NVLink, each with NDR InfiniBand ({_MEASURED}; {_NCCL}; {_AS_H100})",
        "ranks_per_node": 8,
        "nics_per_node": 8,
        "intra": {"bandwidth": 3.68e11, "latency": 3.4e-6},
        "inter": {"bandwidth": 5e10, "latency": 1.4e-5},
        "copy_bandwidth": 2.2e12,
        "nccl": {
            "launch": 5.53e-6,
            "message_launch": 5.48e-6,
            "intra_hop": 9.13e-7,
            "intra_ramp": 1.03e-5,
        },
    },
    "b200": {
        "note": "8 B200s on NVLink, each with a 100 GB/s NIC "
        f"(aiconfigurator; {_NCCL}; NVLink and {_AS_H100})",
        "ranks_per_node": 8,
        "nics_per_node": 8,
        "intra": {"bandwidth": 6.38e11, "latency": 3.4e-6},
        "inter": {"bandwidth": 1e11, "latency": 1.4e-5},
        "copy_bandwidth": 3.6e12,
        "nccl": {
            "launch": 8.6e-6,
            "message_launch": 5.5e-6,
            "intra_hop": 1.36e-6,
            "intra_ramp": 1.31e-5,
        },
    },
    "gb200": {
        "note": "72 GB200s in one NVLink domain, each with a 100 GB/s NIC "
        f"(aiconfigurator; {_NCCL}; NVLink and {_AS_H100})",
        "ranks_per_node": 72,
        "nics_per_node": 72,
        "intra": {"bandwidth": 6.23e11, "latency": 3.4e-6},
        "inter": {"bandwidth": 1e11, "latency": 1.4e-5},
        "copy_bandwidth": 3.6e12,
        "nccl": {
            "launch": 9.23e-6,
            "message_launch": 5.61e-6,
            "intra_hop": 1.19e-6,
            "intra_ramp": 1.35e-5,
        },
    },
    "a100": {
        "note": f"8 A100s on NVLink, each with HDR InfiniBand ({_MEASURED}; {_NCCL}; {_AS_H100})",
        "ranks_per_node": 8,
        "nics_per_node": 8,
        "intra": {"bandwidth": 2.35e11, "latency": 3.4e-6},
        "inter": {"bandwidth": 2.4e10, "latency": 1.4e-5},
        "copy_bandwidth": 9e11,
        "nccl": _A100_NCCL,
    },
    "ethernet": {
        "note": f"8 A100s on NVLink ({_MEASURED}) that share one 100G Ethernet NIC "
        f"(NCCL's topo.h; {_NCCL}; {_AS_H100})",
        "ranks_per_node": 8,
        "nics_per_node": 1,
        "intra": {"bandwidth": 2.35e11, "latency": 3.4e-6},
        "inter": {"bandwidth": 1.2e10, "latency": 1.4e-5},
        "copy_bandwidth": 9e11,
        "nccl": _A100_NCCL,
    },
}


# Either the number of consecutive ranks on each node, or a list of every rank's node.
NodeMap = int | tuple[int, ...]


def node_of(nodes: NodeMap | None, ranks: int) -> Ints:
    """Return the node of each rank below `ranks`, numbered from 0. None means one node."""
    if nodes is None:
        return np.zeros(ranks, np.int64)
    if isinstance(nodes, int):
        return np.arange(ranks) // min(nodes, MAX_RANK_NUMBER + 1)
    if ranks > len(nodes):
        raise ShardplanError(
            f"Rank {ranks - 1} is on no node, as the node map lists only {len(nodes)} ranks; "
            "list a node for every rank, or use ranks_per_node."
        )
    return label(ints(nodes[:ranks]))


TOPOLOGY_VERSION = 2
NCCL_TIMES = (
    "launch",
    "message_launch",
    "post",
    "intra_hop",
    "inter_hop",
    "intra_ramp",
    "inter_ramp",
)
"""The parameters of `Nccl` that are in seconds."""


def _set_quantity(owner: object, field: str, unit: str, may_be_zero: bool) -> None:
    """Check that a frozen dataclass's field is a number in range, and store it as a float."""
    value = getattr(owner, field)
    is_number = isinstance(value, numbers.Real) and math.isfinite(value)
    if (
        not is_number
        or isinstance(value, bool)
        or value < (0 if may_be_zero else 1)
        or value > 1e30
    ):
        raise ShardplanError(
            f"The {field} is {brief(value)}, but must be a number of {unit} "
            f"from {0 if may_be_zero else 1} to 1e30."
        )
    object.__setattr__(owner, field, float(value))


def _set_count(owner: object, field: str, most: int, may_be_none: bool = False) -> None:
    """Check that a frozen dataclass's field is a count from 1 to `most`, and store it as an int."""
    if getattr(owner, field) is not None or not may_be_none:
        count = whole_number(getattr(owner, field), field, least=1)
        at_most(count, most, field, "use fewer")
        object.__setattr__(owner, field, count)


@dataclass(frozen=True)
class Link:
    """A connection between ranks, inside a node or between nodes.

    `bandwidth` is in bytes per second in each direction. `latency` is the seconds that each step
    takes to start, and `overhead` the seconds that each message adds.
    """

    bandwidth: float
    latency: float
    overhead: float = 1e-6

    def __post_init__(self) -> None:
        _set_quantity(self, "bandwidth", "bytes per second", may_be_zero=False)
        _set_quantity(self, "latency", "seconds", may_be_zero=True)
        _set_quantity(self, "overhead", "seconds", may_be_zero=True)


@dataclass(frozen=True, kw_only=True)
class Nccl:
    """The parameters of NCCL's timing model. Times are in seconds, and the defaults fit H100s."""

    launch: float = 5.44e-6
    """The time to start any call."""
    message_launch: float = 5.46e-6
    """The extra time to start a call made of sends and receives, such as an all_to_all."""
    post: float = 5.6e-6
    """The host's time for each send and receive that is not part of a collective."""
    intra_hop: float = 9.28e-7
    """The latency of one hop of a ring inside a node."""
    inter_hop: float = 4.8e-6
    """The latency that each further node adds to a call."""
    intra_ramp: float = 9.97e-6
    """Sets how slow small calls are: one that would take this long at full bandwidth gets half."""
    inter_ramp: float = 4.41e-6
    """The same for a NIC. For a ring, it is multiplied by the number of hops."""
    channels: int = 32
    """The number of channels that a communicator has for sends and receives."""
    intra_channel_bandwidth: float = 3.67e10
    inter_channel_bandwidth: float = 1.4e10
    connection_bytes: int = 12 * 2**20
    """The memory that a channel to one peer takes."""
    error: float = 0.1
    """The model's relative error. A route must beat the plain collectives by this much."""
    world_size: int | None = None
    """The number of ranks in the job, if that is more than a plan uses."""

    def __post_init__(self) -> None:
        for field in NCCL_TIMES:
            _set_quantity(self, field, "seconds", may_be_zero=True)
        for link in ("intra", "inter"):
            _set_quantity(self, f"{link}_channel_bandwidth", "bytes per second", may_be_zero=False)
        _set_quantity(self, "error", "times the predicted time", may_be_zero=True)
        _set_count(self, "channels", 2**10)
        _set_count(self, "connection_bytes", 2**32)
        _set_count(self, "world_size", MAX_RANK_NUMBER + 1, may_be_none=True)


@dataclass(frozen=True, kw_only=True)
class Topology:
    """A cluster: which ranks share a node, and how fast its links are.

    Nodes have `ranks_per_node` consecutive ranks, or `nodes` lists each rank's node; with neither,
    all ranks share one node. `intra` is the link inside a node. `inter` describes one NIC, and
    there is one for each rank unless `nics_per_node` is given. `copy_bandwidth` is the bytes that a
    rank can copy in a second, and `note` says where the figures come from.

    With `nccl`, a mapping of parameters that may be empty, steps are priced as NCCL runs them.
    Without it they are priced as point-to-point messages.
    """

    note: str | None = None
    ranks_per_node: int | None = None
    nodes: Sequence[int] | None = None
    nics_per_node: int | None = None
    copy_bandwidth: float = 1.5e12
    intra: Link = Link(bandwidth=3.7e11, latency=3e-6)
    inter: Link = Link(bandwidth=5e10, latency=1.4e-5)
    nccl: Nccl | None = None

    def __post_init__(self) -> None:
        for field in ("ranks_per_node", "nics_per_node"):
            _set_count(self, field, MAX_RANK_NUMBER + 1, may_be_none=True)
        if self.nodes is not None:
            if self.ranks_per_node is not None:
                raise ShardplanError(
                    "Both ranks_per_node and nodes say where ranks are; give only one of them."
                )
            nodes = whole_numbers(self.nodes, "The node map")
            at_most(
                max(nodes, default=0), MAX_RANK_NUMBER, "The highest node", "number them from 0"
            )
            object.__setattr__(self, "nodes", nodes)
        for link in (self.intra, self.inter):
            if not isinstance(link, Link):
                raise ShardplanError(
                    f"The link {brief(link)} is not a Link; use Link(bandwidth, latency)."
                )
        if not isinstance(self.nccl, Nccl | None):
            object.__setattr__(self, "nccl", _nccl_of(self.nccl))
        if not isinstance(self.note, str | None):
            raise ShardplanError(f"The note {brief(self.note)} is not text; give a string.")
        _set_quantity(self, "copy_bandwidth", "bytes per second", may_be_zero=False)

    @staticmethod
    def preset(name: str) -> "Topology":
        """Return the cluster "a100", "h100", "h200", "b200", "gb200" or "ethernet"."""
        if str(name).lower() not in PRESETS:
            raise ShardplanError(
                f"The preset {brief(name)} is unknown{suggest(str(name), PRESETS)}; "
                f"use one of {', '.join(PRESETS)}."
            )
        return topology_from_data(PRESETS[name.lower()])

    @staticmethod
    def load(path: PathLike) -> "Topology":
        """Read a topology file: JSON if the name ends in .json, and TOML otherwise."""
        with reading(path) as content:
            return topology_from_data(parse_data(path, content, "topology"))

    def save(self, path: PathLike) -> None:
        """Write a file that `load` reads."""
        import tomli_w

        check_suffix(path, ".toml", ".json")
        _check_nodes_are_given(self)
        data = {"format_version": TOPOLOGY_VERSION}
        data |= asdict(self, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})
        write(path, json.dumps(data, indent=2) + "\n" if is_json(path) else tomli_w.dumps(data))


def _nccl_of(given: object) -> Nccl:
    known = [field.name for field in fields(Nccl)]
    if not isinstance(given, Mapping):
        raise ShardplanError(
            f"nccl is {brief(given)}; give a mapping of parameters, {{}} for the defaults, or None."
        )
    for name in given.keys() - known:
        raise ShardplanError(
            f"NCCL has no parameter {brief(name)}{suggest(str(name), known)}; "
            f"use {', '.join(known)}."
        )
    return Nccl(**given)


def node_map(topology: Topology) -> NodeMap | None:
    """Return where a topology's ranks are, in the form that `node_of` takes."""
    return topology.ranks_per_node if topology.nodes is None else tuple(topology.nodes)


class _File(BaseModel, extra="forbid", defer_build=True, allow_inf_nan=False):
    topology: Topology


def topology_named(name: str, folder: PathLike = "") -> Topology:
    """Return the preset of that name, or else read the file of that name in `folder`."""
    if name.lower() in PRESETS:
        return Topology.preset(name)
    if not os.path.exists(path := os.path.join(folder, name)):
        raise ShardplanError(
            f"The topology {brief(name)} is neither a file nor a preset{suggest(name, PRESETS)}; "
            f"name a TOML or JSON file, or one of {', '.join(PRESETS)}."
        )
    return Topology.load(path)


def topology_from_data(data: Any) -> Topology:
    """Build a topology from parsed TOML or JSON, or raise an error that names the bad field."""
    check_version(data, "topology", TOPOLOGY_VERSION)
    remedy = (
        f"use {', '.join(field.name for field in fields(Topology))}, "
        "and give a link its bandwidth in bytes a second and its latency in seconds"
    )
    if isinstance(data, dict):
        data = {field: value for field, value in data.items() if field != "format_version"}
        if not data:
            raise ShardplanError(f"The topology is empty; {remedy}.")
    try:
        topology = _File(topology=data).topology
    except ValidationError as error:
        raise first_fault(error, "topology", remedy, skip=1) from None
    _check_numbers(data)
    _check_nodes_are_given(topology)
    return topology


def _check_numbers(value: object, where: str = "") -> None:
    """Refuse true and false anywhere in a file, which pydantic would take for 1 and 0."""
    if isinstance(value, bool):
        example = ", in bytes a second, such as 5e10" * where.endswith("bandwidth")
        raise ShardplanError(
            f"The topology is wrong at {brief(where)}, which is {str(value).lower()}; "
            f"write a number{example}."
        )
    if isinstance(value, dict | list):
        for field, part in value.items() if isinstance(value, dict) else enumerate(value):
            _check_numbers(part, f"{where}.{field}".lstrip("."))


def _check_nodes_are_given(topology: Topology) -> None:
    if node_map(topology) is None and (topology.nics_per_node or topology.inter != Topology.inter):
        raise ShardplanError(
            "The topology describes NICs but no nodes, so it would be planned as one node; "
            "add ranks_per_node or nodes."
        )
