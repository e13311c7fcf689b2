"""Writes a plan's predicted schedule in Chrome's trace format, which Perfetto opens."""

import itertools
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..ir.limits import at_most
from .model import PhaseView, PlanView
from .one_rank import mesh_coordinates

_MOST_EVENTS = 2**21
_MOST_ARROWS = 2**12
_MOST_NAMES = 8


def plan_trace(view: PlanView) -> str:
    """Return the trace as JSON, with a process for each node and a thread for each rank."""
    ranks, node = view.participants.tolist(), view.node.tolist()
    # Each phase is a slice. If those are too many, successive phases of the same steps are merged.
    spans = [[phase] for phase in view.timeline]
    if len(spans) * len(ranks) > _MOST_EVENTS // 16:
        spans = [list(same) for _, same in itertools.groupby(view.timeline, lambda m: m.steps)]
    at_most(
        len(spans) * len(ranks), _MOST_EVENTS, "The number of trace events", "trace fewer tensors"
    )
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": n, "args": {"name": f"node {n} (predicted)"}}
        for n in sorted({node[rank] for rank in ranks})
    ]
    tracks = {rank: {"pid": node[rank], "tid": rank} for rank in ranks}
    ends = [view.tensor_groups[0].buffers[end].layout for end in (-1, 0)]
    places = {rank: place for layout in ends for rank, place in mesh_coordinates(layout).items()}
    for rank, track in tracks.items():
        title = f"rank {rank}{places.get(rank, '')}"
        events.append({"ph": "M", "name": "thread_name", **track, "args": {"name": title}})
    with_arrows = view.bins.are_ranks and len(spans) * len(ranks) ** 2 <= _MOST_ARROWS
    # Perfetto counts whole nanoseconds, and drops a slice that overlaps its neighbour by one.
    seconds = itertools.accumulate(sum(phase.seconds for phase in span) for span in spans)
    edges, arrow = [0, *(round(edge * 1e9) for edge in seconds)], itertools.count()
    for span, (start, stop) in zip(spans, itertools.pairwise(edges), strict=True):
        now, length = _microseconds(start), _microseconds(stop - start)
        steps = [view.plan.steps[number - 1] for number in span[0].steps]
        names = list(dict.fromkeys(move.tensor for step in steps for move in step.moves))
        sent, received = np.sum([phase.flow for phase in span], axis=(0, 1)).tolist()
        is_local = any(not step.groups for step in steps)
        shared = {"ph": "X", "cat": "predicted", "ts": now, "dur": length}
        shared["name"] = " + ".join(dict.fromkeys(step.kind for step in steps))
        about = {"tensors": ", ".join(names[:_MOST_NAMES])} if view.has_many else {}
        if len(names) > _MOST_NAMES:
            about["tensors"] += f" and {len(names) - _MOST_NAMES:,} more, listed in 'all tensors'"
            marker = {"ph": "i", "s": "g", "name": "all tensors", "ts": now, **tracks[ranks[0]]}
            events.append(marker | {"args": {"tensors": ", ".join(names)}})
        for rank, track in tracks.items():
            if sent[rank] or received[rank] or is_local:
                traffic = {"bytes sent": sent[rank], "bytes received": received[rank]}
                events.append({**shared, **track, "args": traffic | about})
        for pair in _pairs(view, span[0]) if with_arrows else ():
            number = next(arrow)
            events += (
                {"ph": ph, "bp": "e", "cat": "transfer", "name": "bytes", "id": number}
                | {"ts": now + length * share, **tracks[rank]}
                for ph, share, rank in zip("sf", (0.1, 0.9), pair, strict=True)
            )
        events.append(_counter(now, node[ranks[0]], int(span[0].scratch.max())))
    events.append(_counter(_microseconds(edges[-1]), node[ranks[0]], 0))
    return json.dumps({"traceEvents": events}, separators=(",", ":")) + "\n"


def _microseconds(nanoseconds: int) -> float:
    """Convert to microseconds so that both rounding and truncating give the nanoseconds back."""
    value = nanoseconds / 1000
    return value if int(value * 1000) >= nanoseconds else math.nextafter(value, math.inf)


def _pairs(view: PlanView, phase: PhaseView) -> Iterator[list[int]]:
    """Yield the [sender, receiver] pairs of ranks that exchange bytes in a phase."""
    for pair in np.argwhere(view.bins.traffic(phase.volumes)).tolist():
        yield [int(view.bins.members[index][0]) for index in pair]


def _counter(now: float, pid: int, scratch: int) -> dict[str, Any]:
    name = "scratch on the fullest rank, at most"
    return {"ph": "C", "name": name, "pid": pid, "ts": now, "args": {"bytes": scratch}}
