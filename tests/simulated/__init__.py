"""A device named "sim" that takes the GPU's branches of shardplan on a machine with no GPU.

Its tensors are plain tensors over host memory, and `torch.sim` is its counterpart of `torch.cuda`.
Kernels run at once, but each is stamped with its stream's vector clock. Two accesses that no wait
orders are therefore a fault whatever the timing, and so is freeing memory too early.

`install` cannot be undone, so only worker processes call it. Importing this package does nothing.
"""

from .copies import pinned
from .device import install
from .group import BACKEND, as_one_rank
from .memory import written_from_outside
from .observations import Counts, checked, counting, take_faults, without_data

__all__ = [
    "BACKEND",
    "Counts",
    "as_one_rank",
    "checked",
    "counting",
    "install",
    "pinned",
    "take_faults",
    "without_data",
    "written_from_outside",
]
