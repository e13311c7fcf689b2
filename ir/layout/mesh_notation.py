"""Parses shapes and meshes from text: 4,2 or dp=4,tp=2, or what torch and JAX print.

`Mesh` calls this, so it lies outside `notation/`, which builds meshes.
"""

import json
import math
import re
from typing import NamedTuple

import numpy as np

from ..dtypes import in_bits
from ..errors import ShardplanError, brief
from ..limits import MAX_DIMS, MAX_RANK_NUMBER, MAX_RANKS, at_most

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
    return parse_extents(what, typed[2] if typed else text), in_bits(typed[1]) if typed else None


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


_EXAMPLE = "4,2 or dp=4,tp=2"
_CALL = re.compile(r"(?:\w+\.)*(DeviceMesh|DM|Mesh|AbstractMesh|OrderedDict)\((.*)\)")
_AXIS = re.compile(
    r"""[ ([{]*(?:'([^']+)'|"([^"]+)"|([^\W\d][\w.-]*)) ?[=:,] ?([0-9]{1,18})(?:[])} ,]+|x|$)"""
)


class WrittenMesh(NamedTuple):
    shape: tuple[int, ...]
    names: tuple[str, ...] | None = None
    ranks: list[int] | None = None


def parse_mesh(what: str, text: str, needs_ranks: bool = True) -> WrittenMesh:
    """Parse a mesh: 4,2 or dp=4,tp=2, or what torch or JAX prints. `what` names it in errors.

    Names and ranks are None unless the text states them. Set `needs_ranks=False` if the caller has
    the ranks, so that they are not derived from a DeviceMesh's strides.
    """
    text = " ".join(text.split())
    call = _CALL.fullmatch(text)
    if not call or call[1] in ("DM", "OrderedDict"):
        return _axes(what, call[2] if call else text)
    arguments = call[2]
    listed_names = keyword(arguments, "mesh_dim_names|axis_names|names") or ""
    names = tuple(re.findall(r"""['"]([^'"]*)['"]""", listed_names)) or None
    device_first = re.match(r"(?:'\w+', ?)?(?=\[)", arguments) if call[1] == "DeviceMesh" else None
    if device_first:  # as torch printed it up to 2.8
        return _listed(what, first_argument(arguments[device_first.end() :]))._replace(names=names)
    if ids := keyword(arguments, "device_ids"):
        return _listed(what, first_argument(ids.removeprefix("array(")))._replace(names=names)
    if call[1] == "DeviceMesh":
        mesh = _axes(what, first_argument(arguments))
        if listed := keyword(arguments, "Mesh"):
            return mesh._replace(ranks=_listed(what, listed).ranks)
        strides = keyword(arguments, "stride") if needs_ranks else None
        return mesh._replace(ranks=_strided(what, mesh.shape, strides)) if strides else mesh
    if names or arguments.startswith(("(", "[")):
        sizes = keyword(arguments, "axis_sizes") or first_argument(arguments)
        ranks = keyword(arguments, "ranks")
        numbers = list(parse_extents(f"The rank list in {what}", ranks)) if ranks else None
        return WrittenMesh(parse_extents(what, sizes, _EXAMPLE), names, numbers)
    return _axes(what, re.split(r", ?(?:axis_types|device_kind)=", arguments)[0])


def _axes(what: str, text: str) -> WrittenMesh:
    """Parse axis sizes, either all named (dp=4,tp=2) or all unnamed (4,2)."""
    axes, position = [], 0
    while axis := _AXIS.match(text, position):
        axes.append((int(axis[4]), axis[1] or axis[2] or axis[3]))
        position = axis.end()
    if not axes:
        return WrittenMesh(parse_extents(what, text, _EXAMPLE))
    if position < len(text):
        raise ShardplanError(
            f"{what} is {brief(text)}, which cannot be read at {brief(text[position:])}; "
            "give every axis a name and a size, like dp=4,tp=2."
        )
    sizes, names = zip(*axes, strict=True)
    return WrittenMesh(sizes, names)


def _listed(what: str, text: str) -> WrittenMesh:
    """Parse a nested list of ranks, such as [[0, 1], [2, 3]]."""
    try:
        grid = np.array(json.loads(text))
    except (ValueError, RecursionError):
        grid = np.array(None)
    if grid.dtype.kind != "i":
        raise ShardplanError(
            f"{what} lists the ranks {brief(text)}, which do not form a grid; "
            f"write the mesh like {_EXAMPLE}."
        )
    return WrittenMesh(grid.shape, None, grid.ravel().tolist())


def _strided(what: str, shape: tuple[int, ...], text: str) -> list[int]:
    """Compute a DeviceMesh's ranks from its strides. It prints no offset, so they start at 0."""
    # An axis of one rank prints the stride (), and one flattened from distant axes prints several.
    flat = re.sub(r"(?<=.)\(\)", "0", text)
    strides = () if flat.count("(") > 1 else parse_extents(f"The stride of {what}", flat)
    if len(strides) != len(shape):
        raise ShardplanError(
            f"{what} has the stride {brief(text)}, which does not determine its ranks; list "
            "them too, or print the mesh with TORCH_DISTRIBUTED_DEBUG=DETAIL."
        )
    at_most(len(shape), MAX_DIMS, "The number of mesh axes", "merge some")
    at_most(math.prod(max(n, 1) for n in shape), MAX_RANKS, "The number of ranks", "use fewer")
    at_most(max(strides, default=0), MAX_RANK_NUMBER + 1, "The stride", "use a smaller group")
    ranks: list[int] = np.tensordot(strides, np.indices(shape), 1).ravel().tolist()
    return ranks
