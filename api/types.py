"""The types that the public functions take and return. None of them loads torch or mpi4py."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    from mpi4py import MPI
    from numpy.typing import NDArray
    from torch import Tensor
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    from .executor import Communicator
    from .ir.layout.layout import Layout
    from .ir.layout.notation.nvmath import NvmathDistribution


class SupportsDLPack(Protocol):
    """An array of another library, such as CuPy or JAX."""

    def __dlpack_device__(self) -> tuple[int, int]: ...


class Corners(Protocol):
    """A box with named corners, as nvmath has."""

    @property
    def lower(self) -> Sequence[int]: ...

    @property
    def upper(self) -> Sequence[int]: ...


Group: TypeAlias = "ProcessGroup | DeviceMesh | MPI.Comm | Communicator | None"
"""The ranks that make a call together. None is the world."""
Array: TypeAlias = "Tensor | NDArray[Any] | SupportsDLPack"
Shards: TypeAlias = "Array | Sequence[Array] | None"
"""What one rank holds of a tensor: one shard, one for each of its boxes, or nothing."""
BoxLike: TypeAlias = "Sequence[Sequence[int]] | Corners"
"""A lower and an upper corner."""
Where: TypeAlias = "Layout | BoxLike | Iterable[BoxLike] | NvmathDistribution | None"
"""Where a rank's shards lie in the whole tensor."""

Value: TypeAlias = "Array | tuple[Shards, Where]"
"""A distributed tensor, a whole plain one, or a rank's shards with where they lie."""


class Stateful(Protocol):
    """An object with a state dict, such as a module, an optimizer or a scheduler."""

    def state_dict(self) -> Mapping[str, object]: ...

    def load_state_dict(self, state: Any, /) -> object: ...


Convert: TypeAlias = "Callable[[dict[str, Tensor]], Mapping[str, Tensor]]"
"""A function from whole tensors by name to whole tensors by name."""


@dataclass(frozen=True)
class Converted:
    """An end as a function shows it. `converted` makes one."""

    end: Any
    convert: Convert


NamedValues: TypeAlias = "Mapping[str, object] | Iterable[tuple[str, Value]]"
"""Each value is a `Value`, a plain value such as a number, or an end with names of its own."""
Loader: TypeAlias = "Callable[[Iterable[tuple[str, Tensor]]], object]"
"""A function that takes whole tensors by name into a model, as vLLM's `load_weights` does."""
SourceLike: TypeAlias = "NamedValues | Stateful | Callable[[], NamedValues] | Converted | None"
DestinationLike: TypeAlias = "SourceLike | Loader"
