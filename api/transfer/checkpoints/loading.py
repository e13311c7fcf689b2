"""Loads a checkpoint into tensors of any layout."""

import logging
import time
from contextlib import closing
from typing import TypeVar

import torch

from ...compiling import never_compiled
from ...executor import listed
from ...ir.errors import ShardplanError
from ...ir.files import PathLike
from ...shards import device_of
from ...types import Converted, DestinationLike, Group
from ..catalog import Checkpoint
from ..match import Match, destination_among
from ..patterns import Keep
from ..peers import Peers
from ..reads import Reads, Writes, checked_limit
from . import open_checkpoint
from .files import OpenFiles
from .scales import Scales

logger = logging.getLogger("shardplan")

Filled = TypeVar("Filled", bound=DestinationLike)


@never_compiled
def load(
    path: PathLike | Converted,
    dst: Filled,
    group: Group = None,
    *,
    strict: bool = True,
    memory_limit: int | str | None = None,
    keep: Keep = (),
) -> Filled:
    """Fill `dst` in place from a DCP folder, or a safetensors file, index or folder, and return it.

    `dst` is as for Transfer, and `path` may come from `converted`. All ranks of `group` call this,
    and each reads only what it needs. Every element of `dst` must have a source, unless a pattern
    in `keep` matches its name. Unless `strict`, tensors that nobody wants are passed over.
    """
    started, peers = time.perf_counter(), Peers(group, dst)
    with closing(OpenFiles()) as files:
        job = _Loading(path, files, memory_limit)
        peers.together(job.open)
        destination = destination_among(peers, dst, is_reused=False)
        job.match = Match(job.checkpoint, destination, peers, strict=strict, keep=keep)
        identities = peers.gather(str, job.identify_files)
        near = {identities[r] for r in peers.ranks if peers.hosts[r] == peers.hosts[peers.rank]}
        job.can_share = len(near) == 1 and "" not in near
        peers.together(job.plan_reads)
        peers.together(job.read)
        peers.together(job.complete)
    logger.info("Loaded %d bytes in %.3g s", job.reads.total_bytes, time.perf_counter() - started)
    return dst


class _Loading:
    """One rank's steps of a load. Between them, the ranks make sure that none has failed."""

    checkpoint: Checkpoint
    match: Match
    reads: Reads
    can_share: bool
    _scales: Scales
    _writes: Writes

    def __init__(
        self, path: PathLike | Converted, files: OpenFiles, memory_limit: int | str | None
    ) -> None:
        self._path, self._files, self._given_limit = path, files, memory_limit

    def open(self) -> None:
        self._limit = checked_limit(self._given_limit)
        self.checkpoint = open_checkpoint(self._path, self._files)

    def identify_files(self) -> str:
        """Return the files' identity, or "" if this rank's shards cannot take part in a plan."""
        shards = self.match.shards_in(self.match.prepared.entries).values()
        devices = {device_of(shard) for local in shards for shard in listed(local)}
        try:
            self.match.peers.communicator.transport.on(
                torch.device(min(devices, default="cpu", key=str))
            )
        except ShardplanError:
            return ""
        return self._files.identity() if len(devices) < 2 else ""

    def plan_reads(self) -> None:
        # All ranks have opened the files by now, so this shows whether any was replaced meanwhile.
        self._files.check_unchanged(has_read=False)
        self.reads = Reads(self.match, self.checkpoint, self._limit, can_share=self.can_share)
        self._writes = self.reads.prepare(self.match.prepared)
        self._scales = Scales(self.checkpoint, self.match.scaled, self._limit)
        # A chunk that is missing or damaged is found before anything is written.
        names = list(self.checkpoint.catalog)
        for read in self.reads.reads:
            for shard in set(
                zip(read.pieces.peer.tolist(), read.pieces.shard.tolist(), strict=True)
            ):
                for number in read.tensors.tolist():
                    self.checkpoint.locate(names[number], *shard)

    def read(self) -> None:
        try:
            self.reads.read(self.checkpoint.reader(self._limit), self._writes)
        except (OSError, EOFError) as error:
            self._files.check_unchanged(has_read=True)
            path = str(self.checkpoint.path)
            raise ShardplanError(
                f"{path!r} cannot be read ({error}), and dst is partly written."
            ) from None

    def complete(self) -> None:
        self.reads.complete(self._writes, self._scales.apply)
        self._files.check_unchanged(has_read=True)
