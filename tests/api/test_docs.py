"""The examples in the docs run."""

import ast
import inspect
import io
import os
import re
import runpy
import socket
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

import shardplan as sp

from launchers import mpiexec
from tiers import full
from workers import Workers

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SIGNED = {
    "sp": sp,
    "publisher": sp.Publisher,
    "subscriber": sp.Subscriber,
    "transfer": sp.Transfer,
}


def blocks_of(page):
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def steps_of(page):
    """Yield a page's programs, and its lines that call the command."""
    for language, block in blocks_of(page):
        if language == "python":
            yield "python", block
        elif language in ("sh", "console"):
            lines = re.findall(r"^(?:\$ )?shardplan (.*)", block.replace("\\\n", ""), re.MULTILINE)
            yield from (("command", re.sub(r" +# .*", "", line)) for line in lines)


def case_of(page):
    is_slow = any(kind == "command" or text.startswith("# ") for kind, text in steps_of(page))
    marks = [pytest.mark.full] * (is_slow and page.parent != ROOT)
    return pytest.param(page, id=str(page.relative_to(ROOT)), marks=marks)


@pytest.mark.parametrize("page", [case_of(page) for page in PAGES if any(steps_of(page))])
def test_a_pages_code_runs_in_order(page, command):
    Path("examples").symlink_to(ROOT / "examples")
    for kind, text in steps_of(page):
        if kind == "command":
            status, _, error = command(text)
            assert status == 0, f"{text}: {error}"
        elif text.startswith("# torchrun --nproc-per-node 4 "):
            Path("program.py").write_text(text)
            run_on_four_ranks(Path("program.py").resolve())
        elif text.startswith("# mpiexec -n 4 "):
            done = mpiexec(4, "-m", "mpi4py", "-c", text)
            assert done.returncode == 0, done.stderr
        else:
            exec(text, {})


def test_the_signatures_are_those_of_the_code():
    texts = [block for page in PAGES for language, block in blocks_of(page) if language == "text"]
    calls = re.findall(rf"\b({'|'.join(SIGNED)})\.(\w+)\(([^()]*(?:\(\)[^()]*)*)\)", "".join(texts))
    assert len(calls) > 10
    for owner, name, arguments in calls:
        parameters = inspect.signature(getattr(SIGNED[owner], name)).parameters
        for keyword, default in re.findall(r"(\w+)=([^,]+)", arguments):
            assert parameters[keyword].default == ast.literal_eval(default), (name, keyword)


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert not broken


@pytest.mark.full
def test_the_api_reference_has_every_public_name(tmp_path):
    subprocess.run([sys.executable, "-m", "pdoc", "-o", tmp_path, "shardplan"], check=True)
    page = (tmp_path / "shardplan.html").read_text()
    modules = {path.stem for path in tmp_path.glob("shardplan/*.html")}
    assert {name for name in sp.__all__ if f'id="{name}"' not in page} <= modules


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("sequence_to_heads", "Values and gradients match for lengths [3, 8, 13, 18]."),
        ("zigzag", "Values and gradients match; ranks score [520, 520, 520, 520] pairs."),
        ("weight_sync", "Synced 21 tensors twice, bit for bit, at 1.00x the floor."),
        full("experts", "Sent 4 experts; the rest stayed."),
        full("muon", "All 8 updates are orthogonal; rank 0 computed 2."),
        ("rebalance", "From S(0,sizes=[1000,1000,400,0]) to 600 points a rank."),
    ],
)
def test_examples(name, printed):
    assert run_on_four_ranks(ROOT / "examples" / f"{name}.py") == printed + "\n"


def run_on_four_ranks(script):
    """Forked ranks start far sooner than torchrun's, which another test covers."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with Unjoined() as ranks:
        return "".join(ranks.run(as_under_torchrun, script, Path.cwd(), port))


@pytest.mark.full
def test_the_audit_runs_in_one_process_and_leads_with_the_saving():
    script = ROOT / "examples" / "audit.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    first = next(row for row in done.stdout.splitlines() if row.startswith("audit.py:"))
    line = int(first.split()[0].partition(":")[2])
    assert script.read_text().splitlines()[line - 1].lstrip().startswith("rows = ")


class Unjoined(Workers):
    world = 4

    @staticmethod
    def join(rendezvous, rank, timeout):
        """Each example makes its own process group."""


def as_under_torchrun(rank, script, folder, port):
    os.chdir(folder)
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "4"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    with redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(script), run_name="__main__")
    return printed.getvalue()
