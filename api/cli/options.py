"""The options that state a problem, and the files that hold a plan."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, cast

import typer

from ..ir.errors import ShardplanError, brief, suggest
from ..ir.files import reading
from ..ir.layout import Layout
from ..ir.limits import MAX_RANKS, at_most
from ..ir.mesh import Mesh
from ..ir.plan import Objective, Plan
from ..ir.presets import PRESETS
from ..ir.topology import Topology
from ..ir.verify import verify
from ..planner.problem import Problem, pose

Shape = Annotated[str | None, typer.Option(help="The whole tensor's shape, like 4096,4096.")]
MeshShape = Annotated[str | None, typer.Option(help="The source mesh's shape, like 4,2.")]
Src = Annotated[str | None, typer.Option(help="Source placements, like 'S(0),S(1)'.")]
Dst = Annotated[str | None, typer.Option(help="Target placements, like 'S(1),R'.")]
DType = Annotated[str | None, typer.Option(help="The element type.", show_default="float32")]
DstMesh = Annotated[
    str | None, typer.Option(help="The target mesh's shape.", show_default="the source mesh")
]
SrcRanks = Annotated[
    str | None,
    typer.Option(help="Source ranks, row-major, like 0,2,1,3 or 4-7.", show_default="from 0 up"),
]
DstRanks = Annotated[
    str | None,
    typer.Option(help="Target ranks.", show_default="the source's; with --dst-mesh, from 0 up"),
]
Goal = Annotated[
    str | None, typer.Option(help="What to minimise: time or bytes.", show_default="time")
]
Cluster = Annotated[
    str | None,
    typer.Option(help=f"{', '.join(PRESETS)}, or a TOML or JSON file.", show_default="one node"),
]
Limit = Annotated[str | None, typer.Option(help="The most scratch for a rank, like 512MiB.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Save the plan as JSON.")]

_NUMBER = "[0-9]{1,18}"


class Stated(NamedTuple):
    """A problem as the command line gives it."""

    shape: Shape = None
    mesh: MeshShape = None
    src: Src = None
    dst: Dst = None
    dtype: DType = None
    dst_mesh: DstMesh = None
    src_ranks: SrcRanks = None
    dst_ranks: DstRanks = None
    objective: Goal = None
    topology: Cluster = None
    memory_limit: Limit = None

    def given(self) -> list[str]:
        return [f"--{k.replace('_', '-')}" for k, v in self._asdict().items() if v is not None]

    def problem(self) -> Problem:
        if self.shape is None or self.mesh is None or self.src is None or self.dst is None:
            missing = [o for o in ("--shape", "--mesh", "--src", "--dst") if o not in self.given()]
            raise ShardplanError(
                f"The problem lacks {', '.join(missing)}; state it like "
                "--shape 4096,4096 --mesh 4,2 --src 'S(0),S(1)' --dst 'S(1),S(0)'."
            )
        shape = _extents("--shape", self.shape)
        src_mesh = Mesh(_extents("--mesh", self.mesh), ranks=_ranks("--src-ranks", self.src_ranks))
        dst_ranks = _ranks("--dst-ranks", self.dst_ranks)
        if self.dst_mesh is None:
            dst_mesh = Mesh(src_mesh.shape, ranks=dst_ranks or src_mesh.ranks)
        else:
            dst_mesh = Mesh(_extents("--dst-mesh", self.dst_mesh), ranks=dst_ranks)
        return pose(
            Layout(shape, src_mesh, self.src),
            Layout(shape, dst_mesh, self.dst),
            dtype="float32" if self.dtype is None else self.dtype,
            objective=cast(Objective, "time" if self.objective is None else self.objective),
            topology=None if self.topology is None else _topology(self.topology),
            memory_limit=self.memory_limit,
        )


def with_problem(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command an option for each field of Stated, in place of its first parameter."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        command(Stated(*map(arguments.pop, Stated._fields)), **arguments)

    _, *own = inspect.signature(command).parameters.values()
    parameters = [*inspect.signature(Stated).parameters.values(), *own]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _topology(name: str) -> Topology:
    if name.lower() in PRESETS:
        return Topology.preset(name)
    if not os.path.exists(name):
        raise ShardplanError(
            f"The topology {name!r} is neither a file nor a preset{suggest(name, PRESETS)}; "
            f"name a TOML or JSON file, or one of {', '.join(PRESETS)}."
        )
    return Topology.load(name)


def _entries(text: str, separators: str) -> list[str]:
    inner = text.strip().removeprefix("torch.Size").strip("()[] ").removesuffix(",")
    return re.split(rf"\s*[{separators}]\s*|\s+", inner) if inner else []


def _extents(option: str, text: str) -> list[int]:
    entries = _entries(text, ",x")
    if not all(re.fullmatch(_NUMBER, entry) for entry in entries):
        raise ShardplanError(
            f"{option} is {brief(text)}, which is no list of whole numbers; write it like 4,2."
        )
    return list(map(int, entries))


def _ranks(option: str, text: str | None) -> list[int] | None:
    if text is None:
        return None
    ranks: list[int] = []
    for entry in _entries(text, ",") or [""]:
        match = re.fullmatch(rf"({_NUMBER})(?:-({_NUMBER}))?", entry)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise ShardplanError(
                f"{option} is {brief(text)}, which is no list of ranks or rising ranges; "
                "write it like 0,2,1,3 or 4-7."
            )
        at_most(len(ranks) + len(span), MAX_RANKS, f"The number of ranks in {option}", "use fewer")
        ranks += span
    return ranks


def load(path: Path) -> Plan:
    """A saved plan, verified."""
    with reading(path) as content:
        saved = Plan.from_json(content)
        verify(saved)
    return saved
