"""Finds the cheapest plan for pairs of layouts, with NumPy alone. These names are its front."""

from .alternatives import find_alternatives
from .baselines import one_after_another, plan_baselines, plan_by_axis, plan_one_axis_at_a_time
from .cost.plans import PricedPlan, adjoint_of, verify
from .cost.traffic import traffic_between
from .cost.volume import Volume
from .migration import from_version_1
from .pipeline import plan, plan_many
from .problem import (
    Problem,
    by_problem,
    checked_options,
    checked_problem,
    checked_problems,
    problems_of,
)

__all__ = [
    "PricedPlan",
    "Problem",
    "Volume",
    "adjoint_of",
    "by_problem",
    "checked_options",
    "checked_problem",
    "checked_problems",
    "find_alternatives",
    "from_version_1",
    "one_after_another",
    "plan",
    "plan_baselines",
    "plan_by_axis",
    "plan_many",
    "plan_one_axis_at_a_time",
    "problems_of",
    "traffic_between",
    "verify",
]
