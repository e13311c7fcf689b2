"""Defines the subcommands of `shardplan`. Their docstrings are the text of `--help`."""

import importlib.metadata
import importlib.util
import json
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console, RenderableType
from rich.text import Text

from .. import study
from ..capacity.answer import Answer
from ..ir.caches import collector_paused
from ..ir.dtypes import dtype_of
from ..ir.errors import ShardplanError
from ..ir.files import check_suffix, write
from ..ir.layout.layout import pasted_of
from ..views import documents, facts, terminal
from ..views.comparison import Comparison, rejected_routes
from ..views.model import PlanView
from ..views.trace import plan_trace
from ..views.units import counted
from . import launch, options
from .checkpoint_commands import convert, diff
from .job_command import job
from .nccl_tests import fit_logs
from .progress import working
from .summary import summary_of

_MOVE = "--shape 64,64 --mesh 2,2 --src 'S(0),S(1)' --dst 'S(1),R'"
_SYNC = "config.json --train fsdp=32,ep=8 --serve replicas=16,tp=8"
_PLACEMENTS = """\b
A layout has one placement for each axis of its mesh:
  S(d)  Shard: the ranks along that axis split the tensor's dim d
  R     Replicate: each of them has a copy
  P     Partial: each has a term of a sum that is yet to be added up
So on --mesh 4,2, 'S(0),R' cuts the rows in four, and two ranks hold each part."""
_POOR_FIT = 0.25


def _examples(*lines: str) -> str:
    """Return the examples for a help page. The leading backspace stops click from wrapping them."""
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def _placements_and_examples(*lines: str) -> str:
    return f"{_PLACEMENTS}\n\n{_examples(*lines)}"


app = typer.Typer(
    help="Reshard tensors: plan, draw, verify and run a change of layout.",
    epilog=_placements_and_examples(
        f"shardplan plan {_MOVE}", f"shardplan plan {_SYNC}", "shardplan show job.toml -o plan.html"
    ),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

DeviceOption = Annotated[launch.Device, typer.Option(help="cpu uses gloo or MPI, cuda uses NCCL.")]
Trace = Annotated[Path | None, typer.Option(help="Write the predicted schedule for Perfetto.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"shardplan {importlib.metadata.version('shardplan')}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", help="Print the version.", callback=_print_version, is_eager=True
)


@app.callback()
def _common_options(version: Annotated[bool, _VERSION] = False) -> None:
    pass


def _check_files(file: Path | None, output: Path | None, trace: Path | None = None) -> None:
    """Check the names of the files that a command reads and writes, before it writes any."""
    options.check_distinct(file, output, trace)
    check_suffix(output, ".json", *documents.FORMATS)
    check_suffix(trace, ".json")


def _save(
    view: PlanView,
    output: Path | None,
    comparison: Comparison | None = None,
    query: str | None = None,
    rank: int | None = None,
) -> None:
    """Write the plan to `output`, if given: as a picture if the suffix names one, else as JSON."""
    if output:
        kind = documents.FORMATS.get(output.suffix.lower())
        text = documents.plan_document(view, kind, query, comparison, rank) if kind else None
        write(output, text or view.plan.to_json() + "\n")


@app.command(
    short_help="Print the cheapest plan for a tensor, a model or a job.",
    epilog=_placements_and_examples(
        f"shardplan plan {_MOVE}",
        f"shardplan plan {_SYNC}",
        "shardplan plan job.toml --topology h100 --explain -o plan.json",
        "shardplan plan job.toml --tensor 'layers.*.k' --rank 17",
    ),
)
@options.with_problem
def plan(
    problem: options.ProblemOptions,
    file: options.File = None,
    explain: Annotated[bool, typer.Option("--explain", help="Add the routes that lost.")] = False,
    tensor: options.Query = None,
    rank: options.Rank = None,
    in_full: options.InFull = False,
    summary: Annotated[
        bool, typer.Option("--summary", help="Print the main figures as short JSON instead.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the whole plan as JSON instead.")
    ] = False,
    gpu_memory: Annotated[
        str | None,
        typer.Option(help="For a model, a GPU's size, like 80GiB.", show_default="the preset's"),
    ] = None,
    output: options.Output = None,
    trace: Trace = None,
) -> None:
    """Print the cheapest plan, with the floor (a lower bound on any plan) beside its cost.

    For a model, print on one screen what a weight sync takes, whether the weights fit, and the
    changes that would gain most. --explain, --tensor, --rank and --all show its steps instead.
    """
    _check_files(file, output, trace)
    added = {"--explain": explain, "--tensor": tensor is not None, "--rank": rank is not None}
    for option in filter(added.get, added):
        if as_json or (summary and option != "--rank"):
            flag = "--json" if as_json else "--summary"
            remedy = "use --summary" if option == "--rank" else "drop one"
            raise ShardplanError(f"{option} adds to the tables, which {flag} replaces; {remedy}.")
    if summary and as_json:
        raise ShardplanError("--summary and --json each replace the tables; drop one.")
    if gpu_memory is not None and not problem.is_of_a_model:
        raise ShardplanError("--gpu-memory is for a model, with --train and --serve; drop it.")
    parts: list[RenderableType] = []
    with collector_paused(), working("Reading" if file else "Planning") as say:
        sync = problem.sync(file, gpu_memory) if problem.is_of_a_model else None
        say("Planning")
        view = PlanView(sync.job.plan() if sync else problem.plan(file), in_full)
        in_detail = not summary and (in_full or any(added.values()))
        answer = Answer.of(sync, view, say) if sync and not (as_json or in_detail) else None
        comparison = None
        if answer:
            comparison = answer.comparison
        elif not as_json:
            say("Pricing the baselines")
            comparison = study.compare(view.plan)
        if comparison is None:
            text = view.plan.to_json()
        elif summary:
            data = summary_of(view, comparison, rank) | (answer.as_data() if answer else {})
            text = json.dumps(data, indent=1)
        else:
            parts = (
                [answer.describe()] if answer else _tables(view, comparison, tensor, rank, explain)
            )
        _save(view, output, comparison, tensor, rank)
        if trace:
            write(trace, plan_trace(view))
    if not parts:
        print(text)
    for part in parts:
        Console().print(part)


def _tables(
    view: PlanView, comparison: Comparison, query: str | None, rank: int | None, explain: bool
) -> list[RenderableType]:
    parts = [terminal.describe(view, comparison, query)]
    if explain:
        lost = terminal.describe_rejected(view, rejected_routes(view.plan))
        parts += ["", lost, *terminal.lines(facts.found_by(view))]
    if rank is not None:
        parts += ["", terminal.describe_rank(view, rank, query)]
    return parts


@app.command(
    short_help="Draw a layout or a plan.",
    epilog=_placements_and_examples(
        "shardplan show --shape 33,8 --mesh 4,2 --src '_S(0,2),S(0)'",
        "shardplan show plan.json",
        "shardplan show plan.json --rank 4097",
        "shardplan show plan.json -o plan.html --trace trace.json",
    ),
)
@options.with_problem
def show(
    problem: options.ProblemOptions,
    file: options.File = None,
    tensor: options.Query = None,
    rank: options.Rank = None,
    in_full: options.InFull = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write .html, .svg or .dot instead.")
    ] = None,
    trace: Trace = None,
) -> None:
    """Draw a plan's layouts, or with no --dst one layout, as tiles with their ranks."""
    kind = documents.format_of(output) if output else None
    _check_files(file, output, trace)
    if file is None and problem.dst is None and not problem.is_of_a_model:
        if trace:
            raise ShardplanError("A layout has no schedule to trace; add --dst, or name a plan.")
        _show_layout(problem, rank, in_full, output, kind)
        return
    parts: list[RenderableType] = []
    with working("Drawing"):
        view = PlanView(problem.plan(file), in_full)
        groups = view.select(tensor)
        if rank is not None:
            parts.append(terminal.describe_rank(view, rank, tensor))
        if output and kind:
            write(output, documents.plan_document(view, kind, tensor, rank=rank))
        if trace:
            write(trace, plan_trace(view))
    if output or trace:
        written = " and ".join(str(path) for path in (output, trace) if path)
        parts.append(Text(f"Wrote {written}.", no_wrap=True, overflow="ignore"))
    if not parts:
        parts += (terminal.draw_group(view, tensors) for tensors in groups[: view.limit(1)])
        parts += terminal.lines(facts.left_out(groups[len(parts) :], "drawn"))
    for part in parts:
        Console().print(part, crop=False)


def _show_layout(
    problem: options.ProblemOptions,
    rank: int | None,
    in_full: bool,
    output: Path | None,
    kind: str | None,
) -> None:
    layout = problem.layout()
    given = problem.dtype or pasted_of(layout).dtype
    dtype = dtype_of(given).name if given else None
    if rank is not None:
        Console().print(terminal.describe_rank_in(layout, rank, dtype, in_full))
    if output and kind:
        write(output, documents.layout_document(layout, kind, dtype, rank))
        print(f"Wrote {output}.")
    elif rank is None:
        Console().print(terminal.draw_layout(layout, in_full))


app.command(
    short_help="Write a job file for a model or a checkpoint.",
    epilog=_placements_and_examples(
        f"shardplan job {_SYNC}",
        "shardplan job Llama-3-8B/ --mesh dp=32 --dst-mesh tp=8 -o model.toml \\",
        "  --dst 'o_proj,down_proj=S(1)' --dst 'norm=R' --dst 'S(0)'",
    ),
)(job)
app.command(
    short_help="Write a checkpoint in another format.",
    epilog=_examples(
        "shardplan convert step-1000/ exported/ --dtype bf16 --tensor 'model.*'",
        "shardplan convert Llama-3-8B/ start/ --format dcp --through rules:from_hf",
    ),
)(convert)
app.command(
    short_help="Compare two checkpoints.", epilog=_examples("shardplan diff step-1000/ exported/")
)(diff)


@app.command(
    short_help="Prove that a saved plan is right.", epilog=_examples("shardplan verify plan.json")
)
def verify(
    file: Annotated[Path, typer.Argument(help="A saved plan.")], as_json: options.AsJson = False
) -> None:
    """Prove that a saved plan gives every target element its value, at the stated cost."""
    with working("Verifying"):
        found = options.ProblemOptions().plan(file)
    if as_json:
        print(json.dumps({"verified": True, "steps": len(found.steps), **found.cost.model_dump()}))
        return
    steps = counted(len(found.steps), "step")
    print(f"Verified: after {steps}, every target element has each of its summands exactly once.")
    print("Its costs are those of the cost model.")


@app.command(
    short_help="Run a plan on test values, and check them.",
    epilog=_placements_and_examples(
        f"shardplan run {_MOVE}",
        "shardplan run plan.json --nccl-path",
        "torchrun --nproc-per-node 8 -m shardplan run plan.json",
        "mpiexec -n 8 shardplan run job.toml",
    ),
)
@options.with_problem
def run(
    problem: options.ProblemOptions,
    file: options.File = None,
    device: DeviceOption = launch.Device.cpu,
    nccl_path: Annotated[
        bool, typer.Option("--nccl-path", help="On the CPU, make the calls that NCCL would get.")
    ] = False,
    as_json: options.AsJson = False,
    output: options.Output = None,
) -> None:
    """Run a plan on test values, check every one, and count the bytes and the calls.

    Starts a local process for each rank, or joins the ranks that torchrun or mpiexec started.
    """
    _check_files(file, output)
    with working("Planning"):
        view = PlanView(problem.plan(file))
    launch.check_fits(view.plan)

    def announce() -> None:
        _save(view, output)
        if not as_json:
            Console().print(terminal.describe(view), "")

    launch.on_leader(announce)
    with (
        nullcontext() if view.plan.named else working("Running", in_logs=False)
    ):  # a job prints progress lines
        report = launch.run_plan(view.plan, device, nccl_path)
    if launch.is_leader():
        if as_json:
            print(json.dumps(report._asdict()))
        else:
            Console().print(report.describe(view.plan))
    raise typer.Exit(1 if report.wrong_values else 0)


@app.command(
    short_help="Price a plan beside the usual routes.",
    epilog=_placements_and_examples(f"shardplan compare {_MOVE}", "shardplan compare job.toml"),
)
@options.with_problem
def compare(
    problem: options.ProblemOptions,
    file: options.File = None,
    dtensor: Annotated[
        bool, typer.Option(help="Ask DTensor's planners, which loads torch.")
    ] = True,
    as_json: options.AsJson = False,
) -> None:
    """Price our plan beside the usual routes, DTensor's and the floor."""
    with working("Pricing routes"):
        ours = problem.plan(file)
        found = study.compare(ours, dtensor and bool(importlib.util.find_spec("torch")))
    if as_json:
        costs = {name: route and route.cost.model_dump() for name, route in found.routes.items()}
        print(json.dumps({"routes": costs, "floor": ours.floor.model_dump()}))
    else:
        Console().print(terminal.describe_comparison(PlanView(ours), found))


@app.command(
    short_help="Measure a cluster, and write its topology file.",
    epilog=_examples(
        "shardplan calibrate --ranks 4",
        "shardplan calibrate all_gather.log alltoall.log",
        "torchrun --nproc-per-node 8 -m shardplan calibrate --device cuda",
        "mpiexec -n 16 shardplan calibrate -o site.toml",
    ),
)
def calibrate(
    files: Annotated[
        list[Path] | None, typer.Argument(help="Saved output of nccl-tests, to fit instead.")
    ] = None,
    nccl_tests: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="The same as naming the file.")
    ] = None,
    start: Annotated[
        str | None,
        typer.Option(
            "--topology",
            help="The preset or file from which a fit to nccl-tests starts.",
            show_default="the GPU's preset, or h100",
        ),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The topology file to write, TOML or JSON.")
    ] = Path("topology.toml"),
    ranks: Annotated[
        int | None, typer.Option(help="Local processes to start.", show_default="2")
    ] = None,
    device: DeviceOption = launch.Device.cpu,
    nccl_path: Annotated[
        bool, typer.Option("--nccl-path", help="On the CPU, time the calls that NCCL would get.")
    ] = False,
    force: options.Force = False,
) -> None:
    """Measure latency, bandwidth and copy speed, and write a topology file.

    Starts local processes, or joins the ranks that torchrun or mpiexec started. On NCCL it also
    times collectives. Given files, it fits their times and starts no process.
    """
    logs = [*(files or ()), *(nccl_tests or ())]
    if logs and (ranks is not None or device != launch.Device.cpu or nccl_path):
        raise ShardplanError(
            "--ranks, --device and --nccl-path are for measuring, not for fitting files; drop them."
        )
    if start is not None and not logs:
        raise ShardplanError("--topology needs output files of nccl-tests; name some, or drop it.")
    for log in logs:
        options.check_distinct(log, output)
    check_suffix(output, ".toml", ".json")
    launch.on_leader(lambda: options.check_new(output, force))
    with working("Fitting" if logs else "Measuring", in_logs=bool(logs)):
        if logs:
            topology, skipped = fit_logs(logs, start)
        else:
            topology, skipped = launch.calibrate(ranks, device, nccl_path), []
    if launch.is_leader():
        for reason in skipped:
            print(f"Skipped {reason}.")
        Console().print(terminal.describe_topology(topology))
        if topology.nccl and topology.nccl.error > _POOR_FIT:
            print(
                f"Warning: the fit is off by {topology.nccl.error:.0%} at the median, so do not "
                "trust its prices. With files, start from your kind of cluster, as in "
                "--topology gb200."
            )
        topology.save(output)
        print(f"Wrote {output}; pass it to --topology.")
