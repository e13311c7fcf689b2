"""Runs the GPU tests and benchmarks with the active Python, as docs/internals/gpus.md says.

Nothing is installed into that Python. Packages that it lacks go to a temporary folder, from the
wheels in build/wheels if there are any, and else from pip's index.
"""

import argparse
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
WHEELS = ROOT / "build" / "wheels"
REPORT = ROOT / "gpu-report.md"
CONFORMANCE = [
    "tests/executor/test_conformance.py",
    "tests/executor/test_repeats.py",
    "tests/api/test_meshes.py",
]

RANKS = 4
# With fewer GPUs than ranks, the last part is stopped this many seconds after the start. The rest
# of eight minutes is for stopping it.
SECONDS = 465
PROBE_SECONDS, PIP_SECONDS, SECONDS_TO_STOP = 40, 120, 5
PASSED, FAILED, TIMED_OUT, SKIPPED = "passed", "failed", "timed out", "skipped"
UNAVAILABLE = "not available"


class Result(NamedTuple):
    verdict: str
    lines: list[str]
    skipped_tests: int = 0


class Part(NamedTuple):
    title: str
    share: int
    """Its claim on the time that is left, beside those of the later parts."""
    run: Callable[[float], Result]
    """Takes the most seconds that it may last."""
    why_not: str | None = None


def run_command(command, seconds, output=None):
    """The command's status, or None if it timed out. Its whole process group ends with it."""
    process = subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, start_new_session=True
    )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            if process.poll() is None:
                # pytest then saves its results, and stops mpiexec, which has a group of its own.
                process.send_signal(signal.SIGINT)
                process.wait(SECONDS_TO_STOP)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def verdict_of(status):
    return TIMED_OUT if status is None else FAILED if status else PASSED


def run_script(arguments, seconds):
    with tempfile.TemporaryFile("w+") as output:
        status = run_command([sys.executable, *arguments], seconds, output)
        output.seek(0)
        lines = output.read().splitlines()
    if status:
        lines += ["", f"It ended with status {status}. Its errors are in the terminal."]
    return Result(verdict_of(status), lines)


def run_tests(arguments, seconds):
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        command = [sys.executable, "-m", "pytest", "-q", f"--junitxml={results}", *arguments]
        status = run_command(command, seconds)
        try:
            # A test that was interrupted is listed without a name.
            cases = ElementTree.parse(results).findall(".//testcase[@name]")
        except (OSError, ElementTree.ParseError):
            return Result(TIMED_OUT if status is None else FAILED, ["pytest left no results."])
    passed, skips, faults = 0, Counter(), []
    for case in cases:
        if found := [*case.findall("failure"), *case.findall("error")]:
            faults.append(f"- `{case.get('name')}` failed: {last_line(found[0])}")
        elif found := case.findall("skipped"):
            skips[last_line(found[0])] += 1
        else:
            passed += 1
    lines = [f"{passed} passed, {len(faults)} failed and {skips.total()} were skipped.", ""]
    lines += faults[:20] + [f"- {count} skipped: {why}" for why, count in skips.items()]
    return Result(
        SKIPPED if status == 0 and not passed else verdict_of(status), lines, skips.total()
    )


def last_line(element):
    return ((element.get("message") or "").strip() or element.tag).splitlines()[-1][:200]


def probe_rank(rank, device, rendezvous):
    import torch
    import torch.distributed as dist

    join = partial(dist.init_process_group, init_method=rendezvous, world_size=2, rank=rank)
    timeout = timedelta(seconds=PROBE_SECONDS)
    if device == "sim":
        import simulated

        simulated.install()
        join(simulated.BACKEND, timeout=timeout)
    else:
        is_shared = torch.cuda.device_count() < RANKS
        if is_shared:  # as the tests' own ranks do
            os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo"}
        gpu = torch.device("cuda", 0 if is_shared else rank)
        torch.cuda.set_device(gpu)
        join("nccl", timeout=timeout, device_id=gpu)
    total = torch.full((1024,), rank + 1.0, device=device)
    dist.all_reduce(total)
    assert total.cpu().tolist() == [3.0] * 1024
    dist.destroy_process_group()


def probe(device):
    from torch.multiprocessing import start_processes

    with tempfile.TemporaryDirectory() as folder:
        rendezvous = Path(folder, "rendezvous").as_uri()
        start_processes(probe_rank, (device, rendezvous), 2, start_method="fork")


def run_probe(device, is_shared, seconds):
    result = run_script([__file__, "--probe", "--device", device], seconds)
    if is_shared and result.verdict != PASSED:
        # NVIDIA does not support this, so it says nothing about shardplan.
        told = f"The all-reduce {result.verdict}, so ranks cannot share a GPU on NCCL here."
        return Result(UNAVAILABLE, [told, *result.lines])
    return result


def parts_for(device, gpus, has_nccl):
    def tests(chosen, *paths):
        return partial(run_tests, ["--device", device, "--full", "-k", chosen, *paths])

    def script(name, *options):
        return partial(run_script, [f"benchmarks/{name}", "--device", device, *options])

    no_nccl = None if has_nccl else "The all-reduce on two ranks did not pass."
    no_cupy = None if gpus and find_spec("cupy") else "It needs CuPy and a GPU."
    no_race = f"It needs {RANKS} GPUs." if 0 < gpus < RANKS else no_nccl
    # A test's parameters begin with its backend's name in tests/backends.py.
    if device == "cuda":  # tests that use no GPU are left out
        nccl, others = "[nccl", "not [nccl and ([gloo-cuda or test_the_command)"
    else:  # MPI may be missing
        nccl, others = "not [gloo-sim and not open_mpi", "[gloo-sim"
    cupy = tests("cupy" if has_nccl else "mpi_workers", "tests/executor/cupy_arrays.py")
    return [
        Part("Conformance on NCCL", 5, tests(nccl, *CONFORMANCE), no_nccl),
        Part("Conformance on gloo", 3, tests(others, *CONFORMANCE)),
        Part("Device tests without NCCL", 4, tests(others, "tests/device")),
        Part("Device tests on NCCL", 6, tests(nccl, "tests/device"), no_nccl),
        Part("CuPy", 2, cupy, no_cupy),
        Part("Packing", 1, script("packing.py")),
        Part("Against DTensor", 6, script("race_native.py", f"--laps={5 if gpus else 1}"), no_race),
    ]


class Report:
    """Is saved whenever a part starts or ends, so that a run that is killed leaves one too."""

    def __init__(self, heading):
        self.heading, self.results, self.seconds = heading, {}, {}

    def run(self, part, seconds):
        started = time.monotonic()
        if part.why_not:
            result = Result(SKIPPED, [part.why_not])
        else:
            self.save(f"**Unfinished.** The last part to start was: {part.title}.")
            print(f"\n== {part.title}: at most {seconds:.0f} s")
            result = part.run(seconds)
        self.results[part.title], self.seconds[part.title] = result, time.monotonic() - started
        self.save("**Unfinished.**")
        print(f"== {part.title}: {result.verdict}", *result.lines, sep="\n")
        return result

    def titles(self, *verdicts):
        return [title for title, result in self.results.items() if result.verdict in verdicts]

    def conclusion(self):
        faults, gaps = self.titles(FAILED, TIMED_OUT), self.titles(SKIPPED, UNAVAILABLE)
        text = f"**Failed:** {'; '.join(faults)}." if faults else "**All that ran passed.**"
        return text + (f" **Not tested:** {'; '.join(gaps)}." if gaps else "")

    def summary(self, conclusion):
        lines = [*self.heading, "", conclusion, "", "| Part | Result | Seconds |", "|-|-|-:|"]
        for title, (verdict, _, skipped) in self.results.items():
            but = f", with {skipped} skipped" if skipped and verdict != SKIPPED else ""
            lines.append(f"| {title} | {verdict}{but} | {self.seconds[title]:.0f} |")
        return "\n".join(lines)

    def save(self, conclusion):
        sections = [self.summary(conclusion)]
        for title, (verdict, lines, _) in self.results.items():
            sections.append("\n".join([f"## {title}: {verdict}", "", *lines]).strip())
        REPORT.write_text("\n\n".join(sections) + "\n")


def lay_out_package(folder):
    """Link the four source folders into one package, as an install would."""
    package = Path(folder, "shardplan")
    package.mkdir()
    for path in (
        *(ROOT / "api").iterdir(),
        *(ROOT / name for name in ("ir", "planner", "executor")),
    ):
        (package / path.name).symlink_to(path)


def install_missing(folder):
    needed = [*PROJECT["dependencies"], "hypothesis", "pytest", "pytest-timeout"]
    names = {re.match(r"[\w-]+", requirement)[0]: requirement for requirement in needed}
    missing = [name for name in names if not list(metadata.distributions(name=name))]
    if not missing:
        return
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    pip += ["--no-index", "--find-links", WHEELS] if any(WHEELS.glob("*.whl")) else ["--retries=1"]
    # With --target alone pip would also want the dependencies that this Python already has.
    chosen = Path(folder, "chosen.json")
    resolve = [*pip, "--dry-run", "--report", chosen, *map(names.get, missing)]
    if run_command(resolve, PIP_SECONDS) == 0:
        found = [one["metadata"] for one in json.loads(chosen.read_text())["install"]]
        pins = [f"{one['name']}=={one['version']}" for one in found]
        if run_command([*pip, "--no-deps", "--target", folder, *pins], PIP_SECONDS) == 0:
            return
    platforms = (f"--platform manylinux_2_{n}_{platform.machine()}" for n in (17, 28))
    sys.exit(
        f"{sys.executable} lacks {', '.join(missing)}, and pip could not install them. Run this "
        "on a machine with a network, and copy build/wheels into this checkout:\n"
        "python3 -m pip download --dest build/wheels --only-binary :all: --python-version "
        f"{sys.version_info.major}.{sys.version_info.minor} {' '.join([*platforms, *missing])}"
    )


def describe_machine(device):
    """The number of GPUs to use, and the lines that open the report."""
    try:
        import torch
    except ImportError:
        sys.exit(f"{sys.executable} has no torch; activate an environment with a CUDA build.")
    lines = [f"# shardplan {PROJECT['version']} on {device}", ""]
    lines += [
        f"Python {platform.python_version()}, torch {torch.__version__}, {platform.system()}."
    ]
    if device == "sim":
        told = "No GPU was used. The device and NCCL were simulated, so the times mean nothing."
        return 0, [*lines, told]
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} in {sys.executable} sees no GPU; try DEVICE=sim.")
    gpus, nccl = torch.cuda.device_count(), ".".join(map(str, torch.cuda.nccl.version()))
    lines += [f"{gpus} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, NCCL {nccl}."]
    if gpus < RANKS:
        lines += ["Ranks share a GPU, so NCCL takes them for separate hosts and uses sockets."]
    return gpus, lines


def main(device):
    started = time.monotonic()
    REPORT.unlink(missing_ok=True)  # an earlier run's must not pass for this one's
    gpus, heading = describe_machine(device)
    is_shared, report = 0 < gpus < RANKS, Report(heading)
    # Four GPUs also run the race, and the simulated device runs everything on the CPU.
    patience = 1 if is_shared else 4
    deadline = started + patience * SECONDS
    with tempfile.TemporaryDirectory() as folder:
        install_missing(folder)
        lay_out_package(folder)
        paths = filter(None, [folder, str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
        os.environ |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        first = Part("All-reduce on two ranks", 0, partial(run_probe, device, is_shared))
        has_nccl = report.run(first, patience * PROBE_SECONDS).verdict == PASSED
        parts = parts_for(device, gpus, has_nccl)
        for number, part in enumerate(parts):
            # Later parts count half, as they gain whatever time this one does not use.
            later = sum(other.share for other in parts[number + 1 :] if not other.why_not) / 2
            report.run(part, (deadline - time.monotonic()) * part.share / (part.share + later))
    conclusion = f"{report.conclusion()} It took {time.monotonic() - started:.0f} s."
    report.save(conclusion)
    print("", report.summary(conclusion), "", f"The report is in {REPORT.name}.", sep="\n")
    return 1 if report.titles(FAILED, TIMED_OUT) else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "sim"], default="cuda")
    parser.add_argument("--probe", action="store_true", help="run only an all-reduce on two ranks")
    options = parser.parse_args()
    if options.probe:
        sys.exit(probe(options.device))
    sys.stdout.reconfigure(line_buffering=True)
    # A part has a session of its own, so it must be stopped from here.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    sys.exit(main(options.device))
