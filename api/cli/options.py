"""The options that state a problem, and the files that hold a plan."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, cast

import typer

from ..ir.errors import ShardplanError, brief
from ..ir.files import parse_data, parse_json, reading
from ..ir.layout.layout import Layout
from ..ir.layout.mesh import Mesh, entries_of, parse_ranks
from ..ir.plan import Objective, Plan, plan_from_data
from ..ir.presets import PRESETS
from ..ir.topology import topology_named
from ..job import Job, job_from_data
from ..planner import plan, verify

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
File = Annotated[
    Path | None, typer.Argument(help="A job file or a saved plan, in place of options.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead.")]
Output = Annotated[
    Path | None,
    typer.Option(
        "--output", "-o", help="Save the plan as JSON, or draw it as .html, .svg or .dot."
    ),
]

_OVERRIDES = ("--dtype", "--objective", "--topology", "--memory-limit")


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

    def plan(self, file: Path | None) -> Plan:
        """For the options, or for a job with some of them replacing its own, or as saved."""
        if file is None:
            return self._from_options()
        found = load(file)
        allowed = _OVERRIDES if isinstance(found, Job) else ()
        if clashes := [option for option in self.given() if option not in allowed]:
            raise ShardplanError(
                f"{str(file)!r} already states the problem, so {clashes[0]} cannot apply; give "
                f"either a saved plan or options, or a job file with {', '.join(_OVERRIDES)}."
            )
        if not isinstance(found, Job):
            return found
        chosen: dict[str, Any] = {k: v for k, v in self._asdict().items() if v is not None}
        if self.topology is not None:
            chosen["topology"] = topology_named(self.topology)
        return found.plan(**chosen)

    def layout(self) -> Layout:
        """The source alone."""
        if self.shape is None or self.mesh is None or self.src is None:
            raise self._lacking("--shape", "--mesh", "--src")
        mesh = Mesh(_extents("--mesh", self.mesh), ranks=_ranks("--src-ranks", self.src_ranks))
        return Layout(_extents("--shape", self.shape), mesh, self.src)

    def _lacking(self, *needed: str) -> ShardplanError:
        return ShardplanError(
            f"The problem lacks {', '.join(o for o in needed if o not in self.given())}; state it "
            "like --shape 4096,4096 --mesh 4,2 --src 'S(0),S(1)' --dst 'S(1),S(0)', or name a file."
        )

    def _from_options(self) -> Plan:
        if self.shape is None or self.mesh is None or self.src is None or self.dst is None:
            raise self._lacking("--shape", "--mesh", "--src", "--dst")
        source = self.layout()
        src_mesh = cast(Mesh, source.mesh)
        dst_ranks = _ranks("--dst-ranks", self.dst_ranks)
        if self.dst_mesh is None:
            dst_mesh = Mesh(src_mesh.shape, ranks=dst_ranks or src_mesh.ranks)
        else:
            dst_mesh = Mesh(_extents("--dst-mesh", self.dst_mesh), ranks=dst_ranks)
        return plan(
            source,
            Layout(source.shape, dst_mesh, self.dst),
            dtype="float32" if self.dtype is None else self.dtype,
            objective=cast(Objective, "time" if self.objective is None else self.objective),
            topology=None if self.topology is None else topology_named(self.topology),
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


def _extents(option: str, text: str) -> list[int]:
    entries = entries_of(text, ",x")
    if not all(re.fullmatch("[0-9]{1,18}", entry) for entry in entries):
        raise ShardplanError(
            f"{option} is {brief(text)}, which is no list of whole numbers; write it like 4,2."
        )
    return list(map(int, entries))


def _ranks(option: str, text: str | None) -> list[int] | None:
    return None if text is None else parse_ranks(option, text)


def check_distinct(*paths: Path | None) -> None:
    named = [path.resolve() for path in paths if path]
    for twice in (path for number, path in enumerate(named) if path in named[:number]):
        raise ShardplanError(
            f"{str(twice)!r} is named twice and would be overwritten; use another name."
        )


def load(path: Path) -> Plan | Job:
    """A job, or a saved plan, verified."""
    with reading(path) as content:
        if path.suffix.lower() == ".toml":
            return job_from_data(parse_data(path, content, "job"), path.parent)
        data = parse_json(content, "file", "name a saved plan, or a job file in .toml or .json")
        if isinstance(data, dict) and not data.keys() & {"steps", "cost", "floor"}:
            return job_from_data(data, path.parent)
        saved = plan_from_data(data)
        verify(saved)
    return saved
