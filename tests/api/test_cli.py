"""The command, as users run it."""

import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from rich.console import Console

import shardplan as sp
from shardplan.cli import progress
from shardplan.cli.trial import Progress, RunReport
from shardplan.cli.values import Values

from cases import plan_of, problem_of
from tiers import full
from workers import eventually

ROOT = Path(__file__).parents[2]
PROBLEM = "--shape 4096,4096 --mesh 4,2 --src 'S(0),S(1)' --dst 'S(1),S(0)'"
SMALL = "--shape 33,20 --mesh 2 --src '_S(0,3)' --dst 'S(1)'"


def process(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def shardplan(line, **options):
    return process(sys.executable, "-m", "shardplan", *shlex.split(line), **options)


def test_plan_prints_the_floor_beside_the_cost(command):
    status, out, _ = command(f"plan {PROBLEM}")
    assert status == 0
    assert re.search(r"bytes sent +48 MiB +48 MiB +1.00x", out)
    assert "limited by the links inside a node" in " ".join(out.split()[:20]) and "370 GB/s" in out


def test_saving_and_verifying(command):
    options = "--dtype bf16 --dst-mesh 2x2 --src-ranks 7,0-6 --dst-ranks 8-11 --topology h100"
    _, out, _ = command(f"plan {PROBLEM} {options} --memory-limit 1MiB --json -o p.json")
    src = sp.Layout((4096, 4096), sp.Mesh((4, 2), ranks=[7, *range(7)]), "S(0),S(1)")
    dst = sp.Layout((4096, 4096), sp.Mesh((2, 2), ranks=range(8, 12)), "S(1),S(0)")
    expected = sp.plan(src, dst, "bfloat16", sp.Topology.preset("h100"), memory_limit=2**20)
    assert sp.Plan.from_json(out) == sp.Plan.from_json(Path("p.json").read_text()) == expected
    assert command("verify p.json")[0] == 0
    assert json.loads(command("verify p.json --json")[1])["steps"] == len(expected.steps)
    Path("p.json").write_text(json.dumps({**json.loads(out), "steps": []}))
    status, _, error = command("verify p.json")
    assert status == 2 and "no step writes the target" in error


def test_a_summary_is_short_and_has_the_baselines_and_a_rank(command):
    _, out, _ = command("plan --shape 64,64 --mesh 4 --src 'S(0)' --dst R --summary --rank 1")
    summary, whole = json.loads(out), 64 * 64 * 4
    assert summary["total_bytes"] == summary["floor_bytes"] == 3 * whole and len(out) < 1000
    assert summary["baseline_seconds"]["direct exchange"] >= summary["floor_seconds"]
    assert summary["busiest_receiver"]["bytes"] == whole * 3 // 4
    assert summary["rank"] == {
        "input_bytes": whole // 4,
        "output_bytes": whole,
        "sent_bytes": whole * 3 // 4,
        "received_bytes": whole * 3 // 4,
    }


def test_help_explains_placements_and_cuts_no_summary(command):
    for line in ("--help", "plan --help", "show --help", "job --help", "run --help"):
        assert re.search(r"S\(d\) +Shard.*\n +R +Replicate.*\n +P +Partial", command(line)[1])
    assert "..." not in command("--help")[1].partition("Commands:")[2]


def test_a_log_is_told_the_stage_of_long_work(monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.01)
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    with progress.working("Reading") as say:
        say("Planning")
        eventually(lambda: re.search(r"Planning \(\d+ s\)", log.getvalue()))


def test_a_run_says_why_it_is_not_as_predicted():
    plan = plan_of(problem_of([64, 64], [2], "S(0)", "R"))

    def said(seconds):
        console = Console(file=io.StringIO(), width=500)
        console.print(RunReport(2, "gloo", 1, 0, 1, 1, seconds, {}).describe(plan))
        return console.file.getvalue()

    assert re.search("370 GB/s, but this ran on CPUs.*shardplan calibrate", said(0.02))
    assert "calibrate" not in said(1.1 * plan.cost.seconds)


def test_users_text_stays_text(command):
    sp.Topology(note="[bold]x[/red] \x1b[2J").save("t.toml")
    _, out, _ = command(f"plan {SMALL} --topology t.toml")
    assert "[bold]x[/red]" in out and "\x1b" not in out


def test_an_ascii_terminal_can_show_any_note(tmp_path):
    sp.Topology(note="café").save(tmp_path / "t.toml")
    ascii_only = {"cwd": tmp_path, "env": os.environ | {"PYTHONIOENCODING": "ascii"}}
    line = f"plan {SMALL} --topology t.toml"
    assert "caf\\xe9" in shardplan(line, **ascii_only)
    assert json.loads(shardplan(f"{line} --json", **ascii_only))["topology"]["note"] == "café"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan --shape 8,8", "lacks --mesh, --src, --dst"),
        (f"plan {SMALL} --shape 8,,8", "--shape is '8,,8'"),
        (f"plan {SMALL} --src 'S(2)'", "Dim 2"),
        (f"plan {SMALL} --src 'Shrd(0)'", "did you mean Shard"),
        (f"plan {SMALL} --dst 'S(0,sizes=[1,2])'", "add up to 3"),
        (f"plan {SMALL} --src-ranks 1,1", "listed twice"),
        (f"plan {SMALL} --dst-ranks 0-99999999999", "above the limit"),
        (f"plan {SMALL} --topology h10", "did you mean h100"),
        (f"plan {SMALL} --memory-limit 0", "at least"),
        (f"plan {SMALL} -o no/such/p.json", "cannot be written"),
        ("verify missing.json", "'missing.json' cannot be read"),
        (
            f"run {ROOT}/tests/saved/plan-1-owners.json --dtype int8",
            "either a saved plan or options",
        ),
        (f"run {SMALL} --mesh 1000", "use torchrun"),
        (f"run {SMALL} --shape 1000000,1000000", "use a smaller shape"),
        (f"plan {ROOT}/examples/tiny-llama.toml --mesh 4", "--mesh cannot apply"),
        (f"show {SMALL} -o p.png", "end it in .html, .svg or .dot"),
        (f"show {ROOT}/examples/tiny-llama.toml --tensor haed", "did you mean head"),
        (f"show {SMALL} --rank 2", "name one of 0,1"),
        (f"plan {SMALL} --rank 0 --json", "--rank adds to the tables"),
        ("plan job.json -o job.json", "would be overwritten"),
        ("calibrate --ranks 1", "2 or more"),
        ("calibrate -o .", "--force"),
    ],
)
def test_bad_input_gets_one_sentence(command, line, message):
    status, out, error = command(line)
    assert (status, out) == (2, "")
    assert message in error and error.count("\n") == 1


def test_planning_loads_no_torch():
    lines = [["plan", *shlex.split(PROBLEM)], ["compare", "--no-dtensor", *shlex.split(PROBLEM)]]
    script = "import sys, shardplan.cli\n"
    script += "".join(f"shardplan.cli.app({line}, standalone_mode=False)\n" for line in lines)
    assert process(
        sys.executable,
        "-c",
        script + "print('torch' in sys.modules or 'transformers' in sys.modules)",
    ).endswith("False\n")


def test_compare(command):
    line = "compare --shape 64,64 --mesh 8 --src '_S(0,2)' --dst 'S(0)'"
    routes = json.loads(command(f"{line} --json")[1])["routes"]
    assert routes["shardplan"]["total_bytes"] == 64 * 64 * 4 * 7 // 8
    assert routes["DTensor, default"]["total_bytes"] == 64 * 64 * 4 * 7
    assert re.search("through a replica +2 +112 KiB", command(line)[1])


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("--shape 9,7 --mesh 2,2 --src 'P(avg),Z(1)' --dst 'P,R' --dtype bf16", 252),
        full(
            "--shape '' --mesh 1 --src R --dst R --dst-mesh 2 --dst-ranks 2,3 --dtype complex128", 2
        ),
    ],
)
def test_run_checks_every_value(line, values):
    outcome = json.loads(shardplan(f"run --json {line}"))
    assert (outcome["checked_values"], outcome["wrong_values"]) == (values, 0)


@pytest.mark.parametrize("src", ["S(0)", "P", "P(avg)", "P(product)"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_check_in_run_sees_wrong_values(src, dtype):
    tensor = plan_of(problem_of([40, 50], [2], src, "R", dtype)).tensors[0]
    values = [Values(tensor, rank, torch.device("cpu")) for rank in range(2)]
    a, b = (one.inputs()[0] for one in values)
    right = {"S(0)": torch.cat([a, b]), "P": a + b, "P(avg)": (a + b) / 2, "P(product)": a * b}[src]
    assert values[0].check(right) == (2000, 0)
    assert values[0].check(right.roll(1, 0))[1] > 1700
    right[3, 4] = 1000
    assert values[0].check(right) == (2000, 1)


# They overlap within a rank and between ranks, and leave the last row out.
HALOS = {0: [((0, 0), (6, 5)), ((4, 2), (7, 8))], 1: [((3, 3), (8, 8))]}


def plan_for_halos(src, dtype):
    target = sp.Layout.from_boxes((9, 8), HALOS, strict=False)
    return sp.plan(sp.Layout((9, 8), sp.Mesh((2,)), src), target, dtype)


@pytest.mark.parametrize(("src", "dtype"), [("R", "float32"), ("R", "fp8"), ("P", "int32")])
def test_the_check_in_run_reads_boxes_that_overlap(src, dtype):
    tensor = plan_for_halos(src, dtype).tensors[0]
    values = [Values(tensor, rank, torch.device("cpu")) for rank in range(2)]
    whole = values[0].inputs()[0] if src == "R" else sum(one.inputs()[0] for one in values)
    first, second = whole[:6, :5].clone(), whole[4:7, 2:].clone()
    assert values[0].check([first, second]) == (30 + 18, 0)
    second.view(torch.uint8)[1, 0] ^= 1  # the first box has this element too
    assert values[0].check([first, second]) == (30 + 18, 1)
    with pytest.raises(sp.ShardplanError, match="got shapes"):
        values[0].check([whole, second])


@pytest.mark.full
def test_a_saved_plan_for_boxes_that_overlap_runs(tmp_path):
    (tmp_path / "p.json").write_text(plan_for_halos("S(1)", "bfloat16").to_json())
    outcome = json.loads(shardplan("run p.json --json", cwd=tmp_path))
    assert (outcome["checked_values"], outcome["wrong_values"]) == (30 + 18 + 25, 0)


def test_progress_is_printed_at_the_start_and_after_a_silence(capsys):
    now = 0.0
    progress = Progress(True, lambda: now)
    for _ in progress.over("Tensor", range(1000, 2000)):
        now += 1 / 128
    lines = [f"Tensor {number} of 1,000\n" for number in (1, 257, 513, 769)]
    assert capsys.readouterr() == ("", "".join(lines))
    assert progress.bytes_printed == sum(map(len, lines))


def test_a_dtype_that_torch_lacks_is_compared_but_not_run(command):
    routes = json.loads(command(f"compare {SMALL} --dtype '>f8' --json")[1])["routes"]
    assert routes["direct exchange"]["total_bytes"] == 8 * 33 * 10
    assert routes["DTensor, default"] is None
    status, _, error = command(f"run {SMALL} --dtype '>f8'")
    assert status == 2 and "which has no >f8" in " ".join(error.split())


def test_run_reports_the_calls_of_nccls_path():
    line = "run --json --shape 64,64 --mesh 2,2 --src 'P,S(0)' --dst 'S(1),S(0)' --dtype bf16"
    native, plain = (json.loads(shardplan(line + flag)) for flag in (" --nccl-path", ""))
    assert (native["checked_values"], native["wrong_values"]) == (64 * 64, 0)
    ((name, counts),) = native["calls"].items()
    assert name.startswith("reduce_scatter") and counts == [1] * 4
    assert plain["calls"] == {"recv": [1] * 4, "send": [1] * 4}


@pytest.mark.parametrize(
    ("move", "said"),
    [
        ("--shape 64 --mesh 2,4 --src 'R,S(0)' --dst R,R", "Step 1 is one all_gather."),
        (
            "--shape 63 --mesh 4 --src 'S(0)' --dst R",
            "messages, as uneven shards would need padding",
        ),
        ("--shape 64 --mesh 4 --src 'P(max)' --dst 'S(0)'", "messages, as the backend's max would"),
    ],
)
def test_plan_says_how_each_step_runs(command, move, said):
    assert said in command(f"plan {move}")[1]


def test_a_job_plans_compares_and_runs(command):
    job = ROOT / "examples" / "tiny-llama.toml"
    elements = 2 * 1003 * 512 + 4 * (2 * 512 * 512 + 2 * 128 * 512 + 3 * 1376 * 512) + 2 * 9 * 512
    plan = json.loads(command(f"plan {job} --json --dtype fp32 --memory-limit 1MiB")[1])
    assert plan["cost"]["total_bytes"] == 4 * elements and plan["memory_limit"] == 2**20
    routes = json.loads(command(f"compare {job} --json --no-dtensor")[1])["routes"]
    assert routes["direct exchange"]["total_bytes"] == 2 * elements
    words = sys.executable, "-m", "shardplan", "run", job, "--json", "--memory-limit", "256KiB"
    done = subprocess.run(words, capture_output=True, text=True, timeout=200, check=True)
    outcome = json.loads(done.stdout)
    assert (outcome["checked_values"], outcome["wrong_values"]) == (elements, 0)
    tensors = len(plan["tensors"])
    stages = (
        r"Starting \d+ ranks",
        f"Making test values: tensor 1 of {tensors}",
        "Run 1 of 2: preparing",
        r"Run 1 of 2: phase 1 of \d\d+",
        f"Checking values: tensor 1 of {tensors}",
        r"Run 2 of 2, timed: phase 1 of \d\d+",
    )
    assert re.search("\n.*".join(stages), done.stderr, re.DOTALL), done.stderr
    assert done.stderr.count("preparing") == 1


@pytest.mark.full
def test_a_saved_plan_runs_under_torchrun(tmp_path):
    shardplan(f"plan {SMALL} -o p.json", cwd=tmp_path)
    torchrun = "-m torch.distributed.run --nproc-per-node 3 --standalone --local-addr 127.0.0.1"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    words = f"{torchrun} -m shardplan run p.json".split()
    out = process(sys.executable, *words, cwd=tmp_path, env=environment)
    assert out.count("Checked 660 values: all are right.") == 1 and "3 ranks" in out


def test_calibrate_writes_a_topology_that_plans_use(tmp_path):
    shardplan("calibrate", cwd=tmp_path)
    topology = sp.Topology.load(tmp_path / "topology.toml")
    assert topology.intra != sp.Topology().intra and topology.inter == sp.Topology().inter
    assert "Measured on 2 ranks" in shardplan(
        f"plan {SMALL} --topology topology.toml", cwd=tmp_path
    )


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_when_installed_outside_the_checkout(tmp_path, source):
    copy, site, pip = tmp_path / "copy", tmp_path / "site", (sys.executable, "-m", "pip")
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    if source == "wheel":
        process(*pip, "wheel", "--no-deps", "-w", tmp_path, copy)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ("git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for words in (["init"], ["add", "."], ["commit", "-m", "copy"]):
            process(*git, *words)
        package = f"git+{copy.as_uri()}"
    process(*pip, "install", "--no-deps", "--target", site, package)
    assert {p.name for p in site.iterdir() if p.suffix != ".dist-info"} == {"bin", "shardplan"}
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in process(sys.executable, "-c", "import shardplan as s; print(s)", **outside)
    out = process(sys.executable, site / "bin" / "shardplan", "run", *shlex.split(SMALL), **outside)
    assert "all are right" in out
    process(
        sys.executable,
        site / "bin" / "shardplan",
        "show",
        *shlex.split(f"{SMALL} -o p.html"),
        **outside,
    )
