"""A plan as one HTML page that needs nothing else."""

import json
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np

from ..ir.dtypes import DTYPES
from ..ir.geometry.columns import Ints, total
from ..ir.geometry.index_sets import IndexSet
from ..ir.layout.layout import Layout, shard_table
from ..ir.steps import Buffer
from . import facts
from .comparison import HEADER, OURS, Comparison, has_floor, notes_on, rows_of, verdict
from .model import PlanView, TensorGroup, shape_text
from .svg import HATCH, SIDE, Picture, titles_of
from .units import counted, duration, size

_MOST_DRAWN, _MOST_LISTED = 8, 40
_MOST_BARS = 120


def html_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        padded = [*cells, *[""] * (len(header) - len(cells))]
        sides = ["left"] * text_columns + ["right"] * len(header)
        parts = (
            f'<{tag} style="text-align:{side}">{escape(cell)}</{tag}>'
            for cell, side in zip(padded, sides, strict=False)
        )
        return f"<tr>{''.join(parts)}</tr>"

    head = f"<thead>{row(header, 'th')}</thead>" * any(header)
    return f"<table>{head}<tbody>{''.join(row(cells, 'td') for cells in rows)}</tbody></table>"


def paragraphs(lines: Iterable[str]) -> str:
    return "".join(f"<p>{escape(line)}</p>" for line in lines)


def plan_page(view: PlanView, tensor_groups: Sequence[TensorGroup], comparison: Comparison) -> str:
    sides, (title, *ends), (header, *totals) = view.sides, facts.heading(view), facts.totals(view)
    data = {
        "sides": [
            {"name": name, "short": str(members[0]), "nodes": nodes}
            for name, members, nodes in zip(sides.names, sides.members, sides.nodes, strict=True)
        ],
        "areRanks": sides.are_ranks,
        "width": SIDE,
        "whole": _traffic(view.traffic(view.volumes, sides)),
        "families": [_tensor_group(view, tensors) for tensors in tensor_groups[:_MOST_DRAWN]],
    }
    listed = html_table(facts.GROUP_HEADER, map(facts.group_row, tensor_groups[:_MOST_LISTED]), 4)
    if rest := sum(len(tensors.names) for tensors in tensor_groups[_MOST_LISTED:]):
        listed += paragraphs([f"And {counted(rest, 'cheaper tensor')}."])
    if len(tensor_groups) > _MOST_DRAWN:
        listed += paragraphs(
            [f"The first {_MOST_DRAWN} can be picked. Draw any other with --tensor NAME."]
        )
    assets = files(__package__) / "assets"
    page, style, script = (
        (assets / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    return Template(page).substitute(
        style=style,
        script=script,
        hatch=HATCH,
        title=escape(title),
        ends=paragraphs(ends),
        verdict=paragraphs(verdict(comparison)),
        totals=html_table(header, totals) + paragraphs(facts.on_the_floor(view)),
        hide_tensors="" if view.has_many else "hidden",
        tensors=listed * view.has_many,
        pace=paragraphs(facts.pace(view)),
        memory=_memory(view),
        routes=_route_bars(comparison)
        + html_table(HEADER, rows_of(comparison))
        + paragraphs(notes_on(comparison)),
        assumptions=paragraphs([facts.bottleneck(view)])
        + html_table(("", ""), facts.assumptions(view.plan.topology), 2),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _tensor_group(view: PlanView, tensors: TensorGroup) -> dict[str, Any]:
    layouts, titles = [buffer.layout for buffer in tensors.buffers], titles_of(tensors)
    picture = Picture(layouts, 16 if view.has_many else 24)
    states: list[dict[str, Any]] = [
        {
            "title": title,
            "layout": facts.spelt(tensors)[number],
            "placed": facts.placed(buffer.layout),
            "pending": bool(shard_table(buffer.layout).op),
            "svg": picture.draw(number),
            "held": _held(view, picture, buffer.layout),
            "holds": _holds(view, buffer),
        }
        for number, (title, buffer) in enumerate(zip(titles, tensors.buffers, strict=True))
    ]
    for state, step_view in zip(states[1:], tensors.step_views, strict=False):
        state["step"] = {
            "kind": step_view.kind,
            "cost": f"{size(step_view.total_bytes)}, {duration(step_view.seconds)}",
            "traffic": _traffic(view.traffic(step_view.volumes, view.sides)),
        }
    table = paragraphs([facts.IDLE])
    if rows := facts.step_rows(tensors):
        calls = facts.how_steps_run(tensors)
        table = html_table(facts.STEP_HEADER, rows, 4) + paragraphs(
            calls and [*calls, facts.ON_NCCL]
        )
    return {
        "title": f"{tensors.title}: {len(tensors.names):,} x {tensors.form}" * view.has_many,
        "count": len(tensors.names),
        "height": round(picture.height),
        "cells": [[round(number, 1) for number in cell] for cell in picture.cells],
        "colours": picture.colours,
        "notes": picture.notes(titles) + facts.glossary(facts.spelt(tensors)),
        "table": table,
        "states": states,
    }


def _held(view: PlanView, picture: Picture, layout: Layout) -> list[str]:
    """For each side, a bit for each cell that it holds any of, in hex."""
    table, bits = shard_table(layout), np.packbits(picture.grid.held(layout), axis=1)
    side = view.sides.of[table.rank[table.live]]
    return [np.bitwise_or.reduce(bits[side == n]).tobytes().hex() for n in range(view.sides.count)]


def _holds(view: PlanView, buffer: Buffer) -> list[str]:
    table, sides = shard_table(buffer.layout), view.sides
    side = sides.of[table.rank]
    held = total(side, table.size * DTYPES[buffer.dtype].size, sides.count).tolist()
    texts = []
    for number in range(sides.count):
        rows = table.live[side[table.live] == number].tolist()
        what = counted(len(rows), "shard")
        if len(rows) == 1:
            index = ", ".join(map(_indices, table.region(rows[0])))
            what = f"{shape_text(table.shape(rows[0]))} at [{index}]"
        summands = f", as summands of a {table.op}" if table.op else ""
        texts.append(f"{what} ({size(held[number])}{summands})" if rows else "nothing")
    return texts


def _indices(indices: IndexSet) -> str:
    runs = [span.whole for span in indices[:4]]
    stretches = [
        f"{run.start + n * run.stride}:{run.start + n * run.stride + run.length}"
        for run in runs
        for n in range(min(run.blocks, 4))
    ]
    return " & ".join(stretches[:3] + ["..."] * (len(stretches) > 3))


def _traffic(matrix: Ints) -> dict[str, Any]:
    """Few amounts differ, so cells are places in a list of them."""
    amounts, cells = np.unique(matrix, return_inverse=True)
    return {
        "bytes": amounts.tolist(),
        "texts": list(map(size, amounts.tolist())),
        "cells": cells.reshape(matrix.shape).tolist(),
        "sent": list(map(size, matrix.sum(axis=1).tolist())),
        "received": list(map(size, matrix.sum(axis=0).tolist())),
    }


def _bar(name: str, share: float, figure: str, kind: str = "") -> str:
    return (
        f'<span>{escape(name)}</span><span class="track"><i class="{kind}" '
        f'style="width:{100 * share:.2f}%"></i></span><span>{escape(figure)}</span>'
    )


def _route_bars(comparison: Comparison) -> str:
    times = {name: route.cost.seconds for name, route in comparison.routes.items() if route}
    if has_floor(comparison.plan):
        times["floor"] = comparison.plan.floor.seconds
    bars = (
        _bar(name, seconds / (max(times.values()) or 1), duration(seconds), "ours" * (name == OURS))
        for name, seconds in times.items()
    )
    return f'<div class="bars">{"".join(bars)}</div>'


def _memory(view: PlanView) -> str:
    limit, stated = view.plan.memory_limit, view.plan.cost.scratch_bytes
    peaks = [int(phase.scratch.max()) for phase in view.timeline]
    most = max(limit or 0, stated, *peaks, 1)
    bars = _bar("whole plan", stated / most, size(stated), "ours")
    bars += _bar("limit", (limit or 0) / most, "none" if limit is None else size(limit), "limit")
    chart = ""
    if len(peaks) > 1:
        merged = [int(part.max()) for part in np.array_split(peaks, min(len(peaks), _MOST_BARS))]
        columns = (
            f'<i style="height:{100 * n / most:.1f}%" title="{size(n)}"></i>' for n in merged
        )
        top = f"the top is {'the limit, ' * (most == limit)}{size(most)}"
        chart = f'<div class="phases{" limited" * (most == limit)}">{"".join(columns)}</div>'
        chart += paragraphs([f"Each of {len(peaks):,} phases, from first to last; {top}."])
    return f'<div class="bars">{bars}</div>{chart}'
