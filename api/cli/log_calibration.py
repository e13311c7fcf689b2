"""Fits a topology to saved output of nccl-tests."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..ir.errors import ShardplanError
from ..ir.files import reading
from ..ir.presets import PRESETS
from ..ir.topology import Topology, node_map, topology_named
from ..planner import Timing, fit_nccl
from ..views.units import counted
from .nccl_tests import Run, read_runs

_EXPECTED = (
    "give the text that nccl-tests' all_gather_perf, reduce_scatter_perf, all_reduce_perf or "
    "alltoall_perf prints on 2 or more ranks, with its '# Rank' lines and its rows of "
    "size, count, type, time, algbw and busbw"
)
# A larger node is an NVLink domain of several hosts.
_MOST_GPUS_IN_A_HOST = 16


def fit_logs(paths: Sequence[Path], start_name: str | None) -> tuple[Topology, list[str]]:
    """Return the fitted topology, and a phrase for each run that was skipped."""
    runs_in = {path: _read(path) for path in paths}
    name = start_name or _preset_for([run for runs in runs_in.values() for run in runs])
    start = topology_named(name)
    timings, skipped = [], []
    for path, runs in runs_in.items():
        for number, run in enumerate(runs, 1):
            try:
                timings += _timings(run, path, start)
            except ShardplanError as error:
                skipped.append(f"run {number} of {str(path)!r}, as {error}")
    if not timings:
        raise ShardplanError(f"No run can be used. Skipped {skipped[0]}; {_EXPECTED}.")

    # A preset's nodes are a guess, and a file's are not.
    if name.lower() in PRESETS or node_map(start) is None:
        start = _with_nodes_of(timings, start)
    fit = fit_nccl(_thinned(timings), start, ("intra.bandwidth", "inter.bandwidth"))
    rows = counted(len(timings), "row")
    note = f"From {rows} of nccl-tests, {fit.describe()}; all else is from {Path(name).name}"
    return replace(fit.topology, note=note), skipped


def _read(path: Path) -> list[Run]:
    with reading(path) as content:
        runs = read_runs(content)
        if not runs:
            raise ShardplanError(f"The file has no rows of times in UTF-8; {_EXPECTED}.")
    return runs


def _preset_for(runs: Sequence[Run]) -> str:
    words = {word for run in runs for word in re.findall(r"\w+", run.device.lower())}
    names = sorted(words & PRESETS.keys())
    if len(names) > 1:
        raise ShardplanError(
            f"The runs are from different GPUs, {' and '.join(names)}; "
            "give the files of one cluster, or choose with --topology."
        )
    return names[0] if names else "h100"


def _timings(run: Run, path: Path, start: Topology) -> list[Timing]:
    node = start.ranks_per_node or 1
    spans_hosts = node > _MOST_GPUS_IN_A_HOST
    if spans_hosts and len(run.ranks) > node:
        raise ShardplanError("it does not say which hosts share an NVLink domain")
    return run.timings(path.name, as_one_node=spans_hosts)


def _with_nodes_of(timings: Sequence[Timing], start: Topology) -> Topology:
    """Size the nodes as the runs show them. One host, or one GPU on each, may be part of more."""
    widest = max(timing.ranks_per_node * timing.groups for timing in timings)
    between = [timing.ranks_per_node * timing.groups for timing in timings if timing.nodes > 1]
    if max(between, default=1) == 1:
        if not between and start.ranks_per_node is None:
            return start
        widest = max(widest, start.ranks_per_node or 1)
    nics = start.nics_per_node
    if nics:
        nics = widest if nics == start.ranks_per_node else min(nics, widest)
    return replace(start, ranks_per_node=widest, nics_per_node=nics)


def _thinned(timings: Sequence[Timing]) -> list[Timing]:
    """Keep the median row of each doubling in size, so repeats and fine steps add no weight."""
    alike = defaultdict(list)
    for timing in timings:
        alike[timing._replace(size=timing.size.bit_length(), seconds=0)].append(timing)
    by_speed = (sorted(own, key=lambda one: one.size / one.seconds) for own in alike.values())
    return [own[len(own) // 2] for own in by_speed]
