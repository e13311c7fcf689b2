"""Draws layouts and plans as SVG. A block of the tensor keeps its colour from step to step."""

import colorsys
import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

import numpy as np

from ..ir.geometry.columns import Floats
from ..ir.layout.layout import Layout
from . import facts
from .grid import Grid, Owners, index_text, legend
from .model import PlanView, TensorGroup
from .units import counted, duration, shape_text, size

SIDE = 220
_GAP, _MARGIN, _CAPTION, _LINE = 140, 18, 14, 17
_PANELS_IN_A_ROW, _MOST_GROUPS = 3, 4
_FONT = 'font-family="system-ui,sans-serif"'
# A picture paints its background, so it looks the same on light and dark pages.
_INK, _FAINT, _PAPER, _NOBODY = "#1c2128", "#57606a", "#ffffff", "#e8eaed"
HATCH = (
    '<defs><pattern id="pending" width="7" height="7" patternUnits="userSpaceOnUse" '
    f'patternTransform="rotate(45)"><path d="M1 0V7" stroke="{_INK}" opacity=".22" '
    'stroke-width="2"/></pattern></defs>'
)
Rect = tuple[float, float, float, float]


class Tile(NamedTuple):
    """A rectangle of cells with the same owners. `box` is in tensor indices, `rect` in pixels."""

    owners: Owners
    box: list[tuple[int, int]]
    rect: Rect


class Picture:
    """Draws one tensor in each of several layouts, on a shared grid that is `SIDE` pixels wide."""

    def __init__(self, layouts: Sequence[Layout], bands: int = 24) -> None:
        self.grid = grid = Grid(layouts, bands, bands, elide=False)
        self.owners = [grid.owners(layout) for layout in layouts]
        # Colour by the source's shards. If it has only one, use a layout that has several.
        varied = (n for n in (0, -1, *range(len(layouts))) if len(_blocks(self.owners[n])) > 1)
        self.coloured_by = next(varied, 0) % len(layouts)
        blocks = _blocks(self.owners[self.coloured_by])
        self.colours = [
            _colour(blocks[cell.regions], len(blocks)) if cell.regions else _NOBODY
            for cell in self.owners[self.coloured_by]
        ]

        facets = list(grid.facets())
        across = math.ceil(math.sqrt(len(facets)))
        caption = _CAPTION * (len(facets) > 1)
        width = (SIDE - 8 * (across - 1)) / across
        height = width - caption if grid.down is not None else width / 4
        self.height = -(-len(facets) // across) * (height + caption + 8) - 8
        self.size = len(grid.bands(grid.down)), len(grid.bands(grid.across))
        self.cells: list[Rect] = []
        self.captions = []
        for number, facet in enumerate(facets):
            left = number % across * (width + 8)
            top = number // across * (height + caption + 8) + caption
            self.captions.append((left, top - 3, facet))
            down, along = _spans(grid, grid.down, height), _spans(grid, grid.across, width)
            self.cells += [
                (left + x, top + y, w, h) for (y, h), (x, w) in itertools.product(down, along)
            ]

    def draw(self, index: int, most_ranks: int | None = 64) -> str:
        """Return the SVG elements for layout number `index`."""
        paths: dict[str, str] = {}
        for colour, (x, y, w, h) in zip(self.colours, self.cells, strict=True):
            paths[colour] = f"{paths.get(colour, '')}M{x:.1f} {y:.1f}h{w:.2f}v{h:.2f}h-{w:.2f}z"
        parts = [
            f'<path d="{d}" fill="{colour}" shape-rendering="crispEdges"/>'
            for colour, d in paths.items()
        ]
        for owners, box, (x, y, w, h) in self.tiles(index):
            fill = "url(#pending)" if "+" in owners.marks else "transparent"
            thickness = 1.5 if min(w, h) > 16 else 0.5
            parts.append(
                f'<rect x="{x:.1f}" y="{y:.1f}" width="{w:.1f}" height="{h:.1f}" '
                f'fill="{fill}" fill-opacity="{int("+" in owners.marks)}" stroke="{_INK}" '
                f'stroke-width="{thickness}">'
                f"<title>{index_text(box)} {owners.text(most_ranks)}</title></rect>"
            )
            words = owners.short(max(int(w / 6), 13))
            parts.append(_label(words, x + w / 2, y + h / 2, w, h))
        parts += (_text(x, y, words, 10, "currentColor") for x, y, words in self.captions if words)
        return "".join(parts)

    def tiles(self, index: int) -> Iterator[Tile]:
        """Merge neighbouring cells with the same owners into tiles, for layout number `index`."""
        owners = self.owners[index]
        rows, columns = self.size
        numbers: dict[Owners, int] = {}
        labels = [numbers.setdefault(cell, len(numbers)) for cell in owners]
        unjoined = np.array(labels).reshape(-1, rows, columns)
        for cell, (facet, row, column) in enumerate(np.ndindex(unjoined.shape)):
            if (label := unjoined[facet, row, column]) < 0:
                continue
            wide = int((unjoined[facet, row, column:] == label).cumprod().sum())
            below = unjoined[facet, row:, column : column + wide]
            high = int((below == label).all(axis=1).cumprod().sum())
            unjoined[facet, row : row + high, column : column + wide] = -1
            x, y, _, _ = self.cells[cell]
            last = self.cells[corner := cell + (high - 1) * columns + wide - 1]
            rect = x, y, last[0] + last[2] - x, last[1] + last[3] - y
            yield Tile(owners[cell], self.grid.box(cell, corner), rect)

    def notes(self, titles: Sequence[str]) -> list[str]:
        """Return the lines that explain how to read the picture. `titles` name its layouts."""
        grid = self.grid
        axes = {grid.down: "down", grid.across: "across"}
        ways = [f"dim {dim} runs {way}" for dim, way in axes.items() if dim is not None]
        first = "; ".join(["Each tile lists its ranks, on hover if it is small", *ways]) + "."
        if len(self.owners) > 1 and len(set(self.colours)) > 1:
            first += f" Blocks keep the colours of their tiles {_when(titles[self.coloured_by])}."
        if any(_widths(grid, d).tolist() != [b - a for a, b in grid.bands(d)] for d in axes):
            first += " Thin bands are drawn wider than they are."
        return [first, *legend([cell for owners in self.owners for cell in owners])]


def _when(title: str) -> str:
    return title if title.startswith("after") else f"in the {title}"


def _blocks(owners: Sequence[Owners]) -> dict[tuple[int, ...], int]:
    """Give a colour number to each distinct set of regions that a cell overlaps."""
    return {regions: n for n, regions in enumerate(sorted({cell.regions for cell in owners}))}


def _widths(grid: Grid, dim: int | None) -> Floats:
    """Return the relative widths of a dim's bands, with thin ones widened to be visible."""
    sizes = np.array([stop - start for start, stop in grid.bands(dim)], float)
    shows_a_pattern = dim is not None and grid.is_strided[dim] and len(sizes) > 8
    return sizes.clip(min=max(float(sizes.mean()) * (0.9 if shows_a_pattern else 1 / 3), 1))


def _spans(grid: Grid, dim: int | None, length: float) -> list[tuple[float, float]]:
    """Return the offset and width in pixels of each band of a dim."""
    sizes = _widths(grid, dim)
    sizes *= length / sizes.sum()
    return list(zip((sizes.cumsum() - sizes).tolist(), sizes.tolist(), strict=True))


def _colour(number: int, count: int) -> str:
    lightness = 0.8 if number % 2 or count > 24 else 0.7
    shares = colorsys.hls_to_rgb((0.58 + number / count) % 1, lightness, 0.62)
    return "#" + "".join(f"{round(share * 255):02x}" for share in shares)


def _label(words: str, x: float, y: float, width: float, height: float) -> str:
    """Return text centred in a tile, rotated if that fits better, or "" if too small to read."""
    upright, turned = (
        min(14, a / (0.62 * len(words)), b * 0.9) for a, b in ((width, height), (height, width))
    )
    font = max(upright, turned) if upright < 9 and height > width else upright
    turn = f' transform="rotate(-90 {x:.1f} {y:.1f})"' * (font != upright)
    text = _text(x, y + font * 0.35, words, font, _INK, f' text-anchor="middle"{turn}')
    return text if font >= 6.5 else ""


def _text(x: float, y: float, words: str, font: float, fill: str = _INK, more: str = "") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}"'
    return f'<text {place} font-size="{font:.1f}" fill="{fill}"{more}>{escape(words)}</text>'


class _Sheet:
    """An SVG document to which text and rows of pictures are added from the top down."""

    def __init__(self, panels: int) -> None:
        panels = max(2, min(panels, _PANELS_IN_A_ROW))
        self.width = 2 * _MARGIN + panels * SIDE + (panels - 1) * _GAP
        self.top, self.parts = float(_MARGIN), list[str]()

    def write(self, text: str, *, bold: bool = False) -> None:
        for line in textwrap.wrap(text, int((self.width - 2 * _MARGIN) / (8.4 if bold else 6.7))):
            style = (14, _INK, ' font-weight="600"') if bold else (12, _FAINT, "")
            self.parts.append(_text(_MARGIN, self.top + 12, line, *style))
            self.top += _LINE

    def add_panels(
        self, picture: Picture, titles: Sequence[str], arrows: Sequence[Sequence[str]]
    ) -> None:
        """Add a picture's layouts with arrows between them. Each new row repeats the last panel."""
        high = max(picture.height, 104 * bool(arrows))  # room for the words on an arrow
        for first in range(0, max(len(titles) - 1, 1), _PANELS_IN_A_ROW - 1):
            self.top += 26
            for place, index in enumerate(range(first, min(first + _PANELS_IN_A_ROW, len(titles)))):
                left, middle = _MARGIN + place * (SIDE + _GAP), self.top + high / 2
                title = textwrap.shorten(titles[index], 44, placeholder=" ...")
                self.parts.append(_text(left, self.top - 7, title, 12, _INK))
                drawn = picture.draw(index)
                self.parts.append(f'<g transform="translate({left} {self.top})">{drawn}</g>')
                if place:
                    self._arrow(left - _GAP, middle, arrows[index - 1])
            self.top += high + 10

    def _arrow(self, left: float, middle: float, words: Sequence[str]) -> None:
        self.parts.append(
            f'<path d="M{left + 12} {middle}h{_GAP - 24}m-7 -5l7 5l-7 5" '
            f'fill="none" stroke="{_INK}"/>'
        )
        for drop, line, fill in zip(
            (-24, -9, 18, 33, 48), words, (_INK, _INK, *[_FAINT] * 3), strict=False
        ):
            font = min(12, _GAP / (0.6 * len(line) or 1))
            text = _text(left + _GAP / 2, middle + drop, line, font, fill, ' text-anchor="middle"')
            self.parts.append(text * bool(line))

    def svg(self) -> str:
        height = math.ceil(self.top + _MARGIN)
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {self.width} {height}" '
            f'width="{self.width}" height="{height}" color="{_FAINT}" {_FONT}>{HATCH}'
            f'<rect width="100%" height="100%" rx="8" fill="{_PAPER}"/>'
            f"{''.join(self.parts)}</svg>\n"
        )


def layout_svg(layout: Layout) -> str:
    sheet, picture = _Sheet(1), Picture([layout])
    sheet.write(f"{shape_text(layout.shape)} as {facts.layout_text(layout)}", bold=True)
    sheet.top -= _LINE
    sheet.add_panels(picture, [""], [])
    for note in picture.notes([""]):
        sheet.write(note)
    return sheet.svg()


def plan_svg(view: PlanView, tensor_groups: Sequence[TensorGroup], summary: Sequence[str]) -> str:
    """Draw the layouts that each group of tensors passes through, below the `summary` lines."""
    shown = tensor_groups[: view.limit(_MOST_GROUPS)]
    sheet, notes = _Sheet(max(len(tensors.buffers) for tensors in shown)), []
    title, *ends = facts.heading(view)
    sheet.write(title, bold=True)
    for line in (" ".join(ends), *summary, *facts.overlap_notes(view), facts.memory_note(view)):
        sheet.write(line)
    for tensors in shown:
        layouts, titles = [buffer.layout for buffer in tensors.buffers], tensors.buffer_titles
        if view.has_many:
            sheet.top += 10
            sheet.write(view.caption_of(tensors), bold=True)
        arrows = [
            (
                *(("", s.kind) if s.title == s.kind else (s.kind, s.title[len(s.kind) + 1 :])),
                size(s.total_bytes),
                f"{duration(s.seconds)} predicted",
                f"in {counted(s.rounds, 'round')}" * (s.rounds > 1),
            )
            for s in tensors.step_views
        ]
        picture = Picture(layouts)
        named = list(map("{}: {}".format, titles, tensors.layout_texts))
        sheet.add_panels(picture, named, arrows or [("", "no step")])
        notes += picture.notes(titles)
    notes += facts.left_out(tensor_groups[len(shown) :], "drawn")
    for note in dict.fromkeys(notes):
        sheet.write(note)
    return sheet.svg()
