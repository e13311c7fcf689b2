"""A job's sources on their own, for when they must be known before any destination is."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..executor import INPUTS, Communicator, Report, agreed, handshake, listed
from ..executor.arrays.torch import torch_dtype
from ..ir.dtypes import DTYPES
from ..ir.errors import ShardplanError, brief
from ..ir.layout.layout import Layout, Shape, shard_table
from ..local_shards import device_of
from .block_scaled import SCALE_SUFFIX, BlockScaled, checked_rules, rules_by_name
from .box_views import as_tensor
from .discovery import Discovery, describe_sides, views_of_parts
from .entries import Entry
from .loaders import LoaderSide
from .quantizer import Quantizer
from .sides import Named, Side, is_loader


class Source(NamedTuple):
    """One tensor as it travels."""

    layout: Layout
    dtype: str

    @property
    def shape(self) -> Shape:
        return self.layout.shape


class Sources:
    """All of `ranks` construct this together. `tensors` has the scales of quantised ones too."""

    side: Side

    def __init__(
        self,
        src: Named,
        quantize: Any,
        communicator: Communicator,
        ranks: Sequence[int],
        world_ranks: Sequence[int | None] | None,
    ) -> None:
        self._rank = communicator.rank

        def describe() -> Report:
            self.side, rules = Side(src, "src"), checked_rules(quantize)
            report = describe_sides([self.side], self._rank, world_ranks)
            listed_rules = [(pattern, rule and astuple(rule)) for pattern, rule in rules.items()]
            return report | {"quantize": listed_rules or None}

        reports = handshake(describe, ranks, communicator)
        # A rank with no source need not know the rules.
        told = agreed(reports, "quantize") or []
        rules = {pattern: rule and BlockScaled(*rule) for pattern, rule in told}
        discovery = Discovery(reports, communicator.size)
        self._held, self.tied = discovery.sources(), discovery.tied(INPUTS)
        self.tensors = {
            name: Source(own.layout, dtype) for name, (own, dtype) in self._held.items()
        }
        self._shapes = cache(lambda layout: shard_table(layout).shapes_of(self._rank))
        self.quantizer: Quantizer | None = None
        if chosen := rules_by_name(rules, {name: one.shape for name, one in self.tensors.items()}):
            self._add_scales(chosen, communicator)

    def _add_scales(self, rules: Mapping[str, BlockScaled], communicator: Communicator) -> None:
        layouts = {name: self.tensors[name].layout for name in rules}
        for name, layout in layouts.items():
            dtype = DTYPES[self.tensors[name].dtype]
            if shard_table(layout).op or dtype.kind != "float" or dtype.size < 2:
                raise ShardplanError(
                    f"Tensor {brief(name)} is {dtype.name} in layout {layout}, but only floats of "
                    "16 bits or more that are not pending can be quantised; leave it out."
                )
        self.quantizer = Quantizer(rules, layouts, communicator)
        for name, layout in self.quantizer.scale_layouts.items():
            self.tensors[name] = Source(layouts[name], rules[name].dtype)
            self.tensors[name + SCALE_SUFFIX] = Source(layout, "float32")

    def shards(self, fresh: Named = None) -> dict[str, list[Tensor]]:
        """Return this rank's present shards, as the layouts have them and not yet quantised."""
        entries, found = self.side.for_a_run(fresh), {}
        for name, (own, dtype) in self._held.items():
            due = self._shapes(own.layout)
            if all(0 in shape for shape in due):  # which a rank need not list
                found[name] = [self.empty(shape, dtype) for shape in due]
                continue
            what = f"Tensor {brief(name)} of src"
            with self.side.about(name):
                local = entries[name].local()
            local = local if own.parts is None else views_of_parts(local, own.parts[self._rank])
            found[name] = [as_tensor(shard, what) for shard in listed(local)]
            if [(t.shape, t.dtype) for t in found[name]] != [(s, torch_dtype(dtype)) for s in due]:
                raise ShardplanError(
                    f"{what} is no longer {dtype} in shapes {brief(due)}; keep it as it was."
                )
        return found

    @cached_property
    def device(self) -> torch.device:
        own = (shard for entry in self.side.entries.values() for shard in listed(entry.shards()))
        return torch.device(next(map(device_of, own), "cpu"))

    def empty(self, shape: Shape, dtype: str) -> Tensor:
        return torch.empty(shape, dtype=torch_dtype(dtype), device=self.device)


class QuantizedSide(Side):
    """A transfer's `src` with its quantised shards and their scales in place of some entries."""

    def __init__(self, sources: Sources, quantizer: Quantizer, rank: int) -> None:
        self._sources, self._quantizer, self._inner = sources, quantizer, sources.side
        self.given, self.name, self.is_module = self._inner.given, "src", False
        tied = self._inner.tied
        scaled = (name for name in tied if name in quantizer.rules)
        self.tied = tied | {name + SCALE_SUFFIX: tied[name] + SCALE_SUFFIX for name in scaled}
        self._out, self._quantized = {}, {}
        for name in (n + suffix for n in quantizer.rules for suffix in ("", SCALE_SUFFIX)):
            layout, dtype = sources.tensors[name]
            if shapes := shard_table(layout).shapes_of(rank):
                self._out[name] = [sources.empty(shape, dtype) for shape in shapes]
                self._quantized[name] = Entry(layout, self._out[name])
        self.entries = self._with_quantized(self._inner.entries)

    def _with_quantized(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        rest = {name: one for name, one in entries.items() if name not in self._quantizer.rules}
        return rest | self._quantized

    def let_go(self) -> None:
        self._inner.let_go()
        self.entries = self._with_quantized(self._inner.entries)

    def before_a_run(self, fresh: Named) -> None:
        self._quantizer.run(lambda: self._sources.shards(fresh), self._out)

    def for_a_run(self, fresh: Named) -> dict[str, Entry]:
        return self._with_quantized(self._inner.for_a_run(fresh))


def sides_after(
    sources: Sources, dst: Any, communicator: Communicator, ranks: Sequence[int]
) -> list[Side]:
    """Return a transfer's two sides. All of `ranks` call this together."""
    offered = {name: (one.shape, one.dtype) for name, one in sources.tensors.items()}
    sides = [sources.side]

    def trace() -> Report:
        if sources.quantizer:
            sides[0] = QuantizedSide(sources, sources.quantizer, communicator.rank)
        sides.append(LoaderSide(dst, offered) if is_loader(dst) else Side(dst, "dst"))
        return {"whole": list(sides[1].whole)}

    def agree_on_dtypes() -> Report:
        # A tensor travels in one dtype, and a rank that takes it whole needs the source's.
        if isinstance(sides[1], LoaderSide) and (cast := set(filter(sides[1].would_cast, whole))):
            sides[1] = LoaderSide(dst, offered, also_whole=cast)
        return {}

    reports = handshake(trace, ranks, communicator)
    if whole := {name for report in reports.values() for name in report["whole"]}:
        handshake(agree_on_dtypes, ranks, communicator)
    return sides
