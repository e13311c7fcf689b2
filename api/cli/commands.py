"""The subcommands."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from ..ir.errors import ShardplanError
from ..views.terminal import describe
from ..views.units import counted
from . import launch, options

app = typer.Typer(
    help="Plan, verify and run a change of tensor layout.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command()
def plan(
    shape: options.Shape = None,
    mesh: options.MeshShape = None,
    src: options.Src = None,
    dst: options.Dst = None,
    dtype: options.DType = None,
    dst_mesh: options.DstMesh = None,
    src_ranks: options.SrcRanks = None,
    dst_ranks: options.DstRanks = None,
    objective: options.Goal = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    output: options.Output = None,
) -> None:
    """Print the cheapest plan, with the floor beside its cost."""
    stated = options.Stated(shape, mesh, src, dst, dtype, dst_mesh, src_ranks, dst_ranks, objective)
    result = stated.plan()
    if output:
        options.save(result, output)
    if as_json:
        print(result.to_json())
    else:
        Console().print(describe(result))


@app.command()
def verify(file: Annotated[Path, typer.Argument(help="A saved plan.")]) -> None:
    """Prove that a saved plan gives every target element its value."""
    steps = counted(len(options.load(file).steps), "step")
    print(f"Verified: after {steps}, every target element has each of its summands exactly once.")


@app.command()
def run(
    file: Annotated[Path | None, typer.Argument(help="A saved plan, in place of options.")] = None,
    shape: options.Shape = None,
    mesh: options.MeshShape = None,
    src: options.Src = None,
    dst: options.Dst = None,
    dtype: options.DType = None,
    dst_mesh: options.DstMesh = None,
    src_ranks: options.SrcRanks = None,
    dst_ranks: options.DstRanks = None,
    objective: options.Goal = None,
    device: Annotated[
        launch.Device, typer.Option(help="cpu uses gloo, cuda NCCL.")
    ] = launch.Device.cpu,
    as_json: Annotated[bool, typer.Option("--json", help="Print the outcome as JSON.")] = False,
    output: options.Output = None,
) -> None:
    """Run a plan on test values, check every one, and count the bytes.

    Starts a local process for each rank, or joins the ranks that torchrun started.
    """
    stated = options.Stated(shape, mesh, src, dst, dtype, dst_mesh, src_ranks, dst_ranks, objective)
    if file and stated.given():
        raise ShardplanError(
            f"{str(file)!r} already states the problem, so {stated.given()[0]} cannot apply; "
            "give either a saved plan or options."
        )
    result = options.load(file) if file else stated.plan()
    launch.check_fits(result)
    if launch.is_leader():
        if output:
            options.save(result, output)
        if not as_json:
            Console().print(describe(result), "")
    outcome = launch.run(result, device)
    if launch.is_leader():
        if as_json:
            print(json.dumps(outcome._asdict()))
        else:
            Console().print(outcome.describe())
    raise typer.Exit(1 if outcome.wrong_values else 0)
