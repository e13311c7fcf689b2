"""The predicted schedule in Chrome's trace format, which Perfetto opens."""

import itertools
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..ir.limits import at_most
from .holdings import places_on
from .model import PhaseView, PlanView

_MOST_EVENTS = 2**21
_MOST_ARROWS = 2**12
_MOST_NAMES = 8


def plan_trace(view: PlanView) -> str:
    """A process for each node and a track for each rank. Times are in microseconds."""
    ranks, node = view.participants.tolist(), view.node.tolist()
    # A long pipeline is one slice, unless there is room to show its rounds.
    spans = [[phase] for phase in view.timeline]
    if len(spans) * len(ranks) > _MOST_EVENTS // 16:
        spans = [list(alike) for _, alike in itertools.groupby(view.timeline, lambda m: m.steps)]
    at_most(
        len(spans) * len(ranks), _MOST_EVENTS, "The number of trace events", "trace fewer tensors"
    )
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": n, "args": {"name": f"node {n} (predicted)"}}
        for n in sorted({node[rank] for rank in ranks})
    ]
    tracks = {rank: {"pid": node[rank], "tid": rank} for rank in ranks}
    ends = [view.tensor_groups[0].buffers[end].layout for end in (-1, 0)]
    places = {rank: place for layout in ends for rank, place in places_on(layout).items()}
    events += (
        {
            "ph": "M",
            "name": "thread_name",
            **track,
            "args": {"name": f"rank {rank}{places.get(rank, '')}"},
        }
        for rank, track in tracks.items()
    )
    with_arrows = view.sides.are_ranks and len(spans) * len(ranks) ** 2 <= _MOST_ARROWS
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
        events += (
            {
                **shared,
                **track,
                "args": {"bytes sent": sent[r], "bytes received": received[r], **about},
            }
            for r, track in tracks.items()
            if sent[r] or received[r] or is_local
        )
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
    """Return a number that gives these nanoseconds back, whether a reader rounds or truncates."""
    value = nanoseconds / 1000
    return value if int(value * 1000) >= nanoseconds else math.nextafter(value, math.inf)


def _pairs(view: PlanView, phase: PhaseView) -> Iterator[list[int]]:
    for sides in np.argwhere(view.traffic(phase.volumes, view.sides)).tolist():
        yield [int(view.sides.members[side][0]) for side in sides]


def _counter(now: float, pid: int, scratch: int) -> dict[str, Any]:
    name = "scratch on the fullest rank, at most"
    return {"ph": "C", "name": name, "pid": pid, "ts": now, "args": {"bytes": scratch}}
