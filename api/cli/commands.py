"""The subcommands."""

import importlib.util
import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from ..ir.errors import ShardplanError
from ..ir.files import write
from ..planner.baselines import baselines
from ..planner.planning import solve
from ..views.terminal import describe, describe_comparison, describe_topology
from ..views.units import counted
from . import launch, options

app = typer.Typer(
    help="Plan, verify and run a change of tensor layout.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


DeviceOption = Annotated[launch.Device, typer.Option(help="cpu uses gloo, cuda uses NCCL.")]


@app.command()
@options.with_problem
def plan(
    stated: options.Stated,
    file: options.File = None,
    as_json: options.AsJson = False,
    output: options.Output = None,
) -> None:
    """Print the cheapest plan, with the floor beside its cost."""
    result = stated.plan(file)
    if output:
        write(output, result.to_json() + "\n")
    if as_json:
        print(result.to_json())
    else:
        Console().print(describe(result))


@app.command()
def verify(file: Annotated[Path, typer.Argument(help="A saved plan.")]) -> None:
    """Prove that a saved plan gives every target element its value."""
    steps = counted(len(options.Stated().plan(file).steps), "step")
    print(f"Verified: after {steps}, every target element has each of its summands exactly once.")


@app.command()
@options.with_problem
def run(
    stated: options.Stated,
    file: options.File = None,
    device: DeviceOption = launch.Device.cpu,
    as_json: options.AsJson = False,
    output: options.Output = None,
) -> None:
    """Run a plan on test values, check every one, and count the bytes.

    Starts a local process for each rank, or joins the ranks that torchrun or mpiexec started.
    """
    result = stated.plan(file)
    launch.check_fits(result)

    def announce() -> None:
        if output:
            write(output, result.to_json() + "\n")
        if not as_json:
            Console().print(describe(result), "")

    launch.on_leader(announce)
    outcome = launch.run_plan(result, device)
    if launch.is_leader():
        if as_json:
            print(json.dumps(outcome._asdict()))
        else:
            Console().print(outcome.describe())
    raise typer.Exit(1 if outcome.wrong_values else 0)


@app.command()
@options.with_problem
def compare(
    stated: options.Stated,
    dtensor: Annotated[
        bool, typer.Option(help="Ask DTensor's planners, which loads torch.")
    ] = True,
    as_json: options.AsJson = False,
) -> None:
    """Price our plan beside the usual routes, DTensor's and the floor."""
    problem = stated.problem()
    ours, others = solve(problem), baselines(problem)
    if dtensor and importlib.util.find_spec("torch"):
        from ..interop.dtensor_plans import dtensor_plans

        others |= dtensor_plans(problem)
    if as_json:
        routes = {"shardplan": ours, **others}
        costs = {name: route and route.cost.model_dump() for name, route in routes.items()}
        print(json.dumps({"routes": costs, "floor": ours.floor.model_dump()}))
    else:
        Console().print(describe_comparison(ours, others))


@app.command()
def calibrate(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The topology file to write, TOML or JSON.")
    ] = Path("topology.toml"),
    ranks: Annotated[
        int | None, typer.Option(help="Local processes to start.", show_default="2")
    ] = None,
    device: DeviceOption = launch.Device.cpu,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Measure latency, bandwidth and copy speed, and write a topology file.

    Starts local processes, or joins the ranks that torchrun or mpiexec started.
    """

    def check_output() -> None:
        if output.exists() and not force:
            raise ShardplanError(
                f"{str(output)!r} exists and may hold your edits; "
                "add --force, or name another with -o."
            )
        if not output.parent.is_dir():
            raise ShardplanError(
                f"The folder {str(output.parent)!r} does not exist; name another with -o."
            )

    launch.on_leader(check_output)
    topology = launch.calibrate(ranks, device)
    if launch.is_leader():
        Console().print(describe_topology(topology))
        topology.save(output)
        print(f"Wrote {output}; pass it to --topology.")
