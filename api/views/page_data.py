"""Builds the data that the page's script draws from: pictures, shard tables and routings.

There are too many pairs of ranks to list, so the script computes a rank's peers from the routings.
"""

import base64
import json
import zlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ir.dtypes import DTYPES
from ..ir.geometry.columns import Ints, in_order, ints, key, places_in
from ..ir.geometry.shard_table import ShardTable
from ..ir.layout.layout import Layout, shard_table
from ..ir.schedule import Reshard
from ..planner import Volume
from . import facts
from .glossary import in_words
from .model import PlanView, RankBins, TensorGroup, whole_shards
from .svg import SIDE, Picture
from .units import groups_text, printable, ranks_title

Data = dict[str, Any]
# Tensor groups get pictures until their ranks add up to the first number. The other two bound how
# many groups that is.
_RANKS_DRAWN, _FEWEST_DRAWN, _MOST_DRAWN = 2**16, 8, 48


class PageData:
    """Collects the page's data. Each array, table and route is stored once and used by index."""

    def __init__(self, bins: RankBins) -> None:
        self.bins = bins
        self._lists: dict[str, list[Any]] = {"columns": [], "tables": [], "routes": []}
        self._numbers: dict[tuple[str, Hashable], int] = {}
        self._shards: dict[Layout, ShardTable] = {}

    def _store(self, name: str, identity: Hashable, entry: Any) -> int:
        self._numbers[name, identity] = len(self._lists[name])
        self._lists[name].append(entry)
        return self._numbers[name, identity]

    def column(self, values: Ints) -> int:
        """Store an array and return its index. It is delta-encoded, which compresses well."""
        flat = ints(values).ravel()
        known = self._numbers.get(("columns", content := flat.tobytes()))
        if known is not None:
            return known
        return self._store("columns", content, np.diff(flat, prepend=0).tolist())

    def table(self, table: ShardTable) -> int:
        """Store a shard table and return its index."""
        if (known := self._numbers.get(("tables", table))) is not None:
            return known
        entry = {
            "rank": self.column(table.rank),
            "live": self.column(table.live),
            "sets": list(map(self.column, table.sets.T)),
            "ranges": [list(map(self.column, dim.ranges.T)) for dim in table.partitions],
            "op": table.op,
        }
        return self._store("tables", table, entry)

    def route(self, volume: Volume, is_drawn: bool) -> int:
        """Store what the script needs to find a reshard's senders, and return its index."""
        if (known := self._numbers.get(("routes", (volume, is_drawn)))) is not None:
            return known
        routing = volume.routing
        turn = routing.dst_turn - routing.rotation
        on_node = key(routing.dst_key, routing.node[routing.dst_rank])
        columns = {
            "srcRow": routing.src_row,
            "srcKey": routing.src_key,
            "replicaSet": routing.src_replica_set,
            "canSend": routing.source.can_send[routing.src_row],
            "dstRow": routing.dst_row,
            "dstKey": routing.dst_key,
            "turn": turn,
            "turnOnNode": places_in(in_order(key(on_node, turn)), on_node),
            "node": routing.node,
        }
        entry = {
            "columns": {name: self.column(ints(values)) for name, values in columns.items()},
            "source": self.table(routing.source),
            "target": self.table(routing.target),
            "rotation": routing.rotation,
            "adjoint": volume.adjoint,
            "width": volume.wire.size,
            "bytes": volume.total_bytes,
            "loads": [self.column(volume.sent), self.column(volume.received)],
            "matrix": self.column(self.bins.traffic({volume: 1})) if is_drawn else None,
        }
        return self._store("routes", (volume, is_drawn), entry)

    def state(self, title: str, text: str, layout: Layout, dtype: str | None) -> Data:
        """Describe one layout that a tensor passes through. `text` is how the page shows it."""
        mesh = layout.mesh
        if layout not in self._shards:
            self._shards[layout] = whole_shards(layout)
        return {
            "title": title,
            "layout": str(layout),
            "spelt": text,
            "placed": facts.layout_text(layout, None),
            "meaning": in_words(layout),
            "table": self.table(self._shards[layout]),
            # The same shards, but with overlapping boxes cut into disjoint parts.
            "parts": self.table(shard_table(layout)),
            "width": dtype and DTYPES[dtype].size,
            "axes": mesh
            and mesh.names
            and list(zip(map(printable, mesh.names), mesh.shape, strict=True)),
        }

    def packed(self, kinds: Sequence[Data], ranks: Ints, **more: Any) -> str:
        """Return all the data as JSON, compressed with zlib and encoded in base64."""
        bins = self.bins
        data = more | {
            "kinds": kinds,
            "width": SIDE,
            "ranks": self.column(ranks),
            "sideOf": self.column(bins.of),
            "areRanks": bins.are_ranks,
            "sides": [
                {"name": ranks_title(group.tolist()), "first": int(group[0]), "nodes": nodes[:2]}
                for group, nodes in zip(bins.members, bins.nodes, strict=True)
            ],
        }
        text = json.dumps(data | self._lists, separators=(",", ":"))
        return base64.b64encode(zlib.compress(text.encode())).decode()


def _picture(layouts: Sequence[Layout], titles: Sequence[str], bands: int) -> Data:
    picture = Picture(layouts, bands)
    grid, numbers = picture.grid, range(len(layouts))
    return {
        "height": round(picture.height),
        "cells": [[round(number, 1) for number in cell] for cell in picture.cells],
        "colours": picture.colours,
        "order": grid.order,
        "edges": grid.edges,
        "notes": picture.notes(titles),
        "svgs": [picture.draw(number, most_ranks=6) for number in numbers],
        "tiles": [[(tile.owners.marks, tile.box) for tile in picture.tiles(n)] for n in numbers],
    }


def layout_data(layout: Layout, dtype: str | None, rank: int | None) -> str:
    ranks = np.sort(ints(layout.ranks))
    data = PageData(RankBins(ranks, np.zeros(ranks[-1] + 1, np.int64)))
    kind = {
        "names": [""],
        "variantOf": [0],
        "variants": [[]],
        "steps": [],
        "states": [data.state("layout", str(layout), layout, dtype)],
        "picture": _picture([layout], [""], 24),
    }
    return data.packed([kind], ranks, rank=rank, query="")


def plan_data(view: PlanView, query: str | None, rank: int | None) -> str:
    """Return a plan's packed data. The page opens on the tensors of `query`, and on `rank`."""
    data, groups = PageData(view.bins), view.tensor_groups
    asked = {tensors.names[0] for tensors in view.select(query)} if query else set()
    first = sorted(groups, key=lambda tensors: asked.isdisjoint(tensors.names))
    most = min(max(_RANKS_DRAWN // len(view.participants), _FEWEST_DRAWN), _MOST_DRAWN)
    drawn = set(map(id, first[:most]))
    kinds = [_kind(view, data, tensors, id(tensors) in drawn) for tensors in groups]
    return data.packed(
        kinds,
        view.participants,
        rank=rank,
        query=printable(query or ""),
        isModel=view.has_many,
        node=data.column(view.node) if view.has_nodes else None,
        whole=data.column(view.bins.traffic(view.volumes)),
    )


class _Step(NamedTuple):
    """One step of one tensor. Its time and scratch are those of that tensor moved alone."""

    routes: tuple[int, ...]
    seconds: float
    scratch: int
    groups: str
    call: str


def _step(view: PlanView, data: PageData, reshards: Sequence[Reshard], is_drawn: bool) -> _Step:
    place, alone = reshards[0].number - 1, view.priced.alone(reshards)
    step = view.plan.steps[place]
    return _Step(
        tuple(data.route(view.priced.volume(reshard), is_drawn) for reshard in reshards),
        alone.seconds,
        alone.scratch_bytes,
        groups_text(step.groups),
        facts.call_text(view.calls[place], step.rounds),
    )


def _kind(view: PlanView, data: PageData, tensors: TensorGroup, is_drawn: bool) -> Data:
    """Describe a tensor group, which the script calls a kind.

    Its tensors can still differ in their senders and step times. Each combination is a variant.
    """
    titles, texts = tensors.buffer_titles, tensors.layout_texts
    variants: dict[tuple[_Step, ...], int] = {}
    variant_of = []
    for name in tensors.names:
        variant = tuple(_step(view, data, own, is_drawn) for own in view.reshards[name].values())
        variant_of.append(variants.setdefault(variant, len(variants)))
    picture = None
    if is_drawn:
        layouts = [buffer.layout for buffer in tensors.buffers]
        picture = _picture(layouts, titles, 16 if view.has_many else 24)
    return {
        "title": view.title_of(tensors),
        "form": tensors.form,
        "names": list(map(printable, tensors.names)),
        "variantOf": variant_of,
        "variants": [[step._asdict() for step in variant] for variant in variants],
        "steps": [step.title for step in tensors.step_views],
        "states": [
            data.state(title, text, buffer.layout, buffer.dtype)
            for title, text, buffer in zip(titles, texts, tensors.buffers, strict=True)
        ],
        "picture": picture,
    }
