"""shardplan: any layout to any layout, verified, at the least cost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .executor import simulate
from .ir.caches import clear_caches
from .ir.errors import ShardplanError
from .ir.layout.layout import Layout
from .ir.layout.mesh import Mesh
from .ir.plan import Plan
from .ir.topology import Link, Topology
from .job import Job
from .planner import plan, plan_many, verify
from .running import execute
from .shards.layouts import layout_from_local, layouts_from_boxes
from .transfer.conversions import converted
from .transfer.owners import owned
from .transfer.quantizing import BlockScaled
from .transfer.transfer import Transfer
from .types import Group
from .views import attach_display

if TYPE_CHECKING:
    from torch import Tensor

    from . import collectives, study
    from .pytorch.dtensor.patching import patch_dtensor
    from .pytorch.dtensor.redistribution import distribute, redistribute
    from .transfer.checkpoints.digests import digest
    from .transfer.checkpoints.loading import load
    from .transfer.checkpoints.saving import save
    from .transfer.publishing.publisher import Publisher
    from .transfer.publishing.subscriber import Subscriber

__all__ = [
    "BlockScaled",
    "Job",
    "Layout",
    "Link",
    "Mesh",
    "Plan",
    "Publisher",
    "ShardplanError",
    "Subscriber",
    "Topology",
    "Transfer",
    "clear_caches",
    "collectives",
    "converted",
    "digest",
    "distribute",
    "execute",
    "layout_from_local",
    "layouts_from_boxes",
    "load",
    "owned",
    "patch_dtensor",
    "plan",
    "plan_many",
    "redistribute",
    "save",
    "simulate",
    "study",
    "verify",
]

# These load torch or the views, so they are imported when they are first used.
_HOMES = {
    "Publisher": ".transfer.publishing.publisher",
    "Subscriber": ".transfer.publishing.subscriber",
    "collectives": ".collectives",
    "digest": ".transfer.checkpoints.digests",
    "distribute": ".pytorch.dtensor.redistribution",
    "load": ".transfer.checkpoints.loading",
    "patch_dtensor": ".pytorch.dtensor.patching",
    "redistribute": ".pytorch.dtensor.redistribution",
    "save": ".transfer.checkpoints.saving",
    "study": ".study",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardplan' has no attribute {name!r}")
    module = import_module(_HOMES[name], __name__)
    return globals().setdefault(name, getattr(module, name, module))


def _layout_of(tensor: "Tensor", group: Group = None) -> Layout:
    """Return the layout of a DTensor, ShardTensor or ShardedTensor, in the ranks of `group`."""
    from .pytorch.dtensor.adapters import layout_in_group  # loads torch

    return layout_in_group(tensor, group)


# The IR imports nothing above it, so what its classes need from there is attached here.
Layout.of = staticmethod(_layout_of)
attach_display()


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
