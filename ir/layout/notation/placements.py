"""Parses and prints placements, in shardplan's notation and as torch prints them."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple

from ...caches import cached
from ...errors import ShardplanError, brief, suggest
from ..mesh import Mesh
from ..placements import (
    PARTIAL_OPS,
    Balanced,
    Cyclic,
    Nesting,
    Partial,
    Placement,
    Replicate,
    Shard,
    Split,
    Strided,
    Zigzag,
)


class Written(NamedTuple):
    """A parsed placement and its nesting number, such as the 1 in S(0)[1]."""

    placement: Placement
    number: int | None = None


class _Form(NamedTuple):
    """The syntax of one kind of placement. The first `required` parameters must be given."""

    build: Callable[..., Placement]
    parameters: tuple[str, ...]
    required: int
    example: str


_FORMS = {
    name: form
    for names, form in {
        ("R", "Replicate"): _Form(Replicate, (), 0, "R"),
        ("P", "Partial"): _Form(Partial, ("op", "weights"), 0, "P(max) or P(avg,weights=[5,1])"),
        ("S", "Shard"): _Form(Shard, ("dim", "sizes"), 1, "S(0) or S(0,sizes=[5,1])"),
        ("_S", "_StridedShard"): _Form(Strided, ("dim", "factor"), 2, "_S(0,2)"),
        ("B", "Balanced"): _Form(Balanced, ("dim",), 1, "B(0)"),
        ("C", "Cyclic"): _Form(Cyclic, ("dim", "block"), 1, "C(0,64)"),
        ("Z", "Zigzag"): _Form(Zigzag, ("dim",), 1, "Z(0)"),
    }.items()
    for name in names
}
_IN_ANY_CASE = {name.lower(): form for name, form in _FORMS.items()}
_TORCH_KEYWORDS = {"sf": "factor", "split_factor": "factor", "reduce_op": "op"}
_NUMBER = r"[0-9]{1,18}"
_POSITIVE = r"[1-9][0-9]{0,17}"
_NUMBERS = rf"\[ *{_NUMBER}(?: *, *{_NUMBER})*(?: *,)? *\]"
_VALUES = {
    "dim": (rf"-?{_NUMBER}", "a whole number"),
    "factor": (_POSITIVE, "a whole number above 0"),
    "block": (_POSITIVE, "a whole number above 0"),
    "sizes": (_NUMBERS, "a list of whole numbers, none negative"),
    "weights": (_NUMBERS, "a list of whole numbers, none negative"),
    "op": ("|".join(PARTIAL_OPS), f"one of {', '.join(PARTIAL_OPS)}"),
}
# DTensor prints placements with no separator, as in RS(0), so R and P need no word boundary.
_NAME = r"[RP](?=[RP]*+(?:\b|(?:_S|[SBCZ])\())|[A-Za-z_]\w*"
_PLACEMENT = re.compile(
    rf"(?P<name>{_NAME}) ?(?:\((?P<arguments>[^()]*)\))? ?(?:\[ ?(?P<number>{_NUMBER}) ?\])? ?,? ?",
    re.IGNORECASE,
)
_ARGUMENT = re.compile(r" ?(?:(?P<key>\w+) ?= ?)?(?P<value>\[[^\[\]]*\]|[^,]*) ?(?:,|$)")
_TUPLE = re.compile(r"= ?\(([0-9, ]*)\)")
_BARE_DIM = re.compile(rf"([SBCZ])(-?{_NUMBER})", re.IGNORECASE)


def parse(placements: object) -> tuple[Written, ...]:
    """Parse placements from text, or from a sequence of strings or (torch) placement objects."""
    if isinstance(placements, str):
        text = placements
    elif hasattr(placements, "partition_dim"):
        text = _word(placements)
    elif isinstance(placements, Iterable) and not isinstance(placements, Set | Mapping):
        text = ",".join(map(_word, placements))
    else:
        raise ShardplanError(
            f"The placements {brief(placements)} are neither text nor a sequence; "
            "write them like 'S(0),R'."
        )
    text = " ".join(text.split())
    if "=" in text:
        text = _TUPLE.sub(r"=[\1]", text)
    text = _BARE_DIM.sub(r"\1(\2)", text)
    if text[:1] + text[-1:] in ("()", "[]"):
        text = text[1:-1].strip()
    written, position = [], 0
    while position < len(text):
        match = _PLACEMENT.match(text, position)
        if not match:
            raise ShardplanError(
                f"The placements {brief(text)} cannot be read at {brief(text[position:])}; "
                "write one per mesh axis, like 'S(0),R'."
            )
        if match["name"] in "Pp" and match["arguments"] in ("", " "):
            raise ShardplanError(
                "P() may be a partial sum, or replicated as in JAX; write P(sum) or R."
            )
        number = match["number"]
        placement = _placement(match["name"], match["arguments"] or "", match[0].rstrip(", "))
        written.append(Written(placement, None if number is None else int(number)))
        position = match.end()
    return tuple(written)


def _word(placement: Any) -> str:
    """Return the text of a placement object. nvmath's Slab becomes a balanced split."""
    is_slab = hasattr(placement, "partition_dim")
    return f"B({placement.partition_dim})" if is_slab else str(placement)


@cached(64)
def _placement(name: str, listed: str, text: str) -> Placement:
    """Build a placement from its name and the text of its arguments. Errors quote `text`."""
    if name.lower() not in _IN_ANY_CASE:
        raise ShardplanError(
            f"The placement {brief(text)} is unknown{suggest(name, _FORMS)}; use R, S(dim), "
            "_S(dim,factor), B(dim), C(dim,block), Z(dim) or P(op)."
        )
    form = _IN_ANY_CASE[name.lower()]

    def refuse(cause: str) -> ShardplanError:
        return ShardplanError(f"The placement {brief(text)} {cause}; write it like {form.example}.")

    arguments: dict[str, Any] = {}
    given = [found for found in _ARGUMENT.finditer(listed.strip()) if found[0]]
    if len(given) > len(form.parameters):
        raise refuse("has too many arguments")
    for found, positional in zip(given, form.parameters, strict=False):
        key = _TORCH_KEYWORDS.get(found["key"], found["key"]) or positional
        if key not in form.parameters or key in arguments:
            raise refuse(f"has an unexpected argument {brief(key)}")
        value = found["value"].strip(" '\"")
        pattern, expected = _VALUES[key]
        if not re.fullmatch(pattern, value):
            raise refuse(f"gives {brief(value)} as its {key}, which must be {expected}")
        if pattern == _NUMBERS:
            arguments[key] = tuple(map(int, re.findall(_NUMBER, value)))
        else:
            arguments[key] = value if key == "op" else int(value)
    for key in form.parameters[: form.required]:
        if key not in arguments:
            raise refuse(f"lacks its {key} or its closing bracket")
    if "weights" in arguments and (arguments.get("op") != "avg" or not any(arguments["weights"])):
        raise refuse("has weights, which need the op avg and at least one above 0")
    return form.build(**arguments)


def read_placements(
    placements: object, shape: tuple[int, ...], mesh: Mesh
) -> tuple[tuple[Placement, ...], Nesting]:
    """Parse placements, check them against the shape and mesh, and work out their nesting."""
    return _nested(_fitted(parse(placements), shape, mesh), mesh, len(shape))


def _fitted(written: Sequence[Written], shape: tuple[int, ...], mesh: Mesh) -> list[Written]:
    """Check placements against the shape and the mesh, and resolve negative dims."""

    def quoted() -> str:
        return brief(",".join(str(placement) for placement, _ in written))

    if len(written) != len(mesh.shape):
        raise ShardplanError(
            f"Mesh {mesh.shape} needs {len(mesh.shape)} placement{'s' * (len(mesh.shape) > 1)}, "
            f"but {quoted()} has {len(written)}; give one for each mesh axis, R to replicate."
        )
    ops = {p.op.replace("avg", "sum") for p, _ in written if isinstance(p, Partial)}
    if len(ops) > 1:
        raise ShardplanError(
            f"The placements {quoted()} mix partial {' and '.join(sorted(ops))}, which do not "
            "commute; reduce one of them first."
        )
    fitted = []
    for (placement, number), ranks in zip(written, mesh.shape, strict=True):
        for field in ("sizes", "weights"):
            listed = getattr(placement, field, None)
            if listed is not None and len(listed) != ranks:
                raise ShardplanError(
                    f"The placement {brief(str(placement))} lists {len(listed)} {field}, but its "
                    f"mesh axis has {ranks} ranks; list one for each, 0 where it has none."
                )
        if isinstance(placement, Split):
            if not -len(shape) <= placement.dim < len(shape):
                remedy = f"use a dim from {-len(shape)} to {len(shape) - 1}"
                raise ShardplanError(
                    f"Dim {placement.dim} in {placement} is out of range for shape {shape}; "
                    f"{remedy if shape else 'a 0-d tensor takes only R or P'}."
                )
            if placement.dim < 0:
                placement = replace(placement, dim=placement.dim + len(shape))
        elif number is not None:
            raise ShardplanError(
                f"{placement}[{number}] has a nesting number but splits no dim; remove the number."
            )
        fitted.append(Written(placement, number))
    return fitted


def _nested(
    written: Sequence[Written], mesh: Mesh, ndim: int
) -> tuple[tuple[Placement, ...], Nesting]:
    """Return the placements and the order in which mesh axes split each dim.

    The order comes from nesting numbers, else from `_S` factors, else is left to right.
    """
    placements = tuple(placement for placement, _ in written)
    if all(number is None for _, number in written):
        order = _order_in_strides(placements, mesh, ndim)
        if order is not None:
            return tuple(Shard(p.dim) if isinstance(p, Strided) else p for p in placements), order
    nesting = []
    for dim in range(ndim):
        axes = [a for a, p in enumerate(placements) if isinstance(p, Split) and p.dim == dim]
        numbers = [written[axis].number for axis in axes]
        if any(number is not None for number in numbers):
            if set(numbers) != set(range(len(axes))):
                shown = ", ".join("none" if n is None else str(n) for n in numbers)
                raise ShardplanError(
                    f"The nesting numbers on dim {dim} are {shown}, which is not a valid order; "
                    f"use each of 0 to {len(axes) - 1} once, or no number at all."
                )
            axes = [axes[numbers.index(number)] for number in range(len(axes))]
        nesting.append(tuple(axes))
    return placements, tuple(nesting)


def _order_in_strides(placements: Sequence[Placement], mesh: Mesh, ndim: int) -> Nesting | None:
    """Return the nesting that the `_S` factors encode, or None if any of them encodes none.

    FSDP2 uses _StridedShard to say that later mesh axes split the dim first. The factor is then the
    product of the sizes of those axes.
    """
    if not any(isinstance(placement, Strided) for placement in placements):
        return None
    nesting: list[list[int]] = [[] for _ in range(ndim)]
    for axis, placement in reversed(list(enumerate(placements))):
        if isinstance(placement, Split):
            later = nesting[placement.dim]
            products = [math.prod(mesh.shape[a] for a in later[:n]) for n in range(len(later) + 1)]
            factor = placement.factor if isinstance(placement, Strided) else 1
            if factor not in products:
                return None
            later.insert(products.index(factor), axis)
    return tuple(map(tuple, nesting))


def spell(placements: Sequence[Placement], nesting: Nesting, mesh: Mesh) -> str:
    """Format placements as text that parses back to the same nesting.

    Nesting numbers are added only where the text would otherwise be read differently.
    """
    is_ambiguous = _order_in_strides(placements, mesh, len(nesting)) is not None
    words = [str(placement) for placement in placements]
    for axes in nesting:
        strided = any(isinstance(placements[axis], Strided) for axis in axes)
        if list(axes) != sorted(axes) or (is_ambiguous and strided):
            for number, axis in enumerate(axes):
                words[axis] += f"[{number}]"
    return ",".join(words)
