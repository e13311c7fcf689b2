"""Runs a Python command on several ranks."""

import subprocess
import sys

from four import MPIEXEC


def mpiexec(ranks, *words, **options):
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
