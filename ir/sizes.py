"""Byte counts as people write them."""

import re
from decimal import Decimal

from .errors import ShardplanError, brief, whole_number

_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(?:([kmgt])(i?)b|b)?\s*", re.IGNORECASE)


def byte_count(value: object, what: str) -> int:
    """A whole number, or text such as "512MiB" or "1.5 GB"."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str):
        return whole_number(value, f"{what} in bytes")
    match = _SIZE.fullmatch(value)
    if not match:
        raise ShardplanError(
            f"{what} {brief(value)} is no size; write bytes, or a unit as in 512MiB or 2GB."
        )
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)
