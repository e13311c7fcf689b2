"""Writes placed tensors as a job file, with one entry for all layers that are alike."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from itertools import count
from typing import Any, NamedTuple

import tomli_w

from ..ir.layout.mesh import Mesh
from ..job import INDEX
from ..views.units import ranks_text
from .job_rules import Placed

_NUMBER = re.compile("([0-9]+)")


class Moved(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    src: Placed
    dst: Placed


def job_data(tensors: Mapping[str, Moved], **settings: str | None) -> dict[str, Any]:
    """Return a job file's content. The commonest dtype stands once, at the top."""
    dtype = Counter(one.dtype for one in tensors.values()).most_common(1)[0][0]
    titles: dict[tuple[str, Mesh], str] = {}

    def side(end: str, placed: Placed) -> dict[str, str]:
        number = 1 + sum(own == end for own, _ in titles)
        title = titles.setdefault((end, placed.mesh), f"{end}{number}" if number > 1 else end)
        return {"mesh": title, "placements": placed.placements}

    entries = []
    for first, (name, repeat) in sorted(_repeats(tensors).items(), key=_by_number):
        one = tensors[first]
        entry = {"name": name, "repeat": repeat, "shape": list(one.shape)}
        entry["dtype"] = None if one.dtype == dtype else one.dtype
        entries.append(_given(**entry, src=side("src", one.src), dst=side("dst", one.dst)))
    meshes = {
        title: _given(shape=list(mesh.shape), names=mesh.names, ranks=_ranks(mesh))
        for (_, mesh), title in titles.items()
    }
    return _given(format_version=1, dtype=dtype, **settings, meshes=meshes, tensors=entries)


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _ranks(mesh: Mesh) -> str | list[int]:
    text = ranks_text(mesh.ranks, None)
    return list(mesh.ranks) if ".." in text else text  # files have no short form for equal steps


def _by_number(entry: tuple[str, object]) -> list[Any]:
    """Sort layers.9 before layers.10."""
    parts = _NUMBER.split(entry[0])
    return [(len(part), part) if place % 2 else part for place, part in enumerate(parts)]


def _repeats(tensors: Mapping[str, Hashable]) -> dict[str, tuple[str, int | None]]:
    """Return each entry's name and repeat, by its first tensor.

    A repeat counts one number up from 0, so of a layer's and an expert's the longer run is taken.
    """
    alike: dict[tuple[str, Hashable], dict[str, str]] = defaultdict(dict)
    for name, tensor in tensors.items():
        for number in _NUMBER.finditer(name) if INDEX not in name else ():
            pattern = f"{name[: number.start()]}{INDEX}{name[number.end() :]}"
            alike[pattern, tensor][number[0]] = name
    left, entries = set(tensors), dict[str, tuple[str, int | None]]()
    for (pattern, _), names in sorted(alike.items(), key=lambda own: (-len(own[1]), own[0][0])):
        repeat = next(index for index in count() if names.get(str(index)) not in left)
        if repeat > 1:
            entries[names["0"]] = pattern, repeat
            left -= {names[str(index)] for index in range(repeat)}
    return entries | {name: (name, None) for name in left}


def as_toml(data: Mapping[str, Any]) -> str:
    """Lay a job out as people write one. tomli_w would give each number of a shape a line."""
    settings = {key: value for key, value in data.items() if key not in ("meshes", "tensors")}
    tables = [("", settings), ("[meshes]\n", data["meshes"])]
    tables += (("[[tensors]]\n", entry) for entry in data["tensors"])
    return "\n".join(
        title + "".join(f"{key} = {_inline(value)}\n" for key, value in table.items())
        for title, table in tables
    )


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_inline(own)}' for key, own in value.items())} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"key": value}).removeprefix("key = ").rstrip("\n")
