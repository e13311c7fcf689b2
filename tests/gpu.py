"""Runs the GPU tests and races with the active Python, and ends in a report. See `make test-gpu`.

Nothing is installed into that Python. Packages that it lacks go to build/gpu, which is the only
step that needs a network.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = ROOT / "build" / "gpu"
SUITES = [
    "tests/executor/test_conformance.py",
    "tests/api/test_meshes.py",
    "tests/executor/cupy_arrays.py",
]
REPORT = ROOT / "gpu-report.md"


def lay_out_package(folder):
    """Link the four source folders into one package, as an install would."""
    package = Path(folder, "shardplan")
    package.mkdir()
    for path in (
        *(ROOT / "api").iterdir(),
        *(ROOT / name for name in ("ir", "planner", "executor")),
    ):
        (package / path.name).symlink_to(path)


def added_paths():
    return [str(path) for path in PACKAGES.glob("**/*-packages")]


def install_missing():
    needed = [*PROJECT["project"]["dependencies"], "hypothesis", "pytest", "pytest-timeout"]
    paths = [*added_paths(), *sys.path]
    missing = [
        requirement
        for requirement in needed
        if not list(metadata.distributions(name=re.match(r"[\w-]+", requirement)[0], path=paths))
    ]
    if missing:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-script-location"]
        if subprocess.run([*pip, "--prefix", PACKAGES, *missing]).returncode:
            sys.exit(f"These packages are missing and could not be installed: {' '.join(missing)}")


def describe_machine(device):
    try:
        import torch
    except ImportError:
        sys.exit(f"{sys.executable} has no torch; activate an environment with a CUDA build.")
    lines = [f"Python {platform.python_version()}, torch {torch.__version__}, {platform.system()}"]
    if device == "cpu":
        return [*lines, "No GPU was used: this is NCCL's path on gloo under another name."]
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} in {sys.executable} sees no GPU.")
    count, nccl = torch.cuda.device_count(), ".".join(map(str, torch.cuda.nccl.version()))
    lines.append(
        f"{count} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, NCCL {nccl}"
    )
    if count < 4:
        lines.append("Four ranks shared these GPUs over sockets, so the race says little.")
    return lines


def run_tests(device, folder, environment):
    results = Path(folder, "results.xml")
    chosen = ["--gpu", "-k", "not simulator"] if device == "cuda" else ["-k", "nccl-path"]
    command = [sys.executable, "-m", "pytest", "-q", f"--junitxml={results}", *chosen, *SUITES]
    status = subprocess.run(command, cwd=ROOT, env=environment).returncode
    if not results.exists():
        return status or 1, ["pytest did not start."]
    cases = list(ElementTree.parse(results).iter("testcase"))
    faults = [
        (case.get("name"), fault) for case in cases for fault in case if fault.tag != "skipped"
    ]
    lines = [f"{sum(not len(case) for case in cases)} of {len(cases)} tests passed."]
    for name, fault in faults[:20]:
        cause = (fault.get("message") or fault.tag).strip().splitlines()[-1]
        lines.append(f"- `{name}`: {cause[:200]}")
    return status, lines


def run_benchmark(script, device, environment):
    command = [sys.executable, ROOT / "benchmarks" / script, "--device", device]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    failure = [f"{script} failed with status {done.returncode}."] if done.returncode else []
    return done.returncode, [*done.stdout.splitlines(), *failure]


def main(device):
    machine = describe_machine(device)
    install_missing()
    with tempfile.TemporaryDirectory() as folder:
        lay_out_package(folder)
        paths = [folder, *added_paths(), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        parts = {
            "Tests": run_tests(device, folder, environment),
            "Against DTensor": run_benchmark("race_native.py", device, environment),
            "Packing": run_benchmark("packing.py", device, environment),
        }
    lines = [f"# shardplan {PROJECT['project']['version']} on {device}", "", *machine]
    for title, (_, own) in parts.items():
        lines += ["", f"## {title}", "", *own]
    REPORT.write_text("\n".join(lines) + "\n")
    print("", *lines, "", f"This report is in {REPORT.name}.", sep="\n")
    return any(status for status, _ in parts.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    sys.exit(main(parser.parse_args().device))
