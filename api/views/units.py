"""Quantities as people read them."""

from collections.abc import Sequence

BOTTLENECKS = {
    "latency": "the latency of each step",
    "messages": "the number of messages",
    "intra": "the links inside a node",
    "inter": "the NICs between nodes",
    "copies": "local copies",
}


def size(count: float) -> str:
    for power, unit in ((50, "PiB"), (40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.4g} {unit}"
    return f"{count:.0f} B"


def size_in_both(count: int) -> str:
    """Models and links are quoted in powers of ten, which from a gigabyte on differ by 7%."""
    for power, unit in ((15, "PB"), (12, "TB"), (9, "GB")):
        if count >= 10**power and count % 2**30:
            return f"{size(count)} ({count / 10**power:.4g} {unit})"
    return size(count)


def duration(seconds: float) -> str:
    if seconds >= 1 or seconds == 0:
        return f"{seconds:.4g} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.4g} ms"
    return f"{seconds * 1e6:.4g} us" if seconds >= 1e-6 else f"{seconds * 1e9:.4g} ns"


def rate(bytes_per_second: float) -> str:
    if bytes_per_second >= 1e9:
        return f"{bytes_per_second / 1e9:.4g} GB/s"
    return f"{bytes_per_second / 1e6:.4g} MB/s"


def ratio(value: float, base: float) -> str:
    return f"{value / base:,.{2 if value < 100 * base else 0}f}x" if base else "-"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def ranks_text(ranks: Sequence[int], most: int = 4) -> str:
    """In their own order: 0-3,8 for stretches, and 0,4..28 for equal steps."""
    step = ranks[1] - ranks[0] if len(ranks) > 3 else 0
    if step > 1 and list(ranks) == list(range(ranks[0], ranks[-1] + 1, step)):
        return f"{ranks[0]},{ranks[1]}..{ranks[-1]}"
    stretches: list[list[int]] = []
    for rank in ranks:
        if stretches and rank == stretches[-1][1] + 1:
            stretches[-1][1] = rank
        else:
            stretches.append([rank, rank])
    words = [f"{a}-{b}" if b > a + 1 else f"{a},{b}" if b > a else str(a) for a, b in stretches]
    return ",".join(words if len(words) <= most else [*words[: most - 2], f"... ({len(ranks):,})"])


def printable(text: str) -> str:
    """Control characters would command a terminal, and XML forbids them."""
    return "".join(character if character.isprintable() else " " for character in text)
