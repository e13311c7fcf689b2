"""Each rank describes its own tensors. Together, the descriptions give layouts and subgroups."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from ..executor import INPUTS, OUTPUTS, Report, agreed, member_of
from ..ir.errors import ShardplanError, about, brief, suggest
from ..ir.layout.layout import Layout
from ..local_shards import GlobalLayout, LocalShards, describe_shards, join_shards, tensor_metadata

Named = Mapping[str, Any] | Iterable[tuple[str, Any]] | None
SIDES = ("src", "dst")


class Entry(NamedTuple):
    """One rank's side of one tensor. `local` is called for each run, as storage may move."""

    where: Any
    local: Callable[[], Any]
    device_mesh: Any = None
    finish: Callable[[], object] | None = None
    """Copies what a run has written into a destination that wraps its data."""


def entries_of_side(given: Named, side: str, group: Any) -> dict[str, Entry]:
    """Read a caller's `src` or `dst`. `group` is the caller's too, or None for global ranks."""
    try:
        named = dict(() if given is None else given)
    except (TypeError, ValueError, RuntimeError):
        raise ShardplanError(
            f"{side} is {brief(given)}, which is no mapping; pass {{name: tensor}}."
        ) from None
    for name in named:
        if not isinstance(name, str):
            raise ShardplanError(f"The name {brief(name)} in {side} is no string; use str().")
    entries = {}
    # In one order on all ranks, as a ShardTensor's ranks may have to compare shapes.
    for name in sorted(named):
        with about(f"Tensor {brief(name)} of {side}"):
            entries[name] = _entry(named[name], group, is_source=side == "src")
    return {name: entries[name] for name in named}


def _entry(value: Any, group: Any, is_source: bool) -> Entry:
    if isinstance(value, tuple | list) and len(value) == 2:
        local, where = value
        return Entry(where, lambda: local)
    if not hasattr(value, "__torch_function__"):
        raise ShardplanError(
            f"A {type(value).__name__} does not say how it is laid out; pass (shard, layout)."
        )
    from ..interop.adapters import adapter_of, in_group
    from ..interop.wrappers import is_wrapper, plain_data, write_into

    adapter = adapter_of(value, remedy="pass (shard, layout)")
    layout = in_group(adapter.layout, member_of(group))
    local = partial(adapter.unwrap, value)
    if not is_wrapper(local()):
        return Entry(layout, local, adapter.device_mesh)
    if is_source:
        return Entry(layout, lambda: plain_data(local()), adapter.device_mesh)
    staged = plain_data(local())
    return Entry(layout, lambda: staged, adapter.device_mesh, lambda: write_into(local(), staged))


def describe_entries(entries: list[dict[str, Entry]], rank: int) -> Report:
    """Describe a rank's tensors. Ranks on one mesh describe theirs alike, so few reports travel."""
    described: list[LocalShards] = []
    known: dict[Layout, int] = {}
    report: Report = {"shards": described}
    for side, own in zip(SIDES, entries, strict=True):
        report[side] = {}
        for name, (where, local, *_) in own.items():
            with about(f"Tensor {brief(name)} of {side}"):
                found, number = tensor_metadata(local(), "Its shard"), len(described)
                if isinstance(where, Layout):
                    _check_shapes(where, where.local_shape(rank), found["shapes"])
                    number = known.setdefault(where, number)
                if number == len(described):
                    described.append(describe_shards(where, local(), rank))
                if (boxes := described[number].get("boxes")) is not None:
                    due = [tuple(b - a for a, b in zip(*box, strict=False)) for box in boxes]
                    _check_shapes(where, due[0] if len(due) == 1 else due or None, found["shapes"])
            report[side][name] = [number, found["dtype"]]
    return report


def _check_shapes(where: Any, due: Any, shapes: list[list[int]]) -> None:
    expected = [due] if isinstance(due, tuple) else due or []
    found = list(map(tuple, shapes))
    if found != expected and not all(0 in shape for shape in found + expected):
        raise ShardplanError(
            f"Its shard has shape {found[0] if len(found) == 1 else found or None}, but "
            f"{brief(where)} gives that rank {due}; pass a shard of that shape."
        )


Ends = tuple[GlobalLayout, GlobalLayout]


class Discovery:
    """All ranks' reports. Tensors that ranks describe alike are joined once."""

    def __init__(self, reports: Mapping[int, Report], size: int) -> None:
        self.size = size
        alike: dict[int, tuple[Report, list[int]]] = {}
        for rank, report in reports.items():
            alike.setdefault(id(report), (report, []))[1].append(rank)
        self.distinct = list(alike.values())
        """Each distinct report, with the ranks that made it."""
        self._joined: dict[Hashable, Ends] = {}

    def tensors(self) -> tuple[dict[str, Ends], dict[str, tuple[str, str]]]:
        """Return each tensor's source and target, and its two dtypes."""
        names = [dict.fromkeys(n for report, _ in self.distinct for n in report[s]) for s in SIDES]
        for side in (INPUTS, OUTPUTS):
            if lone := [name for name in names[side] if name not in names[1 - side]]:
                unmatched = names[1 - side].keys() - names[side]
                raise ShardplanError(
                    f"{brief(lone)[1:-1]} {'is' if len(lone) == 1 else 'are'} in {SIDES[side]} "
                    f"but in no rank's {SIDES[1 - side]}{suggest(lone[0], unmatched)}; "
                    "give both sides the same names."
                )
        if not names[INPUTS]:
            raise ShardplanError("src and dst are empty on every rank; list at least one tensor.")
        ends, dtypes = {}, {}
        for name in names[INPUTS]:
            with about(f"Tensor {brief(name)}"):
                ends[name] = self._layouts(name)
                dtypes[name] = self._dtype(name, "src"), self._dtype(name, "dst")
        return ends, dtypes

    def _dtype(self, name: str, side: str) -> str:
        field = f"dtype in {side}"
        told = {
            ranks[0]: {field: r[side][name][1]} for r, ranks in self.distinct if name in r[side]
        }
        return str(agreed(told, field) or "float32")  # only a tensor of no elements has none

    def _layouts(self, name: str) -> Ends:
        numbers = tuple(
            tuple(
                report[side][name][0] if name in report[side] else None
                for report, _ in self.distinct
            )
            for side in SIDES
        )
        if numbers not in self._joined:
            source, target = (
                {
                    rank: report["shards"][number]
                    for (report, ranks), number in zip(self.distinct, side, strict=True)
                    if number is not None
                    for rank in ranks
                }
                for side in numbers
            )
            self._joined[numbers] = join_shards(source, target, self.size)
        return self._joined[numbers]
