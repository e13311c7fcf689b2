"""Each rank describes its own tensors. Together, the descriptions give layouts and subgroups."""

from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import Any

from ..executor import INPUTS, OUTPUTS, Report, agreed, listed
from ..ir.errors import ShardplanError, about, brief, suggest
from ..ir.layout.layout import Layout
from ..local_shards import (
    GlobalLayout,
    LocalShards,
    Part,
    describe_shards,
    join_shards,
    join_source,
    tensor_metadata,
)
from .block_scaled import check_scales_go_too
from .entries import Entry
from .sides import SIDES, Side


def describe_sides(
    sides: Sequence[Side], rank: int, world_ranks: Sequence[int | None] | None
) -> Report:
    """Describe a rank's tensors. Ranks on one mesh describe theirs alike, so few reports travel."""
    described: list[LocalShards] = []
    known: dict[Layout, int] = {}
    report: Report = {"shards": described, "tied": [side.tied for side in sides]}
    for side in sides:
        report[side.name] = {}
        for name, entry in side.entries.items():
            with side.about(name):
                where, local = _in_the_group(entry, world_ranks), entry.local()
                found, number = tensor_metadata(local, "Its shard"), len(described)
                if isinstance(where, Layout):
                    check_shapes(where, where.local_shape(rank), found["shapes"])
                    number = known.setdefault(where, number)
                if number == len(described):
                    loose = {} if entry.tiles else {"strict": False}
                    described.append(describe_shards(where, local, rank) | loose)
                if (boxes := described[number].get("boxes")) is not None:
                    due = [tuple(b - a for a, b in zip(*box, strict=False)) for box in boxes]
                    check_shapes(where, due[0] if len(due) == 1 else due or None, found["shapes"])
            report[side.name][name] = [number, found["dtype"], entry.sample]
    return report


def _in_the_group(entry: Entry, world_ranks: Sequence[int | None] | None) -> Any:
    if not entry.is_in_world or isinstance(world_ranks, range):
        return entry.where
    from ..interop.adapters import not_on_torch, renumbered

    if world_ranks is None:
        raise not_on_torch()
    return renumbered(entry.where, world_ranks)


def check_shapes(where: Any, due: Any, shapes: Sequence[Sequence[int]]) -> None:
    expected = [due] if isinstance(due, tuple) else due or []
    found = list(map(tuple, shapes))
    if found != expected and not all(0 in shape for shape in found + expected):
        raise ShardplanError(
            f"Its shard has shape {found[0] if len(found) == 1 else found or None}, but "
            f"{brief(where)} gives that rank {due}; pass a shard of that shape."
        )


def nothing_wanted(sources: Iterable[str]) -> ShardplanError:
    return ShardplanError(
        f"No rank's dst takes any of {brief(list(sources))}; give both sides the same names."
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

    def tensors(
        self, strict: bool, taken: Container[str]
    ) -> tuple[dict[str, Ends], dict[str, tuple[str, str]]]:
        """Return each tensor's source and target, and its two dtypes.

        A source that nobody wants raises if `strict`, unless a loader has `taken` and dropped it.
        """
        names = [dict.fromkeys(n for report, _ in self.distinct for n in report[s]) for s in SIDES]
        self._drop_second_names(names)
        if names[INPUTS] and not (strict or names[OUTPUTS]):
            raise nothing_wanted(names[INPUTS])
        unwanted = names[INPUTS].keys() - names[OUTPUTS]
        for name in unwanted:
            if not strict or name in taken:
                del names[INPUTS][name]
        for side in (INPUTS, OUTPUTS):
            if lone := [name for name in names[side] if name not in names[1 - side]]:
                unmatched = names[1 - side].keys() - names[side]
                raise ShardplanError(
                    f"{brief(lone)[1:-1]} {'is' if len(lone) == 1 else 'are'} in {SIDES[side]} "
                    f"but in no rank's {SIDES[1 - side]}{suggest(lone[0], unmatched)}; "
                    f"give both sides the same names{', or pass strict=False' * (side == INPUTS)}."
                )
        if not names[INPUTS]:
            raise ShardplanError("src and dst are empty on every rank; list at least one tensor.")
        ends, dtypes = {}, {}
        for name in names[INPUTS]:
            with about(f"Tensor {brief(name)}"):
                self._check_replicas(name)
                ends[name] = self._layouts(name)
                dtypes[name] = self._dtype(name, "src"), self._dtype(name, "dst")
        check_scales_go_too(dtypes, {name for name in unwanted if name not in taken})
        return ends, dtypes

    def sources(self) -> dict[str, tuple[GlobalLayout, str]]:
        """Return each tensor's source and its dtype, from reports that have no other side."""
        found, joined = {}, {}
        for name in dict.fromkeys(name for report, _ in self.distinct for name in report["src"]):
            with about(f"Tensor {brief(name)}"):
                self._check_replicas(name)
                if (numbers := self._numbers(name, "src")) not in joined:
                    joined[numbers] = join_source(self._described(numbers), self.size)
                found[name] = joined[numbers], self._dtype(name, "src")
        if not found:
            raise ShardplanError("src is empty on every rank; list at least one tensor.")
        return found

    def _drop_second_names(self, names: Sequence[dict[str, None]]) -> None:
        """Keep one name of each tied weight, where the others add nothing."""
        held, wanted = names
        in_src, in_dst = (self.tied(side) for side in (INPUTS, OUTPUTS))
        for weight in dict.fromkeys(in_dst.values()):
            sources = [name for name in weight if name in held]
            if len({in_src.get(name, name) for name in sources}) == 1:
                for name in set(weight) - {sources[0]}:
                    del wanted[name]
        # While a destination lacks its source, these names may show how it was misspelt.
        for name, weight in in_src.items() if wanted.keys() <= held.keys() else ():
            if name not in wanted and not wanted.keys().isdisjoint(weight):
                del held[name]

    def tied(self, side: int) -> dict[str, tuple[str, ...]]:
        """Return each name that every rank which lists it has tied, with all of its weight's."""
        firsts = {n: first for r, _ in self.distinct for n, first in r["tied"][side].items()}
        weights: dict[str, list[str]] = {}
        for name, first in firsts.items():
            listing = (r for r, _ in self.distinct if name in r[SIDES[side]])
            if all(report["tied"][side].get(name) == first for report in listing):
                weights.setdefault(first, []).append(name)
        return {name: tuple(weight) for weight in weights.values() for name in weight}

    def _check_replicas(self, name: str) -> None:
        listing = ((r["src"][name], ranks) for r, ranks in self.distinct if name in r["src"])
        samples = {sample: ranks[0] for (*_, sample), ranks in listing if sample}
        if len(samples) > 1:
            first, second, *_ = sorted(samples.values())
            raise ShardplanError(
                f"Ranks {first} and {second} hold different values, but a module's plain tensor "
                "is taken for a replica; pass {name: (shard, layout)} if it is a shard."
            )

    def _dtype(self, name: str, side: str) -> str:
        field = f"dtype in {side}"
        told = {
            ranks[0]: {field: r[side][name][1]} for r, ranks in self.distinct if name in r[side]
        }
        return str(agreed(told, field) or "float32")  # only a tensor of no elements has none

    def _layouts(self, name: str) -> Ends:
        numbers = self._numbers(name, "src"), self._numbers(name, "dst")
        if numbers not in self._joined:
            source, target = map(self._described, numbers)
            self._joined[numbers] = join_shards(source, target, self.size)
        return self._joined[numbers]

    def _numbers(self, name: str, side: str) -> tuple[int | None, ...]:
        """Tell which of its shards each distinct report has for a tensor."""
        return tuple(r[side][name][0] if name in r[side] else None for r, _ in self.distinct)

    def _described(self, numbers: Sequence[int | None]) -> dict[int, LocalShards]:
        pairs = zip(self.distinct, numbers, strict=True)
        return {r: own["shards"][n] for (own, ranks), n in pairs if n is not None for r in ranks}


def views_of_parts(local: Any, parts: list[Part]) -> list[Any]:
    shards = listed(local)
    return [shards[shard][(*slices, ...)] for shard, slices in parts]
