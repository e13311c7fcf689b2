"""What the page's script draws from: pictures, shard tables and routings.

Pairs of ranks are too many to list, so the script works a rank's peers out from the routings.
"""

import base64
import json
import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..ir.dtypes import DTYPES
from ..ir.geometry.columns import Ints, in_order, ints, key, places_in
from ..ir.geometry.shard_table import ShardTable
from ..ir.layout.layout import Layout, shard_table
from ..planner import Volume
from . import facts
from .holdings import whole_shards
from .model import PlanView, TensorGroup
from .sides import Sides
from .svg import SIDE, Picture, titles_of
from .units import printable

Data = dict[str, Any]
# Kinds of tensor are drawn until their ranks add up to this, within the two counts.
_RANKS_DRAWN, _FEWEST_DRAWN, _MOST_DRAWN = 2**16, 8, 48


class PageData:
    """Collects the data. Columns, tables and routes are each stored once, and used by number."""

    def __init__(self, sides: Sides) -> None:
        self.sides = sides
        self._lists: dict[str, list[Any]] = {"columns": [], "tables": [], "routes": []}
        self._numbers: dict[tuple[str, Hashable], int] = {}
        self._shards: dict[Layout, ShardTable] = {}

    def _store(self, name: str, alike: Hashable, entry: Any) -> int:
        self._numbers[name, alike] = len(self._lists[name])
        self._lists[name].append(entry)
        return self._numbers[name, alike]

    def column(self, values: Ints) -> int:
        """Store each entry's difference from the one before, which on a mesh compresses well."""
        own = ints(values).ravel()
        known = self._numbers.get(("columns", alike := own.tobytes()))
        return (
            self._store("columns", alike, np.diff(own, prepend=0).tolist())
            if known is None
            else known
        )

    def table(self, table: ShardTable) -> int:
        if (known := self._numbers.get(("tables", table))) is not None:
            return known
        entry = {
            "rank": self.column(table.rank),
            "live": self.column(table.live),
            "sets": [self.column(own) for own in table.sets.T],
            "ranges": [list(map(self.column, own.ranges.T)) for own in table.partitions],
            "op": table.op,
        }
        return self._store("tables", table, entry)

    def route(self, view: PlanView, volume: Volume, is_drawn: bool) -> int:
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
            "matrix": self.column(view.traffic({volume: 1}, self.sides)) if is_drawn else None,
        }
        return self._store("routes", (volume, is_drawn), entry)

    def state(self, title: str, spelt: str, layout: Layout, dtype: str | None) -> Data:
        mesh = layout.mesh
        if layout not in self._shards:
            self._shards[layout] = whole_shards(layout)
        return {
            "title": title,
            "layout": str(layout),
            "spelt": spelt,
            "placed": facts.placed(layout, None),
            "table": self.table(self._shards[layout]),
            # Where boxes overlap, this cuts them into parts that do not.
            "parts": self.table(shard_table(layout)),
            "width": dtype and DTYPES[dtype].size,
            "axes": mesh
            and mesh.names
            and list(zip(map(printable, mesh.names), mesh.shape, strict=True)),
        }

    def packed(self, kinds: Sequence[Data], ranks: Ints, **more: Any) -> str:
        """Return all the data as JSON, deflated, in base64."""
        sides = self.sides
        data = more | {
            "kinds": kinds,
            "width": SIDE,
            "ranks": self.column(ranks),
            "sideOf": self.column(sides.of),
            "areRanks": sides.are_ranks,
            "sides": [
                {"name": name, "first": int(members[0]), "nodes": nodes[:2]}
                for name, members, nodes in zip(
                    sides.names, sides.members, sides.nodes, strict=True
                )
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
    data = PageData(Sides(ranks, np.zeros(ranks[-1] + 1, np.int64)))
    kind = {
        "names": [""],
        "variantOf": [0],
        "variants": [[]],
        "steps": [],
        "states": [data.state("layout", str(layout), layout, dtype)],
        "picture": _picture([layout], [""], 24),
    }
    return data.packed([kind], ranks, rank=rank, query="")


def plan_data(view: PlanView, tables: Sequence[str], query: str | None, rank: int | None) -> str:
    """Pack a plan. `tables` has the HTML of the steps of each of its groups of tensors."""
    data, groups = PageData(view.sides), view.tensor_groups
    asked = {tensors.names[0] for tensors in view.select(query)} if query else set()
    first = sorted(groups, key=lambda tensors: asked.isdisjoint(tensors.names))
    most = min(max(_RANKS_DRAWN // len(view.participants), _FEWEST_DRAWN), _MOST_DRAWN)
    drawn = set(map(id, first[:most]))
    kinds = [
        _kind(view, data, tensors, id(tensors) in drawn) | {"table": table}
        for tensors, table in zip(groups, tables, strict=True)
    ]
    return data.packed(
        kinds,
        view.participants,
        rank=rank,
        query=printable(query or ""),
        isModel=view.has_many,
        node=data.column(view.node) if view.has_nodes else None,
        whole=data.column(view.traffic(view.volumes, view.sides)),
    )


def _kind(view: PlanView, data: PageData, tensors: TensorGroup, is_drawn: bool) -> Data:
    """Describe tensors that travel alike. A variant is the routes and the time of each step."""
    titles, spelt = titles_of(tensors), facts.spelt(tensors)
    variants: dict[Hashable, int] = {}
    variant_of = []
    for name in tensors.names:
        variant = tuple(
            (
                tuple(data.route(view, view.priced.volume(one), is_drawn) for one in own),
                view.seconds_of_a_move(number),
            )
            for number, own in view.reshards[name].items()
        )
        variant_of.append(variants.setdefault(variant, len(variants)))
    picture = None
    if is_drawn:
        picture = _picture(
            [one.layout for one in tensors.buffers], titles, 16 if view.has_many else 24
        )
        picture["notes"] += facts.glossary(spelt)
    return {
        "title": view.title_of(tensors),
        "form": tensors.form,
        "names": list(map(printable, tensors.names)),
        "variantOf": variant_of,
        "variants": list(variants),
        "steps": [step.title for step in tensors.step_views],
        "states": [
            data.state(title, text, buffer.layout, buffer.dtype)
            for title, text, buffer in zip(titles, spelt, tensors.buffers, strict=True)
        ],
        "picture": picture,
    }
