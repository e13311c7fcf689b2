"""Runs `shardplan convert` on 2 GiB under a memory limit of 128 MiB, beside `cp` and `sync`.

The same command on a tiny checkpoint gives the time and memory of starting, which are taken off.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAPS = 3
WRITE = """
import sys, torch, torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
folder, rows = sys.argv[1], int(sys.argv[2])
tensors = {str(n): torch.rand(rows if n else 16 * rows, 4096) for n in range(49)}
dcp.save(tensors, checkpoint_id=f"{folder}/dcp")
save_file(tensors, f"{folder}/safetensors/model.safetensors")
"""


def measured(words, output):
    """Return a command's seconds, and its peak of resident memory in MiB."""
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert not process.returncode
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def race(root, source, target):
    output, shardplan = root / "out", (sys.executable, "-m", "shardplan")
    options = "--format", target, "--memory-limit", "128MiB"
    commands = [
        ("sh", "-c", 'cp -r "$0" "$1" && sync', root / "large" / source, output),
        *((*shardplan, "convert", root / size / source, output, *options) for size in SIZES),
    ]
    laps = [[measured(words, output) for words in commands] for _ in range(LAPS)]
    subprocess.run(
        [*shardplan, "diff", root / "large" / source, output], check=True, capture_output=True
    )
    by_command = (zip(*own, strict=True) for own in zip(*laps, strict=True))
    copy, tiny, large = ([*map(statistics.median, own)] for own in by_command)
    return large[0] - tiny[0], tiny[0], copy[0], large[1] - tiny[1]


SIZES = {"tiny": 1, "large": 2048}

if __name__ == "__main__":
    print("| 2 GiB | s | Start-up, s | `cp` and `sync`, s | Times as long | Rise in memory, MiB |")
    print("|-|-:|-:|-:|-:|-:|")
    with tempfile.TemporaryDirectory() as name:
        for size, rows in SIZES.items():
            Path(name, size, "safetensors").mkdir(parents=True)
            subprocess.run(
                [sys.executable, "-Wignore", "-c", WRITE, Path(name, size), str(rows)], check=True
            )
        for source, target in (("dcp", "safetensors"), ("safetensors", "dcp")):
            net, start, copy, rise = race(Path(name), source, target)
            figures = f"{net:.2f} | {start:.2f} | {copy:.2f} | {net / copy:.2f} | {rise:.0f}"
            print(f"| {source} to {target} | {figures} |", flush=True)
