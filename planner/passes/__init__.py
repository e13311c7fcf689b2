"""The passes, in order. The pass NAME is the function NAME in the module NAME of this folder."""

import sys
from collections.abc import Iterable
from importlib import import_module

from ..candidate import Candidate

PASSES = (
    "balance_replicas",
    "chunk",
    "bucket",
    "collectives",
    "staging",
)


def run_passes(candidate: Candidate, names: Iterable[str] = PASSES) -> Candidate:
    """Apply the named passes in turn. Each takes a valid candidate and returns another."""
    for name in names:
        module = sys.modules.get(f"{__name__}.{name}") or import_module(f".{name}", __name__)
        candidate = getattr(module, name)(candidate)
    return candidate
