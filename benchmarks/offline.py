"""Times whole commands that need no ranks, each in a fresh process."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = Path(__file__).parents[1] / "examples" / "llama3-70b.toml"
LARGE = ["--shape", "16384,16384", "--topology", "h100", "--mesh"]
PROBLEMS = {
    "Llama-3-70B": [JOB],
    "16,384 ranks, `S(0) -> S(1)`": [*LARGE, "16384", "--src", "S(0)", "--dst", "S(1)"],
    "128x128, `S(0),S(1) -> S(1),R`": [*LARGE, "128,128", "--src", "S(0),S(1)", "--dst", "S(1),R"],
    "128x128, `P,S(0) -> S(1),R`": [*LARGE, "128,128", "--src", "P,S(0)", "--dst", "S(1),R"],
}


def timed(*words):
    """Seconds, and the peak in MiB."""
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "shardplan", *words], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, words
    return time.perf_counter() - started, usage.ru_maxrss / 1024


if __name__ == "__main__":
    print("| On h100 | `plan -o`, s | Peak, MiB | `show -o`, s | Page, KiB |\n|-|-:|-:|-:|-:|")
    with tempfile.TemporaryDirectory() as folder:
        saved, page = Path(folder, "plan.json"), Path(folder, "plan.html")
        for name, problem in PROBLEMS.items():
            planning, peak = timed("plan", *problem, "-o", saved)
            drawing, _ = timed("show", saved, "-o", page)
            size = page.stat().st_size / 1024
            print(f"| {name} | {planning:.1f} | {peak:.0f} | {drawing:.1f} | {size:.0f} |")
