"""Reads placements from text: ours, and those that torch prints."""

import re
from collections.abc import Callable, Iterable, Mapping, Set
from functools import lru_cache
from typing import Any, NamedTuple

from ..errors import ShardplanError, brief, suggest, warn
from .placements import (
    PARTIAL_OPS,
    Balanced,
    Cyclic,
    Partial,
    Placement,
    Replicate,
    Shard,
    Strided,
    Zigzag,
)


class Written(NamedTuple):
    """A placement with the nesting number behind it, if it has one."""

    placement: Placement
    number: int | None = None


class _Form(NamedTuple):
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
# DTensor joins placements with nothing between them, so a short name may touch the next one.
_NAME = r"[RP](?=[RP]*+(?:\b|(?:_S|[SBCZ])\())|[A-Za-z_]\w*"
_PLACEMENT = re.compile(
    rf"(?P<name>{_NAME}) ?(?:\((?P<arguments>[^()]*)\))? ?(?:\[ ?(?P<number>{_NUMBER}) ?\])? ?,? ?",
    re.IGNORECASE,
)
_ARGUMENT = re.compile(r" ?(?:(?P<key>\w+) ?= ?)?(?P<value>\[[^\[\]]*\]|[^,]*) ?(?:,|$)")
_TUPLE = re.compile(r"= ?\(([0-9, ]*)\)")
_BARE_DIM = re.compile(rf"([SBCZ])(-?{_NUMBER})", re.IGNORECASE)
_EMPTY_P = (
    "P() means a pending sum, unless it stands alone on a mesh of several axes or the other end of "
    "the move is JAX's; then it is replicated, as in JAX. Write P(sum) or R to say which you mean."
)


def parse(placements: object) -> tuple[Written, ...]:
    """Read text, or a sequence of texts or of placement objects (torch's too)."""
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
                f"The placements {brief(text)} cannot be read from {brief(text[position:])} on; "
                "write one per mesh axis, like 'S(0),R'."
            )
        if match["name"] in "Pp" and match["arguments"] in ("", " "):
            warn(_EMPTY_P)
        number = match["number"]
        placement = _placement(match["name"], match["arguments"] or "", match[0].rstrip(", "))
        written.append(Written(placement, None if number is None else int(number)))
        position = match.end()
    return tuple(written)


def _word(placement: Any) -> str:
    """Spell one placement. nvmath's Slab is a balanced split."""
    is_slab = hasattr(placement, "partition_dim")
    return f"B({placement.partition_dim})" if is_slab else str(placement)


@lru_cache(maxsize=64)
def _placement(name: str, listed: str, text: str) -> Placement:
    """Read one placement from its name and its listed arguments. An error quotes `text`."""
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
