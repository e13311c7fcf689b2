"""Saves any source as a checkpoint, all or nothing."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import Tensor

from ...compiling import never_compiled
from ...executor.arrays.torch import torch_dtype
from ...ir.dtypes import DTYPES
from ...ir.errors import ShardplanError, brief
from ...ir.files import PathLike
from ...ir.limits import byte_count
from ...types import Group, SourceLike
from ...views.units import size
from ..casts import Casts, CheckedCasts, checked_casts, chosen_dtypes
from ..catalog import Checkpoint
from ..peers import Peers
from ..quantizing import SCALE_SUFFIX, Quantize, Rules, checked_rules, rules_by_name
from ..quantizing.block_scaled import InRanges
from ..reads import checked_limit
from ..sources import JobSource
from .files import OpenFiles
from .folders import Replacement
from .ranges import Buffer
from .reading import source_of, values_of
from .slabs import Slab, divided, for_each_slab
from .writers import WRITERS, Chunk, Contents, Options, Writer

logger = logging.getLogger("shardplan")

# A quarter of the limit is for the work on one slab, which takes up to eight times its size.
_SLABS_IN_THE_LIMIT = 32


class _Asked(NamedTuple):
    format: str
    dtype: CheckedCasts
    quantize: Rules
    max_file_size: int
    memory_limit: int | None
    overwrite: bool


@never_compiled
def save(
    path: PathLike,
    src: "SourceLike | PathLike",
    group: Group = None,
    *,
    format: Literal["safetensors", "dcp"] = "safetensors",
    dtype: Casts = None,
    quantize: Quantize = None,
    max_file_size: int | str = "5GB",
    memory_limit: int | str | None = None,
    overwrite: bool = False,
) -> None:
    """Write `src` into the folder `path`, as Hugging Face's safetensors or as torch's DCP.

    `src` is as for Transfer, or another checkpoint. `dtype` and `quantize` are as for Publisher.
    All ranks of `group` call this, share a file system, and write about as much. If the save fails
    or is killed, the checkpoint that was there stays whole. Replacing one needs `overwrite`.
    """
    options = format, dtype, quantize, max_file_size, memory_limit, overwrite
    save_with_progress(path, src, group, *options, lambda done, total: None)


def save_with_progress(
    path: Any,
    src: Any,
    group: Group,
    format: str,
    dtype: Casts,
    quantize: Quantize,
    max_file_size: int | str,
    memory_limit: int | str | None,
    overwrite: bool,
    on_progress: Callable[[int, int], None],
) -> Contents:
    """Save, and call `on_progress` with the bytes of this rank's part that are done, and all."""
    started, peers = time.perf_counter(), Peers(group, src)

    def check_options() -> _Asked:
        if not isinstance(path, str | os.PathLike):
            raise ShardplanError(f"{brief(path)} is not a path; pass a folder, and then src.")
        if format not in WRITERS or (format == "dcp" and Path(path).suffix == ".safetensors"):
            raise ShardplanError(
                f"{str(path)!r} cannot be {brief(format)}; use safetensors or dcp."
            )
        limits = byte_count(max_file_size, "max_file_size"), checked_limit(memory_limit)
        return _Asked(
            format, checked_casts(dtype), checked_rules(quantize), *limits, bool(overwrite)
        )

    reports = peers.gather(_Asked, check_options)
    for field in _Asked._fields:
        reports.agreed(lambda one, field=field: repr(getattr(one, field)), field)  # type: ignore[misc]
    with closing(OpenFiles()) as files:
        source = source_of(src, peers, files, "memory" if format == "dcp" else "saved")
        saving = _Saving(Path(path), source, peers, reports[peers.rank], on_progress)
        saving.run(files)
    logger.info("Saved %d bytes in %.3g s", saving.written, time.perf_counter() - started)
    return saving.contents


class _Saving:
    """One rank's steps of a save. Between them, the ranks make sure that none has failed."""

    _writer: Writer

    def __init__(
        self,
        path: Path,
        source: JobSource | Checkpoint,
        peers: Peers,
        asked: _Asked,
        on_progress: Callable[[int, int], None],
    ) -> None:
        self._path, self._source, self._peers, self._asked = path, source, peers, asked
        self._on_progress, self._buffer, self.written = on_progress, Buffer(), 0
        self._replacement: Replacement | None = None
        is_a_file = path.suffix == ".safetensors" and not path.is_dir()
        self._folder = path.parent if is_a_file else path
        self._only = path.name if is_a_file else None
        catalog = source.catalog
        shapes = {name: info.shape for name, info in catalog.items() if not info.is_value}
        rules = rules_by_name(asked.quantize, shapes)
        self._quantizers = {n: InRanges(n, catalog[n], rule) for n, rule in rules.items()}
        self.contents = self._describe()

    def _describe(self) -> Contents:
        source, catalog, tensors = self._source, self._source.catalog, {}
        dtypes = chosen_dtypes(self._asked.dtype, catalog, source.buffers)
        blocks = {name: block for name, block in source.blocks.items() if name in catalog}
        firsts, ties = dict[Any, str](), {}
        for name, info in ((name, info) for name, info in catalog.items() if not info.is_value):
            tensors[name] = info.shape, dtypes.get(name, info.dtype)
            if quantizer := self._quantizers.get(name):
                tensors[name], blocks[name] = (info.shape, quantizer.dtype), quantizer.block
                tensors[name + SCALE_SUFFIX] = quantizer.shape_of_scales, "float32"
            weight = catalog.names_of(name), tensors[name], blocks.get(name)
            if (first := firsts.setdefault(weight, name)) != name:
                ties[name] = first
                ties |= {name + SCALE_SUFFIX: first + SCALE_SUFFIX} if quantizer else {}
        values = values_of(source, self._peers)
        paths = source.paths([*tensors, *values]) if self._asked.format == "dcp" else {}
        return Contents(tensors, values, ties, blocks, paths)

    def _divide(self) -> list[Slab]:
        catalog, contents, limit = self._source.catalog, self.contents, self._asked.memory_limit
        names = (name for name in catalog if name in contents.tensors and name not in contents.ties)
        units = {n: self._quantizers[n].unit if n in self._quantizers else 1 for n in names}
        most = min(WRITERS[self._asked.format].slab_bytes, (limit or 2**62) // _SLABS_IN_THE_LIMIT)
        for name, unit in units.items():
            if (
                limit
                and unit > 1
                and (least := unit * DTYPES[catalog[name].dtype].size * 8) > limit
            ):
                raise ShardplanError(
                    f"Quantising {brief(name)} needs a memory limit of {size(least)}; raise it."
                )
        return divided(self._source, units, self._peers.ranks, most)

    def run(self, files: OpenFiles) -> None:
        peers, slabs = self._peers, self._divide()
        self._total = sum(self._bytes_of(slab) for slab in slabs if slab.rank == peers.rank)
        self._extras = self._configuration()
        try:
            kind: Any = tuple[str, str, frozenset[str]] | None
            hidden, tag, old = peers.gather(kind, self._begin)[peers.ranks[0]]
            limits = self._asked.max_file_size, self._only
            self._options = Options(self._folder / hidden, peers.rank, *limits, old, tag)
            peers.together(self._create_files)
            try:
                for_each_slab(self._source, slabs, self._write, peers, self._asked.memory_limit)
                chunks = peers.gather(list[Chunk], lambda: self._finish_writing(files))
            finally:
                with suppress(OSError):  # what is still buffered was not to be kept
                    self._writer.close()
            peers.together(lambda: self._commit([c for own in chunks.values() for c in own]))
        except BaseException:
            if self._replacement:
                self._replacement.abandon()
            raise

    def _configuration(self) -> dict[str, str]:
        """Return the text of the files that `from_pretrained` needs beside the weights."""
        source, contents = self._source, self.contents

        def describe_model() -> dict[str, str]:
            models = source.named.models() if isinstance(source, JobSource) else {}
            if "" not in models or self._only or self._asked.format == "dcp":
                return {}
            from ..conversions.transformers import configuration_files

            return configuration_files(models[""][0], contents.tensors, contents.blocks)

        return next(filter(None, self._peers.gather(dict[str, str], describe_model).values()), {})

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            # torch.save reports a failed write by another error, raised while it handles the first.
            cause = error if isinstance(error, OSError) else error.__context__
            if not isinstance(cause, OSError):
                raise
            raise ShardplanError(
                f"{str(self._path)!r} cannot be written ({cause.strerror}); name a writable "
                "folder that has room."
            ) from None

    def _begin(self) -> tuple[str, str, frozenset[str]] | None:
        if self._peers.rank != self._peers.ranks[0]:
            return None
        with self._writing():
            self._replacement = one = Replacement(
                self._folder, self._only, self._extras, self._asked.overwrite
            )
        return one.hidden.name, one.tag, frozenset(one.old)

    def _create_files(self) -> None:
        if not self._options.folder.is_dir():
            raise ShardplanError(
                f"{str(self._path)!r} is not the folder that rank {self._peers.ranks[0]} sees; "
                "all ranks must share a file system, and pass the same path."
            )
        self._writer = WRITERS[self._asked.format](self.contents, self._options)
        if self._replacement:
            with self._writing():
                self._writer.begin()

    def _bytes_of(self, slab: Slab) -> int:
        return (slab.stop - slab.start) * DTYPES[self._source.catalog[slab.name].dtype].size

    def _write(self, slab: Slab, flat: Tensor) -> None:
        parts = [(slab.name, slab.start, flat)]
        if quantizer := self._quantizers.get(slab.name):
            parts = quantizer.quantized(slab.start, flat)
        for name, start, values in parts:
            dtype = torch_dtype(self.contents.tensors[name][1])
            if values.dtype != dtype or not values.is_cpu:
                values = self._buffer.take(len(values), dtype).copy_(values)
            with self._writing():
                self._writer.write(name, start, values)
        self.written += self._bytes_of(slab)
        self._on_progress(self.written, self._total)

    def _finish_writing(self, files: OpenFiles) -> list[Chunk]:
        files.check_unchanged(has_read=False)
        with self._writing():
            self._writer.sync()
        return self._writer.chunks

    def _commit(self, chunks: list[Chunk]) -> None:
        if replacement := self._replacement:
            with self._writing():
                data = self._writer.end(chunks)
                replacement.prepare_commit(self._writer.mark)
                self._replacement = None  # from here on, readers need the hidden folder
                replacement.commit(data, self._writer.mark)
