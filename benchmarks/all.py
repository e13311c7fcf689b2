"""Reruns every benchmark beside its peers, and prints the tables of the manual."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PYTHON = [sys.executable]
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
CHRT = shutil.which("chrt")
WITH_PHYSICSNEMO = HERE.parent / ".venv-physicsnemo" / "bin" / "python"
LIBRARIES = HERE.parent / ".venv-libraries" / "bin"

BENCHMARKS = {
    "dtensor": [
        (PYTHON, "race_dtensor.py --side 64 --laps 40"),
        (PYTHON, "race_dtensor.py --laps 8"),
        (PYTHON, "race_dtensor.py --side 4096 --laps 3"),
    ],
    "drop-in": [(PYTHON, "race_dtensor.py --side 64 --laps 40 --drop-in")],
    "host": [(PYTHON, "host_time.py"), (PYTHON, "host_time.py --topology h100")],
    "training": [(PYTHON, "training.py"), (PYTHON, "training.py --backend other --eager-only")],
    "batch": [([CHRT, "--batch", "0", *PYTHON], "race_dtensor.py --side 64 --laps 40")],
    "native": [(PYTHON, "native_steps.py"), (PYTHON, "race_native.py --laps 25")],
    "release": [
        (PYTHON, "race_release.py"),
        *(([MPIEXEC, "-n", ranks, *PYTHON], "race_release.py") for ranks in "24" if MPIEXEC),
    ],
    "model": [(PYTHON, "race_sync.py")],
    "publish": [
        (PYTHON, "race_publish.py"),
        (PYTHON, "race_publish.py --transport nixl"),
        (PYTHON, "subscribe_at_scale.py"),
    ],
    "delta": [
        (
            [*PYTHON, HERE / "rig.py", "--ranks-per-host=1", f"--rate={rate}", "--", *PYTHON],
            "race_delta.py",
        )
        for rate in ("100mbit", "10gbit")
    ],
    "tracing": [(PYTHON, "tracing.py")],
    "conversions": [
        (PYTHON, "race_experts.py"),
        (PYTHON, "convert_at_scale.py"),
        (
            [*PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"],
            "causal_lms.py",
        ),
    ],
    "load": [(PYTHON, "race_load.py")],
    "checkpoints": [(PYTHON, "race_checkpoints.py"), (PYTHON, "race_convert.py")],
    "mpi": [([MPIEXEC, "-n", ranks, *PYTHON], "race_mpi.py") for ranks in "24"],
    "fortran": [([MPIEXEC, "-n", "2", *PYTHON], "race_fortran.py")],
    "libraries": [
        ([LIBRARIES / "mpiexec", "-n", ranks, LIBRARIES / "python"], "race_libraries.py")
        for ranks in "24"
    ],
    "shardtensor": [([WITH_PHYSICSNEMO], "race_shard_tensor.py")],
    "packing": [(PYTHON, "packing.py")],
    "memory": [(PYTHON, "memory.py")],
    "overlap": [(PYTHON, "overlap.py")],
    "repeats": [(PYTHON, "repeats.py")],
    "rebalancing": [(PYTHON, "race_rebalancing.py")],
    "halo": [([MPIEXEC, "-n", "2", *PYTHON], "race_halo.py")],
    "new-sizes": [(PYTHON, "new_sizes.py")],
    "growth": [(PYTHON, "growth.py")],
    "network": [(PYTHON, "cluster.py")],
    "prices": [(PYTHON, "nccl_prices.py")],
    "predicted": [(PYTHON, "sweep.py")],
    "many": [(PYTHON, "many_tensors.py")],
    "planning": [(PYTHON, "planning.py")],
    "offline": [(PYTHON, "offline.py")],
}
SKIPS = {
    "batch": not CHRT and "it needs chrt",
    "mpi": not MPIEXEC and "it needs mpiexec",
    "halo": not MPIEXEC and "it needs mpiexec",
    "fortran": not MPIEXEC and "it needs mpiexec",
    "libraries": not LIBRARIES.exists()
    and "make its environment, as docs/internals/benchmarks.md says",
    "shardtensor": not WITH_PHYSICSNEMO.exists() and "run 'make test-physicsnemo' first",
    "delta": not (os.geteuid() == 0 and shutil.which("tc")) and "it needs root and iproute2",
    "network": not (os.geteuid() == 0 and shutil.which("tc")) and "it needs root and iproute2",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    for name in parser.parse_args().only:
        print(f"## {name}\n", flush=True)
        if SKIPS.get(name):
            print(f"Skipped: {SKIPS[name]}.\n", flush=True)
            continue
        for launcher, line in BENCHMARKS[name]:
            script, *arguments = line.split()
            subprocess.run([*launcher, HERE / script, *arguments], check=True)
            print(flush=True)
