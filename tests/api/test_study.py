"""Frames, sweeps, plots and the notebooks."""

import sys
from pathlib import Path

import matplotlib
import nbclient
import nbformat
import pytest

import shardplan as sp
from shardplan import study

from cases import AWKWARD, awkward_plan, plan_of, problem_of

matplotlib.use("agg")
EXAMPLES = Path(__file__).parents[2] / "examples"
GATHER = plan_of(
    problem_of([1024, 1024], [4], "S(0)", "R"),
    topology=sp.Topology(ranks_per_node=2),
    objective="bytes",
)


def test_frames():
    mebibyte = 2**20
    assert study.per_step(GATHER).total_bytes.sum() == 12 * mebibyte
    ranks = study.per_rank(GATHER)
    assert ranks[["rank", "node"]].values.tolist() == [[0, 0], [1, 0], [2, 1], [3, 1]]
    held = ranks[["input_bytes", "received_bytes", "output_bytes"]] / mebibyte
    assert held.values.tolist() == [[1, 3, 4]] * 4
    nodes = study.per_link(GATHER, by="node").set_index(["sender", "receiver"])
    assert nodes.bytes[0, 1] + nodes.bytes[1, 0] == GATHER.cost.inter_node_bytes
    assert study.compare(GATHER).to_frame().total_bytes["direct exchange"] == 12 * mebibyte


def test_a_sweep_is_tidy_and_plots():
    frame = study.sweep(
        shape=[(64, 64), (128, 128)],
        mesh=[(2,), (4,)],
        src="S(0)",
        dst="R",
        topology={"mine": "h100"},
    )
    assert frame[["shape", "mesh", "topology", "total_bytes"]].values.tolist() == [
        [f"{side}x{side}", str(ranks), "mine", 4 * side * side * (ranks - 1)]
        for side in (64, 128)
        for ranks in (2, 4)
    ]
    lines = study.plot_sweep(frame, "tensor_bytes", "total_bytes").get_lines()
    assert {line.get_label(): list(line.get_ydata()) for line in lines} == {
        "2": [16384, 65536],
        "4": [49152, 196608],
    }
    with pytest.raises(sp.ShardplanError, match=r"With shape=4, mesh=2, src=S\(1\).*Dim 1"):
        study.sweep(shape=(4,), mesh=(2,), src=["R", "S(1)"], dst="R")


def test_a_sweep_may_skip_what_cannot_be_planned():
    with pytest.warns(UserWarning, match="Skipped.*Dim 1"):
        frame = study.sweep(shape=(4,), mesh=(2,), src=["S(1)", "R"], dst="R", errors="skip")
    assert list(frame.src) == ["R"]
    with pytest.raises(sp.ShardplanError, match="cannot be stated by dst, src, train"):
        study.sweep(src="R", dst="R", train="tp=2")


def test_a_sweep_over_the_meshes_of_a_job_keeps_its_ends_apart():
    train, serve = sp.Mesh((2,)), sp.Mesh((1, 2), ranks=[2, 3])
    ends = sp.Layout((8, 8), train, "S(0)"), sp.Layout((8, 8), serve, "R,S(1)")
    job = sp.Job({"w": ends}, {"w": ("int8", "int8")})
    frame = study.sweep(job=job, mesh=[None, (4,)], dst_mesh=[None, (3, 2)])
    assert frame[["ranks", "total_bytes"]].values.tolist() == [
        [4, 64],
        [8, 192],
        [6, 64],
        [10, 192],
    ]


def test_targets_are_ranked():
    src = GATHER.tensors[0].source.layout
    frame = study.rank_targets(src, ["R", src, "S(1)"])
    assert frame.total_bytes.to_dict() == {1: 0, 2: 3 * 2**20, 0: 12 * 2**20}
    assert list(frame.index) == [1, 2, 0] and frame.target.iloc[0] == src


def test_plots_show_the_plan():
    assert study.plot_traffic(GATHER).images[0].get_array().sum() == 12 * 2**20
    ax = study.plot_steps(awkward_plan())
    ax.figure.canvas.draw()
    assert ax.patches[0].get_width() == awkward_plan().cost.seconds
    assert AWKWARD.replace("$", r"\$") in ax.get_yticklabels()[0].get_text()


@pytest.mark.parametrize(
    ("module", "call"), [("pandas", study.per_rank), ("matplotlib.pyplot", study.plot_steps)]
)
def test_without_the_extra(monkeypatch, module, call):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(sp.ShardplanError, match=r"pip install '\.\[notebook\]'"):
        call(GATHER)


@pytest.mark.full
@pytest.mark.parametrize("name", ["tour", "capacity_70b"])
def test_notebooks_run_without_torch(name):
    notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", 4)
    notebook.cells.append(
        nbformat.v4.new_code_cell("import sys; assert 'torch' not in sys.modules")
    )
    nbclient.execute(notebook, cwd=EXAMPLES, timeout=120)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.get("data", {}) for output in outputs]
    assert any(
        "<iframe" in data.get("text/html", "") and "floor" in data["text/plain"] for data in shown
    )
    assert any("image/png" in data for data in shown)
    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]


def test_a_sweep_of_one_setting_is_one_line():
    frame = study.sweep(shape=(64, 64), mesh=[(2,), (4,), (8,)], src="S(0)", dst="R")
    (line,) = study.plot_sweep(frame, "ranks").get_lines()
    assert list(line.get_xdata()) == [2, 4, 8]
    ranked = study.rank_targets(GATHER.tensors[0].source.layout, ["R", "S(1)"])
    assert list(study.plot_sweep(ranked, "target").get_lines()[0].get_xdata()) == ["S(1)", "R"]


def test_a_model_keeps_its_names_its_nodes_and_its_bound():
    def ends(columns):
        return [sp.Layout((512, columns), sp.Mesh((4,)), text) for text in ("S(0)", "S(1)")]

    tensors = {f"l{n}.w{k}": ends(64 * k) for n in range(8) for k in (1, 2)}
    plan = sp.plan_many(tensors, topology=sp.Topology(nodes=[7, 3, 7, 3]), memory_limit="400KiB")
    frame = study.per_rank(plan)
    assert list(frame.node) == [7, 3, 7, 3]
    assert frame.scratch_bytes.max() == pytest.approx(plan.cost.scratch_bytes, rel=0.01)
    names = [label.get_text() for label in study.plot_steps(plan).get_yticklabels()]
    assert {name.partition(":")[0] for name in names} == {"l*.w1", "l*.w2"}
