"""Says which tensors are quantised before they travel, and how."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from ...ir.dtypes import DTypeLike, dtype_of
from ...ir.errors import ShardplanError, brief, whole_numbers
from ...ir.layout.layout import Shape
from ..patterns import check_all_match, first_match

SCALE_SUFFIX = "_scale_inv"
_DTYPES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "int8")


@dataclass(frozen=True)
class BlockScaled:
    """Quantises a tensor `NAME` block by block, into `NAME` and `NAME_scale_inv`.

    A block's scale is its largest magnitude over the dtype's, in float32. `block` covers the last
    dims, and a tensor with fewer dims is left as it is.
    """

    dtype: DTypeLike = "float8_e4m3fn"
    block: tuple[int, ...] = (128, 128)

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", dtype_of(self.dtype).name)
        object.__setattr__(self, "block", whole_numbers(self.block, "The block", least=1))
        if self.dtype not in _DTYPES or not self.block:
            raise ShardplanError(
                f"{self} cannot quantise; give a block of one size or more, and one of the dtypes "
                f"{', '.join(_DTYPES)}."
            )


def block_in(shape: Shape, rule: BlockScaled) -> Shape:
    block = (1,) * (len(shape) - len(rule.block)) + rule.block
    return tuple(min(n, max(extent, 1)) for n, extent in zip(block, shape, strict=True))


def shape_of_scales(shape: Shape, rule: BlockScaled) -> Shape:
    return tuple(-(-extent // n) for extent, n in zip(shape, block_in(shape, rule), strict=True))


Quantize: TypeAlias = Mapping[str, BlockScaled | None] | None
"""Patterns of names, each with its rule. The first that matches counts, and None means no rule."""
Rules = tuple[tuple[str, tuple[str, tuple[int, ...]] | None], ...]
"""The same as ranks report it, with each rule as its dtype and block."""


def checked_rules(quantize: Any) -> Rules:
    """Check what a caller passes as `quantize`."""
    rules = {} if quantize is None else quantize
    if not isinstance(rules, Mapping) or not all(
        isinstance(pattern, str) and isinstance(rule, BlockScaled | None)
        for pattern, rule in rules.items()
    ):
        raise ShardplanError(
            f"quantize is {brief(quantize)}; write it like {{'*.weight': BlockScaled()}}."
        )
    return tuple((key, rule and (str(rule.dtype), rule.block)) for key, rule in rules.items())


def rules_by_name(listed: Rules, shapes: Mapping[str, Shape]) -> dict[str, BlockScaled]:
    """Give each tensor the rule of the first pattern that matches its name."""
    rules = {pattern: rule and BlockScaled(*rule) for pattern, rule in listed}
    check_all_match(rules, shapes, "quantize")
    chosen = {}
    for name, shape in shapes.items():
        pattern = first_match(name, rules)
        rule = None if pattern is None else rules[pattern]
        if rule and len(shape) >= len(rule.block):
            if name + SCALE_SUFFIX in shapes:
                raise ShardplanError(
                    f"{brief(name)} already has its {SCALE_SUFFIX} in src; do not quantise it."
                )
            chosen[name] = rule
    return chosen
