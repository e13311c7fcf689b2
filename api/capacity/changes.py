"""Finds and prices the changes to a sync that would gain most."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from ..ir.dtypes import DTYPES
from ..ir.errors import ShardplanError
from ..ir.plan import Plan
from ..ir.topology import PRESETS, Topology
from ..planner import checked_problems, lower_bound
from .memory import buffers_of, fits, memory_of
from .parallelism import Parallelism
from .sync import Sync

_MOST_SHOWN, _MOST_PLANNED = 3, 4
_WORTH_SHOWING = 0.97
_FAR_ABOVE = 1.5


class Change(NamedTuple):
    """Options to add to the command, and what they lead to. `note` names the catch, if any."""

    options: str
    note: str
    seconds: float
    weight_bytes: int
    """The weights on the fullest GPU of the servers."""
    fits: bool | None


class _Idea(NamedTuple):
    kind: str
    """Ideas of one kind are alternatives, such as two faster presets."""
    options: str
    note: str
    fields: dict[str, Any]


def best_changes(sync: Sync, plan: Plan, say: Callable[[str], object]) -> list[Change]:
    """Plan the most promising changes. Those that fit come first, and then the fastest."""
    fitted, found = fits(sync, buffers_of(plan)), []
    for idea, other in _most_promising(sync, plan)[:_MOST_PLANNED]:
        say(f"Pricing {idea.options}")
        with suppress(ShardplanError):  # it cannot keep to the memory limit
            changed = other.job.plan()
            seconds, does_fit = changed.cost.seconds, fits(other, buffers_of(changed))
            if (does_fit and fitted is False) or seconds < _WORTH_SHOWING * plan.cost.seconds:
                note = idea.note + ", cuts fp8 blocks" * bool(other.with_cut_blocks)
                weights = memory_of(other)[1].weight_bytes
                found.append(Change(idea.options, note, seconds, weights, does_fit))
        if len(found) == _MOST_SHOWN:
            break
    return sorted(found, key=lambda change: (change.fits is False, change.seconds))


def _most_promising(sync: Sync, plan: Plan) -> list[tuple[_Idea, Sync]]:
    """Rank the ideas by their floors, as planning them all would take too long.

    Those that fit come first. Among them, the best of each kind goes before any second one.
    """
    fitted, ranked = fits(sync, buffers_of(plan)), []
    for idea in _ideas(sync):
        with suppress(ShardplanError):  # the model does not divide that way
            other = replace(sync, **idea.fields)
            is_too_large = fits(other, buffers_of(plan)) is False
            if not (is_too_large and fitted):
                ranked.append((is_too_large, _floor(other), idea, other))
    promising, kinds = [], set[str]()
    for is_too_large, floor, idea, other in sorted(ranked, key=lambda entry: entry[:2]):
        makes_it_fit = fitted is False and not is_too_large
        if idea.kind == "limit":
            if plan.cost.seconds <= _FAR_ABOVE * floor:
                continue
            turn = 0  # a limit costs time that no floor counts
        elif makes_it_fit or floor < _WORTH_SHOWING * plan.floor.seconds:
            turn = 2 if idea.kind in kinds else 1
            kinds.add(idea.kind)
        elif floor < _WORTH_SHOWING * plan.cost.seconds:
            turn = 3
        else:
            continue
        promising.append((is_too_large, turn, idea, other))
    return [(idea, other) for *_, idea, other in sorted(promising, key=lambda entry: entry[:2])]


def _floor(sync: Sync) -> float:
    problems = Counter(checked_problems(**vars(sync.job)).values())
    counts = {problem.ends: count for problem, count in problems.items()}
    return lower_bound(counts, next(iter(problems)).topology).seconds


def _ideas(sync: Sync) -> Iterator[_Idea]:
    width = DTYPES[sync.served_dtype].size
    if width > 1:
        dtype = "fp8" if width == 2 else "bf16"
        yield _Idea("dtype", f"--dtype {dtype}", "less precision", {"dtype": dtype})
    yield from _other_servers(sync)
    if sync.src_ranks is None and sync.dst_ranks is None:
        train = Parallelism({**sync.train.sizes, "fsdp": 2 * sync.train["fsdp"]})
        yield _Idea("train", f"--train {train}", "twice the trainers", {"train": train})
        if 1 < sync.serve.gpus <= sync.train.gpus:
            options, ranks = f"--dst-ranks 0-{sync.serve.gpus - 1}", range(sync.serve.gpus)
            yield _Idea("ranks", options, "on the trainer's GPUs", {"dst_ranks": ranks})
    now = sync.job.topology
    for name in PRESETS:
        preset = Topology.preset(name)
        is_alike = now and preset.ranks_per_node == now.ranks_per_node
        if now and is_alike and _node_bandwidth(preset) > _node_bandwidth(now):
            yield _Idea(
                "topology", f"--topology {name}", "newer GPUs and links", {"topology": name}
            )
    # Without a limit, the planner keeps its buckets small.
    more = "8GiB" if sync.job.memory_limit is None else 8 * int(sync.job.memory_limit)
    yield _Idea("limit", f"--memory-limit {more}", "more scratch", {"memory_limit": more})


def _other_servers(sync: Sync) -> Iterator[_Idea]:
    """Yield fewer replicas, and larger ones. Each axis is doubled until the weights fit."""
    serve, replicas = sync.serve, sync.serve["replicas"]
    for axis in ("ep", "tp", "pp"):
        for factor in (2, 4, 8, 16, 32):
            sizes = {**serve.sizes, axis: serve[axis] * factor}
            note = f"{factor} times the servers"
            if replicas % factor == 0:
                sizes["replicas"], note = replicas // factor, "fewer, larger replicas"
            other = Parallelism(sizes)
            if not _fits_a_node(other["tp"], sync) and _fits_a_node(serve["tp"], sync):
                break  # tensor parallelism between nodes would slow every token down
            try:
                is_enough = memory_of(replace(sync, serve=other))[1].fits is not False
            except ShardplanError:
                break
            yield _Idea("serve", f"--serve {other}", note, {"serve": other})
            if is_enough:
                break
    if replicas > 1:
        other = Parallelism({**serve.sizes, "replicas": replicas // 2})
        yield _Idea("replicas", f"--serve {other}", "fewer servers", {"serve": other})


def _fits_a_node(ranks: int, sync: Sync) -> bool:
    topology = sync.job.topology
    return ranks <= ((topology and topology.ranks_per_node) or ranks)


def _node_bandwidth(topology: Topology) -> float:
    return topology.inter.bandwidth * (topology.nics_per_node or topology.ranks_per_node or 1)
