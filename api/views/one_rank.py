"""Describes what one rank holds, and what it sends to and receives from each peer."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ..executor.lowering.transfers import transfer_list
from ..ir.dtypes import DTYPES
from ..ir.errors import ShardplanError
from ..ir.geometry.columns import ints
from ..ir.geometry.index_sets import StridedRange
from ..ir.geometry.overlap import overlap
from ..ir.layout.layout import Layout
from .model import PlanView, StepView, TensorGroup, whole_shards
from .units import counted, printable, ranks_text, shape_text, size

Peers = tuple[Counter[int], Counter[int]]


def _shards_text(layout: Layout, rank: int, dtype: str | None) -> str:
    """Describe a rank's shards: their total size, and the shape and global indices of each."""
    table = whole_shards(layout)
    rows = table.live[table.rank[table.live] == rank].tolist()
    if not rows:
        return "nothing"
    shards = []
    for row in rows:
        along = (" & ".join(_run(span.whole) for span in spans) for spans in table.region(row))
        shards.append(f"{shape_text(table.shape(row))} at [{', '.join(along)}]")
    elements = int(table.size[rows].sum())
    amount = size(elements * DTYPES[dtype].size) if dtype else counted(elements, "element")
    summands = f" of summands of a {table.op}" if table.op else ""
    return f"{amount}{summands}: {'; '.join(shards)}"


def _run(run: StridedRange) -> str:
    """Format a strided range as slices, such as "0:2 & 4:6 .. 28:30"."""
    first, second, third, last = (
        f"{run.start + n * run.stride}:{run.start + n * run.stride + run.length}"
        for n in (0, 1, 2, run.blocks - 1)
    )
    if run.blocks > 3:
        return f"{first} & {second} .. {last}"
    return " & ".join([first, second, third][: run.blocks])


def mesh_coordinates(layout: Layout) -> dict[int, str]:
    """Return each rank's mesh coordinates as text, like " (dp=1, tp=0)", if the axes have names."""
    mesh = layout.mesh
    if not mesh or not mesh.names:
        return {}
    axes = zip(map(printable, mesh.names), mesh.shape, strict=True)
    places = itertools.product(*([f"{name}={at}" for at in range(size)] for name, size in axes))
    return {rank: f" ({', '.join(place)})" for rank, place in zip(mesh.ranks, places, strict=True)}


def check_rank(rank: int, ranks: Iterable[int]) -> None:
    if rank not in (known := sorted(ranks)):
        raise ShardplanError(
            f"Rank {rank} is not one of the ranks involved; name one of {ranks_text(known, 16)}."
        )


def peers_of(step_views: Iterable[StepView], rank: int) -> Peers:
    """Return the bytes that a rank sends to each peer, and those that it receives from each."""
    peers: Peers = Counter(), Counter()
    for step_view in step_views:
        for volume, count in step_view.volumes.items():
            if rank >= volume.routing.ranks or not (volume.sent[rank] or volume.received[rank]):
                continue
            transfers = transfer_list(step_view.reshards[volume], rank)
            for counter, pairs in zip(peers, (transfers.sends, transfers.receives), strict=True):
                remote = [pair for pair in pairs if pair.peer != rank]
                inputs = ints([pair.input_row for pair in remote])
                outputs = ints([pair.output_row for pair in remote])
                shared = overlap(volume.input, inputs, volume.output, outputs).tolist()
                for pair, elements in zip(remote, shared, strict=True):
                    counter[pair.peer] += elements * volume.wire.size * count
    return peers


def _exchanges(peers: Peers) -> list[str]:
    """Return a line for the sends and one for the receives, grouping peers of equal bytes."""
    lines = []
    for counter, verb, way in zip(peers, ("sends", "receives"), ("to", "from"), strict=True):
        by_amount = defaultdict(list)
        for peer, amount in sorted(counter.items()):
            by_amount[amount].append(peer)
        parts = "; ".join(
            f"{size(amount)} {way} {'each of ranks' if len(ranks) > 1 else 'rank'} "
            + ranks_text(ranks, None)
            for amount, ranks in sorted(by_amount.items(), reverse=True)
        )
        in_all = f"{size(counter.total())}: " * (len(counter) > 1)
        lines.append(f"  {verb} {in_all}{parts or 'nothing'}")
    return lines


def describe_shards(
    title: str, layout: Layout, rank: int, dtype: str | None, text: str | None = None
) -> list[str]:
    """Return two lines: the layout, written as `text` if given, and what a rank holds of it."""
    return [
        f"{title} {text or layout}{mesh_coordinates(layout).get(rank, '')}",
        f"  holds {_shards_text(layout, rank, dtype)}",
    ]


def describe_steps(tensors: TensorGroup, rank: int) -> list[str]:
    """Describe what a rank sends, receives and holds at each step."""
    (source, *results), texts = tensors.buffers, tensors.layout_texts
    lines = describe_shards("Source", source.layout, rank, source.dtype)
    if not tensors.step_views:
        return lines + describe_shards(
            "Target", results[0].layout, rank, results[0].dtype, texts[1]
        )
    for number, (step, result) in enumerate(zip(tensors.step_views, results, strict=True), 1):
        title, holds = describe_shards(
            f"Step {number}, {step.title}, to", result.layout, rank, result.dtype, texts[number]
        )
        lines += [title, *_exchanges(peers_of([step], rank)), holds]
    return lines


def describe_totals(view: PlanView, groups: Sequence[TensorGroup], rank: int) -> list[str]:
    """Describe what a rank holds, sends and receives, summed over all tensors and steps."""
    before, after = (size(int(view.held(end)[rank])) for end in (0, -1))
    peers = peers_of((step for tensors in groups for step in tensors.step_views), rank)
    return ["All tensors", f"  holds {before} before, and {after} after", *_exchanges(peers)]
