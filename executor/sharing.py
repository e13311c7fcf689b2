"""Ranks share small JSON values. Every agreement on metadata comes down to this."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from ..ir.errors import PeerError, ShardplanError, on_rank
from ..ir.limits import MAX_FILE_BYTES
from .groups import Group, Transport, notes_of
from .handles import make_way

Report = dict[str, Any]
_FAN_OUT = 16
# Most values fit in the first message, whose size both ends know beforehand.
_FRAME_BYTES, _LENGTH_BYTES = 1024, 8


def share(value: Any, ranks: Sequence[int], group: Group) -> list[Any]:
    """The value of each of `ranks`, all of which call this.

    Values go up a tree and down again, and each distinct one travels once.
    """
    transport, place = notes_of(group), ranks.index(group.rank())
    make_way()
    children = ranks[place * _FAN_OUT + 1 : (place + 1) * _FAN_OUT + 1]
    places = {json.dumps(value): [place]}
    try:
        if len(ranks) > 1:
            transport.connect(ranks)
        for child in children:
            for text, theirs in _hear(transport, child).items():
                places.setdefault(text, []).extend(theirs)
        if place:
            parent = ranks[(place - 1) // _FAN_OUT]
            _tell(transport, [parent], places)
            places = _hear(transport, parent)
        _tell(transport, children, places)
    except transport.failures as error:
        raise PeerError.during(group.rank(), "the check before any step", error) from error
    decoded = [(json.loads(text), theirs) for text, theirs in places.items()]
    value_at = {place: told for told, theirs in decoded for place in theirs}
    if len(value_at) != len(ranks):
        raise ShardplanError(
            "Ranks disagree on which of them take part; give every rank the same plan."
        )
    return [value_at[place] for place in range(len(ranks))]


def _tell(transport: Transport, peers: Sequence[int], places: dict[str, list[int]]) -> None:
    text = json.dumps(places).encode()
    data = (len(text).to_bytes(_LENGTH_BYTES) + text).ljust(_FRAME_BYTES)
    for part in (data[:_FRAME_BYTES], data[_FRAME_BYTES:]):
        if part and peers:
            transport.tell(peers, part)


def _hear(transport: Transport, peer: int) -> dict[str, list[int]]:
    data = transport.hear(peer, _FRAME_BYTES)
    length = int.from_bytes(data[:_LENGTH_BYTES])
    if not 0 < length <= MAX_FILE_BYTES:
        raise ShardplanError(
            f"Rank {peer} sent data where a check was due; make the same calls on every rank."
        )
    if (rest := _LENGTH_BYTES + length - _FRAME_BYTES) > 0:
        data += transport.hear(peer, rest)
    places: dict[str, list[int]] = json.loads(data[_LENGTH_BYTES:])
    return places


def compare_notes(
    describe: Callable[[], Report], ranks: Sequence[int], group: Group
) -> dict[int, Report]:
    """Every rank's report. If one rank cannot make its own, all raise its error."""
    try:
        report = describe()
    except ShardplanError as fault:
        report = {"fault": str(fault)}
    reports = dict(zip(ranks, share(report, ranks, group), strict=True))
    for rank, one in reports.items():
        if "fault" in one:
            raise on_rank(rank, one["fault"])
    return reports
