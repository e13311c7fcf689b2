"""Ranks exchange small reports, so that a mistake raises the same error on all of them."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import accumulate
from operator import attrgetter, or_
from typing import Any, Generic, TypeVar

import numpy as np
from pydantic import TypeAdapter

from ...ir.caches import cached
from ...ir.errors import PeerError, ShardplanError, brief, on_rank
from ...ir.limits import MAX_FILE_BYTES
from ...ir.protocol import PROTOCOL
from ..arrays.library import copy_all
from ..lowering.program import Collective
from ..transports.transport import CHECK_TAG, MessagesFailed, Transport
from .communicator import Communicator

Report = TypeVar("Report")
Value = TypeVar("Value")

_FAN_OUT = 16
# The key under which dead ranks are listed among the texts. No real text is empty.
_LOST = ""
_LENGTH_BYTES, _PLACE_BYTES, _HASH_BYTES = 8, 4, 16
# Most values fit in a first message, whose size both ends know beforehand.
_TREE_FRAME, _GATHERED_FRAME = 1024, 256


class Reports(dict[int, Report], Generic[Report]):
    """Maps each rank to its report from a handshake. Equal reports are the same object."""

    def distinct(self) -> list[tuple[Report, list[int]]]:
        """Return each distinct report, with the ranks that made it."""
        found: dict[int, tuple[Report, list[int]]] = {}
        for rank, report in self.items():
            found.setdefault(id(report), (report, []))[1].append(rank)
        return list(found.values())

    def agreed(self, value_of: Callable[[Report], Value | None], what: str) -> Value | None:
        """Return the value that all reports give, ignoring None. Raise if they differ."""
        return agreed({rank: value_of(report) for rank, report in self.items()}, what)

    def check_same(self, *fields: str) -> None:
        """Raise unless the reports agree on these fields."""
        for field in fields:
            what = field if field == "requires_grad" else field.replace("_", " ")
            self.agreed(attrgetter(field), what)


def agreed(values: Mapping[int, Value | None], what: str) -> Value | None:
    """Return the value that all ranks give, ignoring None. If they differ, raise about `what`."""
    ranks_with: dict[Value, list[int]] = {}
    for rank, value in values.items():
        if value is not None:
            ranks_with.setdefault(value, []).append(rank)
    if len(ranks_with) > 1:
        views = (
            f"{brief(value)} on rank{'s' * (len(ranks) > 1)} {brief(ranks)[1:-1]}"
            for value, ranks in list(ranks_with.items())[:4]
        )
        raise ShardplanError(
            f"Ranks disagree on the {what}: {' but '.join(views)}; make it the same."
        )
    return next(iter(ranks_with), None)


def handshake(
    kind: type[Report], step: Callable[[], Report], ranks: Sequence[int], communicator: Communicator
) -> Reports[Report]:
    """Call `step` on each of `ranks` and return all their results. If it raises on one, all raise.

    `kind` is the type of the result: any that pydantic can write as JSON, usually a NamedTuple. The
    name of `step` is sent too, to detect a rank that has left an earlier call early.
    """
    adapter, unexpected = _adapter(kind), None
    try:
        outcome = "report", adapter.dump_json(step()).decode()
    except ShardplanError as fault:
        outcome = "fault", str(fault)
    except Exception as error:  # such as a lack of memory, which the peers must hear of too
        outcome, unexpected = ("fault", f"{type(error).__name__}: {error}"), error
    texts = _all_gather("\n".join([PROTOCOL, step.__name__, *outcome]), ranks, communicator)
    if unexpected:
        raise unexpected
    first_rank = dict(reversed(list(zip(texts, ranks, strict=True))))
    parsed = {text: text.split("\n", 3) for text in sorted(first_rank, key=first_rank.__getitem__)}
    protocol, name, *_ = parsed[texts[0]]
    for text, fields in parsed.items():
        if fields[0] != protocol:
            raise ShardplanError(
                f"Rank {first_rank[text]} speaks protocol {fields[0][:32]} and rank {ranks[0]} "
                f"{protocol[:32]}; install the same release of shardplan on every rank."
            )
    # This comes before the faults, as it may be their cause.
    if any(fields[1] != name for fields in parsed.values()):
        raise ShardplanError("A rank has left the call early and begun another; call again on all.")
    for text, (_, _, result, body) in parsed.items():
        if result == "fault":
            raise on_rank(first_rank[text], body)
    reports = {text: adapter.validate_json(fields[3]) for text, fields in parsed.items()}
    return Reports(zip(ranks, map(reports.__getitem__, texts), strict=True))


_adapter: Callable[[Any], TypeAdapter[Any]] = cached(256)(TypeAdapter)


def all_gather(
    kind: type[Value], value: Value, ranks: Sequence[int], communicator: Communicator
) -> list[Value]:
    """Return the value that each of `ranks` passes. All of them must call this."""

    def gather() -> Value:
        return value

    return list(handshake(kind, gather, ranks, communicator).values())


def sum_over_ranks(
    numbers: Sequence[Any], ranks: Sequence[int], communicator: Communicator
) -> list[int]:
    """Return the sum over `ranks` of each integer or 0-d int64 array, modulo 2**64.

    With one array on a GPU, the host waits for the device just once.
    """
    transport = communicator.transport.for_checks()
    is_on_a_gpu = str(transport.device) != "cpu" and not transport.is_fake
    if not (is_on_a_gpu and (groups := gathering_groups(transport, ranks))):
        told = all_gather(list[int], list(map(int, numbers)), ranks, communicator)
        return [sum(column) % 2**64 for column in zip(*told, strict=True)]
    communicator.runs.flush()
    communicator.failed_calls.settle(ranks, transport)
    library, device = transport.library, transport.device
    on_device = {n: one for n, one in enumerate(numbers) if getattr(one, "device", None) == device}
    known = [0 if n in on_device else int(one) % 2**64 for n, one in enumerate(numbers)]
    data = library.from_bytes(np.array(known, np.uint64).tobytes(), device)
    words = data.view(library.empty((0,), "int64", device).dtype)
    for index, number in on_device.items():
        copy_all(library, [words[index]], [number])
    for group in groups:
        add = transport.prepare(Collective("all_reduce", group, None, None, "sum"), words, words)
        if wait := add(CHECK_TAG, True):
            wait()
    sums: list[int] = np.frombuffer(library.to_bytes(data), np.uint64).tolist()
    return sums


def _all_gather(text: str, ranks: Sequence[int], communicator: Communicator) -> list[str]:
    communicator.runs.flush()
    transport = communicator.transport.for_checks()
    if transport.is_fake or len(ranks) == 1:
        return [text] * len(ranks)
    communicator.failed_calls.settle(ranks, transport)
    groups = gathering_groups(transport, ranks)
    tree = 0 if groups else transport.capabilities.among(ranks).smallest(ranks) or 0
    if not groups and not transport.surely_connects(tree, ranks):
        # This sends nothing, so if it refuses on all of the ranks, the group stays usable.
        with communicator.failed_calls.recording(ranks, transport):
            transport.connect(tree, ranks)
    try:
        if groups:
            places = _by_collectives(text, ranks, transport, groups)
        else:
            places = _by_messages(text, ranks, transport, tree)
    except BaseException as error:
        communicator.failed_calls.record(None, set(ranks) - {transport.rank}, error)
        if not isinstance(error, transport.failures):
            raise
        lost = error.lost if isinstance(error, MessagesFailed) else ()
        raise PeerError.during(transport.rank, "the check before any step", error, lost) from error
    value_at = {place: told for told, indices in places.items() for place in indices}
    if value_at.keys() != set(range(len(ranks))):
        raise ShardplanError(
            "Ranks disagree on which of them take part; give every rank the same plan."
        )
    return [value_at[place] for place in range(len(ranks))]


def gathering_groups(transport: Transport, ranks: Sequence[int]) -> list[int]:
    """Return this rank's groups on which successive all_gathers reach exactly `ranks`.

    Return an empty list if there are none. Collectives are preferred because a first message makes
    NCCL allocate large buffers for that peer.
    """
    capabilities = transport.capabilities
    if capabilities.simple_only or not capabilities.native:
        return []
    members = {n: capabilities.groups[n] for n in capabilities.among(ranks).usable}
    axes = [
        [n for n in axis if n in members and n in capabilities.native] for axis in capabilities.axes
    ]
    axes = [axis for axis in axes if sum(len(members[n]) for n in axis) == len(ranks)]
    # For each rank, the ranks that it has heard from, as bits.
    heard, count = {rank: 1 << place for place, rank in enumerate(ranks)}, 1
    chosen: list[int] = []
    for axis in sorted(axes, key=len):
        size = len(members[axis[0]])
        joined = {n: reduce(or_, (heard[rank] for rank in members[n])) for n in axis}
        if size > 1 and all(bits.bit_count() == count * size for bits in joined.values()):
            heard, count = {rank: joined[n] for n in axis for rank in members[n]}, count * size
            chosen += (n for n in axis if transport.rank in members[n])
    return chosen if count == len(ranks) else []


def _by_collectives(
    text: str, ranks: Sequence[int], transport: Transport, groups: Sequence[int]
) -> dict[str, list[int]]:
    """Exchange texts by collectives, and return each distinct text with its ranks' indices.

    Each rank contributes a frame of fixed size. Longer texts follow in an all_reduce, each distinct
    one once.
    """
    library, device, encoded = transport.library, transport.device, text.encode(errors="replace")
    name = hashlib.sha256(encoded).digest()[:_HASH_BYTES]
    header = len(encoded).to_bytes(_LENGTH_BYTES) + name
    room = _GATHERED_FRAME - _PLACE_BYTES - len(header)
    frame = ranks.index(transport.rank).to_bytes(_PLACE_BYTES) + header + encoded[:room]
    frames = library.from_bytes(frame.ljust(_GATHERED_FRAME), device)
    for group in groups:
        more = library.empty(
            (len(frames) * len(transport.capabilities.groups[group]),), "uint8", device
        )
        transport.collective(Collective("all_gather", group, None, None), frames, more)()
        frames = more

    data, places = library.to_bytes(frames), defaultdict[bytes, list[int]](list)
    for start in range(0, len(data), _GATHERED_FRAME):
        place = int.from_bytes(data[start : start + _PLACE_BYTES])
        places[data[start + _PLACE_BYTES : start + _GATHERED_FRAME]].append(place)
    lengths = {body: _length(body, "A rank") for body in sorted(places)}
    values = {body: body[len(header) :][:length] for body, length in lengths.items()}
    if long := {body: length for body, length in lengths.items() if length > room}:
        parts = (
            encoded if body.startswith(header) else bytes(length) for body, length in long.items()
        )
        whole = library.from_bytes(b"".join(parts), device)
        for group in groups:
            transport.collective(Collective("all_reduce", group, None, None, "max"), whole, whole)()
        data = library.to_bytes(whole)
        for (body, length), stop in zip(long.items(), accumulate(long.values()), strict=True):
            values[body] = data[stop - length : stop]
    return {values[body].decode(): indices for body, indices in places.items()}


def _by_messages(
    text: str, ranks: Sequence[int], transport: Transport, group: int
) -> dict[str, list[int]]:
    """Exchange texts up and down a tree, and return each distinct text with its ranks' indices."""
    library, device = transport.library, transport.device
    transport.connect(group, ranks)

    def send(peers: Sequence[int], places: dict[str, list[int]]) -> None:
        encoded = json.dumps(places).encode()
        data = (len(encoded).to_bytes(_LENGTH_BYTES) + encoded).ljust(_TREE_FRAME)
        for part in (data[:_TREE_FRAME], data[_TREE_FRAME:]):
            if part and peers:
                flat = library.from_bytes(part, device)
                transport.post(group, [(peer, flat, True) for peer in peers])()

    def receive_bytes(peer: int, size: int) -> bytes:
        flat = library.empty((size,), "uint8", device)
        transport.post(group, [(peer, flat, False)])()
        return library.to_bytes(flat)

    def receive(peer: int) -> dict[str, list[int]]:
        data = receive_bytes(peer, _TREE_FRAME)
        if (rest := _LENGTH_BYTES + _length(data, f"Rank {peer}") - _TREE_FRAME) > 0:
            data += receive_bytes(peer, rest)
        received: dict[str, list[int]] = json.loads(data[_LENGTH_BYTES:])
        return received

    lost: list[int] = []

    @contextmanager
    def tolerating_dead_peers() -> Iterator[None]:
        try:
            yield
        except MessagesFailed as error:
            if error.timed_out:
                raise
            lost.extend(error.lost)

    place = ranks.index(transport.rank)
    children = ranks[place * _FAN_OUT + 1 : (place + 1) * _FAN_OUT + 1]
    places = {text: [place]}
    for child in children:
        with tolerating_dead_peers():
            for value, received in receive(child).items():
                places.setdefault(value, []).extend(received)
    # The list of dead ranks is passed on too, or the others would wait for the timeout.
    lost += places.pop(_LOST, [])
    if place:
        parent = ranks[(place - 1) // _FAN_OUT]
        with tolerating_dead_peers():
            send([parent], places | {_LOST: lost})
            places = receive(parent)
            lost = places.pop(_LOST, [])
    with tolerating_dead_peers():
        send(children, places | {_LOST: lost})
    if lost:
        cause = ConnectionError("its connection closed")
        raise MessagesFailed(cause, sorted(set(lost)), set(), timed_out=False)
    return places


def _length(frame: bytes, sender: str) -> int:
    length = int.from_bytes(frame[:_LENGTH_BYTES])
    if not 0 < length <= MAX_FILE_BYTES:
        raise ShardplanError(
            f"{sender} sent data where a check was due; make the same calls on every rank."
        )
    return length
