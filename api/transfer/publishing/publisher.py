"""The side that publishes."""

import atexit
import ipaddress
import logging
import math
import os
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compiling import never_compiled
from ...executor import Report, agreed, prepare_run
from ...executor.arrays.torch import TORCH, torch_dtype
from ...executor.readers.nixl import Agent
from ...ir.dtypes import DTYPES, check_cast, dtype_of
from ...ir.errors import ShardplanError, about, brief
from ...ir.layout.layout import placements_of, shard_table, with_partial
from ...ir.layout.placements import Replicate
from ...planner import plan_many, warn_of_unscaled_cast
from ..block_scaled import SCALE_SUFFIX
from ..peers import own_job
from ..sides import Named
from ..sources import Source, Sources
from .connection import (
    Address,
    Client,
    check_transport,
    checked_address,
    checked_timeout,
    checked_token,
    is_loopback,
)
from .gloo_groups import GlooService
from .messages import Alike, Answer, Endpoint, Endpoints, Offer, Pinned, Transport
from .server import Server
from .snapshots import SnapshotFormat
from .steps import in_step

logger = logging.getLogger("shardplan")

_DRAIN_SECONDS = 0.25


class Publisher:
    """Offers versions of the tensors in `src` to any number of subscribers at an address.

    `src` is as for Transfer. All ranks of `group` make each call, and the first listens on
    `address`. Floating tensors travel as `dtype`, or as `quantize` says. With `copy=False` a
    version is the live tensors themselves, until `retract`. Off loopback it needs a `token`.
    A subscriber that stalls for `timeout` seconds is dropped.
    """

    address: str
    """Where it listens, with the port that the system chose if that was given as 0."""

    @never_compiled
    def __init__(
        self,
        src: Named,
        address: str,
        group: Any = None,
        *,
        dtype: Any = None,
        quantize: Any = None,
        copy: bool = True,
        transport: str = "auto",
        token: str | bytes | None = None,
        timeout: float = 60,
    ) -> None:
        self._communicator, self._ranks, peers = own_job(group, src)
        if len(self._ranks) < self._communicator.size:
            raise ShardplanError("The mesh is only a part of the world; pass its process group.")
        self._rank, self._copies = self._communicator.rank, bool(copy)
        self._sources = Sources(src, quantize, self._communicator, self._ranks, peers.world_ranks)
        self._server: Server | None = None
        self._service: GlooService | None = None
        self._agent: Agent | None = None
        self._blocks: dict[int, Tensor] = {}
        self._slots: dict[int, dict[int, list[Tensor]]] = {}
        """The shards of each version that it holds, by their tensors' numbers."""
        self._version = self._endpoint_changes = 0
        self._endpoint: Endpoint | None = None
        self._is_open, self._process = True, os.getpid()

        def options() -> Report:
            self._token, self._timeout = checked_token(token), checked_timeout(timeout)
            self._address = checked_address(address)
            if dtype is not None and dtype_of(dtype).kind != "float":
                raise ShardplanError(f"The dtype {brief(dtype)} is no float; use quantize= for it.")
            cast = None if dtype is None else dtype_of(dtype).name
            told = {"dtype": cast, "copy option": self._copies}
            return told | {"transport": _chosen_transport(transport, self._sources.device)}

        reports = self._together(options)
        chosen, travels_as, _ = (agreed(reports, f) for f in ("transport", "dtype", "copy option"))
        self._offer = self._make_offer(chosen or "gloo", travels_as)
        self._format = SnapshotFormat(self._offer)
        try:
            told = self._together(self._listen)[self._ranks[0]]
            is_near = peers.hosts[self._rank] == peers.hosts[self._ranks[0]]
            self.address = str(Address(told["given"], told["port"]))
            self._address = Address(told["near" if is_near else "far"], told["port"])
            self._on_loopback: bool = told["on loopback"]
            self._together(self._start_transport)
        except BaseException:
            self._shut()
            raise
        self._sources.side.let_go()
        atexit.register(self.close)

    def _together(self, step: Callable[[], Report]) -> dict[int, Report]:
        return in_step(step, self._ranks, self._communicator)

    def _make_offer(self, transport: Transport, dtype: str | None) -> Offer:
        """Decide how each tensor travels. A pending one is reduced when it is published."""
        sources, alike, pending = self._sources, defaultdict(list), {}
        rules = sources.quantizer.rules if sources.quantizer else {}
        self._quantized = {own for name in rules for own in (name, name + SCALE_SUFFIX)}
        for name, held in sources.tensors.items():
            own = DTYPES[held.dtype]
            casts = own.kind == "float" and own.size > 1 and not name.endswith(SCALE_SUFFIX)
            layout = held.layout
            if shard_table(layout).op:
                layout = with_partial(layout, (Replicate(),) * len(placements_of(layout)))
                pending[name] = held.layout, layout
            travels = Source(layout, dtype if dtype and casts else held.dtype)
            if not self._copies and (travels != held or name in self._quantized):
                raise ShardplanError(
                    f"Tensor {brief(name)} must be cast, quantised or reduced, which takes a "
                    "snapshot; leave out copy=False."
                )
            alike[travels].append(name)
        for travels, names in alike.items():
            for held_as in {sources.tensors[name].dtype for name in names}:
                with about(f"Tensor {brief(names[0])}"):
                    check_cast(DTYPES[held_as], DTYPES[travels.dtype], stays_pending=False)
                subject = f"Tensor {brief(names[0])}"
                warn_of_unscaled_cast(subject, DTYPES[held_as], DTYPES[travels.dtype])
        self._pending = list(pending)
        dtypes = {name: sources.tensors[name].dtype for name in pending}
        self._reduction = plan_many(pending, dtypes) if pending else None
        self._names = [name for names in alike.values() for name in names]
        tied = list(dict.fromkeys(sources.tied.values()))
        tied += [tuple(n + SCALE_SUFFIX for n in own) for own in tied if own[0] in rules]
        place = {name: number for number, name in enumerate(sources.tensors)}
        return Offer(
            ranks=self._communicator.size,
            transport=transport,
            lends=not self._copies,
            tensors=tuple(
                Alike(**kind._asdict(), names=tuple(own), places=tuple(place[n] for n in own))
                for kind, own in alike.items()
            ),
            tied=tuple(tied),
        )

    def _listen(self) -> Report:
        if self._rank != self._ranks[0]:
            return {}
        self._server = Server(self._address, self._token, self._timeout, self._offer)
        host, port = self._server.address
        near, far = host, host
        if ipaddress.ip_address(host).is_unspecified:
            near, far = "::1" if ":" in host else "127.0.0.1", socket.gethostname()
        hosts = {"given": self._address.host, "near": near, "far": far}
        return hosts | {"port": port, "on loopback": is_loopback(host)}

    def _start_transport(self) -> Report:
        if self._offer.transport == "nixl":
            self._agent = Agent(on_loopback=self._on_loopback)
        else:
            place = self._rank, len(self._ranks)
            self._service = GlooService(
                self._address, self._token, self._timeout, place, self._slots
            )
        return {}

    @never_compiled
    def publish(self) -> int:
        """Make the tensors' present values the newest version, and return its number."""
        self._check_is_open()
        started, shards = time.perf_counter(), {}

        def prepare() -> Report:
            shards.update(self._sources.shards())
            return {"slot": self._server and self._server.versions.free_slot(1 + self._copies)}

        def fill() -> Report:
            return self._fill(slot, shards)

        def announce() -> Report:
            if self._server:
                self._announce(self._server, slot, reports)
            return {}

        slot = agreed(self._together(prepare), "slot")
        try:
            reports = self._together(fill)
        except BaseException:
            self._endpoint = None  # as the first rank has not taken note of it
            raise
        self._version += 1
        self._together(announce)  # or a rank could close before the pulls that wait have begun
        size = sum(shard.nbytes for own in self._slots[slot].values() for shard in own)
        seconds = time.perf_counter() - started
        logger.info("Published version %d: %d bytes in %.3g s", self._version, size, seconds)
        return self._version

    @torch.no_grad()
    def _fill(self, slot: int, shards: dict[str, list[Tensor]]) -> Report:
        """Put a version in a slot. The report has this rank's endpoint if that has changed."""
        if self._copies:
            self._take_snapshot(self._snapshot(slot), shards)
        else:
            self._slots[slot] = {number: shards[name] for number, name in enumerate(self._names)}
        if self._sources.device.type != "cpu":
            torch.get_device_module(self._sources.device).synchronize(self._sources.device)
        return {"endpoint": self._agent and self._new_endpoint(self._agent, slot)}

    def _snapshot(self, slot: int) -> dict[str, list[Tensor]]:
        """Return the shards of a slot by name. Its memory is taken when it is first used."""
        if slot not in self._slots:
            device = self._sources.device if self._agent else "cpu"
            size, number = int(self._format.block_bytes[self._rank]), 0
            with torch.inference_mode(False):
                self._blocks[slot] = block = TORCH.empty((size,), "uint8", device)
                views: dict[int, list[Tensor]] = {n: [] for n in range(len(self._names))}
                for alike in self._offer.tensors:
                    shapes = shard_table(alike.layout).shapes_of(self._rank)
                    tensors = number + np.arange(len(alike.names))
                    own = np.full(len(shapes), self._rank), np.arange(len(shapes))
                    dtype, number = torch_dtype(alike.dtype), number + len(tensors)
                    for shape, starts in zip(
                        shapes, self._format.offsets(tensors, *own), strict=True
                    ):
                        for tensor, start in zip(tensors.tolist(), starts.tolist(), strict=True):
                            flat = block.narrow(0, start, math.prod(shape) * dtype.itemsize)
                            views[tensor].append(flat.view(dtype).view(shape))
            self._slots[slot] = views
        return dict(zip(self._names, self._slots[slot].values(), strict=True))

    def _take_snapshot(
        self, out: Mapping[str, Sequence[Tensor]], shards: dict[str, list[Tensor]]
    ) -> None:
        if self._reduction:
            summands = {name: shards[name] for name in self._pending}
            run = prepare_run(self._reduction, lambda: (summands, None), self._communicator, False)
            shards |= {name: [own] for name, own in (run.complete() if run else {}).items()}
        if self._sources.quantizer:
            self._sources.quantizer.run(lambda: shards, out)
        for name in shards.keys() - self._quantized:
            for target, shard in zip(out[name], shards[name], strict=True):
                target.copy_(shard)

    def _new_endpoint(self, agent: Agent, slot: int) -> str | None:
        lent = [shard for own in self._slots[slot].values() for shard in own]
        memories = [self._blocks[n] for n in sorted(self._blocks)] if self._copies else lent
        if not all(memory.is_contiguous() for memory in memories):
            raise ShardplanError("NIXL can only lend contiguous shards; leave out copy=False.")
        addresses, is_new = (
            tuple(memory.data_ptr() for memory in memories),
            agent.register(memories),
        )
        if self._endpoint and self._endpoint.addresses == addresses and not is_new:
            return None
        device = memories[0].get_device() if memories else -1
        self._endpoint = Endpoint(metadata=agent.metadata(), device=device, addresses=addresses)
        return self._endpoint.model_dump_json()

    def _announce(self, server: Server, slot: int, reports: Mapping[int, Report]) -> None:
        if any(report["endpoint"] for report in reports.values()):
            known = dict(enumerate(server.endpoints.ranks))
            for rank, report in reports.items():
                if report["endpoint"]:
                    known[rank] = Endpoint.model_validate_json(report["endpoint"])
            server.endpoints = Endpoints(ranks=tuple(known[rank] for rank in sorted(known)))
            self._endpoint_changes += 1
        newest = Pinned(version=self._version, slot=slot, endpoints=self._endpoint_changes)
        server.versions.announce(newest)

    @never_compiled
    def retract(self) -> None:
        """Withdraw the newest version once the pulls under way have ended.

        Tensors that were lent may then change. Pulls wait for the next version.
        """
        self._check_is_open()

        def drain() -> Report:
            while self._server and not self._server.versions.drain(_DRAIN_SECONDS):
                pass
            return {}

        self._together(drain)
        if not self._copies:
            self._slots.clear()

    def close(self) -> None:
        """Let the pulls under way end, and then stop serving. Waiting pulls raise."""
        if self._is_open and os.getpid() == self._process:  # and not a forked child's exit
            # Each rank asks by itself, so that closing needs no peer to be alive.
            with (
                suppress(ShardplanError),
                closing(Client(self._address, self._token, self._timeout)) as client,
            ):
                while not client.ask(Answer, "drain", seconds=_DRAIN_SECONDS).yes:
                    pass
            self._shut()

    def _shut(self) -> None:
        self._is_open = False
        atexit.unregister(self.close)
        if self._server:
            self._server.close()
        if self._service:
            self._service.close()
        self._server = self._service = self._agent = None
        self._slots.clear()
        self._blocks.clear()

    def _check_is_open(self) -> None:
        if not self._is_open:
            raise ShardplanError("The publisher is closed; construct a new one.")

    def __enter__(self) -> "Publisher":
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()


def _chosen_transport(given: Any, device: torch.device) -> str | None:
    """Return the transport that this rank asks for, or None if it has no wish."""
    check_transport(given)
    if given == "auto":
        # Over TCP, UCX may abort the trainer when a subscriber gives up on a read.
        has_rdma = any(Path("/sys/class/infiniband").glob("*"))
        return "nixl" if device.type == "cuda" and has_rdma and find_spec("nixl") else None
    return str(given)
