"""Lets torch.compile trace `execute` and `redistribute`. It is imported only under Dynamo.

Dynamo cannot follow the planner. So the graph gets an opaque call with the tensors and a number,
which stands for the other arguments. AOTAutograd then traces the tensor operations in that call.
"""

import ctypes
import itertools
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from ..executor import as_result
from ..ir.plan import Plan
from ..ir.topology import Topology
from .private.dispatch import keep_with_compiled_code

Function = TypeVar("Function", bound=Callable[..., Any])
_constant_result: Callable[[Function], Function] = torch.compiler.assume_constant_result
_opaque_to_dynamo: Callable[[Function], Function] = torch.compiler.allow_in_graph

# Graphs of backend="eager" look their calls up on every run. Each lives as long as its graph.
_calls: WeakValueDictionary[int, Callable[[Any], Any]] = WeakValueDictionary()
_numbers = itertools.count()


def in_graph(function: Callable[..., Any], tensors: Any, options: tuple[Any, ...]) -> Any:
    """Add `function(tensors, options)` to the graph. `options` is a named tuple of constants."""
    return _call(_while_tracing(_register, function, type(options), *options), tensors)


def _while_tracing(function: Callable[..., Any], *constants: Any) -> Any:
    """Call a function once, now, and make its result a constant of the graph.

    torch 2.11 does not accept a plan or a topology as a constant, so those are passed by id.
    Dynamo then also guards on the id, and traces again for another object.
    """
    by_id = tuple(isinstance(constant, (Plan, Topology)) for constant in constants)
    passed = [id(value) if is_id else value for value, is_id in zip(constants, by_id, strict=True)]
    return _evaluate(function, by_id, *passed)


@_constant_result
def _evaluate(function: Callable[..., Any], by_id: tuple[bool, ...], *passed: Any) -> Any:
    # The frame that is being traced keeps each object alive.
    pairs = zip(passed, by_id, strict=True)
    return function(
        *(ctypes.cast(value, ctypes.py_object).value if is_id else value for value, is_id in pairs)
    )


def _register(function: Callable[..., Any], options_class: type, *fields: Any) -> int:
    number, options = next(_numbers), options_class(*fields)
    _calls[number] = call = lambda tensors: function(tensors, options)
    keep_with_compiled_code(call)
    return number


@_opaque_to_dynamo
def _call(number: int, tensors: Any) -> Any:
    return _calls[number](tensors)


def can_compile(local: Any, group: Any) -> bool:
    """Tell whether `execute` has only torch's tensors and groups, which a graph can hold."""
    # Dynamo answers False if it is asked about both classes at once.
    is_torch = group is None or isinstance(group, ProcessGroup) or isinstance(group, DeviceMesh)  # noqa: SIM101
    return is_torch and all(isinstance(shard, torch.Tensor) for shard in _flattened(local))


def execute_in_graph(
    run: Callable[..., Any], output_names: Callable[..., Any], local: Any, out: Any, call: Any
) -> Any:
    """Add `run(local, call)` to the graph, and arrange its list of shards as `execute` would.

    `output_names(plan, group)` gives the name of the tensor that each of those shards belongs to.
    """
    results = in_graph(run, local, call)
    names = _while_tracing(output_names, call.plan, call.group)
    if out is not None:
        for target, result in zip(_flattened(out, names), results, strict=True):
            target.copy_(result)
        return out if results else None
    if not (isinstance(local, dict) or call.plan.named):
        return as_result(results)
    by_name: dict[str, list[Any]] = {}
    for name, result in zip(names, results, strict=True):
        by_name.setdefault(name, []).append(result)
    return {name: as_result(shards) for name, shards in by_name.items()} or None


def _flattened(shards: Any, names: Any = None) -> list[Any]:
    """List the shards in an argument of `execute`. Those of a dict follow `names`, if given."""
    if isinstance(shards, dict):
        keys = dict.fromkeys(names or shards)
        return [shard for name in keys for shard in _flattened(shards[name])]
    return list(shards) if isinstance(shards, (list, tuple)) else [] if shards is None else [shards]
