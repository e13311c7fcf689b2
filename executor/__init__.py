"""Lowers a plan to one rank's program and runs it. Importing these names does not load torch."""

from .arrays import library_of
from .arrays.library import copy_all, dtype_name, order_of
from .lowering.aliasing import Extent, check_aliasing, overlapping_pairs, overlaps_itself
from .lowering.selection import Capabilities
from .runtime.arguments import (
    INPUTS,
    OUTPUTS,
    as_result,
    checked_shards,
    is_named,
    listed,
    result_of,
)
from .runtime.communicator import Communicator, communicator_for, member_of
from .runtime.executable import remember
from .runtime.execute import Usage, can_run, check_ranks, prepare_run
from .runtime.handles import Handle, Run
from .runtime.handshake import Reports, agreed, all_gather, handshake, sum_over_ranks
from .runtime.simulate import simulate

__all__ = [
    "INPUTS",
    "OUTPUTS",
    "Capabilities",
    "Communicator",
    "Extent",
    "Handle",
    "Reports",
    "Run",
    "Usage",
    "agreed",
    "all_gather",
    "as_result",
    "can_run",
    "check_aliasing",
    "check_ranks",
    "checked_shards",
    "communicator_for",
    "copy_all",
    "dtype_name",
    "handshake",
    "is_named",
    "library_of",
    "listed",
    "member_of",
    "order_of",
    "overlapping_pairs",
    "overlaps_itself",
    "prepare_run",
    "remember",
    "result_of",
    "simulate",
    "sum_over_ranks",
]
