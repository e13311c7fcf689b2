"""Loads a checkpoint into tensors of any layout."""

import logging
import time
from contextlib import closing
from typing import TypeVar

from ...compiling import never_compiled
from ...ir.files import PathLike
from ...types import DestinationLike, Group
from ..catalog import Checkpoint
from ..match import Match
from ..peers import Peers
from ..reads import Reads, Writes, checked_limit
from . import open_checkpoint

logger = logging.getLogger("shardplan")

Filled = TypeVar("Filled", bound=DestinationLike)


@never_compiled
def load(
    path: PathLike,
    dst: Filled,
    group: Group = None,
    *,
    strict: bool = True,
    memory_limit: int | str | None = None,
) -> Filled:
    """Fill `dst` in place from a safetensors file, index or folder, and return it.

    `dst` is a mapping, a module or a loader, as for Transfer. All ranks of `group` call this, and
    each reads only what it needs. Unless `strict`, tensors that nobody wants are passed over.
    """
    started, job = time.perf_counter(), _Loading(path, memory_limit)
    peers = Peers(group, dst)
    peers.together(job.open)
    job.match = Match(job.checkpoint, dst, peers, strict=strict)
    peers.together(job.plan_reads)
    peers.together(job.read)
    logger.info("Loaded %d bytes in %.3g s", job.reads.total_bytes, time.perf_counter() - started)
    return dst


class _Loading:
    """One rank's steps of a load. Between them, the ranks make sure that none has failed."""

    checkpoint: Checkpoint
    match: Match
    reads: Reads
    _writes: Writes

    def __init__(self, path: PathLike, memory_limit: int | str | None) -> None:
        self._path, self._given_limit = path, memory_limit

    def open(self) -> None:
        self._limit = checked_limit(self._given_limit)
        self.checkpoint = open_checkpoint(self._path)

    def plan_reads(self) -> None:
        self.reads = Reads(self.match, self.checkpoint, self._limit)
        self._writes = self.reads.prepare()

    def read(self) -> None:
        with closing(self.checkpoint.reader(self._limit)) as reader:
            self.reads.read(reader, self._writes)
        self.reads.complete(self._writes)
