"""The passes, in order. The pass NAME is the function NAME in the module NAME of this folder."""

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
        candidate = getattr(import_module(f".{name}", __name__), name)(candidate)
    return candidate
