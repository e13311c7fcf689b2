"""The private names of torch.distributed.checkpoint that a checkpoint's metadata has to use."""

from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION as DCP_VERSION
from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo

__all__ = ["DCP_VERSION", "StorageInfo"]
