"""Sizes past which shardplan refuses at once instead of exhausting memory."""

from .errors import LimitError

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
