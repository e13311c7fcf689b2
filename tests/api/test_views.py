"""Text, pictures, graphs and traces."""

import json
import os
import pty
import random
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import example, given

import shardplan as sp
from shardplan.planner import adjoint_of
from shardplan.views.comparison import compare, verdict
from shardplan.views.documents import as_text, plan_document
from shardplan.views.facts import answer, totals
from shardplan.views.glossary import in_words
from shardplan.views.model import PlanView
from shardplan.views.svg import layout_svg
from shardplan.views.trace import plan_trace

from cases import (
    AWKWARD,
    STAGE_QUERIES,
    STAGE_TITLES,
    awkward_plan,
    in_stages,
    plan_of,
    problem_of,
    squeezed_plan,
)
from oracle import Side
from ranks_in_words import bytes_between, check_rank, check_senders, check_tile
from strategies import loose_problems, options, problems, sides_of, squeezes
from tiers import examples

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
    "rank": f"show {SUM} --mesh dp=2,tp=2 --rank 3",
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


@pytest.mark.parametrize(
    "name", ["", "plan", "show", "job", "verify", "run", "compare", "calibrate"]
)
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


# More gaps than there are bands to draw them in.
_DASHES = {"boxes": {n: [([4 * n], [4 * n + 3])] for n in range(16)}, "strict": False}


@examples(100)
@example(problem_of([100, 8], [4], "C(0,2)", "R"))
@example(problem_of([1000, 70], [3, 2], "C(0,2),C(1,1)", "R,R"))
@example({"shape": [64], "src": _DASHES, "dst": _DASHES})
@given(problems() | loose_problems())
def test_tiles_list_the_ranks_that_hold_them(problem):
    side = sides_of(problem)["strict" in problem["dst"]]
    titles = ElementTree.fromstring(layout_svg(side.layout())).findall(".//{*}title")
    assert titles
    for title in titles:
        check_tile(title.text, side)


@examples(40)
@given(problems() | loose_problems(), options(), squeezes())
def test_what_rank_says_is_true(command, monkeypatch, problem, chosen, squeeze):
    plan = squeezed_plan(problem, squeeze, **chosen)
    Path("p.json").write_text(plan.to_json())
    monkeypatch.setenv("COLUMNS", "10000")
    sent = bytes_between(plan, problem["dtype"])
    for rank in plan.participants[::2]:
        said = command(f"show p.json --rank {rank} --all")[1]
        check_rank(said, rank, sides_of(problem), sent)
        check_senders(said, rank, sides_of(problem), problem["dtype"])


@examples(80)
@given(problems(), options(), squeezes())
def test_every_view_counts_the_messages_that_run(problem, chosen, squeeze):
    plan = squeezed_plan(problem, squeeze, **chosen)
    sent = bytes_between(plan, problem["dtype"])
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
        plan.cost.seconds * 1e6, abs=1e-3
    )
    assert {event["tid"] for event in slices} >= {rank for rank, count in by_rank.items() if count}
    assert ElementTree.fromstring(plan_document(view, "svg")).tag.endswith("svg")
    assert "Verified" in plan_document(view, "html")
    assert max(map(len, as_text(plan).splitlines())) <= 80


def test_16384_ranks_make_a_small_page_in_any_order():
    ranks = random.Random(0).sample(range(16384), 16384)
    problem = problem_of([16384, 16384], [128, 128], "S(0),S(1)", "S(1),R", dst_ranks=ranks)
    plan = plan_of(problem, topology=sp.Topology.preset("h100"))
    assert len(plan_document(PlanView(plan), "html").encode()) < 2**20


def words(command, line):
    status, out, error = command(line)
    assert status == 0, error
    return " ".join(out.split())


@pytest.mark.parametrize(
    ("move", "said"),
    [
        # Eight reduce-scatters over 4 nodes would each carry 3 times the tensor's 256 MiB.
        ("--mesh 4,8 --src P,P --dst S1,R --topology h100", "between nodes, not 6 GiB."),
        ("--mesh 8 --src P --dst S0 --topology h100", "only equals NCCL's own reduce_scatter."),
        ("--mesh 2,2 --src P,S0 --dst S1,R", "only equals 'one axis at a time'."),
        ("--mesh 2,2 --src S0,S1 --dst S1,S0", "because it sends 128 MiB, not"),
        ("--mesh 2,2 --src S0,S0 --dst R,R --shape 8", "because it takes 1 step, not 2."),
    ],
)
def test_the_answer_comes_first(command, move, said):
    answer = " ".join(command(f"plan --shape 8192,8192 {move}")[1].partition("\n\n")[0].split())
    assert re.match(r"Takes [\d.]+ [mu]s, predicted .*, limited by ", answer) and said in answer


def test_a_limit_is_blamed_only_if_it_costs_time(command):
    move = "plan --shape 8191,8191 --mesh 4,8 --src P,S0 --dst S1,R --topology h100"
    assert "limited by the memory limit of 8 MiB" in words(command, f"{move} --memory-limit 8MiB")
    roomy = words(command, f"{move} --memory-limit 1GiB")
    assert "limited by the NICs" in roomy and "but they pad uneven shards." in roomy


def test_an_adjoint_is_not_compared_with_a_move_that_sums_nothing():
    said = verdict(compare(adjoint_of(plan_of(problem_of([1024], [4], "S(0)", "R")))))
    assert said[0].startswith("No baseline") and said[1].endswith("an adjoint has no floor.")


def test_a_models_report_says_each_thing_once(command):
    said = words(command, f"plan {ROOT}/examples/tiny-llama.toml")
    gain = re.search(r"[\d.]+x (as fast as|the speed of) '.*?'", said)[0]
    assert said.count(gain) == said.count("one all_to_all") == 1


@pytest.mark.parametrize(
    ("placements", "said"),
    [
        ("P(max),R", "it is copied over b"),
        ("P(max),S(1)", "dim 1 is split over b; its max over a has yet to be taken"),
        ("C(0,2),Z(0)", "in blocks of 2, over a, and each part again from both ends over b"),
        ("_S(0,3),R", "dim 0 is split within each of 3 pieces over a"),
    ],
)
def test_a_layout_in_words(placements, said):
    assert in_words(sp.Layout((24, 4), "a=2,b=2", placements)).count(said) == 1


def test_a_plan_prints_as_its_report():
    plan = plan_of(problem_of([1024], [4], "S(0)", "R"))
    assert str(plan).startswith("Takes ") and "all_gather" in str(plan)
    # Each of 4 ranks sends its 1 KiB to 3 others.
    assert re.fullmatch(r"<Plan of 1 tensor in 1 step: 12 KiB sent, \S+ us predicted>", repr(plan))
    wrong = plan.model_copy(update={"cost": plan.cost.model_copy(update={"total_bytes": 1})})
    assert str(wrong).startswith("<Plan of") and "total_bytes" in str(wrong)


def test_a_sweeps_baselines_share_the_colour_of_their_setting():
    move = {"shape": [(64, 64), (128, 128)], "src": "S(0)", "dst": "R", "mesh": [(2,), (4,)]}
    frame = sp.study.sweep(**move, topology=["h100", "a100"], baselines=True)
    ax = sp.study.plot_sweep(frame, "tensor_bytes", by=["mesh", "topology"])
    routes = frame.route.nunique()
    assert len(ax.get_lines()) == 4 * routes and len(ax.get_legend().get_texts()) == 4 + routes
    assert len({line.get_color() for line in ax.get_lines()}) == 4


def test_a_plan_above_the_floor_never_seems_to_be_on_it():
    plan = plan_of(problem_of([2**20], [4], "S(0)", "R"))
    for above, shown in ((1, ">1x"), (2**15, "1.003x")):
        view = PlanView(plan)
        floor = plan.floor.model_copy(update={"total_bytes": plan.cost.total_bytes - above})
        view.plan = plan.model_copy(update={"floor": floor})
        assert totals(view)[1][-1] == shown
        assert "above the floor" in verdict(compare(view.plan))[1]


def test_tensors_are_found_by_name_and_by_the_patterns_that_are_printed(command):
    job = ROOT / "examples" / "tiny-llama.toml"
    one = words(command, f"show {job} --tensor layers.1.k")
    assert one.startswith("layers.1.k 128x512 bfloat16") and "sends 128 KiB" in one
    for title in re.findall(r"^(.*)\n(\d+) x ", command(f"plan {job}")[1], re.M):
        assert words(command, f"show {job} --tensor '{title[0]}'").startswith(" ".join(title))
    assert words(command, f"show {job} --tensor 'layers.{{i}}.k'").startswith("layers.*.k 4 x")
    assert "Not drawn: 31 more tensors, with 12.35 MiB sent in all" in words(command, f"show {job}")
    assert words(command, f"show {job} --all").count("Source:") == 7
    assert "receives 64 KiB: 32 KiB from each of ranks 0,2" in words(
        command, f"plan {job} --tensor layers.1.k --rank 4"
    )


def test_each_title_finds_just_its_own_tensors():
    view = PlanView(in_stages())
    titles = [view.title_of(tensors) for tensors in view.tensor_groups]
    assert sorted(titles) == sorted(STAGE_TITLES)
    for title, count in STAGE_TITLES.items():
        assert [len(tensors.names) for tensors in view.select(title)] == [count]
    for query, count in STAGE_QUERIES.items():
        assert sum(len(tensors.names) for tensors in view.select(query)) == count


def test_the_busiest_link_may_be_a_shared_nic():
    src, dst = (sp.Layout((1024,), sp.Mesh([4], ranks=range(n, n + 4)), "S(0)") for n in (0, 4))
    topology = sp.Topology(ranks_per_node=4, nics_per_node=1)
    plan = sp.plan_many(dict.fromkeys("ab", (src, dst)), topology=topology)
    said = answer(PlanView(plan), None)[-1]
    assert said == "Busiest link: into node 1, whose ranks share 1 NIC, with 8 KiB between nodes."


def test_a_picture_has_rounds_the_limit_and_a_legend(command):
    line = "--shape 4096,4096 --mesh dp=4,tp=8 --src P,S0 --dst S1,R --memory-limit 4M"
    command(f"plan {line} -o p.svg --trace t.json")
    rounds = json.loads(command(f"plan {line} --json")[1])["steps"][0]["rounds"]
    said = " ".join(ElementTree.parse("p.svg").getroot().itertext())
    assert f"in {rounds} rounds" in said and "the memory limit is 4 MiB" in said
    assert "0,8..24 means the ranks from 0 to 24 in steps of 8" in said and "over dp" in said
    assert "rank 9 (dp=1, tp=1)" in Path("t.json").read_text()


def test_all_lists_what_was_cut(command):
    ranks = random.Random(0).sample(range(32), 32)
    line = f"show --shape 1000 --mesh 16,2 --src R,C0 --src-ranks '{ranks}'"
    assert "--all lists them" in words(command, line)
    side = Side([1000], {"mesh": [16, 2], "ranks": ranks, "placements": "R,C(0,1)"})
    listed = re.findall(r"^\[.*", command(f"{line} --all")[1], re.M)
    assert len(listed) == 7
    for tile in listed:
        check_tile(tile, side)


@pytest.mark.parametrize("to_nanoseconds", [int, round])
def test_slices_of_a_trace_meet_exactly(to_nanoseconds):
    """Perfetto converts each start and each duration on its own, by either rule."""
    plan = sp.Job.load(ROOT / "examples" / "tiny-llama.toml").plan(memory_limit="200KiB")
    events = json.loads(plan_trace(PlanView(plan)))["traceEvents"]
    own = [event for event in events if event["ph"] == "X" and event["tid"] == 4]
    spans = [[to_nanoseconds(event[key] * 1000) for key in ("ts", "dur")] for event in own]
    assert len(spans) > 50 and all(sum(a) == b[0] for a, b in pairwise(spans))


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
    assert sum(AWKWARD in word for word in words) >= 2
    assert f"{plan.steps[0].kind} over {AWKWARD}" in [word.strip() for word in words]
