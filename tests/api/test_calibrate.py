"""Calibrating NCCL's parameters: from saved output of nccl-tests, and on live ranks."""

import itertools
import os
import re
import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import shardplan as sp
from shardplan.cli import calibration
from shardplan.cli.nccl_tests import read_runs
from shardplan.cli.torch_world import TorchWorld
from shardplan.planner import TIMED_KINDS, Timing

from tiers import full

prices = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "benchmarks/nccl_prices.py"))
ROWS = prices.read_rows()


def times(kind="all_gather", nodes=1, near=4, groups=1):
    microseconds = {2**10: 9.25, 2**20: 21.5, 2**26: 310.5, 2**33: 120000}
    return [Timing(kind, size, nodes, near, us / 1e6, groups) for size, us in microseconds.items()]


def printed(timings, version=3, gpu="NVIDIA H100 80GB HBM3", checked=True):
    """Write one run. Version 2 lacks the program's name, and 1 also the root and the group."""
    kind, _, nodes, near, _, groups = timings[0]
    ranks, program = nodes * near, kind.replace("all_to_all", "alltoall")
    lines = [f"# Collective test starting: {program}_perf"] if version == 3 else []
    lines += ["# nThread 1 nGpus 1 minBytes 8 step: 4(factor) iters: 20", "#", "# Using devices"]
    for rank in range(ranks * groups):
        node, device = divmod(rank, near * groups)
        group = f"Group {rank % groups:2} " if version > 1 else ""
        lines.append(
            f"#  Rank {rank:2} {group}Pid {700 + rank:6} on {f'gpu-{node}':>10} "
            f"device {device:2} [0x1b] {gpu}"
        )
    redop, right = "sum" if "reduce" in kind else "", "0e+00"
    columns, wrong = "redop" if redop else "", "error"
    if version > 1:
        redop, right, columns, wrong = f"{redop or 'none'}      -1", "0", "redop    root", "#wrong"
    lines.append(f"#    size    count    type   {columns}" + f"   time  algbw  busbw {wrong}" * 2)
    lines.append(f"   0   0   half   {redop}" + f"   0.15   0.00   0.00   {right}" * 2)
    for timing in timings:
        algbw = timing.size / timing.seconds / 1e9
        busbw = algbw * (1 - 1 / ranks) * (2 if kind == "all_reduce" else 1)
        count = timing.size // 2 // (1 if kind == "all_reduce" else ranks)
        figures = f"  {timing.seconds * 1e6:7.6g}  {algbw:6.2f}  {busbw:6.2f}  "
        first = right if checked else "N/A"
        second = "N/A" if kind == "all_to_all" else first
        lines.append(
            f"{timing.size:12}  {count:12}  half  {redop}{figures}{first}{figures}{second}"
        )
    lines += ["# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 91.2 ", "#"]
    lines += [f"# Collective test concluded: {program}_perf"] if version == 3 else []
    return "\n".join(lines) + "\n"


def read(text, name="out.log"):
    return [timing for run in read_runs(text.encode()) for timing in run.timings(name)]


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("kind", TIMED_KINDS)
@pytest.mark.parametrize(("nodes", "near"), [(1, 2), (1, 8), (4, 1), (32, 8)])
def test_each_version_is_read(version, kind, nodes, near):
    assert read(printed(times(kind, nodes, near), version)) == times(kind, nodes, near)


def test_split_groups_are_read():
    timings = times("all_reduce", nodes=4, near=1, groups=8)
    assert read(printed(timings, version=2)) == timings


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


INFO = "gpu-0:700:731 [0] NCCL INFO comm 0x5f rank 0 nranks 4 - Init COMPLETE\n"
WARN = "\n[2026-01-05 10:00:01] gpu-0:700:731 [0] misc/ibvwrap.cc:94 NCCL WARN Call failed\n"
AS_SAVED = {
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "colours": lambda text: re.sub(r"(\d+\.\d+)", "\x1b[1;32m\\1\x1b[0m", text),
    "log between rows": lambda text: text.replace("\n", "\n" + INFO),
    "log in a row": lambda text: re.sub("(half  |-1|21.5)", r"\1" + INFO, text),
    "warning in a row": lambda text: text.replace("none", "none" + WARN),
    "mpirun": lambda text: prefixed("[1,0]<stdout>:", text.replace("-1", "-1" + INFO)),
    "mpirun in a row": lambda text: prefixed(
        "[1,0]<stdout>:", text.replace("-1", "-1[1,3]<stdout>:" + INFO)
    ),
    "srun": lambda text: prefixed(" 0: ", text.replace("-1", "-1" + INFO)),
    "mpich": lambda text: prefixed("[0] ", text.replace("-1", "-1" + INFO)),
    "timestamps": lambda text: prefixed("2026-01-05T10:00:01.5Z ", INFO + text),
    "exponents": lambda text: text.replace(" 120000", "1.2e+05"),
    "mpich in a row": lambda text: prefixed("[0] ", text.replace("-1", "-1[0] ")),
    "after a failed run": lambda text: printed(times("all_reduce", 2, 8)).split("#   ")[0] + text,
    "a damaged row": lambda text: text.replace(
        "# Out", "4194304 524288 half 1.5 90.1 67.6 0\n# Out"
    ),
    "cut short": lambda text: text[: text.index("# Out")] + "  17179869184  2147483648  half  no",
}


@pytest.mark.parametrize("saved", AS_SAVED)
@pytest.mark.parametrize("version", [2, 3])
def test_output_is_read_as_people_save_it(saved, version):
    assert read(AS_SAVED[saved](printed(times(), version))) == times()


def test_runs_may_follow_each_other():
    runs = [times("all_reduce", 2, 8), times("all_to_all"), times("all_gather", 1, 2)]
    text = "".join(printed(run, version) for run, version in zip(runs, (3, 2, 1), strict=True))
    assert read(text) == [timing for run in runs for timing in run]


def test_an_unchecked_run_is_named_by_its_file_or_its_command():
    text = printed(times("all_to_all"), version=2, checked=False)
    assert read(text, "H100-AllToAll.txt") == times("all_to_all")
    assert read("$ ./build/alltoall_perf -g 4 -c 0\n" + text) == times("all_to_all")
    with pytest.raises(sp.ShardplanError, match="all_gather or alltoall"):
        read(text)


def save_runs(timings, **options):
    def placement(timing):
        return timing._replace(size=0, seconds=0)

    runs = itertools.groupby(timings, placement)
    Path("runs.log").write_text("".join(printed(list(run), **options) for _, run in runs))


@pytest.mark.parametrize(
    ("system", "origin", "start", "target"),
    [
        ("a100", "measured", "h100", 0.1),
        ("b200", "measured", "h200", 0.1),
        full("h100", "modelled", "a100", 0.2),
    ],
)
def test_a_fit_from_another_preset_prices_rows_left_out(command, system, origin, start, target):
    rows = [row for row in ROWS if row.system == system and not row.is_beyond_the_nic]
    save_runs([row.timing for row in rows if not row.is_held_out], version=2)
    status, out, _ = command(f"calibrate runs.log --topology {start}")
    topology = sp.Topology.load("topology.toml")
    assert status == 0 and "Skipped" not in out and "median error" in " ".join(out.split())
    assert re.search(rf"fitted launch.*intra.bandwidth.*error of \d.*from {start}", topology.note)
    assert ("kept inter_hop" in topology.note) == (origin == "measured")

    def error_on(topology):
        held_out = (row.timing for row in rows if row.is_held_out and row.origin == origin)
        return prices.median_error(prices.price(own, topology) / own.seconds for own in held_out)

    assert error_on(topology) <= target < error_on(sp.Topology.preset(start))


@pytest.mark.parametrize(
    ("gpu", "nodes", "near", "preset", "ranks_per_node"),
    [
        ("NVIDIA A100-SXM4-80GB", 1, 4, "a100", 8),
        ("NVIDIA GH200 480GB", 2, 4, "h100", 4),
        ("NVIDIA B200", 2, 1, "b200", 8),
        ("NVIDIA GB200", 4, 4, "gb200", 72),
    ],
)
def test_the_runs_choose_the_start_and_the_nodes(command, gpu, nodes, near, preset, ranks_per_node):
    save_runs(times(nodes=nodes, near=near), gpu=gpu)
    assert command("calibrate --nccl-tests runs.log")[0] == 0
    topology = sp.Topology.load("topology.toml")
    assert topology.note.endswith(f"from {preset}")
    assert topology.ranks_per_node == topology.nics_per_node == ranks_per_node
    stays_inside = nodes == 1 or preset == "gb200"
    assert (topology.inter == sp.Topology.preset(preset).inter) == stays_inside


GOOD = printed(times())


def test_skipped_runs_are_named(command):
    Path("runs.log").write_text(GOOD + GOOD.replace("all_gather", "broadcast"))
    status, out, _ = command("calibrate runs.log")
    assert status == 0 and "Skipped run 2 of 'runs.log', as it is of broadcast" in out


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("", "runs.log", "'runs.log'.*no rows.*all_gather_perf"),
        (GOOD, "missing.log", "'missing.log' cannot be read"),
        (re.sub("#  Rank.*\n", "", GOOD), "runs.log", "lacks '# Rank' lines"),
        (re.sub("#  Rank  3.*\n", "", GOOD), "runs.log", "do not fit all_gather on 3 ranks"),
        (re.sub("#  Rank  [123]", "#  Rank  0", GOOD), "runs.log", "MPI=1"),
        (GOOD.replace("gpu-0", "gpu-1", 1), "runs.log", "unevenly"),
        (printed(times(), 2, checked=False), "runs.log", "all_gather or alltoall"),
        (printed(times(), 2).replace("-1", "0"), "runs.log", "with a root"),
        (printed(times(nodes=36), gpu="GB200"), "runs.log", "NVLink domain"),
        (GOOD + GOOD.replace("H100", "B200"), "runs.log", "b200 and h100"),
        (GOOD, "runs.log --topology h101", "did you mean h100"),
        (GOOD, "runs.log --ranks 4", "not for fitting files"),
        (GOOD, "--topology h100", "needs output files"),
        (GOOD, "runs.log -o runs.log --force", "would be overwritten"),
        (GOOD, "runs.log -o .", "--force"),
    ],
    ids=lambda value: value if len(value) < 50 else "text",
)
def test_bad_input_writes_nothing(command, text, line, message):
    Path("runs.log").write_text(text)
    status, out, error = command(f"calibrate {line}")
    assert (status, out) == (2, "") and re.search(message, error)
    assert os.listdir() == ["runs.log"] and Path("runs.log").read_text() == text


def calibrated(rank, nodes):
    timings, measure = [], calibration.time_collectives

    def time_collectives(*arguments):
        timings.extend(measure(*arguments))
        return timings

    with (
        patch.dict(os.environ, GROUP_RANK=str(nodes[rank])),
        patch.multiple(calibration, _MOST_BYTES=2**16, _FIRST_BYTES=2**16),
        patch.object(calibration, "time_collectives", time_collectives),
    ):
        return calibration.calibrate(TorchWorld(torch.device("cpu"))), timings


def test_on_nccls_path_collectives_are_timed_and_fitted(nccl_path_workers):
    (topology, timings), *others = nccl_path_workers.run(calibrated, [0, 1, 2, 0, 1, 2, 0, 0])
    assert others == [(topology, timings)] * 7
    placements = [(1, 2, 1), (1, 4, 1), (2, 1, 2), (3, 1, 2), (3, 2, 1)]
    assert {(own.kind, (own.nodes, own.ranks_per_node, own.groups)) for own in timings} == set(
        itertools.product(TIMED_KINDS, placements)
    )
    assert topology.nccl != sp.Topology.preset("h100").nccl
    assert f"from {len(timings)} collectives, fitted" in topology.note


@pytest.mark.full
def test_the_command_takes_nccls_path(command):
    assert command("calibrate --nccl-path")[0] == 0
    topology = sp.Topology.load("topology.toml")
    assert topology.nccl and "over gloo_as_nccl" in topology.note
    assert topology.inter == sp.Topology().inter
