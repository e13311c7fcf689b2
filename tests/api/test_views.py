"""Text, pictures, graphs and traces."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings

import shardplan as sp
from shardplan.views.documents import plan_document
from shardplan.views.grid import Grid
from shardplan.views.model import PlanView
from shardplan.views.notebook import as_text
from shardplan.views.trace import plan_trace

from cases import AWKWARD, awkward_plan, plan_of, problem_of, squeezed_plan
from oracle import numpy_dtype
from programs import messages, programs
from strategies import options, problems, sides_of, squeezes

ROOT = Path(__file__).parents[2]
SUM = "--shape 4096,4096 --mesh 2,2 --src 'P,S(0)' --dst 'S(1),R'"
SNAPSHOTS = {
    "plan": f"plan {SUM}",
    "explain": "plan --shape 8192,8192 --mesh 4,8 --src 'P,S(0)' --dst 'S(1),R' --explain "
    "--topology h100 --memory-limit 16MiB",
    "idle": "plan --shape 8 --mesh 1 --src 'S(0)' --dst R",
    "job": f"plan {ROOT}/examples/tiny-llama.toml",
    "compare": f"compare {SUM} --no-dtensor",
    "show-plan": f"show {SUM}",
    "show-uneven": "show --shape 33,8 --mesh 4,2 --src '_S(0,2),S(0)'",
    "show-facets": "show --shape 6,9,2,4 --mesh 2,3,2,2 --src 'S(3),B(1),P(max),S(0)'",
    "show-large": "show --shape 1000000,4096 --mesh 128,64,2 --src 'C(0,3),S(1),R'",
    "show-scalar": "show --shape '' --mesh 2,2 --src 'P,R'",
}


def assert_as_saved(request, path, text):
    if request.config.getoption("rewrite"):
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8"), "if this is meant, run pytest --rewrite"


def trimmed(text):
    return "".join(f"{line.rstrip()}\n" for line in text.splitlines())


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_terminal_output(command, request, name):
    status, out, error = command(SNAPSHOTS[name])
    assert (status, error) == (0, "")
    assert max(map(len, out.splitlines())) <= 80 and "\x1b" not in out and "…" not in out
    assert_as_saved(request, ROOT / "tests" / "snapshots" / f"{name}.txt", trimmed(out))


def test_the_readme_shows_what_the_command_gives(command, request):
    line, shown = re.search(
        r"\$ shardplan (.*?)\n(.*?)```", (ROOT / "README.md").read_text(), re.S
    ).groups()
    assert shown in trimmed(command(f"{line} -o p.svg")[1])
    assert_as_saved(request, ROOT / "docs" / "plan.svg", Path("p.svg").read_text())


@pytest.mark.parametrize("name", ["", "plan", "show", "verify", "run", "compare", "calibrate"])
def test_help_has_examples(command, name):
    assert re.search(rf"Examples:\n +shardplan {name}", command(f"{name} --help")[1])


def test_progress_shows_on_a_terminal_only():
    ours, theirs = pty.openpty()
    line = [sys.executable, "-m", "shardplan", "plan", ROOT / "examples" / "llama3-8b.toml"]
    environment = os.environ | {"TERM": "xterm"}
    done = subprocess.run(line, stdout=subprocess.PIPE, stderr=theirs, env=environment, timeout=100)
    os.close(theirs)
    assert b"Planning" in os.read(ours, 4096) and b"Planning" not in done.stdout
    os.close(ours)


@settings(max_examples=100)
@given(problems())
def test_cells_list_the_ranks_that_hold_them(problem):
    side, _ = sides_of(problem)
    grid = Grid([side.layout()], 4, 3, elide=len(side.shards) % 2 == 0)
    places = np.ndindex(*(len(grid.bands(dim)) for dim in grid.order))
    for place, owners in zip(places, grid.owners(side.layout()), strict=True):
        bands = {dim: range(*grid.bands(dim)[n]) for dim, n in zip(grid.order, place, strict=True)}
        holders = {
            shard.rank
            for shard in side.shards
            if shard.weight and all(set(shard.indices[d]) & set(band) for d, band in bands.items())
        }
        assert owners.holders == len(holders)
        assert not holders or owners.ranks.startswith(str(min(holders)))


@settings(max_examples=80)
@given(problems(), options(), squeezes())
def test_every_view_counts_the_messages_that_run(problem, chosen, squeeze):
    plan, sent = squeezed_plan(problem, squeeze, **chosen), Counter()
    width = numpy_dtype(problem["dtype"]).itemsize
    for program in programs(plan):
        for peer, view, _ in (message for message in messages(program) if message.sends):
            sent[program.rank, peer] += view.size * width
    links = sp.study.per_link(plan)
    assert {(a, b): count for a, b, _, count in links.itertuples(index=False)} == sent
    assert links.bytes[links.link == "inter"].sum() == plan.cost.inter_node_bytes

    by_rank = {
        rank: sum(n for (a, _), n in sent.items() if a == rank) for rank in plan.participants
    }
    frame = sp.study.per_rank(plan)
    assert dict(zip(frame["rank"], frame.sent_bytes, strict=True)) == by_rank
    assert frame.scratch_bytes.max() <= plan.cost.scratch_bytes

    view = PlanView(plan)
    slices = [event for event in json.loads(plan_trace(view))["traceEvents"] if event["ph"] == "X"]
    assert max((e["ts"] + e["dur"] for e in slices), default=0) == pytest.approx(
        plan.cost.seconds * 1e6
    )
    assert {event["tid"] for event in slices} >= {rank for rank, count in by_rank.items() if count}
    assert ElementTree.fromstring(plan_document(view, "svg")).tag.endswith("svg")
    assert "Verified" in plan_document(view, "html")
    assert max(map(len, as_text(plan).splitlines())) <= 80


@pytest.mark.parametrize("topology", [None, sp.Topology.preset("h100")])
def test_16384_ranks_make_a_small_page(topology):
    plan = plan_of(problem_of([16384, 16384], [128, 128], "S(0),S(1)", "S(1),R"), topology=topology)
    page = plan_document(PlanView(plan), "html")
    whole = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])["whole"]
    assert len(page.encode()) < 2_000_000
    assert np.take(whole["bytes"], whole["cells"]).sum() == plan.cost.total_bytes


def test_a_trace_has_the_time_of_each_phase():
    """Four ranks reduce 400 bytes: two phases, of a second's latency and 300 bytes a rank."""
    topology = sp.Topology(intra=sp.Link(100, 1, 0), copy_bandwidth=1e30)
    plan = plan_of(problem_of([100], [4], "P", "R"), topology=topology)
    events = json.loads(plan_trace(PlanView(plan)))["traceEvents"]
    spans = {(round(e["ts"]), round(e["dur"])) for e in events if e["ph"] == "X"}
    assert spans == {(0, 4_000_000), (4_000_000, 4_000_000)}


def test_names_stay_text(command):
    Path("p.json").write_text(awkward_plan().to_json())
    for line in ("plan p.json", "show p.json"):
        out = command(line)[1]
        assert AWKWARD in " ".join(out.split()) and "\x1b" not in out
    assert command("show p.json -o p.svg --trace t.json")[0] == 0
    picture = ElementTree.parse("p.svg").getroot()
    assert AWKWARD in " ".join(picture.itertext())
    assert not [element for element in picture.iter() if "script" in element.tag]
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert any(AWKWARD in event.get("args", {}).get("tensors", "") for event in events)
    layout = awkward_plan().tensors[0].source.layout
    assert AWKWARD in " ".join(ElementTree.fromstring(layout._repr_html_()).itertext())
    assert "<script>" not in awkward_plan()._repr_html_()


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz's dot on the PATH")
def test_graphviz_reads_the_graph_and_its_names(tmp_path):
    plan = awkward_plan()
    sp.study.draw(plan, tmp_path / "p.dot")
    drawn = ElementTree.fromstring(subprocess.check_output(["dot", "-Tsvg", tmp_path / "p.dot"]))
    words = [text.text for text in drawn.findall(".//{*}text")]
    assert sum(AWKWARD in word for word in words) >= 2 and plan.steps[0].kind in words
