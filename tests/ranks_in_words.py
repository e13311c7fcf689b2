"""Reads back what the views say of a rank, and works out from the oracle what they should say."""

import re
from collections import Counter

import numpy as np
import pytest

from oracle import numpy_dtype
from programs import messages, programs

UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_SIZE = r"([\d.]+) (B|[KMG]iB)"


def ranks_in(text):
    ranks = []
    for a, b, c, first, last in re.findall(r"(\d+),(\d+)\.\.(\d+)|(\d+)(?:-(\d+))?", text):
        ranks += (
            range(int(a), int(c) + 1, int(b) - int(a))
            if a
            else range(int(first), int(last or first) + 1)
        )
    return ranks


def indices_in(text):
    indices = []
    for a, b, c, z in re.findall(r"(\d+):(\d+)(?: & (\d+):\d+ \.\. (\d+):\d+)?", text):
        starts = range(int(a), int(z) + 1, int(c) - int(a)) if c else [int(a)]
        indices += (start + n for start in starts for n in range(int(b) - int(a)))
    return sorted(indices)


def shards_said(line):
    found = re.findall(r" at \[(.*?)\]", line)
    return [[indices_in(dim) for dim in own.split(", ") if dim] for own in found]


def peers_said(text, way):
    peers = Counter()
    for number, unit, ranks in re.findall(rf"{_SIZE} {way} (?:each of )?ranks? ([-\d,.]+)", text):
        peers.update(dict.fromkeys(ranks_in(ranks), float(number) * UNITS[unit]))
    return peers


def shards_of(side, rank):
    own = (shard for shard in side.shards if shard.rank == rank and shard.weight)
    return [[sorted(dim) for dim in shard.indices] for shard in own if all(map(len, shard.indices))]


def bytes_between(plan, dtype):
    """The bytes of the messages that each rank's program sends to each other rank."""
    sent = Counter()
    for program in programs(plan):
        for peer, view, _ in (message for message in messages(program) if message.sends):
            sent[program.rank, peer] += view.size * numpy_dtype(dtype).itemsize
    return sent


def check_rank(text, rank, sides, sent):
    holds = re.findall(r"holds .*", text)
    assert [shards_said(holds[end]) for end in (0, -1)] == [shards_of(s, rank) for s in sides]
    for end, way in enumerate(("to", "from")):
        due = {pair[1 - end]: count for pair, count in sent.items() if pair[end] == rank and count}
        assert dict(peers_said(text, way)) == pytest.approx(due, rel=1e-3)


def check_senders(text, rank, sides, dtype):
    """Where one step only copies, a rank gets what it lacks, and from ranks that hold it."""
    if text.count("receives") > 1 or any(side.op for side in sides):
        return
    counts = np.zeros((2, 1 + max(s.rank for side in sides for s in side.shards), *sides[0].shape))
    for own, side in zip(counts, sides, strict=True):
        for shard in side.shards:
            own[(shard.rank, *np.ix_(*shard.indices))] += 1
    held, wanted = counts
    lacking, senders = wanted[rank] * (held[rank] == 0), peers_said(text, "from")
    width = numpy_dtype(dtype).itemsize
    assert senders.total() == pytest.approx(width * lacking.sum(), rel=1e-3)
    for peer, amount in senders.items():
        assert amount <= 1.001 * width * (lacking * (held[peer] > 0)).sum()


def check_tile(text, side):
    """Check a tile that is given as its indices, its marks and its ranks."""
    indices, marks, ranks = re.fullmatch(r"\[(.*?)\] ([~+=]*)(.*)", text).groups()
    box = [set(indices_in(dim)) for dim in indices.split(", ") if dim]
    parts = [
        (shard.rank, [own & set(dim) for own, dim in zip(box, shard.indices, strict=True)])
        for shard in side.shards
        if shard.weight
    ]
    holders = [(rank, part) for rank, part in parts if all(part)]
    assert sorted(ranks_in(ranks)) == sorted({rank for rank, _ in holders}), text
    assert "~" in marks or all(part == box for _, part in holders), text
