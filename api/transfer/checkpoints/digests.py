"""Hashes tensors so that the result does not depend on their layouts."""

import hashlib
import math
from collections import defaultdict
from contextlib import closing

import torch
from torch import Tensor

from ...compiling import never_compiled
from ...executor.arrays.torch import torch_dtype
from ...ir.files import PathLike
from ...ir.geometry.strided_copies import position_of, row_major, small_boxes
from ...ir.layout.layout import shard_table
from ...shards.views import all_stored_boxes, viewed
from ...types import Group, SourceLike
from ..casts import Casts, checked_casts, chosen_dtypes
from ..catalog import STAGED_BYTES
from ..peers import Peers
from ..sharing import part_of
from ..sources import JobSource
from ..values import pickled
from .files import OpenFiles
from .reading import source_of, values_of
from .slabs import Slab, divided, for_each_slab

# Users keep digests, so none of these numbers may ever change.
_LANES = (0x9E3779B97F4A7C15, 0xD1342543DE82EF95), (0xC2B2AE3D27D4EB4F, 0xA0761D6478BD642F)
_MIX = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The work on so many elements stays in a processor's cache, or keeps a GPU busy.
_AT_ONCE_ON_THE_HOST, _AT_ONCE_ON_A_GPU = 2**15, 2**22


@never_compiled
@torch.no_grad()
def digest(
    src: "SourceLike | PathLike", group: Group = None, *, dtype: Casts = None
) -> dict[str, str]:
    """Return a hash of each tensor's shape, dtype and bits, which is the same in any layout.

    `src` is as for `save`, and has the names that it would be saved under as safetensors. `dtype`
    casts it first. All ranks of `group` call this and get the same result. Nothing is gathered.
    """
    peers = Peers(group, src)
    peers.gather(str, lambda: repr(checked_casts(dtype))).agreed(str, "dtype")
    with closing(OpenFiles()) as files:
        source = source_of(src, peers, files, "saved")
        catalog, values = source.catalog, values_of(source, peers)
        dtypes = {name: info.dtype for name, info in catalog.items() if not info.is_value}
        dtypes |= chosen_dtypes(checked_casts(dtype), catalog, source.buffers)
        sums = _Sums(dtypes)
        is_held = isinstance(source, JobSource)
        in_slabs = {n: 1 for n in dtypes if not is_held or shard_table(catalog[n].layout).op}
        slabs = divided(source, in_slabs, peers.ranks, STAGED_BYTES)
        for_each_slab(source, slabs, sums.add_slab, peers, None)

        def hash_shards() -> list[list[int]]:
            if isinstance(source, JobSource):
                sums.add_shards(source, [n for n in dtypes if n not in in_slabs], peers.rank)
            files.check_unchanged(has_read=False)
            return [sums.by_name[name].tolist() if name in sums.by_name else [] for name in dtypes]

        by_rank = list(peers.gather(list[list[int]], hash_shards).values())
    texts = {name: b"value " + pickled(value) for name, value in values.items()}
    for number, (name, own) in enumerate(dtypes.items()):
        lanes = (sum(one[number][lane] for one in by_rank if one[number]) for lane in range(2))
        words = (own, ",".join(map(str, catalog[name].shape)), *(str(n % 2**64) for n in lanes))
        texts[name] = " ".join(words).encode()
    return {name: hashlib.sha256(texts[name]).hexdigest()[:32] for name in catalog}


class _Sums:
    """The two sums, modulo 2**64, of this rank's elements of each tensor."""

    def __init__(self, dtypes: dict[str, str]) -> None:
        self._dtypes, self.by_name = dtypes, dict[str, Tensor]()

    def add_slab(self, slab: Slab, flat: Tensor) -> None:
        self._add(slab.name, flat, slab.start, (1,))

    def add_shards(self, source: JobSource, names: list[str], rank: int) -> None:
        """Add the boxes for which it is this rank's turn among their replicas."""
        shards = source.tensors()
        for turn, name in enumerate(names):
            layout, replicas = source.catalog[name].layout, defaultdict(list)
            for holder, (box, stored) in all_stored_boxes(layout)[0]:
                replicas[box].append((holder, stored))
            for (lower, _), holders in replicas.items():
                holder, (shard, view) = holders[turn % len(holders)]
                if holder == rank:
                    strides = row_major(layout.shape)
                    first = position_of(lower, strides)
                    self._add(name, viewed(shards[name][shard], view), first, strides)

    def _add(self, name: str, values: Tensor, first: int, strides: tuple[int, ...]) -> None:
        """Add a box whose elements have these positions in the whole tensor."""
        most = _AT_ONCE_ON_THE_HOST if values.is_cpu else _AT_ONCE_ON_A_GPU
        whole = (0,) * values.ndim, tuple(values.shape)
        for lower, upper in small_boxes(whole, most):
            part = part_of(values, whole, (lower, upper)).to(torch_dtype(self._dtypes[name]))
            places = torch.full((), first + position_of(lower, strides), device=part.device)
            for size, stride in zip(part.shape, strides, strict=True):
                places = places[..., None] + torch.arange(
                    0, size * stride, stride, device=part.device
                )
            sums = _sums_of(part, places.flatten())
            self.by_name[name] = (
                sums + self.by_name[name].to(sums) if name in self.by_name else sums
            )


def _sums_of(values: Tensor, places: Tensor) -> Tensor:
    flat = values.contiguous().as_strided((math.prod(values.shape),), (1,))
    words = flat.view(_WORDS[min(flat.element_size(), 8)]).long()
    if len(words) > len(places):  # a complex128 is two words
        places = torch.stack([2 * places, 2 * places + 1], 1).flatten()
    sums, places = [], places + 1
    for of_place, of_word in _LANES:
        mixed = torch.add(places * _signed(of_place), words, alpha=_signed(of_word))
        for shift, factor in _MIX:
            mask = torch.tensor(2 ** (64 - shift) - 1, device="cpu")  # as torch shifts the sign in
            mixed ^= (mixed >> shift).bitwise_and_(mask)
            if factor > 1:
                mixed *= _signed(factor)
        sums.append(mixed.sum())
    return torch.stack(sums)


def _signed(number: int) -> int:
    return number - 2**64 * (number >= 2**63)
