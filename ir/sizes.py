"""Byte counts as people write them."""

import re
from decimal import Decimal

from .errors import ShardplanError, brief, whole_number
from .limits import at_most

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
