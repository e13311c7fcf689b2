"""shardplan: any layout to any layout, verified, at the least cost."""

from typing import TYPE_CHECKING, Any

from .executor.simulator import simulate
from .ir.errors import ShardplanError
from .ir.layout import Layout
from .ir.mesh import Mesh
from .ir.plan import Plan
from .ir.topology import Link, Topology
from .ir.verify import verify
from .planner.planning import plan

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

__all__ = [
    "Layout",
    "Link",
    "Mesh",
    "Plan",
    "ShardplanError",
    "Topology",
    "execute",
    "plan",
    "simulate",
    "verify",
]


def execute(
    plan: Plan,
    local: "Tensor | list[Tensor] | None",
    out: "Tensor | list[Tensor] | None" = None,
    group: "ProcessGroup | None" = None,
    async_op: bool = False,
    check: bool | None = None,
) -> Any:
    """Run a plan on this rank's shard, and return its shard of the target.

    Mesh ranks are ranks of `group`, which defaults to the world. A rank outside the source passes
    None, one outside the target gets None, and one with several boxes uses a list. The result is
    written to `out` if that is given. `async_op=True` returns a handle whose `wait()` returns the
    result. `check=True` first makes sure that all ranks have the same plan and fitting tensors.
    """
    from .executor.execute import execute  # loads torch

    return execute(plan, local, out, group, async_op, check)
