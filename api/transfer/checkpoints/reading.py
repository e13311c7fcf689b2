"""Opens what `save` and `digest` read once: the ranks' own tensors, or a checkpoint."""

import os
from typing import Any

from ...ir.errors import ShardplanError
from ..catalog import Checkpoint
from ..peers import Peers
from ..replicas import ReplicaCheck
from ..sources import JobSource, Spelling
from ..values import decoded
from . import open_checkpoint, path_of
from .files import OpenFiles
from .ranges import FileRanges


def source_of(
    src: Any, peers: Peers, files: OpenFiles, spelling: Spelling
) -> JobSource | Checkpoint:
    """Return a source that stays as it is now, and whose replicas agree. All ranks call this."""
    is_path, opened = isinstance(path_of(src), str | os.PathLike), []

    def open_source() -> str:
        if not is_path:
            return ""
        opened.append(open_checkpoint(src, files))
        for name in opened[0].catalog:
            opened[0].check_is_readable(name)
        return opened[0].catalog.fingerprint

    found = peers.gather(str, open_source)
    if len(set(found.values())) > 1:
        raise ShardplanError("Ranks differ in the checkpoint that is src; pass all the same path.")
    if opened:
        return opened[0]
    source = JobSource(src, None, peers, spelling, is_reused=False)
    replicas = ReplicaCheck(source.held, source.held, peers)

    def sample_replicas() -> int:
        source.freeze()
        for name, shards in source.tensors().items():
            if any(shard.is_meta for shard in shards):
                raise ShardplanError(f"{name!r} of src is on the meta device, and has no values.")
        return int(replicas.checksum(source.tensors()))

    replicas.check(sum(peers.gather(int, sample_replicas).values()))
    return source


def values_of(source: JobSource | Checkpoint, peers: Peers) -> dict[str, Any]:
    """Return a source's plain values on every rank."""
    names = [name for name, info in source.catalog.items() if info.is_value]

    def read_values() -> dict[str, list[int]]:
        if isinstance(source, Checkpoint):
            files = FileRanges(source)
            return {name: files.whole(name).tolist() for name in names}
        shards = source.tensors()
        return {name: shards[name][0].tolist() for name in names if shards[name]}

    reports = peers.gather(dict[str, list[int]], read_values).distinct() if names else []
    words = {name: own for report, _ in reports for name, own in report.items()}
    return {name: decoded(words[name]) for name in names}
