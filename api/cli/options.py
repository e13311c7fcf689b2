"""Defines the options that the subcommands share, and turns them or a file into a plan."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, cast

import typer

from ..capacity.parallelism import Parallelism
from ..capacity.sync import Sync
from ..capacity.weights import is_config, read_model
from ..ir.errors import ShardplanError, about
from ..ir.files import parse_data, parse_json, reading, unless_yaml
from ..ir.layout.ends import End, read_ends
from ..ir.layout.layout import Layout
from ..ir.layout.mesh import parse_ranks
from ..ir.layout.mesh_notation import parse_mesh, parse_shape
from ..ir.layout.notation import read_pasted
from ..ir.layout.notation.jax import Tiles
from ..ir.limits import byte_count
from ..ir.plan import Objective, Plan, plan_from_data
from ..ir.topology import PRESETS
from ..job import Job, job_from_data
from ..planner import plan, verify

Shape = Annotated[str | None, typer.Option(help="The whole tensor's shape, like 4096,4096.")]
MeshShape = Annotated[
    str | None, typer.Option(help="The source mesh's shape, like 4,2 or dp=4,tp=2.")
]
Src = Annotated[
    str | None,
    typer.Option(help="Source placements, like 'S(0),S(1)', or as torch, JAX or XLA prints them."),
]
Dst = Annotated[str | None, typer.Option(help="Target placements, like 'S(1),R'.")]
DType = Annotated[
    str | None,
    typer.Option(
        help="The element type. For a model that of its servers, and fp8 is block fp8.",
        show_default="as pasted or configured, or float32",
    ),
]
DstMesh = Annotated[
    str | None, typer.Option(help="The target mesh's shape.", show_default="the source mesh")
]
SrcRanks = Annotated[
    str | None,
    typer.Option(help="Source ranks, row-major, like 0,2,1,3 or 4-7.", show_default="from 0 up"),
]
DstRanks = Annotated[
    str | None,
    typer.Option(
        help="Target ranks.",
        show_default="the source's; with --dst-mesh, from 0 up; with --serve, the next",
    ),
]
Train = Annotated[
    str | None,
    typer.Option(help="A model's trainer, like fsdp=32,ep=8. Axes: replicas, pp, fsdp, ep, tp."),
]
Serve = Annotated[str | None, typer.Option(help="A model's servers, like replicas=16,tp=8.")]
Goal = Annotated[
    str | None, typer.Option(help="What to minimise: time or bytes.", show_default="time")
]
Cluster = Annotated[
    str | None,
    typer.Option(
        help=f"{', '.join(PRESETS)}, or a TOML or JSON file.",
        show_default="one node; for a model, h100",
    ),
]
Limit = Annotated[str | None, typer.Option(help="The most scratch for a rank, like 512MiB.")]
File = Annotated[
    Path | None,
    typer.Argument(
        help="A job file or a saved plan, in place of options. With --train and --serve, a model: "
        "its config.json, its folder or its name on the Hugging Face hub."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead.")]
Query = Annotated[
    str | None,
    typer.Option("--tensor", help="Which tensors of many: a name, or a pattern like 'layers.*.k'."),
]
Rank = Annotated[
    int | None, typer.Option(help="Say what this rank holds, and its peers with bytes.")
]
InFull = Annotated[bool, typer.Option("--all", help="Cut no list short.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")]
Output = Annotated[
    Path | None,
    typer.Option(
        "--output", "-o", help="Save the plan as JSON, or draw it as .html, .svg or .dot."
    ),
]

_OVERRIDES = ("--dtype", "--objective", "--topology", "--memory-limit")
_AS_A_MODEL = "say how it is split, like --train fsdp=64 --serve replicas=4,tp=8"


class ProblemOptions(NamedTuple):
    """The options that state what to plan, as the command line gave them."""

    shape: Shape = None
    mesh: MeshShape = None
    src: Src = None
    dst: Dst = None
    dtype: DType = None
    dst_mesh: DstMesh = None
    src_ranks: SrcRanks = None
    dst_ranks: DstRanks = None
    train: Train = None
    serve: Serve = None
    objective: Goal = None
    topology: Cluster = None
    memory_limit: Limit = None

    def given(self) -> list[str]:
        """Return the flags of the options that were given, such as "--dst-mesh"."""
        return [f"--{k.replace('_', '-')}" for k, v in self._asdict().items() if v is not None]

    @property
    def is_of_a_model(self) -> bool:
        return self.train is not None or self.serve is not None

    def sync(self, model: Path | None, gpu_memory: str | None = None) -> Sync:
        """Return the sync that --train and --serve state for a model."""
        if model is None:
            raise ShardplanError(
                "--train and --serve need a model; name its config.json, folder or hub name."
            )
        if self.train is None or self.serve is None:
            raise ShardplanError(f"A model needs both --train and --serve; {_AS_A_MODEL}.")
        allowed = *_OVERRIDES, "--train", "--serve", "--src-ranks", "--dst-ranks"
        if clashes := [option for option in self.given() if option not in allowed]:
            raise ShardplanError(
                f"--train and --serve already place the weights, so {clashes[0]} cannot apply; "
                "drop it."
            )
        with about("--train"):
            train = Parallelism.parse(self.train)
        with about("--serve"):
            serve = Parallelism.parse(self.serve)
        return Sync(
            read_model(model),
            train,
            serve,
            dtype=self.dtype,
            topology=self.topology,
            objective=self._objective,
            memory_limit=self.memory_limit,
            src_ranks=_ranks("--src-ranks", self.src_ranks),
            dst_ranks=_ranks("--dst-ranks", self.dst_ranks),
            gpu_memory=None if gpu_memory is None else byte_count(gpu_memory, "--gpu-memory"),
        )

    @property
    def _objective(self) -> Objective:
        return cast(Objective, "time" if self.objective is None else self.objective)

    def plan(self, file: Path | None) -> Plan:
        """Return the plan for these options, or for `file`: a model, a job or a saved plan.

        The options in `_OVERRIDES` may override a job's. No option applies to a saved plan.
        """
        if self.is_of_a_model:
            return self.sync(file).job.plan()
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
        return found.plan(**chosen)

    def layout(self) -> Layout:
        """Return the source's layout, for a command that has no target."""
        self._check_complete("--src")
        source = End(self.src, self.mesh, _ranks("--src-ranks", self.src_ranks))
        return read_ends(self.shape, source, End(self.src))[0]

    def _check_complete(self, *ends: str) -> None:
        """Raise an error if the shape, the mesh or one of the flags `ends` is missing.

        Placements that were pasted from torch or JAX may supply the shape and the mesh.
        """
        pasted = [read_pasted(text) for text in (self.src, self.dst) if text is not None]
        known = self.given()
        if any(end.shape is not None for end in pasted):
            known.append("--shape")
        if any(end.mesh or isinstance(end.placements, Tiles) for end in pasted):
            known.append("--mesh")
        if lacking := [option for option in ("--shape", "--mesh", *ends) if option not in known]:
            raise ShardplanError(
                f"The problem lacks {', '.join(lacking)}; state it like --shape 4096,4096 "
                "--mesh 4,2 --src 'S(0),S(1)' --dst 'S(1),S(0)', or name a file."
            )
        # Parse these now, so that an error message can name the option.
        if self.shape is not None:
            parse_shape("--shape", self.shape)
        for option, mesh in (("--mesh", self.mesh), ("--dst-mesh", self.dst_mesh)):
            if mesh is not None:
                parse_mesh(option, mesh, needs_ranks=False)

    def _from_options(self) -> Plan:
        self._check_complete("--src", "--dst")
        source = End(self.src, self.mesh, _ranks("--src-ranks", self.src_ranks))
        target = End(self.dst, self.dst_mesh, _ranks("--dst-ranks", self.dst_ranks))
        return plan(
            *read_ends(self.shape, source, target),
            dtype=self.dtype,
            objective=self._objective,
            topology=self.topology,
            memory_limit=self.memory_limit,
        )


def with_problem(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter with an option for each field of `ProblemOptions`."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        command(ProblemOptions(*map(arguments.pop, ProblemOptions._fields)), **arguments)

    _, *rest = inspect.signature(command).parameters.values()
    parameters = [*inspect.signature(ProblemOptions).parameters.values(), *rest]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _ranks(option: str, text: str | None) -> list[int] | None:
    return None if text is None else parse_ranks(option, text)


def check_distinct(*paths: Path | None) -> None:
    """Raise an error if two of a command's input and output paths are the same file."""
    named = [path.resolve() for path in paths if path]
    for path in named:
        if named.count(path) > 1:
            raise ShardplanError(
                f"{str(path)!r} is named twice and would be overwritten; use another name."
            )


def check_new(output: Path, force: bool) -> None:
    """Raise an error if `output` exists and `force` is not set, or if its folder is missing."""
    if output.exists() and not force:
        raise ShardplanError(
            f"{str(output)!r} exists and may hold your edits; add --force, or name another with -o."
        )
    if not output.parent.is_dir():
        raise ShardplanError(
            f"The folder {str(output.parent)!r} does not exist; name another with -o."
        )


def check_is_no_config(data: object) -> None:
    """Raise an error that says what to add, if parsed JSON is a model's config."""
    if is_config(data):
        raise ShardplanError(f"This is a model's config; {_AS_A_MODEL}.")


def load(path: Path) -> Plan | Job:
    """Read a job file or a saved plan, whichever the file holds. A plan is verified."""
    if path.is_dir():
        raise ShardplanError(
            f"{str(path)!r} is a folder. If it is a model, {_AS_A_MODEL}. For any other "
            "checkpoint, write a job file with 'shardplan job'."
        )
    with reading(path) as content:
        if path.suffix.lower() == ".toml":
            return job_from_data(parse_data(path, content, "job"), path.parent, is_saved=True)
        with unless_yaml(path, "job"):
            data = parse_json(content, "file", "name a saved plan, or a job file in .toml or .json")
        check_is_no_config(data)
        if isinstance(data, dict) and not data.keys() & {"steps", "cost", "floor"}:
            return job_from_data(data, path.parent, is_saved=True)
        saved = plan_from_data(data)
        verify(saved)
    return saved
