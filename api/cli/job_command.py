"""Implements `shardplan job`, which writes a job file for a checkpoint's tensors."""

import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import tomli_w
import typer

from ..ir.dtypes import DTYPES, dtype_of
from ..ir.errors import ShardplanError, about, brief
from ..ir.files import is_json, write
from ..ir.layout.mesh import Mesh, parse_ranks
from ..ir.topology import PRESETS
from ..job import INDEX, job_from_data
from ..transfer.catalog import TensorInfo
from ..transfer.checkpoints import open_checkpoint
from ..transfer.checkpoints.files import OpenFiles
from ..views.names import NUMBER, matching
from ..views.units import counted, ranks_text, size
from . import options

# [PATTERN=]PLACEMENTS[ on MESH]. An "=" inside brackets or after "on" does not end a pattern.
_RULE_SYNTAX = re.compile(
    r"(?:(?P<pattern>(?:(?!\son\s)[^=({])*)=)?(?P<placements>.*?)(?:\son\s(?P<mesh>.*))?", re.DOTALL
)

_RULE = "[PATTERN=]PLACEMENTS"


class Placed(NamedTuple):
    mesh: Mesh
    placements: str


def place(
    option: str, rules: Sequence[str], tensors: Mapping[str, TensorInfo], mesh: Mesh
) -> dict[str, Placed]:
    """Give each tensor the placements of the first rule that matches its name.

    A rule without a pattern applies to all remaining tensors. Errors name the rule's `option`.
    """
    found: dict[str, Placed] = {}
    parsed = [rule for rule in map(_RULE_SYNTAX.fullmatch, rules) if rule]
    for rule in sorted(parsed, key=lambda rule: rule["pattern"] is None):
        with about(f"{option} {brief(rule[0])}"):
            pattern, placements = rule["pattern"], rule["placements"].strip()
            if not placements or (pattern is not None and not pattern.strip()):
                raise ShardplanError(
                    "The rule is incomplete; write PATTERN=PLACEMENTS, like 'mlp=R,S(0)'."
                )
            names = matching(list(tensors), pattern or "*", "checkpoint") - found.keys()
            if not names:
                raise ShardplanError(
                    "Other rules take all its tensors; put it before them, or drop it."
                )
            rule_mesh = (
                mesh if rule["mesh"] is None else _over_the_ranks_of(mesh, Mesh(rule["mesh"]))
            )
            found |= dict.fromkeys(names, Placed(rule_mesh, placements))
    return found


def _over_the_ranks_of(mesh: Mesh, other: Mesh) -> Mesh:
    """Return a mesh with the shape and axis names of `other` and the ranks of `mesh`."""
    if len(other.ranks) != len(mesh.ranks):
        raise ShardplanError(
            f"Its mesh has {len(other.ranks):,} ranks, but this end has {len(mesh.ranks):,}; "
            "use a mesh of the same size."
        )
    return Mesh(other.shape, other.names, mesh.ranks)


def on_every_axis(mesh: Mesh, placement: str) -> Placed:
    return Placed(mesh, ",".join([placement] * len(mesh.shape)))


class JobTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    src: Placed
    dst: Placed


def job_data(tensors: Mapping[str, JobTensor], **settings: str | None) -> dict[str, Any]:
    """Return the content of a job file. The most common dtype becomes the file's default."""
    dtype = Counter(tensor.dtype for tensor in tensors.values()).most_common(1)[0][0]
    titles: dict[tuple[str, Mesh], str] = {}

    def side(end: str, placed: Placed) -> dict[str, str]:
        number = 1 + sum(used_by == end for used_by, _ in titles)
        title = titles.setdefault((end, placed.mesh), f"{end}{number}" if number > 1 else end)
        return {"mesh": title, "placements": placed.placements}

    entries: list[dict[str, Any]] = []
    for first, (name, repeat) in sorted(_repeats(tensors).items(), key=_by_number):
        tensor = tensors[first]
        entry: dict[str, Any] = {"name": name, "repeat": repeat, "shape": list(tensor.shape)}
        entry["dtype"] = None if tensor.dtype == dtype else tensor.dtype
        entry |= {"src": side("src", tensor.src), "dst": side("dst", tensor.dst)}
        entries.append(_without_none(**entry))
    meshes = {
        title: _without_none(shape=list(mesh.shape), names=mesh.names, ranks=_ranks_entry(mesh))
        for (_, mesh), title in titles.items()
    }
    return _without_none(format_version=1, dtype=dtype, **settings, meshes=meshes, tensors=entries)


def _without_none(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _ranks_entry(mesh: Mesh) -> str | list[int]:
    text = ranks_text(mesh.ranks, None)
    return list(mesh.ranks) if ".." in text else text  # job files do not use 0,4..28


def _by_number(entry: tuple[str, object]) -> list[Any]:
    """Return a sort key that puts layers.9 before layers.10."""
    parts = NUMBER.split(entry[0])
    return [(len(part), part) if place % 2 else part for place, part in enumerate(parts)]


def _repeats(tensors: Mapping[str, Hashable]) -> dict[str, tuple[str, int | None]]:
    """Merge equal tensors whose names count up from 0, such as layers.0.k and layers.1.k.

    Return {first name: (name with "{i}", count)}, and {name: (name, None)} for the other tensors.
    Where a name has several numbers, as for a layer and an expert, the longest run is used.
    """
    runs: dict[tuple[str, Hashable], dict[str, str]] = defaultdict(dict)
    for name, tensor in tensors.items():
        for number in NUMBER.finditer(name) if INDEX not in name else ():
            pattern = f"{name[: number.start()]}{INDEX}{name[number.end() :]}"
            runs[pattern, tensor][number[0]] = name
    left, entries = set(tensors), dict[str, tuple[str, int | None]]()
    for (pattern, _), names in sorted(runs.items(), key=lambda run: (-len(run[1]), run[0][0])):
        repeat = next(index for index in count() if names.get(str(index)) not in left)
        if repeat > 1:
            entries[names["0"]] = pattern, repeat
            left -= {names[str(index)] for index in range(repeat)}
    return entries | {name: (name, None) for name in left}


def as_toml(data: Mapping[str, Any]) -> str:
    """Format a job as TOML with inline lists. tomli_w would put each number on its own line."""
    settings = {key: value for key, value in data.items() if key not in ("meshes", "tensors")}
    tables = [("", settings), ("[meshes]\n", data["meshes"])]
    tables += (("[[tensors]]\n", entry) for entry in data["tensors"])
    return "\n".join(
        title + "".join(f"{key} = {_inline(value)}\n" for key, value in table.items())
        for title, table in tables
    )


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_inline(item)}' for key, item in value.items())} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"key": value}).removeprefix("key = ").rstrip("\n")


def job(
    checkpoint: Annotated[Path, typer.Argument(help="A safetensors file, index or folder.")],
    mesh: Annotated[str, typer.Option(help="The source mesh, like dp=8,tp=4.")],
    dst_mesh: options.DstMesh = None,
    src: Annotated[
        list[str] | None,
        typer.Option(metavar=_RULE, help="A rule for the source.", show_default="split on dim 0"),
    ] = None,
    dst: Annotated[
        list[str] | None,
        typer.Option(metavar=_RULE, help="A rule for the target.", show_default="replicated"),
    ] = None,
    src_ranks: options.SrcRanks = None,
    dst_ranks: Annotated[
        str | None,
        typer.Option(help="Target ranks.", show_default="the source's; with --dst-mesh, the next"),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="For floating-point tensors.", show_default="as stored")
    ] = None,
    topology: options.Cluster = None,
    memory_limit: options.Limit = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The job file, TOML or JSON.", show_default="print it"),
    ] = None,
    force: options.Force = False,
) -> None:
    """Write a job file from a checkpoint's headers and rules for its placements.

    Give --src and --dst once for each rule. A tensor follows the first rule whose pattern finds
    it, and a rule without a pattern takes the rest. A pattern is as for --tensor. End a rule like
    'on ep=8,dp=4' to lay another mesh over the same ranks.
    """
    if output:
        options.check_distinct(checkpoint, output)
        if output.suffix.lower() not in (".toml", ".json") or output.match("*.index.json"):
            raise ShardplanError(f"{str(output)!r} cannot be a job file; use a name like job.toml.")
        options.check_new(output, force)
    held = _mesh("--mesh", mesh, src_ranks)
    wanted = _mesh("--dst-mesh", mesh if dst_mesh is None else dst_mesh, dst_ranks)
    if dst_ranks is None and "[" not in (dst_mesh or ""):  # a pasted mesh lists ranks in []
        after = range(max(held.ranks) + 1, max(held.ranks) + 1 + len(wanted.ranks))
        wanted = held if dst_mesh is None else Mesh(wanted.shape, wanted.names, after)

    with closing(OpenFiles()) as files:
        opened = open_checkpoint(checkpoint, files)
    stored = {name: info for name, info in opened.catalog.items() if not info.is_value}
    floats = None if dtype is None else dtype_of(dtype).name
    for name in stored:
        opened.check_is_readable(name)
    sources = place("--src", src or (), stored, held)
    targets = place("--dst", dst or (), stored, wanted)
    tensors = {
        name: JobTensor(
            info.shape,
            floats if floats and "float" in info.dtype else info.dtype,
            sources.get(name) or on_every_axis(held, "S(0)" if info.shape else "R"),
            targets.get(name) or on_every_axis(wanted, "R"),
        )
        for name, info in stored.items()
    }
    folder = output.parent if output else Path()
    if topology and topology.lower() not in PRESETS and os.path.exists(topology):
        topology = os.path.relpath(topology, folder)  # relative to the job file
    data = job_data(tensors, topology=topology, memory_limit=memory_limit)
    job_from_data(data, folder)  # validate the job before writing it
    if output is None:
        print(as_toml(data), end="")
        return
    write(output, json.dumps(data, indent=1) + "\n" if is_json(output) else as_toml(data))

    whole = size(sum(math.prod(info.shape) * DTYPES[info.dtype].size for info in tensors.values()))
    ends = (ranks_text(end.ranks) for end in (held, wanted))
    print(f"{counted(len(tensors), 'tensor')}, {whole}, from ranks {' to ranks '.join(ends)}.")
    for option, ruled, way in (("src", sources, "split on dim 0"), ("dst", targets, "replicated")):
        if rest := len(tensors) - len(ruled):
            print(f"Without a --{option} rule, and so {way}: {counted(rest, 'tensor')}.")
    print(f"Wrote {output}; pass it to 'shardplan plan'.")


def _mesh(option: str, text: str, ranks: str | None) -> Mesh:
    with about(option):
        return Mesh(text, ranks=None if ranks is None else parse_ranks("Its rank list", ranks))
