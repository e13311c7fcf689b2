"""What a job needs of the ranks that it runs on, apart from the code that it tries out."""

from typing import Any, Protocol

from ..executor.groups import Group
from ..executor.libraries.ndarrays import Array
from ..ir.dtypes import Reduction


class World(Protocol):
    group: Group
    device: Any

    def barrier(self) -> None: ...

    def synchronize(self) -> None:
        """Wait for this rank's device."""

    def all_reduce(self, values: Array, op: Reduction) -> Array: ...
