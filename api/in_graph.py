"""Puts a call of ours into a graph of torch.compile, which then traces its tensor operations.

Dynamo cannot follow the planner. So it gets a function of tensors and a number, and the number
stands for the other arguments. This module is imported only while Dynamo is tracing.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
constant_result: Callable[[Function], Function] = torch.compiler.assume_constant_result
_opaque_to_dynamo: Callable[[Function], Function] = torch.compiler.allow_in_graph
_calls: list[Callable[[Any], Any]] = []


def in_graph(function: Callable[..., Any], tensors: Any, *constants: Any) -> Any:
    """Return `function(tensors, *constants)`."""
    return _call(_numbered(function, *constants), tensors)


@constant_result
def _numbered(function: Callable[..., Any], *constants: Any) -> int:
    _calls.append(lambda tensors: function(tensors, *constants))
    return len(_calls) - 1


@_opaque_to_dynamo
def _call(number: int, tensors: Any) -> Any:
    return _calls[number](tensors)
