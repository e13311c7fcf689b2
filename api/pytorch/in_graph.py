"""Puts a call of ours into a graph of torch.compile, which then traces its tensor operations.

Dynamo cannot follow the planner. So it gets a function of tensors and a number, and the number
stands for the other arguments. This module is imported only while Dynamo is tracing.
"""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..ir.plan import Plan
from ..ir.topology import Topology

Function = TypeVar("Function", bound=Callable[..., Any])
_constant_result: Callable[[Function], Function] = torch.compiler.assume_constant_result
_opaque_to_dynamo: Callable[[Function], Function] = torch.compiler.allow_in_graph
_calls: list[Callable[[Any], Any]] = []


def in_graph(function: Callable[..., Any], tensors: Any, *constants: Any) -> Any:
    """Return `function(tensors, *constants)`."""
    return _call(while_tracing(_numbered, function, *constants), tensors)


def while_tracing(function: Callable[..., Any], *constants: Any) -> Any:
    """Return `function(*constants)`, which runs once and is a constant of the graph.

    torch 2.11 takes no plan or topology as a constant, but it takes an id. It then also traces
    again for another object.
    """
    by_id = tuple(isinstance(one, (Plan, Topology)) for one in constants)
    passed = [id(one) if is_id else one for one, is_id in zip(constants, by_id, strict=True)]
    return _evaluated(function, by_id, *passed)


@_constant_result
def _evaluated(function: Callable[..., Any], by_id: tuple[bool, ...], *passed: Any) -> Any:
    # The frame that is being traced keeps each object alive.
    pairs = zip(passed, by_id, strict=True)
    return function(
        *(ctypes.cast(one, ctypes.py_object).value if is_id else one for one, is_id in pairs)
    )


def _numbered(function: Callable[..., Any], *constants: Any) -> int:
    _calls.append(lambda tensors: function(tensors, *constants))
    return len(_calls) - 1


@_opaque_to_dynamo
def _call(number: int, tensors: Any) -> Any:
    return _calls[number](tensors)
