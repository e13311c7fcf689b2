"""Finds the cheapest plan for pairs of layouts, using only NumPy. The api imports these names."""

from ..ir.plan import Plan
from .adjoints import adjoint_of
from .baselines import (
    BaselineCost,
    find_alternatives,
    plan_baselines,
    plan_by_axis,
    plan_natively,
    price_baseline,
    price_reads,
)
from .cost.fit import TIMED_KINDS, Fit, Timing, fit_nccl
from .cost.lower_bound import lower_bound
from .cost.model import Estimate
from .cost.plans import PricedPlan, verify, with_split_sizes
from .cost.volume import Volume, traffic_between
from .entry_points import plan, plan_many, plan_reads
from .migration import from_version_1, with_current_times
from .problem import (
    Problem,
    by_problem,
    checked_options,
    checked_problem,
    checked_problems,
    problems_of,
)

__all__ = [
    "TIMED_KINDS",
    "BaselineCost",
    "Estimate",
    "Fit",
    "PricedPlan",
    "Problem",
    "Timing",
    "Volume",
    "adjoint_of",
    "by_problem",
    "checked_options",
    "checked_problem",
    "checked_problems",
    "find_alternatives",
    "fit_nccl",
    "lower_bound",
    "plan",
    "plan_baselines",
    "plan_by_axis",
    "plan_many",
    "plan_natively",
    "plan_reads",
    "price_baseline",
    "price_reads",
    "problems_of",
    "traffic_between",
    "verify",
    "with_split_sizes",
]

# Reading or reversing a plan needs the cost model, which the IR may not import.
Plan.migration = staticmethod(from_version_1)
Plan.reversal = staticmethod(adjoint_of)
Plan.repricing = staticmethod(with_current_times)
