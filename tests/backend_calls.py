"""Records, from outside shardplan, the calls that reach torch.distributed."""

from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group

NAMES = {
    "all_gather_into_tensor": "all_gather",
    "all_gather_single": "all_gather",
    "all_reduce": "all_reduce",
    "batch_isend_irecv": "batch_isend_irecv",
    "broadcast": "broadcast",
    "gather": "gather",
    "reduce": "reduce",
    "reduce_scatter_single": "reduce_scatter",
    "reduce_scatter_tensor": "reduce_scatter",
    "scatter": "scatter",
}

# The group's own method, which torch.distributed's function calls too.
ALL_TO_ALL = "all_to_all_single" if hasattr(dist, "all_gather_single") else "alltoall_base"

# What DTensor's own route calls.
FUNCTIONAL = ("all_gather_into_tensor", "all_reduce", "reduce_scatter_tensor")


class Call(NamedTuple):
    name: str
    group: tuple
    """Its global ranks."""
    buffers: tuple
    """Each as (elements, dtype, whether it is contiguous)."""
    options: str = ""
    splits: tuple = ()
    messages: tuple = ()
    """Each as (whether it is sent, peer, tag)."""


def described(tensor):
    return tensor.numel(), str(tensor.dtype).removeprefix("torch."), tensor.is_contiguous()


def call_of(name, arguments, options):
    if name == "batch_isend_irecv":
        (operations,) = arguments
        ranks = tuple(dist.get_process_group_ranks(operations[0].group))
        return Call(
            name,
            ranks,
            tuple(described(one.tensor) for one in operations),
            messages=tuple(
                (one.op is dist.isend, ranks[one.group_peer], one.tag) for one in operations
            ),
        )
    return Call(
        name,
        tuple(dist.get_process_group_ranks(options.get("group") or dist.group.WORLD)),
        tuple(described(one) for one in arguments if isinstance(one, torch.Tensor)),
        repr({key: value for key, value in options.items() if key not in ("group", "async_op")}),
        tuple(filter(None, arguments[2:4])) if name == "all_to_all" else (),
    )


@contextmanager
def recording():
    calls = []

    def noting(name, real, *arguments, **options):
        calls.append(call_of(name, arguments, options))
        return real(*arguments, **options)

    def noting_functional(name, real, tensor, *arguments):
        group = arguments[-1]
        group = _resolve_process_group(group) if isinstance(group, str) else group
        calls.append(call_of(name, [tensor], {"group": group})._replace(splits=()))
        return real(tensor, *arguments)

    def noting_all_to_all(group, real, *arguments):
        calls.append(call_of("all_to_all", arguments, {"group": group}))
        return real(group, *arguments)

    with ExitStack() as stack:
        for kind in (dist.ProcessGroup, *dist.ProcessGroup.__subclasses__()):
            if ALL_TO_ALL in vars(kind):
                noted = partialmethod(noting_all_to_all, getattr(kind, ALL_TO_ALL))
                stack.enter_context(patch.object(kind, ALL_TO_ALL, noted))
        functional = torch.ops._c10d_functional
        for function in FUNCTIONAL:
            noted = partial(noting_functional, NAMES[function], getattr(functional, function))
            stack.enter_context(patch.object(functional, function, noted))
        for function, name in NAMES.items():
            if real := getattr(dist, function, None):
                stack.enter_context(patch.object(dist, function, partial(noting, name, real)))
        yield calls
