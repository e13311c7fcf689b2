"""The options that state a problem, and the files that hold a plan."""

import re
from pathlib import Path
from typing import Annotated, NamedTuple, cast

import typer

from ..ir.errors import ShardplanError, brief
from ..ir.layout import Layout
from ..ir.limits import MAX_FILE_BYTES, MAX_RANKS, at_most
from ..ir.mesh import Mesh
from ..ir.plan import Objective, Plan
from ..ir.verify import verify
from ..planner.planning import plan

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
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Save the plan as JSON.")]

_NUMBER = "[0-9]{1,18}"


class Stated(NamedTuple):
    """A problem as the command line gives it."""

    shape: str | None
    mesh: str | None
    src: str | None
    dst: str | None
    dtype: str | None
    dst_mesh: str | None
    src_ranks: str | None
    dst_ranks: str | None
    objective: str | None

    def given(self) -> list[str]:
        return [f"--{k.replace('_', '-')}" for k, v in self._asdict().items() if v is not None]

    def plan(self) -> Plan:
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
        return plan(
            Layout(shape, src_mesh, self.src),
            Layout(shape, dst_mesh, self.dst),
            dtype="float32" if self.dtype is None else self.dtype,
            objective=cast(Objective, "time" if self.objective is None else self.objective),
        )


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
    try:
        with path.open("rb") as file:
            saved = Plan.from_json(file.read(MAX_FILE_BYTES + 1))
        verify(saved)
    except OSError as error:
        raise ShardplanError(
            f"{str(path)!r} cannot be read ({error.strerror}); name a saved plan."
        ) from None
    except ShardplanError as error:
        raise ShardplanError(f"{str(path)!r}: {error}") from None
    return saved


def save(result: Plan, path: Path) -> None:
    try:
        path.write_text(result.to_json() + "\n", encoding="utf-8")
    except OSError as error:
        raise ShardplanError(
            f"{str(path)!r} cannot be written ({error.strerror}); name a file in a writable folder."
        ) from None
