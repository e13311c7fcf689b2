"""Existing tensors as a destination: mappings, modules and optimizers, converted or not."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from ..executor import listed
from ..ir.layout.layout import Shape
from ..shards import describe_shards
from .catalog import Catalog
from .conversions import under
from .destinations import Destination, Prepared
from .entries import Entry, Unwritten, is_meta, stated_shape
from .named_tensors import NamedTensors
from .peers import Peers
from .signatures import Sketches, sketches_of
from .values import ValueEntry

if TYPE_CHECKING:
    from .computed_buffers import ComputedBuffers
    from .conversions.destinations import DestinationMap
    from .conversions.index_map import IndexMap, Signatures


class TensorDestination(Destination):
    """Unless it `is_reused`, it is written at once, and so cannot go stale."""

    def __init__(self, dst: Any, *, is_reused: bool) -> None:
        self._named = NamedTensors(dst, "dst", is_reused=is_reused)
        self._listing = self._named.listing
        self._converted: IndexMap = {}
        self._map: DestinationMap | None = None
        self._buffers: dict[str, ComputedBuffers] = {}

    def sketch(self, rank: int) -> Sketches:
        if not self._listing.conversions:
            return None
        return sketches_of(self._entries(), "dst", rank)

    def _entries(self) -> dict[str, Entry]:
        """Return the entries, and list them again if `release` has let go of some."""
        if self._listing.temporary:
            self._named.list_again()
        return self._named.entries

    def meet(self, peers: Peers, signatures: "Signatures") -> tuple[str, str] | None:
        self._peers, self._signatures = peers, signatures
        if not self._listing.conversions:
            return None
        from .conversions.index_map import fingerprint, trace

        for prefix, convert in self._listing.conversions.items():
            self._converted |= trace(convert, signatures, prefix)
        return fingerprint(self._converted)

    def shapes(self) -> dict[str, Shape | None]:
        entries, rank = self._unconverted().items(), self._peers.rank
        shapes = {
            n: stated_shape(e, describe_shards(e.where, e.shards(), rank)) for n, e in entries
        }
        return shapes | {name: result.shape for name, result in self._converted.items()}

    def _unconverted(self) -> dict[str, Entry]:
        prefixes = tuple(self._listing.conversions)
        return {n: entry for n, entry in self._named.entries.items() if not n.startswith(prefixes)}

    def meshes(self) -> dict[str, Any]:
        return {name: entry.device_mesh for name, entry in self._named.entries.items()}

    def own_names(self, name: str) -> Collection[str]:
        return (
            self._map.index_map[name].origins if self._map and name in self._map.index_map else ()
        )

    def bind(self, catalog: Catalog, is_kept: Callable[[str], bool]) -> Prepared:
        named, optimizers = self._named, self._listing.optimizers
        for prefix, optimizer in optimizers.items():
            optimizer.expect(under(prefix, catalog))
        if optimizers:
            named.list_again()
        entries = self._entries()
        self.changes = []
        self.ties, self.unwritten = named.ties, self._unlisted(is_kept)
        self.not_needed = [p + n for p, one in optimizers.items() for n in one.lists_of_names()]
        self._map = mapped = self._mapped(catalog)
        if mapped:
            self.ties, self.used, self.changes = mapped.ties, mapped.used, mapped.changes
            self.passed_over = mapped.passed_over
            self.unwritten = [*self.unwritten, *mapped.unwritten]
            self.not_needed = [*self.not_needed, *mapped.not_needed]
        for name, info in catalog.items():
            entry = entries.get(next(iter(self.own_names(name)), name))
            if info.is_value and isinstance(entry, ValueEntry):
                entry.resize(info.shape[0])
        prepared = self._prepared(entries)
        self.names: set[str] = {
            *entries,
            *prepared.entries,
            *(one.names[0] for one in self.unwritten),
        }
        for prefix, buffers in self._buffers.items():
            self.names |= {prefix + name for name in buffers.names}
            self.changes = [
                *self.changes,
                *(f"{prefix}{n} <- transformers" for n in buffers.values),
            ]
        named.release()
        return prepared

    def _unlisted(self, is_kept: Callable[[str], bool]) -> list[Unwritten]:
        """Return the tensors of the modules that are in no state dict, and cannot be computed."""
        unwritten = []
        for prefix, module in self._listing.modules.items():
            from .computed_buffers import ComputedBuffers
            from .modules import unlisted_tensors

            if prefix not in self._buffers:  # before the module is given memory
                self._buffers[prefix] = ComputedBuffers(module, prefix, is_kept)
            buffers = self._buffers[prefix]
            for name, problem in unlisted_tensors(module, self._named.entries):
                if name not in buffers.values:
                    unwritten.append(Unwritten((prefix + name,), problem))
        return unwritten

    def _mapped(self, catalog: Catalog) -> "DestinationMap | None":
        """Return the views that take the catalog's tensors, or None if the entries do that."""
        entries, models = self._named.entries, self._named.models()
        is_split = any(catalog[name].unsplit for name in entries.keys() & catalog.keys())
        if not (self._listing.conversions or models or is_split):
            return None
        from .conversions.destinations import DestinationMap
        from .conversions.index_map import Result

        signatures, index_map = dict(self._signatures), dict(self._converted)
        for name, sketch in sketches_of(self._unconverted(), "dst", self._peers.rank).items():
            offered = catalog[name].shape if name in catalog else ()
            shape = offered if sketch.shape is None else sketch.shape
            signatures[name] = shape, sketch.dtype or "float32"
            index_map[name] = Result.unchanged(name, *signatures[name])
        mapped = DestinationMap(index_map, signatures, entries, self._named.ties, catalog)
        mapped.count_elements(tuple(self._listing.conversions))
        for prefix, (model, names) in models.items():
            mapped.take_checkpoint(prefix, model, dict.fromkeys(names))
        mapped.place(self._peers)
        return mapped

    def replaced(self) -> list[str]:
        return self._named.replaced()

    def current(self, fresh: Any = None) -> Prepared:
        return self._prepared(self._named.current(fresh))

    def _prepared(self, held: Mapping[str, Entry]) -> Prepared:
        entries, last = self._map.apply(held) if self._map else (dict(held), None)
        steps = [last] if last else []
        steps += (entry.finish for entry in held.values() if entry.is_staged)
        steps += (buffers.install for buffers in self._buffers.values() if buffers.names)
        steps += self._named.take_last_steps()

        def finish() -> None:
            for step in steps:
                step()

        return Prepared(entries, finish=finish if steps else None)

    def can_allocate(self, name: str) -> bool:
        prefixes, entries = (*self._listing.modules, *self._listing.optimizers), self._named.entries
        own = (one for one in self.own_names(name) or (name,) if one in entries)
        on_meta = (one for one in own if any(map(is_meta, listed(entries[one].shards()))))
        return all(one.startswith(prefixes) and one not in self._listing.fixed for one in on_meta)

    def allocate(self, names: Collection[str], device: Any) -> None:
        """Allocate what has a source. Where only a part of a tensor has one, the rest is zeros."""
        own, partly = set(names), {name for one in self.unwritten for name in one.names}
        if self._map:  # which also has the tensors of which only other ranks get elements
            own = self._map.written
            partly |= self._map.kept
        for prefix, module in self._listing.modules.items():
            from .modules import allocate

            entries = {n: e for n, e in self._named.entries.items() if n.startswith(prefix)}
            tensors = [(e.value, name in partly) for name, e in entries.items() if name in own]
            allocate(module, tensors, device)
        self._named.list_again()  # some tensors may have been replaced
