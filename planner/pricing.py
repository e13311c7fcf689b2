"""The cost model: latency, messages, the busiest port and local copies."""

from collections.abc import Sequence

import numpy as np

from ..ir.dtypes import DType
from ..ir.overlap import dim_overlap
from ..ir.routing import Routing
from ..ir.steps import Cost
from ..ir.tables import Ints, total
from ..ir.tiling import Tiling
from ..ir.topology import Topology, node_of
from .traffic import Flow, all_traffic, kept, traffic_between_nodes

_ALIGNMENT_SLACK = 16


def node_bandwidth(topology: Topology) -> float:
    """Bytes per second through all NICs of a node."""
    return topology.inter.bandwidth * (topology.nics_per_node or topology.ranks_per_node or 1)


def price(
    routing: Routing, dtype: DType, topology: Topology, *, first: bool = True, last: bool = True
) -> Cost:
    """The cost of one transfer. Its input is scratch unless `first`, its output unless `last`."""
    flow = all_traffic(routing)
    node = node_of(topology, np.arange(routing.ranks))
    far = Flow(*np.zeros((4, routing.ranks), np.int64))
    if len(np.unique(node[(flow.sent > 0) | (flow.received > 0)])) > 1:
        far = traffic_between_nodes(routing, flow, node)

    held, wanted = (total(t.rank, t.size, routing.ranks) for t in (routing.source, routing.target))
    # Ranks that want the same tile are sent one packed copy.
    one_tile_each = len(routing.need_rank) == len(np.unique(routing.need_rank))
    one_stock_each = len(routing.offer_rank) == len(np.unique(routing.offer_rank))
    packed = np.minimum(flow.sent, held) if one_tile_each and one_stock_each else flow.sent
    computes = routing.reduces or bool((routing.offer_factor != 1).any())

    copied = kept(routing)
    if not _pieces_are_contiguous(routing.source, routing.target):
        copied += packed
    if computes or not _pieces_are_contiguous(routing.target, routing.source):
        copied += flow.received
    if routing.target.op is not None and routing.source.summands < routing.target.summands:
        copied = np.maximum(copied, wanted)

    # Scratch assumes the worst: a caller's input and output may have any strides.
    scratch = (packed + flow.received + held * (not first) + wanted * (not last)) * dtype.size
    if routing.reduces and dtype.accumulator != dtype:
        scratch += 2 * wanted * dtype.accumulator.size + _ALIGNMENT_SLACK
    elif routing.reduces and len(np.unique(routing.offer_factor)) > 1:
        scratch += wanted * dtype.size
    return Cost(
        seconds=_wire_seconds(flow, far, node, dtype, topology)
        + int(copied.max()) * dtype.size / topology.copy_bandwidth,
        total_bytes=int(flow.sent.sum()) * dtype.size,
        inter_node_bytes=int(far.sent.sum()) * dtype.size,
        busiest_rank_bytes=int(np.maximum(flow.sent, flow.received).max()) * dtype.size,
        scratch_bytes=int(scratch.max()),
    )


def in_sequence(costs: Sequence[Cost]) -> Cost:
    """The cost of running these one after another."""
    return Cost(
        seconds=sum(cost.seconds for cost in costs),
        total_bytes=sum(cost.total_bytes for cost in costs),
        inter_node_bytes=sum(cost.inter_node_bytes for cost in costs),
        busiest_rank_bytes=sum(cost.busiest_rank_bytes for cost in costs),
        scratch_bytes=max((cost.scratch_bytes for cost in costs), default=0),
    )


def _wire_seconds(flow: Flow, far: Flow, node: Ints, dtype: DType, topology: Topology) -> float:
    intra, inter = topology.intra, topology.inter
    latency = port = messages = 0.0
    for elements, far_elements, pieces, far_pieces in (
        (flow.sent, far.sent, flow.sends, far.sends),
        (flow.received, far.received, flow.receives, far.receives),
    ):
        near_elements = elements - far_elements
        latency = max(intra.latency * near_elements.any(), inter.latency * far_elements.any())
        port = max(
            port,
            int(near_elements.max()) / intra.bandwidth,
            int(far_elements.max()) / inter.bandwidth,
            int(total(node, far_elements, len(node)).max()) / node_bandwidth(topology),
        )
        overheads = (pieces - far_pieces) * intra.overhead + far_pieces * inter.overhead
        messages = max(messages, float(overheads.max()))
    return float(latency + messages + port * dtype.size)


def _pieces_are_contiguous(shards: Tiling, cutter: Tiling) -> bool:
    """Whether `cutter` cuts the shards only along their leading dim, and into single stretches."""
    leading = True
    for own, other in zip(shards.cuts, cutter.cuts, strict=True):
        matrix = dim_overlap(own, other)
        is_cut = (matrix.counts < own.sizes[matrix.a]).any()
        is_strided = len(other.runs) > len(other.sets) or (other.runs[:, 3] > 1).any()
        if is_cut and (is_strided or not leading):
            return False
        leading = leading and own.sizes.max(initial=0) <= 1
    return True
