"""Loads a safetensors checkpoint into tensors of any layout."""

import logging
import time
from contextlib import closing
from functools import cache
from typing import Any

from safetensors import SafetensorError

from ..compiling import never_compiled
from ..executor import Report, agreed, handshake
from ..executor.readers.files import FileReader
from ..executor.readers.reader import Reading
from ..ir.errors import ShardplanError
from ..ir.files import PathLike
from ..ir.layout.layout import Layout
from ..ir.layout.mesh import Mesh
from ..planner import checked_options
from .checkpoints import read_headers
from .peers import own_job
from .read_plans import check_limit, lower_reads
from .targets import Targets, check_wanted, side_of

logger = logging.getLogger("shardplan")

_MAPPED_BYTES = 2**28


@never_compiled
def load(
    path: PathLike,
    dst: Any,
    group: Any = None,
    *,
    strict: bool = True,
    memory_limit: int | str | None = None,
) -> Any:
    """Fill `dst` in place from a safetensors file, index or folder, and return it.

    `dst` is a mapping, a module or a loader, as for Transfer. All ranks of `group` call this, and
    each reads only what it needs. Unless `strict`, tensors that nobody wants are passed over.
    """
    started, (communicator, ranks, _) = time.perf_counter(), own_job(group, dst)
    job = _Load(communicator.rank)

    def prepare() -> Report:
        return job.prepare(path, dst, memory_limit) | {"strict": bool(strict)}

    reports = handshake(prepare, ranks, communicator)
    agreed(reports, "number of tensors")
    distinct = {id(report): report for report in reports.values()}
    taken = {name for report in distinct.values() for name in report["taken"]}
    check_wanted(job.offered, taken, (), strict=agreed(reports, "strict"))
    handshake(job.run, ranks, communicator)
    seconds = time.perf_counter() - started
    logger.info("Loaded %d bytes in %.3g s", job.reading.total_bytes, seconds)
    return dst


class _Load:
    """One rank's part, in two steps between which the ranks make sure that all is well."""

    def __init__(self, rank: int) -> None:
        self._rank = rank

    def prepare(self, path: PathLike, dst: Any, memory_limit: int | str | None) -> Report:
        limit = checked_options(None, memory_limit)[1]
        check_limit(limit)
        # The other half is for the system, which maps in pages of up to some MiB.
        self._most_bytes = _MAPPED_BYTES if limit is None else limit // 2
        self._stored = read_headers(path)
        self.offered = {name: (one.shape, one.dtype) for name, one in self._stored.items()}
        side = side_of(dst, self.offered)
        for name in sorted({*side.taken, *side.entries} & self._stored.keys()):
            self._stored[name].check_is_readable(name)
        self._targets = Targets(side, self.offered, self._rank)
        self._number = {name: number for number, name in enumerate(self.offered)}
        whole = cache(lambda shape: Layout(shape, Mesh([1]), "R"))
        sources = [(whole(shape), dtype) for shape, dtype in self.offered.values()]
        wanted = {self._number[name]: boxes for name, boxes in self._targets.boxes.items()}
        reads = lower_reads(sources, wanted, _MAPPED_BYTES, FileReader.packs_below)
        self.reading = Reading(reads)
        return {"taken": self._targets.taken, "number of tensors": len(self.offered)}

    def run(self) -> Report:
        views, finish = self._targets.for_a_run()
        self._targets.side.before_writing()
        files = [(one.path, name) for name, one in self._stored.items()]
        try:
            with closing(FileReader(files, self._most_bytes)) as reader:
                by_number = {self._number[name]: own for name, own in views.items()}
                self.reading.run(reader, by_number, lambda: None)
        except (OSError, SafetensorError) as error:
            raise ShardplanError(
                f"The checkpoint changed while it was read ({error}), so dst is partly written."
            ) from None
        if finish:
            finish()
        return {}
