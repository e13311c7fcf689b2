"""Moves many named tensors into existing ones, again and again."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from .agreement import agreed, traits
from .claims import Claim, Joined, Part, claim_of, join
from .executor.arguments import INPUTS, OUTPUTS, listed
from .executor.execute import carry_out, confirm, launch
from .executor.groups import member_of, transport_of
from .executor.handles import Handle, amend, finished
from .executor.libraries import library_of
from .executor.lowering import lowering_of
from .executor.sharing import Report, compare_notes
from .ir.errors import ShardplanError, about, brief, suggest
from .ir.layout.layout import Layout
from .ir.plan import Plan
from .ir.topology import Topology
from .planner.many import plan_many
from .planner.problem import checked_options
from .running import never_compiled

Named = Mapping[str, Any] | Iterable[tuple[str, Any]] | None
_SIDES = ("src", "dst")


class _Entry(NamedTuple):
    """One rank's side of one tensor. `local` is called for each run, as storage may move."""

    where: Any
    local: Callable[[], Any]


class Transfer:
    """Writes the tensors of `src` into those of `dst` with the same names, in place.

    A value is a DTensor, ShardTensor or ShardedTensor, or a pair of this rank's shard and its
    layout. A rank lists only what it holds. All ranks of `group` construct this together, and
    then call `run` or `start` any number of times.
    """

    plan: Plan

    @never_compiled
    def __init__(
        self,
        src: Named,
        dst: Named,
        group: Any = None,
        topology: Topology | None = None,
        memory_limit: int | str | None = None,
    ) -> None:
        self._group = member_of(group)
        self._entries: list[dict[str, _Entry]] = []
        self._dst, everyone = dst, range(self._group.size())

        def describe() -> Report:
            options = checked_options(topology, memory_limit)
            self._entries = [
                _entries(*side, self._group) for side in zip((src, dst), _SIDES, strict=True)
            ]
            report = _report(self._entries, self._group.rank())
            return report | {"topology": repr(options[0]), "memory limit": str(options[1])}

        reports = compare_notes(describe, everyone, self._group)
        for option in ("topology", "memory limit"):
            agreed(reports, option)
        joined, dtypes = _Notes(reports).tensors()
        layouts = {
            name: (source.layout, target.layout) for name, (source, target) in joined.items()
        }
        self.plan = plan_many(layouts, dtypes, topology, memory_limit=memory_limit)
        self._lowering = lowering_of(self.plan)
        self._joined = list(joined.values())
        confirm(self._lowering, self._shards, self._group, everyone)

    @never_compiled
    def start(self, *, check: bool = False) -> Handle:
        """Begin a run. Leave all the tensors alone until the handle's `wait()` returns."""
        handle = launch(self._lowering, *self._shards(), self._group, check) or finished()
        amend(handle, lambda _: self._dst)
        return handle

    @never_compiled
    def run(self, *, check: bool = False) -> Any:
        """Write the sources' present values into `dst`, and return that.

        With `check`, ranks first make sure that they run the same plan on fitting tensors.
        """
        carry_out(self._lowering, *self._shards(), self._group, check)
        return self._dst

    def _shards(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """This rank's inputs and outputs, as the plan has them."""
        sides: tuple[dict[str, Any], dict[str, Any]] = {}, {}
        rank, lacking = self._group.rank(), []
        for tensor, joined, shapes in zip(
            self.plan.tensors, self._joined, self._lowering.by_tensor(rank), strict=True
        ):
            for side in (INPUTS, OUTPUTS):
                entry, parts = self._entries[side].get(tensor.name), joined[side].parts
                if not shapes[side]:
                    continue
                if all(0 in shape for shape in shapes[side]):
                    dtype = (tensor.source, tensor.target)[side].dtype
                    lacking.append((sides[side], tensor.name, shapes[side], dtype))
                elif entry:
                    local = entry.local()
                    sides[side][tensor.name] = (
                        local if parts is None else _views(local, parts[rank])
                    )
        if lacking:
            empty = self._maker_of_empty_shards()
            for own, name, due, dtype in lacking:
                own[name] = [empty(shape, dtype) for shape in due]
        return sides

    def _maker_of_empty_shards(self) -> Callable[..., Any]:
        """A rank need not list an empty shard, and DTensor gives one any shape."""
        entries = (entry for side in self._entries for entry in side.values())
        for like in (shard for entry in entries for shard in listed(entry.local())):
            return partial(library_of(like, "A shard").empty, device=like.device)
        transport = transport_of(self._group)
        return partial(transport.library.empty, device=transport.device)


def _views(local: Any, parts: list[Part]) -> list[Any]:
    shards = listed(local)
    return [shards[shard][(*slices, ...)] for shard, slices in parts]


def _entries(given: Named, side: str, group: Any) -> dict[str, _Entry]:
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
            entries[name] = _entry(named[name], group)
    return {name: entries[name] for name in named}


def _entry(value: Any, group: Any) -> _Entry:
    if isinstance(value, tuple | list) and len(value) == 2:
        local, where = value
        return _Entry(where, lambda: local)
    if not hasattr(value, "__torch_function__"):
        raise ShardplanError(
            f"A {type(value).__name__} does not say how it is laid out; pass (shard, layout)."
        )
    from .interop.forms import form_of, in_group

    form = form_of(value, remedy="pass (shard, layout)")
    return _Entry(in_group(form.layout, group), partial(form.unwrap, value))


def _report(entries: list[dict[str, _Entry]], rank: int) -> Report:
    """Ranks in like places report alike, so few reports travel."""
    claims: list[Claim] = []
    known: dict[Layout, int] = {}
    report: Report = {"claims": claims}
    for side, own in zip(_SIDES, entries, strict=True):
        report[side] = {}
        for name, (where, local) in own.items():
            with about(f"Tensor {brief(name)} of {side}"):
                found, number = traits(local(), "Its shard"), len(claims)
                if isinstance(where, Layout):
                    _check_shapes(where, where.local_shape(rank), found["shapes"])
                    number = known.setdefault(where, number)
                if number == len(claims):
                    claims.append(claim_of(where, local(), rank))
                if (boxes := claims[number].get("boxes")) is not None:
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


class _Notes:
    """All ranks' reports. Tensors that ranks describe alike are joined once."""

    def __init__(self, reports: Mapping[int, Report]) -> None:
        self.size = len(reports)
        alike: dict[int, tuple[Report, list[int]]] = {}
        for rank, report in reports.items():
            alike.setdefault(id(report), (report, []))[1].append(rank)
        self.teams = list(alike.values())
        self._joined: dict[Any, tuple[Joined, Joined]] = {}

    def tensors(self) -> tuple[dict[str, tuple[Joined, Joined]], dict[str, tuple[str, str]]]:
        names = [dict.fromkeys(n for report, _ in self.teams for n in report[s]) for s in _SIDES]
        for side in (INPUTS, OUTPUTS):
            if lone := [name for name in names[side] if name not in names[1 - side]]:
                unmatched = names[1 - side].keys() - names[side]
                raise ShardplanError(
                    f"{brief(lone)[1:-1]} {'is' if len(lone) == 1 else 'are'} in {_SIDES[side]} "
                    f"but in no rank's {_SIDES[1 - side]}{suggest(lone[0], unmatched)}; "
                    "give both sides the same names."
                )
        if not names[INPUTS]:
            raise ShardplanError("src and dst are empty on every rank; list at least one tensor.")
        joined, dtypes = {}, {}
        for name in names[INPUTS]:
            with about(f"Tensor {brief(name)}"):
                joined[name] = self._layouts(name)
                dtypes[name] = self._dtype(name, "src"), self._dtype(name, "dst")
        return joined, dtypes

    def _dtype(self, name: str, side: str) -> str:
        field = f"dtype in {side}"
        told = {ranks[0]: {field: r[side][name][1]} for r, ranks in self.teams if name in r[side]}
        return str(agreed(told, field) or "float32")  # only a tensor of no elements has none

    def _layouts(self, name: str) -> tuple[Joined, Joined]:
        numbers = tuple(
            tuple(
                report[side][name][0] if name in report[side] else None for report, _ in self.teams
            )
            for side in _SIDES
        )
        if numbers not in self._joined:
            source, target = (
                {
                    rank: report["claims"][number]
                    for (report, ranks), number in zip(self.teams, side, strict=True)
                    if number is not None
                    for rank in ranks
                }
                for side in numbers
            )
            self._joined[numbers] = join(source, target, self.size)
        return self._joined[numbers]
