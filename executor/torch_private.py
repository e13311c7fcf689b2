"""Every private name of torch that the executor uses."""

from torch.distributed import Store
from torch.distributed.distributed_c10d import _get_default_store


def default_store() -> Store:
    """Return the store through which the ranks of the world have met."""
    return _get_default_store()
