"""Works out which tensors of a catalog a converted destination takes, and where their parts go."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ...executor.arrays.torch import torch_dtype
from ...ir.errors import ShardplanError, brief
from ...shards.views import viewed
from ..catalog import Catalog
from ..entries import Entry, Unwritten
from ..peers import Peers
from . import under
from .index_map import IndexMap, Signatures, changes, elements_read, trace, turned_round
from .local import Applied, LocalConversion, Splitting

if TYPE_CHECKING:
    from torch import nn


class DestinationMap:
    """The views of a rank's tensors that take each of a catalog's."""

    def __init__(
        self,
        index_map: IndexMap,
        signatures: Signatures,
        entries: Mapping[str, Entry],
        ties: Sequence[tuple[str, ...]],
        catalog: Catalog,
    ) -> None:
        """`index_map` gives the catalog's tensors from those of `signatures`."""
        self.index_map, self._signatures = index_map, signatures
        self._entries, self._ties, self._catalog = entries, ties, catalog
        self._tied = {name: names for names in ties for name in names}
        self._padded: IndexMap = {}
        self.unwritten: list[Unwritten] = []
        self.passed_over: list[str] = []
        self.not_needed: list[str] = []

    def count_elements(self, prefixes: tuple[str, ...]) -> None:
        """Note the tensors under some prefixes of which the map leaves elements out."""
        converted = {n: one for n, one in self.index_map.items() if n.startswith(prefixes)}
        counts = elements_read(converted, self._ties)
        for name in (name for name in self._entries if name.startswith(prefixes)):
            size, taken = math.prod(self._signatures[name][0]), counts.get(name, 0)
            if taken < size:
                problem = f"{size - taken:,} of the {size:,} elements of {brief(name)} of dst"
                self._note(name, f"The conversion leaves out {problem}; have it take them")

    def _note(self, name: str, problem: str) -> None:
        self.unwritten.append(Unwritten(self._tied.get(name, (name,)), problem))

    def take_checkpoint(self, prefix: str, model: "nn.Module", listed: Collection[str]) -> None:
        """Have a transformers model read the catalog as its checkpoint, if that fits it better."""
        from .transformers import Spellings

        spellings, catalog = Spellings(model), self._catalog
        shapes = {prefix + name: shape for name, shape in spellings.shapes.items()}
        stored = {name: (info.shape, info.dtype) for name, info in catalog.items()}
        as_it_is = sum(stored[name][0] == shape for name, shape in shapes.items() if name in stored)
        loaded: IndexMap = {}
        if catalog.is_as_saved or as_it_is < len(shapes):
            loaded = trace(spellings.from_checkpoint, stored, prefix)
        fitting = sum(result.shape == shapes[name] for name, result in loaded.items())
        read = shapes.keys()
        if fitting and fitting + catalog.is_as_saved > as_it_is:
            self._take(loaded, stored, listed)
            read = {origin: () for result in loaded.values() for origin in result.origins}.keys()
        offered = under(prefix, catalog)
        unused = spellings.not_needed([n for n in offered if prefix + n not in read], offered)
        self.not_needed += (prefix + name for name in unused)

    def _take(self, loaded: IndexMap, stored: Signatures, listed: Collection[str]) -> None:
        """Fill the `listed` tensors from a map that computes them from the catalog."""
        fitting: IndexMap = {}
        for name in listed:
            (shape, dtype), result = self._signatures[name], loaded.get(name)
            if result is None:
                if not any(other in loaded for other in self._tied.get(name, ())):
                    advice = "give it a source"
                    self._note(name, f"{brief(name)} is in dst but not in the source; {advice}")
            elif result.shape != shape:
                found = f"its source {brief(result.origins)[1:-1]} gives {result.shape}"
                self._note(name, f"{brief(name)} of dst has shape {shape}, but {found}; mend that")
                self.passed_over += result.origins
            elif not all(origin.rounds_once(torch_dtype(dtype)) for origin, _ in result.parts):
                raise ShardplanError(f"transformers rounds {brief(name)} twice; load it as saved.")
            elif all(fitting.get(other) != result for other in self._tied.get(name, ())):
                fitting[name] = result
        others = {name: one for name, one in self.index_map.items() if name not in listed}
        self.index_map = others | turned_round(fitting, stored)
        self._padded |= {
            name: result
            for name, result in fitting.items()
            if any(origin.name is None for origin, _ in result.parts)
        }

    def place(self, peers: Peers) -> None:
        """Find this rank's views, once the map is complete."""
        place = peers.rank, peers.size
        self._local = local = LocalConversion(
            self.index_map,
            self._entries,
            self._signatures,
            self._splitting,
            "dst",
            place,
            self._padded,
        )
        self.ties = local.ties(self._ties)
        self.changes = changes(self.index_map, self._entries, "<-")
        self._fills = [
            (name, view, part.origin.value)
            for name, result in self._padded.items()
            for part in result.parts
            if part.origin.name is None
            for view in local.local_views(name, part)
        ]
        # No rank lists a tensor that is all padding.
        self.used = [
            n for n, one in self.index_map.items() if n in self._catalog and not one.origins
        ]
        self.written: set[str] = set()
        """The tensors that take some of the catalog, on any rank."""
        self.kept: set[str] = set()
        """Those for some of which the catalog has nothing."""
        for name, result in self.index_map.items():
            info = self._catalog.get(name)
            (self.written if info and info.shape == result.shape else self.kept).update(
                result.origins
            )
        self._entries = {}  # which would keep old storage alive

    def _splitting(self, name: str) -> Splitting:
        info, shape = self._catalog.get(name), self.index_map[name].shape
        if info is None or info.shape != shape:  # which matching then reports
            return Splitting(shape, True)
        return Splitting(info.layout.shape, info.can_be_split)

    def apply(self, entries: Mapping[str, Entry]) -> tuple[dict[str, Entry], Callable[[], None]]:
        """Return the entries that a run writes, and what must follow the run."""
        applied = self._local.apply(entries)
        fills = [
            (viewed(applied.shards(name)[shard], view), value)
            for name, (shard, view), value in self._fills
        ]
        applied.check_copies_hide_no_overlap()
        return applied.entries, partial(_finish, fills, applied)


def _finish(fills: list[tuple[Any, Any]], applied: Applied) -> None:
    for view, value in fills:
        view[...] = value
    applied.write_back()
