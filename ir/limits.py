"""Limits on a problem's size, checked before memory runs out, and byte counts given as text."""

import re
from decimal import Decimal

from .errors import LimitError, ShardplanError, brief, whole_number

MAX_RANKS = 2**17
MAX_RANK_NUMBER = 2**20 - 1
MAX_DIMS = 24
# Keeps any sum of elements over all ranks, twice over, inside int64.
MAX_ELEMENTS = 2**44
MAX_RUNS = 2**20
MAX_PAIRS = 2**24
MAX_ROUNDS = 2**12
MAX_PIECES = 2**22
MAX_SHARDS_IN_A_FILE = 2**25
MAX_PHASES = 2**16
MAX_TENSORS = 2**19
MAX_MOVES = 2**22
# Keeps the bytes that one rank sends, receives and stages, together, inside int64.
MAX_RANK_BYTES = 2**60
MAX_FILE_BYTES = 2**28


def at_most(count: int, limit: int, what: str, remedy: str) -> None:
    """Raise a LimitError if `count` is above `limit`. `what` names it, and `remedy` advises."""
    if count > limit:
        raise LimitError(f"{what} is {count:,}, above the limit of {limit:,}; {remedy}.")


def check_rank_bytes(count: int) -> None:
    """Raise if one rank would move so many bytes that 64-bit counts could overflow."""
    at_most(count, MAX_RANK_BYTES, "The number of bytes that one rank moves", "move less at once")


_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{1,20})?(?:e\+?[0-9]{1,2})?"
_SIZE = re.compile(rf"\s*({_NUMBER})\s*(?:([kmgt])(i?b?)|b)?\s*", re.IGNORECASE)
_MOST_BYTES = 2**70


def byte_count(value: object, what: str) -> int:
    """Convert a number, or text such as "512MiB" or "1.5 GB", to bytes.

    As in Slurm, "1G" is 1 GiB. `what` names the value in errors.
    """
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    elif isinstance(value, str):
        match = _SIZE.fullmatch(value)
        if not match:
            raise ShardplanError(
                f"{what} {brief(value)} is not a size; write bytes, or a unit as in 512MiB or 2GB."
            )
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        value = int(Decimal(match[1]) * (1000 if match[3] in ("b", "B") else 1024) ** power)
    count = whole_number(value, f"{what} in bytes")
    at_most(count, _MOST_BYTES, f"{what} in bytes", "leave it out")
    return count
