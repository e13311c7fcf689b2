"""The subcommand that writes a job file for a checkpoint."""

import json
import math
import os
from pathlib import Path
from typing import Annotated

import typer

from ..ir.dtypes import DTYPES, dtype_of
from ..ir.errors import ShardplanError, about
from ..ir.files import is_json, write
from ..ir.layout.mesh import Mesh, parse_ranks
from ..ir.presets import PRESETS
from ..job import job_from_data
from ..transfer.checkpoints import open_checkpoint
from ..views.units import counted, ranks_text, size
from . import options
from .job_rules import on_every_axis, place
from .job_writer import Moved, as_toml, job_data

_RULE = "[PATTERN=]PLACEMENTS"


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
            raise ShardplanError(f"{str(output)!r} is no name for a job; use one like model.toml.")
        options.check_new(output, force)
    held = _mesh("--mesh", mesh, src_ranks)
    wanted = _mesh("--dst-mesh", mesh if dst_mesh is None else dst_mesh, dst_ranks)
    if dst_ranks is None and "[" not in (dst_mesh or ""):  # as a pasted mesh may list its ranks
        after = range(max(held.ranks) + 1, max(held.ranks) + 1 + len(wanted.ranks))
        wanted = held if dst_mesh is None else Mesh(wanted.shape, wanted.names, after)

    opened, floats = open_checkpoint(checkpoint), None if dtype is None else dtype_of(dtype).name
    stored = opened.catalog
    for name in stored:
        opened.check_is_readable(name)
    sources = place("--src", src or (), stored, held)
    targets = place("--dst", dst or (), stored, wanted)
    tensors = {
        name: Moved(
            one.shape,
            floats if floats and "float" in one.dtype else one.dtype,
            sources.get(name) or on_every_axis(held, "S(0)" if one.shape else "R"),
            targets.get(name) or on_every_axis(wanted, "R"),
        )
        for name, one in stored.items()
    }
    folder = output.parent if output else Path()
    if topology and topology.lower() not in PRESETS and os.path.exists(topology):
        topology = os.path.relpath(topology, folder)  # a job looks for it beside itself
    data = job_data(tensors, topology=topology, memory_limit=memory_limit)
    job_from_data(data, folder)  # so that only a job that opens is written
    if output is None:
        print(as_toml(data), end="")
        return
    write(output, json.dumps(data, indent=1) + "\n" if is_json(output) else as_toml(data))

    whole = size(sum(math.prod(one.shape) * DTYPES[one.dtype].size for one in tensors.values()))
    ends = (ranks_text(own.ranks) for own in (held, wanted))
    print(f"{counted(len(tensors), 'tensor')}, {whole}, from ranks {' to ranks '.join(ends)}.")
    for option, ruled, way in (("src", sources, "split on dim 0"), ("dst", targets, "replicated")):
        if rest := len(tensors) - len(ruled):
            print(f"Without a --{option} rule, and so {way}: {counted(rest, 'tensor')}.")
    print(f"Wrote {output}; pass it to 'shardplan plan'.")


def _mesh(option: str, text: str, ranks: str | None) -> Mesh:
    with about(option):
        return Mesh(text, ranks=None if ranks is None else parse_ranks("Its rank list", ranks))
