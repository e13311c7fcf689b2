"""Decides which of a loader's writes can be replayed, and which tensors need the loader itself."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from ...executor import Extent, overlapping_pairs
from ...ir.errors import LimitError, ShardplanError
from ...ir.geometry.strided_copies import Copy, StridedView, source_boxes, split_shape
from ...ir.layout.boxes import Box
from ...ir.layout.layout import Shape
from ...pytorch.private.modules import local_tensor
from ..catalog import Catalog, TensorInfo
from ..entries import extent_of
from .recording import Recording

# Above this, as for a shuffle of single elements, a tensor is better sent whole.
_MOST_BOXES = 2**18


class Piece(NamedTuple):
    """One box of a recorded copy, or with no box a recorded fill. It keeps no tensor alive."""

    name: str | None
    write: int
    """The index of the write in its recording."""
    box: Box | None
    extent: Extent
    view: StridedView | None
    """Its part of the write's target, unless that is all of it."""

    def target_in(self, recording: Recording) -> Tensor:
        """Return its memory, from any recording with the same summary."""
        target = recording.writes[self.write].target
        if self.view is None:
            return target
        shape, strides, offset = self.view
        return target.as_strided(shape, strides, int(target.storage_offset()) + offset)


class Replay(NamedTuple):
    """What stands in for a call of a loader: fills, copies, more fills, and then a short call."""

    early_fills: list[Piece]
    copies: list[Piece]
    shapes: dict[str, Shape]
    """For each tensor that is copied, the shape in which its boxes are given."""
    late_fills: list[Piece]
    whole: list[str]
    """The tensors that cannot be traced, with which the loader itself is called."""
    needs_a_call: bool
    """Whether the loader itself must be called, even if with no tensor."""


def replay_of(
    recording: Recording, catalog: Catalog, record: Callable[[Collection[str]], Recording]
) -> Replay:
    """Work out how to do what a recorded call would. `record` traces a call with some tensors."""
    pieces, shapes, too_many = _pieces(recording, catalog)
    early, out_of_order = _order(pieces)
    whole = recording.untraceable | too_many | out_of_order | _of_mixed_dtypes(pieces, recording)
    needs_a_call = bool(whole or recording.refused or recording.replaced or recording.needs_all)
    needs_all = recording.needs_all
    while needs_a_call and not needs_all:
        short = record([name for name in catalog if name in whole])
        if whole and recording.refused and not (short.needs_all or _targets(short)):
            raise ShardplanError(
                "The loader writes nothing when it is called again, but tracing must call it "
                "more than once; have it keep no record between calls."
            )
        # Some loaders insist on every tensor, or do their last step only when they have had all.
        left_to_it = {extent_of(w.target) for w in recording.writes if w.name in whole}
        repeats_writes = _untraced(recording) | left_to_it <= set(_targets(short))
        needs_all = short.needs_all or not (
            repeats_writes and recording.read_back <= short.read_back
        )
        more = _overwritten_by(short, pieces)
        if more <= whole:
            break
        whole |= more
    if needs_all:
        whole, pieces = catalog.keys() - recording.passed_over, []
    kept = [(number, piece) for number, piece in enumerate(pieces) if piece.name not in whole]
    return Replay(
        early_fills=[piece for number, piece in kept if number in early],
        copies=[piece for _, piece in kept if piece.box],
        shapes=shapes,
        late_fills=[piece for number, piece in kept if not piece.box and number not in early],
        whole=[name for name in catalog if name in whole],
        needs_a_call=needs_a_call,
    )


def _pieces(
    recording: Recording, catalog: Catalog
) -> tuple[list[Piece], dict[str, Shape], set[str]]:
    """Split the writes into boxes. Also return their tensors' shapes, and those with too many.

    Of several writes to the same view, as for a tied weight, only the last is kept.
    """
    copies: dict[str, dict[int, Copy]] = defaultdict(dict)
    pieces: dict[int, list[Piece]] = defaultdict(list)
    for number, write in enumerate(recording.writes):
        if write.source is None or write.name is None:
            pieces[number].append(Piece(write.name, number, None, extent_of(write.target), None))
        elif write.target.numel():
            copies[write.name][number] = write.copy
    shapes, too_many, in_boxes = {}, set(), cache(_in_boxes)
    for name, own in copies.items():
        if (found := in_boxes(catalog[name], tuple(own.values()))) is None:
            too_many.add(name)
            continue
        shapes[name] = found[0]
        for number, boxes in zip(own, found[1], strict=True):
            target = recording.writes[number].target
            start, width = target.data_ptr(), target.element_size()
            for box, view in boxes:
                extent = Extent(start + view.offset * width, view.shape, view.strides, width)
                is_all = view == (target.shape, target.stride(), 0)
                pieces[number].append(Piece(name, number, box, extent, None if is_all else view))
    in_order = [piece for number in sorted(pieces) for piece in pieces[number]]
    last = {_memory(piece.extent): number for number, piece in enumerate(in_order)}
    return [in_order[number] for number in sorted(last.values())], shapes, too_many


def _in_boxes(
    info: TensorInfo, copies: Sequence[Copy]
) -> tuple[Shape, list[list[tuple[Box, StridedView]]]] | None:
    """Return a shape in which a tensor's copies are few boxes, and those. None means too many."""
    try:
        shape = split_shape(
            info.layout.shape, map(Copy.merged, copies if info.can_be_split else ())
        )
        boxes = [list(islice(source_boxes(copy, shape), _MOST_BOXES + 1)) for copy in copies]
    except LimitError:
        return None
    return (shape, boxes) if sum(map(len, boxes)) <= _MOST_BOXES else None


def _memory(extent: Extent) -> Hashable:
    """Return a value that is equal for two views of the same elements."""
    loops = Copy.between(*[StridedView(extent.shape, extent.strides)] * 2).merged().axes
    return extent.address, loops, extent.width


def _order(pieces: Sequence[Piece]) -> tuple[set[int], set[str]]:
    """Return the fills that must precede the copies, and the tensors whose copies overlap."""
    early: set[int] = set()
    out_of_order: set[str] = set()
    for first, second in sorted(overlapping_pairs([p.extent for p in pieces]), reverse=True):
        if pieces[second].box or second in early:
            if pieces[first].box:
                out_of_order.update(filter(None, (pieces[first].name, pieces[second].name)))
            else:
                early.add(first)
    return early, out_of_order


def _of_mixed_dtypes(pieces: Iterable[Piece], recording: Recording) -> set[str]:
    kinds = defaultdict(set)
    for piece in pieces:
        if piece.box and piece.name:
            target = recording.writes[piece.write].target
            kinds[piece.name].add((target.dtype, target.device))
    return {name for name, own in kinds.items() if len(own) > 1}


def _overwritten_by(short: Recording, pieces: Iterable[Piece]) -> set[str]:
    """Name the tensors whose writes share memory with those of another call of the loader."""
    named = [(piece.name, piece.extent) for piece in pieces if piece.name]
    pairs = overlapping_pairs([extent for _, extent in named] + _targets(short))
    return {named[first][0] for first, second in pairs if first < len(named) <= second}


def _untraced(recording: Recording) -> set[Extent]:
    return {extent_of(local_tensor(one)) for one in (*recording.refused, *recording.replaced)}


def _targets(recording: Recording) -> list[Extent]:
    return [*(extent_of(write.target) for write in recording.writes), *_untraced(recording)]
