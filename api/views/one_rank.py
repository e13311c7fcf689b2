"""One rank's part in a plan: what it holds, and its peers with their bytes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ..executor.lowering.transfers import transfer_list
from ..ir.errors import ShardplanError
from ..ir.geometry.columns import ints
from ..ir.geometry.overlap import overlap
from ..ir.layout.layout import Layout
from .facts import spelt
from .holdings import holding, places_on
from .model import PlanView, StepView, TensorGroup
from .units import ranks_text, size

Peers = tuple[Counter[int], Counter[int]]


def check_rank(rank: int, ranks: Iterable[int]) -> None:
    if rank not in (known := sorted(ranks)):
        raise ShardplanError(
            f"Rank {rank} has no part in this; name one of {ranks_text(known, 16)}."
        )


def peers_of(step_views: Iterable[StepView], rank: int) -> Peers:
    """Count the bytes that a rank sends to each other rank, and those that it receives."""
    peers: Peers = Counter(), Counter()
    for step_view in step_views:
        for volume, count in step_view.volumes.items():
            if rank >= volume.routing.ranks or not (volume.sent[rank] or volume.received[rank]):
                continue
            transfers = transfer_list(step_view.reshards[volume], rank)
            for own, pairs in zip(peers, (transfers.sends, transfers.receives), strict=True):
                remote = [pair for pair in pairs if pair.peer != rank]
                inputs = ints([pair.input_row for pair in remote])
                outputs = ints([pair.output_row for pair in remote])
                shared = overlap(volume.input, inputs, volume.output, outputs).tolist()
                for pair, elements in zip(remote, shared, strict=True):
                    own[pair.peer] += elements * volume.wire.size * count
    return peers


def _exchanges(peers: Peers) -> list[str]:
    lines = []
    for own, verb, way in zip(peers, ("sends", "receives"), ("to", "from"), strict=True):
        by_amount = defaultdict(list)
        for peer, amount in sorted(own.items()):
            by_amount[amount].append(peer)
        parts = "; ".join(
            f"{size(amount)} {way} {'each of ranks' if len(ranks) > 1 else 'rank'} "
            + ranks_text(ranks, None)
            for amount, ranks in sorted(by_amount.items(), reverse=True)
        )
        in_all = f"{size(own.total())}: " * (len(own) > 1)
        lines.append(f"  {verb} {in_all}{parts or 'nothing'}")
    return lines


def in_a_layout(
    title: str, layout: Layout, rank: int, dtype: str | None, text: str | None = None
) -> list[str]:
    return [
        f"{title} {text or layout}{places_on(layout).get(rank, '')}",
        f"  holds {holding(layout, rank, dtype)}",
    ]


def through_the_steps(tensors: TensorGroup, rank: int) -> list[str]:
    (source, *results), texts = tensors.buffers, spelt(tensors)
    lines = in_a_layout("Source", source.layout, rank, source.dtype)
    if not tensors.step_views:
        return lines + in_a_layout("Target", results[0].layout, rank, results[0].dtype, texts[1])
    for number, (step, result) in enumerate(zip(tensors.step_views, results, strict=True), 1):
        title, holds = in_a_layout(
            f"Step {number}, {step.title}, to", result.layout, rank, result.dtype, texts[number]
        )
        lines += [title, *_exchanges(peers_of([step], rank)), holds]
    return lines


def in_all(view: PlanView, groups: Sequence[TensorGroup], rank: int) -> list[str]:
    """Add a rank's part up over all tensors and steps."""
    before, after = (size(int(view.held(end)[rank])) for end in (0, -1))
    peers = peers_of((step for tensors in groups for step in tensors.step_views), rank)
    return ["All tensors", f"  holds {before} before, and {after} after", *_exchanges(peers)]
