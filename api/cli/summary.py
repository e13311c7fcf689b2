"""Builds the short summary of a plan that `--summary` prints as JSON."""

from typing import Any

from ..views.comparison import OURS, Comparison
from ..views.model import PlanView
from ..views.one_rank import check_rank


def summary_of(view: PlanView, comparison: Comparison, rank: int | None = None) -> dict[str, Any]:
    """Return a plan's cost, floor, baselines and busiest ranks, and the totals of `rank`."""
    plan, (sent, received) = view.plan, view.flow.sum(axis=0)
    others = ((name, route) for name, route in comparison.routes.items() if name != OURS)
    summary = {
        "tensors": len(plan.tensors),
        "ranks": len(view.participants),
        "steps": len(plan.steps),
        **plan.cost.model_dump(),
        "floor_seconds": plan.floor.seconds,
        "floor_bytes": plan.floor.total_bytes,
        "baseline_seconds": {name: route.cost.seconds for name, route in others if route},
        "busiest_sender": {"rank": int(sent.argmax()), "bytes": int(sent.max())},
        "busiest_receiver": {"rank": int(received.argmax()), "bytes": int(received.max())},
    }
    if rank is not None:
        check_rank(rank, plan.participants)
        totals = {
            "input": view.held(0),
            "output": view.held(-1),
            "sent": sent,
            "received": received,
        }
        summary["rank"] = {f"{name}_bytes": int(by_rank[rank]) for name, by_rank in totals.items()}
    return summary
