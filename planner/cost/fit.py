"""Fits a topology's NCCL parameters to the times of collectives."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ...ir.geometry.columns import Floats
from ...ir.kinds import Kind
from ...ir.topology import Nccl, Topology
from .nccl import Exchange, Span, exchange_seconds, ring_seconds

TIMED_KINDS: tuple[Kind, ...] = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")
_PARAMETERS = ("launch", "message_launch", "intra_hop", "inter_hop", "intra_ramp", "inter_ramp")

# Errors above this count linearly, so that a few odd timings cannot bend the fit.
_USUAL_ERROR = 0.1
# Moving a parameter by a factor of e costs as much as this error in one timing.
_PULL = 0.03
# A parameter is fitted only if halving it changes some predicted time by this fraction.
_LEAST_EFFECT = 0.02
# Values are fitted as logarithms, so none can start at zero, and these bounds keep them valid.
_LEAST_SECONDS, _MOST_FACTOR = 1e-8, 1e6


class Timing(NamedTuple):
    """The time of one out-of-place collective on `nodes` times `ranks_per_node` ranks."""

    kind: Kind
    size: int
    """The bytes of one rank's larger buffer, as nccl-tests counts them."""
    nodes: int
    ranks_per_node: int
    seconds: float
    groups: int = 1
    """How many groups on each node ran it at once."""


class Fit(NamedTuple):
    """The result of a fit: the topology, and the names of the fitted parameters.

    Names are paths such as "nccl.launch" or "intra.bandwidth".
    """

    topology: Topology
    fitted: tuple[str, ...]
    kept: tuple[str, ...]
    """The parameters that the timings could not determine, which keep their starting values."""
    median_error: float

    def describe(self) -> str:
        """Say what was fitted, how well, and what was kept, for a topology's note."""
        fitted, kept = (
            ", ".join(name.removeprefix("nccl.") for name in names)
            for names in (self.fitted, self.kept)
        )
        text = f"fitted {fitted or 'nothing'}, with a median error of {self.median_error:.1%}"
        return f"{text}; kept {kept}" if kept else text


def predicted_seconds(timing: Timing, topology: Topology) -> float:
    """Predict a collective's time: the NCCL call, plus the copy of each rank's local part."""
    kind, size, nodes, near, _, groups = timing
    span = Span(nodes * near, nodes, near, near)
    share, far = size / span.ranks, span.ranks - near
    if kind == "all_to_all":
        from_node = share * far * near * groups
        load = Exchange(share * (near - 1), share * far, from_node, near - 1, far, nodes - 1)
        call = exchange_seconds(load, span, True, topology)
    else:
        call = ring_seconds(kind, size, span, near * groups, topology)
    copied = 0 if kind == "all_reduce" else share
    return call.total + copied / topology.copy_bandwidth


def fit_nccl(timings: Sequence[Timing], start: Topology, links: Collection[str] = ()) -> Fit:
    """Fit NCCL's parameters to the timings, starting from the topology `start`.

    `links` names link parameters to fit as well, such as "inter.bandwidth".
    """
    start = replace(start, nccl=start.nccl or Nccl())
    wanted = [*(f"nccl.{name}" for name in _PARAMETERS), *links]
    names = wanted
    if all(timing.nodes > 1 for timing in timings):
        # Either link could explain such timings, and the network is the less well known.
        names = [name for name in wanted if name not in ("intra.bandwidth", "nccl.intra_ramp")]
    trial = _solve(timings, start, names)
    names = [name for name in names if any(_matters(name, timings, at) for at in (start, trial))]
    topology = _solve(timings, start, names)

    error = float(np.median(np.abs(np.expm1(_log_ratios(timings, topology)))))
    topology = _with_figures(topology, {"nccl.error": max(round(error, 2), Nccl.error)})
    return Fit(topology, tuple(names), tuple(name for name in wanted if name not in names), error)


def _solve(timings: Sequence[Timing], start: Topology, names: Sequence[str]) -> Topology:
    """Fit the named parameters by robust least squares, and round them to three digits."""
    from scipy.optimize import least_squares

    if not names:
        return start
    initial = np.array([max(attrgetter(name)(start), _LEAST_SECONDS) for name in names])

    def figures(log_factors: Floats) -> dict[str, float]:
        values = (initial * np.exp(log_factors)).tolist()
        return dict(zip(names, values, strict=True))

    def residuals(log_factors: Floats) -> Floats:
        topology = _with_figures(start, figures(log_factors))
        return np.concatenate([_log_ratios(timings, topology), _PULL * log_factors])

    # A network that is not the bottleneck has no gradient, so a slower one is tried as well.
    guesses = [np.zeros(len(names))]
    if "inter.bandwidth" in names:
        guesses.append(np.array([-2.0 * (name == "inter.bandwidth") for name in names]))
    bounds = -np.log(_MOST_FACTOR), np.log(_MOST_FACTOR)
    solutions = [
        least_squares(residuals, guess, bounds=bounds, loss="soft_l1", f_scale=_USUAL_ERROR)
        for guess in guesses
    ]
    best = figures(min(solutions, key=attrgetter("cost")).x)
    return _with_figures(start, {name: float(f"{value:.3g}") for name, value in best.items()})


def _matters(name: str, timings: Sequence[Timing], topology: Topology) -> bool:
    """Tell whether halving a parameter noticeably changes any predicted time."""
    halved = _with_figures(topology, {name: attrgetter(name)(topology) / 2})
    change = _log_ratios(timings, halved) - _log_ratios(timings, topology)
    return bool(np.abs(change).max() >= _LEAST_EFFECT)


def _log_ratios(timings: Sequence[Timing], topology: Topology) -> Floats:
    """Return the logarithm of predicted over measured time, for each timing."""
    ratios = [predicted_seconds(timing, topology) / timing.seconds for timing in timings]
    logs: Floats = np.log(ratios)
    return logs


def _with_figures(topology: Topology, figures: dict[str, float]) -> Topology:
    """Return a topology with some parameters replaced, named as in "nccl.launch"."""
    for name, value in figures.items():
        table, field = name.split(".")
        if field == "bandwidth":
            value = max(value, 1)  # the least that a link may have
        changed = replace(getattr(topology, table), **{field: value})
        topology = replace(topology, **{table: changed})
    return topology
