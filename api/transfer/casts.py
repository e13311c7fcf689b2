"""Chooses the dtype in which each tensor is published, and refuses casts that ruin weights."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

from ..ir.dtypes import DType, DTypeLike, check_cast, dtype_of
from ..ir.errors import ShardplanError, brief
from .catalog import Catalog
from .patterns import check_all_match, first_match

Casts: TypeAlias = "DTypeLike | Mapping[str, DTypeLike | None] | None"
"""One floating dtype, or one for each pattern of names. The first pattern that matches counts."""
CheckedCasts = str | tuple[tuple[str, str | None], ...] | None


def _is_wide_float(dtype: DType) -> bool:
    """Tell whether a dtype holds a weight's values without a scale."""
    return dtype.kind == "float" and dtype.size > 1


def _may_be_quantized(dtype: DType) -> bool:
    return dtype.kind in ("int", "uint") or (dtype.kind == "float" and dtype.size == 1)


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def checked_casts(dtype: Any) -> CheckedCasts:
    """Check what a caller passes as `dtype`."""
    if not isinstance(dtype, Mapping):
        return _name_of_float(dtype)
    if not all(isinstance(pattern, str) for pattern in dtype):
        raise ShardplanError(f"dtype is {brief(dtype)}; write it like {{'*': torch.bfloat16}}.")
    return tuple((pattern, _name_of_float(one)) for pattern, one in dtype.items())


def _name_of_float(dtype: Any) -> str | None:
    if dtype is not None and not _is_wide_float(dtype_of(dtype)):
        raise ShardplanError(
            f"The dtype {brief(dtype)} is not a float of 16 bits or more; use quantize= for it."
        )
    return None if dtype is None else dtype_of(dtype).name


def chosen_dtypes(
    casts: CheckedCasts, catalog: Catalog, buffers: Collection[str]
) -> dict[str, str]:
    """Return the new dtype of each floating tensor that is to be cast.

    A single dtype skips what is not a weight: buffers, optimizer state, 0-d tensors and scales.
    """
    floats = [name for name, info in catalog.items() if _is_wide_float(dtype_of(info.dtype))]
    if casts is None:
        return {}
    if isinstance(casts, str):
        dtypes = {name: dtype_of(info.dtype) for name, info in catalog.items()}
        bytewide = [n for n, dtype in dtypes.items() if dtype.size == 1 and dtype.kind != "bool"]
        skipped = {*buffers, *optimizer_state(catalog), *_possible_scales(bytewide, floats)}
        return {name: casts for name in floats if catalog[name].shape and name not in skipped}
    rules = dict(casts)
    check_all_match(rules, catalog, "dtype")
    patterns = {name: first_match(name, rules) for name in floats}
    return {n: dtype for n, p in patterns.items() if p is not None and (dtype := rules[p])}


def optimizer_state(names: Collection[str]) -> list[str]:
    """Name what lies under "state" beside "param_groups", as in any optimizer's state dict."""
    parted = (name.partition("param_groups.") for name in names)
    prefixes = tuple({f"{prefix}state." for prefix, found, _ in parted if found})
    return [name for name in names if name.startswith(prefixes)]


def _possible_scales(quantized: Iterable[str], others: Iterable[str]) -> list[str]:
    """Name the others that are called a scale, or belong to the module of a quantised tensor."""
    owners = {owner for name in quantized for owner in (name, _module_of(name))}
    return [name for name in others if "scale" in name.lower() or _module_of(name) in owners]


def check_keeps_values(held: str, wanted: str) -> None:
    """Refuse a cast that has no meaning, or that would need a scale."""
    source, target = dtype_of(held), dtype_of(wanted)
    check_cast(source, target, False)
    needs_scale = source.kind == "float" and target.kind != "complex" and not _is_wide_float(target)
    if needs_scale and held != wanted:
        raise ShardplanError(
            f"It is {wanted} and its source {held}, and a cast with no scale would ruin the "
            "values; quantise the source, as quantize= does, or cast it yourself in src."
        )


def is_widened(held: str, wanted: str) -> bool:
    """Tell whether a cast takes what may be quantised values into a wide float."""
    return held != wanted and _may_be_quantized(dtype_of(held)) and _is_wide_float(dtype_of(wanted))


def check_scales_go_too(
    wanted: Iterable[tuple[str, str]], catalog: Catalog, used: Collection[str]
) -> None:
    """Raise if a quantised tensor is cast to a wide float, but a likely scale is not transferred.

    `wanted` has a (name, destination dtype) pair for each tensor that some rank receives. `used`
    has the names of the source's tensors that are transferred.
    """
    widened = {name: dtype for name, dtype in wanted if is_widened(catalog[name].dtype, dtype)}
    left = _possible_scales(widened, (n for n in catalog if n not in used)) if widened else []
    if left:
        # Of several, name a scale beside its own weight.
        modules = {_module_of(name): name for name in reversed(widened)}
        scale = min(left, key=lambda n: (_module_of(n) not in modules, "scale" not in n.lower()))
        name = modules.get(_module_of(scale), next(iter(widened)))
        raise ShardplanError(
            f"{brief(name)} is quantised to {catalog[name].dtype}, but dst takes it as "
            f"{widened[name]} without {brief(scale)}, which may be its scale; take that too, or "
            "apply the scale first."
        )


def check_precision_is_kept(wanted: Collection[tuple[str, str]], catalog: Catalog) -> None:
    """Refuse a tensor that was narrowed on its way to a mixed-precision model that keeps it wide.

    A destination that is wide throughout has chosen nothing, and takes what the source sends.
    """
    if not catalog.narrowed_from:
        return
    dtypes = {dtype: dtype_of(dtype) for _, dtype in wanted}
    narrowest = min((one.size for one in dtypes.values() if one.kind == "float"), default=0)
    for name, dtype in wanted:
        sent = catalog[name].dtype
        if name in catalog.narrowed_from and narrowest <= dtype_of(sent).size < dtypes[dtype].size:
            raise ShardplanError(
                f"{brief(name)} is {catalog.narrowed_from[name]} in the source and {dtype} in dst, "
                f"which has narrower tensors too, but it is published as {sent}; leave it alone "
                f"with dtype={{{brief(name)}: None, '*': {sent!r}}}."
            )
