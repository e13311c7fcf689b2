"""Implements `shardplan job`, which writes a job file for a model or a checkpoint."""

import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import tomli_w
import typer

from ..ir.dtypes import DTYPES, dtype_of
from ..ir.errors import ShardplanError, about, brief, warn
from ..ir.files import is_json, parse_json, reading, write
from ..ir.layout.layout import Layout
from ..ir.layout.mesh import Mesh, parse_ranks
from ..ir.topology import PRESETS
from ..job import INDEX, Job, job_from_data
from ..transfer.catalog import TensorInfo
from ..transfer.checkpoints import open_checkpoint
from ..transfer.checkpoints.files import OpenFiles
from ..transfer.quantizing import SCALE_SUFFIX
from ..views.names import NUMBER, matching
from ..views.units import counted, ranks_text, size
from . import options

# [PATTERN=]PLACEMENTS[ on MESH]. An "=" inside brackets or after "on" does not end a pattern.
_RULE_SYNTAX = re.compile(
    r"(?:(?P<pattern>(?:(?!\son\s)[^=({])*)=)?(?P<placements>.*?)(?:\son\s(?P<mesh>.*))?", re.DOTALL
)

_ONE_EXPERT = re.compile(r"experts\.[0-9]+\.")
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
    dst_dtype: str | None = None
    """The target's dtype, if it is another."""


def job_data(tensors: Mapping[str, JobTensor], **settings: str | None) -> dict[str, Any]:
    """Return the content of a job file. The most common dtype becomes the file's default."""
    dtype = Counter(tensor.dtype for tensor in tensors.values()).most_common(1)[0][0]
    titles: dict[tuple[str, Mesh], str] = {}

    def side(end: str, placed: Placed) -> dict[str, str]:
        number = 1 + sum(used_by == end for used_by, _ in titles)
        title = titles.setdefault((end, placed.mesh), f"{end}{number}" if number > 1 else end)
        return {"mesh": title, "placements": placed.placements}

    entries: list[dict[str, Any]] = []
    for example, (name, first, repeat) in sorted(_repeats(tensors).items(), key=_by_number):
        tensor = tensors[example]
        entry: dict[str, Any] = {"name": name, "first": first or None, "repeat": repeat}
        entry["shape"] = list(tensor.shape)
        entry["dtype"] = None if tensor.dtype == dtype else tensor.dtype
        entry |= {"src": side("src", tensor.src), "dst": side("dst", tensor.dst)}
        entry["dst"] |= _without_none(dtype=tensor.dst_dtype)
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


def _repeats(tensors: Mapping[str, Hashable]) -> dict[str, tuple[str, int, int | None]]:
    """Merge equal tensors whose names count up, such as layers.3.k and layers.4.k.

    Return {first name: (name with "{i}", first number, count)}, and {name: (name, 0, None)} for the
    other tensors. Where a name has several numbers, as for a layer and an expert, the longest run
    is used.
    """
    runs: dict[tuple[str, Hashable], dict[str, str]] = defaultdict(dict)
    for name, tensor in tensors.items():
        for number in NUMBER.finditer(name) if INDEX not in name else ():
            pattern = f"{name[: number.start()]}{INDEX}{name[number.end() :]}"
            runs[pattern, tensor][number[0]] = name
    left, entries = set(tensors), dict[str, tuple[str, int, int | None]]()
    for (pattern, _), names in sorted(runs.items(), key=lambda run: (-len(run[1]), run[0][0])):
        free = (text for text, name in names.items() if name in left and len(text) < 10)
        numbers = sorted(int(text) for text in free if text == str(int(text)))
        for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
            run = [number for _, number in pairs]
            if len(run) > 1:
                entries[names[str(run[0])]] = pattern, run[0], len(run)
                left -= {names[str(number)] for number in run}
    return entries | {name: (name, 0, None) for name in left}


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
    checkpoint: Annotated[
        Path,
        typer.Argument(
            help="A safetensors file, index or folder. With --train and --serve, a model: its "
            "config.json, its folder or its name on the Hugging Face hub."
        ),
    ],
    train: options.Train = None,
    serve: options.Serve = None,
    mesh: Annotated[str | None, typer.Option(help="The source mesh, like dp=8,tp=4.")] = None,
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
    dst_ranks: options.DstRanks = None,
    dtype: Annotated[
        str | None, typer.Option(help="For floating-point tensors.", show_default="as stored")
    ] = None,
    topology: options.Cluster = None,
    memory_limit: options.Limit = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The job file, TOML or JSON.", show_default="print it"),
    ] = None,
    as_json: options.AsJson = False,
    force: options.Force = False,
) -> None:
    """Write a job file for a model, or from a checkpoint's headers and rules for its placements.

    For a transformers model, give --train and --serve. Otherwise give --mesh, and --src and --dst
    once for each rule. A tensor follows the first rule whose pattern finds it, and a rule without
    a pattern takes the rest. A pattern is as for --tensor. End a rule like 'on ep=8,dp=4' to lay
    another mesh over the same ranks.
    """
    if output:
        options.check_distinct(checkpoint, output)
        if output.suffix.lower() not in (".toml", ".json") or output.match("*.index.json"):
            raise ShardplanError(f"{str(output)!r} cannot be a job file; use a name like job.toml.")
        options.check_new(output, force)
    problem = options.ProblemOptions(
        mesh=mesh,
        src=src[0] if src else None,
        dst=dst[0] if dst else None,
        dtype=dtype,
        dst_mesh=dst_mesh,
        src_ranks=src_ranks,
        dst_ranks=dst_ranks,
        train=train,
        serve=serve,
        topology=topology,
    )
    if problem.is_of_a_model:
        sync = problem.sync(checkpoint)
        tensors, notes, topology = _of_a_model(sync.job), list[str](), str(sync.cluster)
    else:
        tensors, notes = _of_a_checkpoint(checkpoint, problem, src or (), dst or ())
    folder = output.parent if output else Path()
    if topology and topology.lower() not in PRESETS and os.path.exists(topology):
        topology = os.path.relpath(topology, folder)  # relative to the job file
    data = job_data(tensors, topology=topology, memory_limit=memory_limit)
    job_from_data(data, folder)  # validate the job before writing it
    if as_json and output and not is_json(output):
        raise ShardplanError(f"{str(output)!r} would be read as TOML; end it in .json.")
    in_json = is_json(output) if output else as_json
    text = json.dumps(data, indent=1) + "\n" if in_json else as_toml(data)
    if output is None:
        print(text, end="")
        return
    write(output, text)

    whole = size(sum(math.prod(info.shape) * DTYPES[info.dtype].size for info in tensors.values()))
    meshes = zip(*((tensor.src.mesh, tensor.dst.mesh) for tensor in tensors.values()), strict=True)
    ends = (ranks_text(sorted({rank for one in set(end) for rank in one.ranks})) for end in meshes)
    print(f"{counted(len(tensors), 'tensor')}, {whole}, from ranks {' to ranks '.join(ends)}.")
    print(*notes, f"Wrote {output}; pass it to 'shardplan plan'.", sep="\n")


def _of_a_model(job: Job) -> dict[str, JobTensor]:
    def placed(layout: Layout) -> Placed:
        assert layout.mesh is not None
        return Placed(layout.mesh, str(layout))

    tensors = {}
    for name, (src, dst) in job.tensors.items():
        before, after = job.dtype[name]
        cast = None if after == before else after
        tensors[name] = JobTensor(src.shape, before, placed(src), placed(dst), cast)
    return tensors


def _of_a_checkpoint(
    checkpoint: Path, given: options.ProblemOptions, src: Sequence[str], dst: Sequence[str]
) -> tuple[dict[str, JobTensor], list[str]]:
    """Place a checkpoint's tensors by the rules. Also return lines on those that no rule found."""
    if is_json(checkpoint):
        with reading(checkpoint) as content:
            options.check_is_no_config(parse_json(content, "index", "correct the file"))
    if given.mesh is None:
        raise ShardplanError("Give --mesh, or for a transformers model --train and --serve.")
    held = _mesh("--mesh", given.mesh, given.src_ranks)
    wanted = _mesh("--dst-mesh", given.dst_mesh or given.mesh, given.dst_ranks)
    if given.dst_ranks is None and given.dst_mesh is None:
        wanted = held
    elif given.dst_ranks is None and set(held.ranks) & set(wanted.ranks):
        after = range(max(held.ranks) + 1, max(held.ranks) + 1 + len(wanted.ranks))
        warn(
            "The target shares the source's ranks. For ranks of its own, add "
            f"--dst-ranks {ranks_text(after)}."
        )

    with closing(OpenFiles()) as files:
        opened = open_checkpoint(checkpoint, files)
    stored = {name: info for name, info in opened.catalog.items() if not info.is_value}
    floats = None if given.dtype is None else dtype_of(given.dtype).name
    if floats and DTYPES[floats].size > 1:  # weights that are no longer fp8 have no scales
        narrow = (name for name, info in stored.items() if "float8" in info.dtype)
        scales = {name + SCALE_SUFFIX for name in narrow}
        stored = {name: info for name, info in stored.items() if name not in scales}
    for name in stored:
        opened.check_is_readable(name)
    sources = place("--src", src, stored, held)
    targets = place("--dst", dst, stored, wanted)
    for name, (mesh, _) in (*sources.items(), *targets.items()):
        if "ep" in (mesh.names or ()) and _ONE_EXPERT.search(name):
            warn(
                "This checkpoint has a tensor for each expert, so a rule splits each expert over "
                "ep, and deals none out. For expert parallelism, use --train and --serve."
            )
            break
    tensors = {
        name: JobTensor(
            info.shape,
            floats if floats and "float" in info.dtype else info.dtype,
            sources.get(name) or on_every_axis(held, "S(0)" if info.shape else "R"),
            targets.get(name) or on_every_axis(wanted, "R"),
        )
        for name, info in stored.items()
    }
    ends = ("src", sources, "split on dim 0"), ("dst", targets, "replicated")
    return tensors, [
        f"Without a --{option} rule, and so {way}: {counted(len(tensors) - len(ruled), 'tensor')}."
        for option, ruled, way in ends
        if len(ruled) < len(tensors)
    ]


def _mesh(option: str, text: str, ranks: str | None) -> Mesh:
    with about(option):
        return Mesh(text, ranks=None if ranks is None else parse_ranks("Its rank list", ranks))
