"""Reads lists, shapes and keyword arguments out of what people type and tools print."""

import re

from ..errors import ShardplanError, brief

_TYPED_SHAPE = re.compile(r"(\w+)\[([0-9, ]*)\](?:\{[^{}]*\})?")
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|[][(){},]""")


def entries_of(text: str, separators: str) -> list[str]:
    """Split a list at spaces and `separators`, ignoring brackets and torch.Size around it."""
    inner = text.strip().removeprefix("torch.Size").strip("()[] ").removesuffix(",")
    tight = re.sub(rf" ?([{separators}-]) ?", r"\1", " ".join(inner.split()))
    return re.split(f"[ {separators}]", tight) if tight else []


def parse_extents(what: str, text: str, example: str = "4,2") -> tuple[int, ...]:
    """Read whole numbers, as in 4,2 or 4x2 or torch.Size([4, 2])."""
    entries = entries_of(text, ",x")
    if not all(re.fullmatch("[0-9]{1,18}", entry) for entry in entries):
        raise ShardplanError(
            f"{what} is {brief(text)}, which is not a list of whole numbers; "
            f"write it like {example}."
        )
    return tuple(map(int, entries))


def parse_shape(what: str, text: str) -> tuple[tuple[int, ...], str | None]:
    """Read a shape, and its dtype if it has one, as in bf16[8, 8]."""
    typed = _TYPED_SHAPE.fullmatch(text.strip())
    return parse_extents(what, typed[2] if typed else text), typed[1] if typed else None


def first_argument(text: str) -> str:
    """Return the text up to the first comma or closing bracket that is outside all brackets."""
    depth = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth < 0 or (depth == 0 and token[0] == ","):
            return text[: token.start()].strip()
    return text.strip()


def keyword(text: str, key: str) -> str | None:
    """Return the value of the first `key=value` or `key: value` in a repr, at any depth."""
    found = re.search(rf"\b(?:{key}) ?[=:]", text)
    return first_argument(text[found.end() :]) if found else None
