"""Serves the snapshots of one publishing rank, over gloo or NIXL.

On gloo, each subscriber gets a process group, whose ranks meet through the control port.
"""

import socket
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from torch import Tensor

from ...executor.readers.gloo import GlooConnection, GlooServer, Rendezvous, Slots
from ...executor.readers.nixl import Agent
from ...ir.errors import ShardplanError
from .connection import Address, Client
from .messages import Answer, Endpoint, ListSubscribers, Member, Store, Subscribers

POLL_SECONDS = 10
_FOR_EVER = 1e8


def link_for(client: Client, subscriber: str, rank: int, size: int, host: str) -> GlooConnection:
    """Join a subscriber's group. It returns once all of the group's ranks have."""
    deadline = time.monotonic() + client.timeout

    def put(key: str, value: bytes) -> None:
        client.ask(Answer, Store(subscriber=subscriber, key=key, value=value))

    def get(key: str) -> bytes:
        while (left := deadline - time.monotonic()) > 0:
            question = Store(subscriber=subscriber, key=key, seconds=min(left, POLL_SECONDS))
            if (answer := client.ask(Answer, question)).yes:
                return answer.value
        raise ShardplanError(f"A rank did not connect within {client.timeout:g} s.")

    return GlooConnection(Rendezvous(put, get), rank, size, host, client.timeout)


class NixlService:
    """Registers one rank's memory with NIXL, from which subscribers then read by themselves."""

    def __init__(self, *, on_loopback: bool) -> None:
        self._agent = Agent(on_loopback=on_loopback)
        self.announced: Endpoint | None = None
        """What the first rank was last told."""

    def new_endpoint(self, memories: Sequence[Tensor]) -> Endpoint | None:
        """Register just these tensors, and return where to find them if that has changed."""
        if not all(memory.is_contiguous() for memory in memories):
            raise ShardplanError("NIXL can only serve contiguous shards; leave out copy=False.")
        addresses = tuple(memory.data_ptr() for memory in memories)
        is_new = self._agent.register(memories)
        if self.announced and self.announced.addresses == addresses and not is_new:
            return None
        device = memories[0].get_device() if memories else -1
        self.announced = Endpoint(
            metadata=self._agent.metadata(), device=device, addresses=addresses
        )
        return self.announced


class GlooService:
    """Serves one publishing rank's shards to each subscriber that has joined at the first rank."""

    def __init__(
        self, address: Address, token: bytes, timeout: float, place: tuple[int, int], slots: Slots
    ) -> None:
        """`place` is this rank and the publisher's number of ranks."""
        self._connect = partial(Client, address, token, timeout)
        self._client, self._place, self._slots = self._connect(), place, slots
        self._thread = threading.Thread(target=self._follow, name="shardplan-members", daemon=True)
        self._thread.start()

    def _follow(self) -> None:
        servings: dict[str, GlooServer] = {}
        stopped: list[GlooServer] = []
        changes, ranks = 0, self._place[1]
        # A stop of the trainer's own, as under a debugger, must not end its service.
        self._client.timeout = _FOR_EVER
        try:
            while True:
                question = ListSubscribers(after=changes, seconds=POLL_SECONDS)
                news = self._client.ask(Subscribers, question)
                changes, stopped = news.changes, [one for one in stopped if one.thread.is_alive()]
                for name in servings.keys() - news.by_name.keys():
                    stopped.append(servings.pop(name))
                    stopped[-1].stop()
                for name in news.by_name.keys() - servings.keys():
                    member = news.by_name[name]
                    theirs = range(ranks, ranks + member.ranks)
                    servings[name] = GlooServer(
                        partial(self._link, name, member), theirs, self._slots
                    )
        except ShardplanError:  # the first rank has closed, or this one has
            for serving in servings.values():
                serving.stop()
            for serving in (*servings.values(), *stopped):
                serving.join()

    def _link(self, name: str, member: Member) -> GlooConnection:
        (rank, ranks), host = self._place, _host_towards(member.reaches)
        with closing(self._connect()) as client:
            return link_for(client, name, rank, ranks + member.ranks, host)

    def close(self) -> None:
        self._client.interrupt()
        self._thread.join()
        self._client.close()


def _host_towards(host: str) -> str:
    """Return the address of the interface that leads to a host. No packet is sent."""
    with socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM
    ) as probe:
        probe.connect((host, 1))
        return str(probe.getsockname()[0])
