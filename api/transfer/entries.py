"""An entry is what one rank holds of one named tensor: its shards, and where they lie."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from copy import copy
from operator import lt
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from ..executor import Extent, dtype_name, library_of, listed
from ..ir.errors import ShardplanError, about, brief
from ..ir.layout.layout import Layout, Shape
from ..pytorch.private.modules import base_of
from ..shards import InBoxes, InLayout, LocalShards, describe_shards

if TYPE_CHECKING:
    from torch import Tensor

Side = Literal["src", "dst"]

START_AGAIN = "construct a new Transfer, Publisher or Subscriber"
_SAMPLES = 64


class Unwritten(NamedTuple):
    """A tensor of a destination that no run would fill, under all its names."""

    names: tuple[str, ...]
    problem: str
    """The start of the error, unless `keep` names it."""
    is_partly_written: bool = False


class Entry:
    """A rank's shards of a tensor, and `where` they lie: a layout, boxes or a slab."""

    device_mesh: Any = None
    uses_global_ranks = False
    """Whether `where` is a layout in the ranks of torch's world, and not in those of the group."""
    is_whole = False
    """Whether it stands for the whole tensor, so that `where` only repeats its shape."""
    is_staged = False
    """Whether a run writes to a copy, which `finish` then writes back."""
    is_value = False
    """Whether it carries a plain value, such as a number."""
    stated: Shape | None = None
    """The shape of the whole tensor, if the entry knows it apart from `where`."""
    split: Shape | None = None
    """The shape in which `where` is given, if that may have more dims than the tensor."""

    def __init__(self, where: Any, value: Any) -> None:
        self.where, self.value = where, value
        self.views_to_check = _views_to_check(self.shards())

    @staticmethod
    def whole(array: Any) -> "Entry":
        """Return the entry for an array that is the whole tensor."""
        entry = Entry(((0,) * len(array.shape), tuple(array.shape)), array)
        entry.is_whole = True
        return entry

    def shards(self) -> Any:
        """Return the shards as the caller has them."""
        return self.value

    def local(self) -> Any:
        """Return the plain shards that a run is to use now, or raise if they have gone stale."""
        for view in self.views_to_check:
            if _has_left_its_base(view):
                raise ShardplanError(
                    "It is a view of storage that its tensor no longer uses, as after an offload "
                    "or a new .data; take new views, and pass them to run()."
                )
        return self.shards()

    def finish(self) -> None:
        """Copy what a run has written into a destination that wraps its data."""

    def emptied(self) -> "Entry":
        """Return an entry that keeps no tensor alive, and is good only for `renewed`."""
        other = copy(self)
        other.value, other.views_to_check = None, []
        return other

    def has_place(self, where: Any) -> bool:
        """Tell whether `where` gives this rank the same elements as the entry has."""
        return where is self.where or bool(_comparable(where) == _comparable(self.where))

    def renewed(self, value: Any) -> "Entry":
        """Return an entry for a new tensor in the same layout: `(shard, layout)`, or the shard."""
        if not _is_pair(value):
            return Entry(self.where, value)
        local, where = value
        if not self.has_place(where):
            raise layout_changed(where, self.where)
        return Entry(self.where, local)


class Views(Entry):
    """An entry for views that have just been taken, and so cannot be stale."""

    def __init__(
        self, where: Any, views: list[Any], split: Shape | None, stated: Shape | None = None
    ) -> None:
        self.where, self.value, self.views_to_check = where, views, []
        self.split, self.stated = split, stated

    def renewed(self, value: Any) -> Entry:
        if not isinstance(value, Views) or (value.where, value.stated) != (self.where, self.stated):
            raise layout_changed(getattr(value, "where", type(value).__name__), self.where)
        return value


def is_module(given: object) -> bool:
    return "torch" in sys.modules and isinstance(given, sys.modules["torch"].nn.Module)


def extent_of(array: Any) -> Extent:
    """Return the memory of a plain torch tensor or NumPy array."""
    library = library_of(array, "A shard")
    shape, strides, dtype, _ = library.metadata(array)
    return Extent.of(library.address(array), tuple(shape), strides, dtype.itemsize)


def is_meta(shard: Any) -> bool:
    return getattr(shard, "is_meta", False)


def about_tensor(name: str, side: Side) -> AbstractContextManager[None]:
    """Start the errors of a block with the tensor that they are about."""
    return about(f"Tensor {{}} of {side}", name)


def local_shards(entry: Entry, name: str, side: Side) -> Any:
    """Return `entry.local()`, and name the tensor if that raises."""
    try:
        return entry.local()
    except ShardplanError:
        with about_tensor(name, side):  # which would be slow to enter for every tensor of a run
            raise


def other_shape(entry: Entry, own: LocalShards, shape: Shape) -> str | None:
    """Say what is wrong if an entry cannot be part of a tensor of its source's shape."""
    stated = stated_shape(entry, own)
    if stated not in (None, shape):
        return f"It has shape {stated}, but its source {shape}; make them the same."
    for lower, upper in own.boxes if isinstance(own, InBoxes) and entry.split is None else ():
        is_outside = all(map(lt, lower, upper)) and any(map(lt, shape, upper))
        if is_outside or not len(lower) == len(upper) == len(shape):
            return f"Its box from {lower} to {upper} does not fit shape {shape} of its source."
    return None


def stated_shape(entry: Entry, own: LocalShards) -> Shape | None:
    """Return the shape of the whole tensor, if one rank's entry is enough to tell it."""
    if entry.stated is not None:
        return entry.stated
    if isinstance(own, InLayout):
        return own.layout.shape
    return own.boxes[0][1] if isinstance(own, InBoxes) and entry.is_whole else None


def _comparable(where: Any) -> Any:
    return where if isinstance(where, Layout) else describe_shards(where, None, 0)


def layout_changed(now: Any, before: Any) -> ShardplanError:
    return ShardplanError(
        f"Its layout is now {brief(now)}, but the transfer was planned for {brief(before)}; "
        f"{START_AGAIN}."
    )


def _is_pair(value: Any) -> bool:
    """Tell a shard with its layout from a list of two shards."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    return not hasattr(value[1], "dtype") or value[1].dtype != getattr(value[0], "dtype", None)


def _views_to_check(shards: Any) -> list[Any]:
    """List the shards that are views of a torch tensor, which may be given new storage."""
    views = (shard for shard in listed(shards) if base_of(shard) is not None)
    # A caller may have let go of a plain base on purpose, but hardly of a parameter.
    return [
        view
        for view in views
        if not _has_left_its_base(view)
        or isinstance(base_of(view), sys.modules["torch"].nn.Parameter)
    ]


def _has_left_its_base(view: Any) -> bool:
    base = base_of(view)
    return base is not None and view.untyped_storage() is not base.untyped_storage()


def sample_slices(shape: Shape, offsets: Sequence[int] = ()) -> tuple[tuple[Any, ...], Shape]:
    """Return an index that picks an even grid of about 64 elements, and the shape of that grid.

    With `offsets`, the grid covers a box of that shape that starts there in a larger array.
    """
    slices, room = {}, _SAMPLES
    for done, dim in enumerate(sorted(range(len(shape)), key=shape.__getitem__)):
        count = max(2, round(room ** (1 / (len(shape) - done))))
        step = max(1, (shape[dim] - 1) // (count - 1)) if shape[dim] > count else 1
        step -= step % 2 == 0  # or it may meet only padding, as in the bytes of a generator's state
        first = offsets[dim] if offsets else 0
        slices[dim] = range(first + max(shape[dim] - 1, 0) % step, first + shape[dim], step)
        room = max(room // max(len(slices[dim]), 1), 1)
    ranges = [slices[dim] for dim in range(len(shape))]
    return (*(slice(r.start, r.stop, r.step) for r in ranges), ...), tuple(map(len, ranges))


def as_tensor(shard: Any, what: str, *, is_written: bool = False) -> "Tensor":
    """Check a shard, and view it as a plain tensor. Only a source may be copied for that."""
    library = library_of(shard, what)
    plain = (library.accept_output if is_written else library.accept_input)(shard, what)
    if not isinstance(plain, np.ndarray):
        return plain  # type: ignore[no-any-return]
    import torch

    from ..executor.arrays.torch import torch_dtype

    if is_written and min(plain.strides, default=0) < 0:
        raise ShardplanError(f"{what} runs backwards in memory; pass an array that does not.")
    if not is_written and not (plain.flags.writeable and plain.flags.c_contiguous):
        plain = plain.copy()
    dtype = torch_dtype(dtype_name(plain.dtype))
    # torch takes none of NumPy's narrow floats, so those cross over as integers.
    raw = plain if plain.itemsize > 2 else plain.view(np.dtype(f"i{plain.itemsize}"))
    return torch.from_numpy(raw).view(dtype)
