"""Prices against NCCL's published times, and the fit that gives the presets."""

import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import shardplan as sp
from shardplan.ir.topology import Nccl
from shardplan.planner import TIMED_KINDS, Timing, fit_nccl
from shardplan.planner.cost.fit import predicted_seconds

from tiers import full

prices = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "benchmarks/nccl_prices.py"))
ROWS = prices.read_rows()
H100 = sp.Topology.preset("h100")
BANDWIDTHS = ("intra.bandwidth", "inter.bandwidth")


@pytest.mark.parametrize("system", prices.SYSTEMS)
def test_presets_are_what_the_fit_gives(system):
    fit, preset = prices.fit_system(system, ROWS), sp.Topology.preset(system)
    for table, field in (name.split(".") for name in (*fit.fitted, "nccl.error")):
        found, saved = (getattr(getattr(own, table), field) for own in (fit.topology, preset))
        assert saved == pytest.approx(found, rel=0.02), field
    assert (preset.nccl.inter_hop, preset.nccl.inter_ramp) == (Nccl.inter_hop, Nccl.inter_ramp)


@pytest.mark.parametrize(
    ("system", "origin", "target"),
    [*((system, "measured", 0.1) for system in prices.SYSTEMS), full("h100", "modelled", 0.2)],
)
def test_prices_are_near_nccls_times(system, origin, target):
    rows = [row for row in ROWS if row[:2] == (system, origin) and not row.is_beyond_the_nic]
    plain = prices.ratios(rows)
    packed = prices.ratios([row for row in rows if row.timing.kind == "all_to_all"], square=True)
    for found in (plain, plain | packed):
        held_out = [ratio for row, ratio in found.items() if row.is_held_out]
        assert len(held_out) == pytest.approx(len(rows) / 2, abs=1)
        assert prices.median_error(held_out) <= target
        assert max(found.values()) <= 1.6


def test_the_rows_left_out_are_faster_than_their_nic():
    left_out = [row.timing for row in ROWS if row.is_beyond_the_nic]
    assert len(left_out) == 5
    assert all(timing.size / timing.seconds > H100.inter.bandwidth for timing in left_out)


@pytest.mark.parametrize("kind", TIMED_KINDS)
@pytest.mark.parametrize("name", ["h100", "ethernet"])
@pytest.mark.parametrize(
    ("nodes", "near", "groups"), [(1, 2, 1), (1, 8, 1), (2, 8, 1), (4, 8, 1), (2, 1, 8), (8, 1, 8)]
)
def test_the_fit_predicts_the_price_of_the_plain_collective(kind, name, nodes, near, groups):
    topology = sp.Topology.preset(name)
    for size in (2**16, 2**28):
        timing = Timing(kind, size, nodes, near, 1.0, groups)
        # A plan's all_reduce works on a copy of its input.
        copy = size / topology.copy_bandwidth if kind == "all_reduce" else 0
        expected = predicted_seconds(timing, topology) + copy
        assert prices.price(timing, topology) == pytest.approx(expected)


def timings_on(topology, placements, kinds=TIMED_KINDS, sizes=range(12, 32, 2)):
    timings = (
        Timing(kind, 2**power, *placement, 1.0)
        for kind in kinds
        for placement in placements
        for power in sizes
    )
    return [timing._replace(seconds=predicted_seconds(timing, topology)) for timing in timings]


def test_the_fit_finds_a_cluster_despite_odd_timings():
    truth = replace(
        H100,
        intra=replace(H100.intra, bandwidth=1e11),
        inter=replace(H100.inter, bandwidth=3e9),
        nccl=Nccl(launch=2e-5, intra_hop=3e-6, inter_hop=2e-5, inter_ramp=2e-5),
    )
    timings = timings_on(truth, [(1, 2), (1, 8), (2, 8), (8, 1)])
    timings[::17] = [timing._replace(seconds=timing.seconds * 10) for timing in timings[::17]]
    fit = fit_nccl(timings, H100, BANDWIDTHS)
    found = fit.topology
    assert (found.intra.bandwidth, found.inter.bandwidth) == pytest.approx((1e11, 3e9), rel=0.05)
    assert (found.nccl.launch, found.nccl.inter_hop) == pytest.approx((2e-5, 2e-5), rel=0.1)
    assert fit.median_error < 0.02 and found.nccl.error == Nccl.error and not fit.kept


def test_a_slow_network_is_found_where_the_start_has_nvlink_as_the_bottleneck():
    truth = replace(H100, inter=replace(H100.inter, bandwidth=2e9))
    found = fit_nccl(timings_on(truth, [(2, 8)], ["all_reduce"]), H100, BANDWIDTHS).topology
    assert found.inter.bandwidth == pytest.approx(2e9, rel=0.05) and found.intra == H100.intra


def test_what_the_timings_cannot_determine_is_kept():
    timings = timings_on(sp.Topology.preset("a100"), [(1, 8)], ["all_gather"], range(28, 34))
    fit = fit_nccl(timings, H100, BANDWIDTHS)
    assert fit.fitted == ("nccl.intra_ramp", "intra.bandwidth")
    assert replace(fit.topology.nccl, intra_ramp=Nccl.intra_ramp) == H100.nccl
    assert fit.topology.inter == H100.inter
    assert fit_nccl(timings, H100).topology.intra == H100.intra


def test_scattered_timings_raise_the_error():
    timings = [
        timing._replace(seconds=timing.seconds * factor)
        for timing in timings_on(H100, [(1, 8)])
        for factor in (0.7, 1 / 0.7)
    ]
    assert 0.25 < fit_nccl(timings, H100).topology.nccl.error < 0.45
