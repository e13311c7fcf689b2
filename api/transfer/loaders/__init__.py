"""A loader as a destination: a function that takes (name, whole tensor) pairs into an engine."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...executor import dtype_name
from ...executor.arrays.torch import TORCH
from ...ir.caches import collector_paused
from ...ir.errors import ShardplanError, brief
from ...types import Loader
from ..catalog import Catalog
from ..destinations import Destination, Prepared
from ..entries import Entry, Views
from .coverage import names_in, unwritten
from .recording import Probed, Recording, call_loader, probe, record
from .replay import Piece, replay_of

logger = logging.getLogger("shardplan")


class LoaderDestination(Destination):
    """A destination given as a loader function, such as vLLM's `load_weights`.

    The loader is traced on meta tensors to find which boxes of each weight this rank copies. It is
    traced again at every run, since those boxes may change.
    """

    may_overlap = False  # tracing has found the overlaps, and whole tensors are new each time

    def __init__(
        self,
        loader: Loader,
        first: Callable[[], None] | None = None,
        last: Callable[[], None] | None = None,
    ) -> None:
        """`first` precedes the trace of each pull, and `last` ends each run."""
        self._given = self._loader = loader
        self._first, self._last = first, last

    def open(self) -> None:
        if self._first:
            self._first()

    def bind(self, catalog: Catalog, is_kept: Callable[[str], bool]) -> Prepared:
        self._catalog, self._is_kept = catalog, is_kept
        recording = self._analyse()
        self._planned = self._wishes
        if self.whole:
            logger.warning("The loader cannot be traced for %s, which go whole", list(self.whole))
        return self._prepared(recording)

    @collector_paused()
    def current(self, fresh: Any = None) -> Prepared | None:
        self._loader = self._given if fresh is None else fresh
        if not callable(self._loader):
            raise ShardplanError(f"dst is {brief(fresh)}, but was a loader; pass one again.")
        recording = self._record(self._catalog)
        if recording.summary() != self._summary:
            recording = self._analyse()
        return self._prepared(recording) if self._wishes == self._planned else None

    def _record(self, names: Collection[str], *, lists_tensors: bool = False) -> Recording:
        return record(
            self._loader, self._catalog, names, self._is_kept, lists_tensors=lists_tensors
        )

    def _analyse(self) -> Recording:
        """Trace the loader, and work out what it takes and what it leaves unwritten."""
        loader, catalog = self._loader, self._catalog
        recording = self._record(catalog, lists_tensors=True)
        self._replay = replay = replay_of(recording, catalog, self._record)
        self._summary, self.whole = recording.summary(), replay.whole
        copied = {
            write.name for write in recording.writes if write.source and write.name is not None
        }
        self.used, self.passed_over = copied | set(replay.whole), recording.passed_over
        probed = probe(loader, catalog, replay.whole) if replay.whole else Probed([], set(), set())
        self.unwritten = list(unwritten(loader, recording, probed.targets))
        self.casts = sorted((name, dtype_name(dtype)) for name, dtype in probed.casts)
        self.ignored = probed.ignored
        self.names = {*self.used, *self.passed_over}.union(*names_in(loader).values())
        targets = [*(write.target for write in recording.writes), *recording.refused]
        self._device = next((one.device for one in (*targets, *recording.engine_tensors)), "cpu")
        self._pieces: dict[str, list[Piece]] = defaultdict(list)
        for piece in replay.copies:
            self._pieces[piece.name or ""].append(piece)
        self._boxes = {n: [p.box for p in own if p.box] for n, own in self._pieces.items()}
        dtypes = [recording.writes[own[0].write].target.dtype for own in self._pieces.values()]
        wanted = self._boxes, replay.shapes, dtypes
        self._wishes = wanted, self.whole, self.used, self.unwritten, self.casts
        return recording

    def _prepared(self, recording: Recording) -> Prepared:
        loader, replay = self._loader, self._replay
        entries: dict[str, Entry] = {}
        for name, pieces in self._pieces.items():
            views = [piece.target_in(recording) for piece in pieces]
            entries[name] = Views(self._boxes[name], views, split=replay.shapes[name])
        whole = {}
        for name in replay.whole:
            info = self._catalog[name]
            whole[name], shape = (
                TORCH.empty(info.shape, info.dtype, self._device),
                info.layout.shape,
            )
            entries[name] = Views([((0,) * len(shape), shape)], [whole[name].view(shape)], shape)

        def finish() -> None:
            _fill(replay.late_fills, recording)
            if replay.needs_a_call:
                _call(loader, whole, recording)
            if self._last:
                self._last()

        return Prepared(entries, partial(_fill, replay.early_fills, recording), finish)


def _fill(pieces: list[Piece], recording: Recording) -> None:
    with torch.inference_mode():
        for piece in pieces:
            piece.target_in(recording).fill_(recording.writes[piece.write].value)


def _call(loader: Loader, whole: Mapping[str, Tensor], recording: Recording) -> None:
    # A run works in inference mode, in which a loader could make no parameter.
    targets = (*(write.target for write in recording.writes), *recording.refused)
    with torch.inference_mode(any(target.is_inference() for target in targets)), torch.no_grad():
        call_loader(loader, iter(whole.items()))
