"""One rank's side of one tensor of a transfer."""

import sys
from copy import copy
from typing import Any

from ..executor import listed
from ..ir.errors import ShardplanError, brief
from ..ir.layout.layout import Layout
from ..local_shards import describe_shards

ANEW = "construct a new Transfer, Publisher or Subscriber"


class Entry:
    """A rank's shards of a tensor, and `where` they lie: a layout, boxes or a slab."""

    device_mesh: Any = None
    is_in_world = False
    """Whether `where` is a layout in the ranks of the tensor's own world, and not of the group."""
    is_staged = False
    """Whether `finish` must follow a run."""
    tiles = True
    """Whether all ranks' boxes must cover the tensor, and overlap only as replicas."""
    sample: str | None = None
    """A hash of some of its values, if all ranks must have the same."""

    def __init__(self, where: Any, value: Any) -> None:
        self.where, self.value = where, value
        self._views = _watched_views(self.shards())

    def shards(self) -> Any:
        return self.value

    def local(self) -> Any:
        """Return the shards that a run is to use now, as their storage may have moved."""
        for view in self._views:
            if _has_left_its_base(view):
                raise ShardplanError(
                    "It is a view of storage that its tensor no longer uses, as after an offload "
                    "or a new .data; take new views, and pass them to run()."
                )
        return self.shards()

    def finish(self) -> None:
        """Copy what a run has written into a destination that wraps its data."""

    def emptied(self) -> "Entry":
        """Return an entry that holds no tensor, and can only be renewed."""
        other = copy(self)
        other.value, other._views = None, []
        return other

    def lies_as(self, where: Any) -> bool:
        return where is self.where or bool(_place(where) == _place(self.where))

    def renewed(self, value: Any) -> "Entry":
        """Return the entry for a fresh value that lies alike. A pair may come as its shard."""
        if not is_pair(value):
            return Entry(self.where, value)
        local, where = value
        if not self.lies_as(where):
            raise laid_out_anew(where, self.where)
        return Entry(self.where, local)


def _place(where: Any) -> Any:
    return where if isinstance(where, Layout) else describe_shards(where, None, 0)


def laid_out_anew(now: Any, before: Any) -> ShardplanError:
    return ShardplanError(
        f"It lies as {brief(now)}, but the transfer was planned for {brief(before)}; {ANEW}."
    )


def is_pair(value: Any) -> bool:
    """Tell a shard with its layout from a list of two shards."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    return not hasattr(value[1], "dtype") or value[1].dtype != getattr(value[0], "dtype", None)


def _watched_views(shards: Any) -> list[Any]:
    """List the shards that are views of a torch tensor, which may be given new storage."""
    views = (shard for shard in listed(shards) if getattr(shard, "_base", None) is not None)
    # A caller may have let go of a plain base on purpose, but hardly of a parameter.
    return [
        view
        for view in views
        if not _has_left_its_base(view) or isinstance(view._base, sys.modules["torch"].nn.Parameter)
    ]


def _has_left_its_base(view: Any) -> bool:
    return view.untyped_storage() is not view._base.untyped_storage()
