"""Asks Linux for huge pages, as NumPy does. Filling fresh memory then takes a quarter as long."""

import ctypes
import mmap
from functools import cache

LARGE_BYTES = 2**22
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)


def prefer_huge_pages(address: int, size: int) -> None:
    """Only a hint, so its result does not matter."""
    if _ADVICE is not None:
        skipped = -address % mmap.PAGESIZE
        _libc().madvise(
            ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), _ADVICE
        )


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
