"""Chooses the index map of a source, from its conversions and its transformers models."""

from collections.abc import Mapping

from torch import nn

from ...ir.layout.layout import Shape
from ...types import Convert
from .index_map import IndexMap, Signatures, trace, trace_all


def map_of_source(
    conversions: Mapping[str, Convert],
    models: Mapping[str, tuple[nn.Module, list[str]]],
    signatures: Signatures,
    wanted: Mapping[str, Shape | None],
    is_saved: bool,
) -> tuple[IndexMap, bool]:
    """Return the index map, and whether any of it has a checkpoint's form.

    `models` has each model with its names on this rank, by prefix. It keeps its names in memory if
    those suit the `wanted` tensors at least as well as its checkpoint's. If it `is_saved`, it
    leaves out what `save_pretrained` does.
    """

    def matches(index_map: IndexMap) -> int:
        return sum(wanted[n] in (None, one.shape) for n, one in index_map.items() if n in wanted)

    index_map, is_as_saved = trace_all(conversions, signatures), bool(conversions)
    for prefix, (model, listed) in models.items():
        from .transformers import Spellings

        spellings = Spellings(model)
        own = {*listed, *(prefix + name for name in spellings.shapes)}
        in_memory = {name: result for name, result in index_map.items() if name in own}
        if matches(in_memory) == len(in_memory):
            continue
        left_out = {prefix + name for name in spellings.not_saved()} if is_saved else set()
        given = {name: signatures[name] for name in in_memory if name not in left_out}
        saved = trace(spellings.to_checkpoint, given, prefix)
        if not 0 < matches(in_memory) >= matches(saved):
            index_map = {n: result for n, result in index_map.items() if n not in own} | saved
            is_as_saved = True
    return index_map, is_as_saved
