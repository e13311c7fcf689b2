"""Measures a topology on live ranks."""

import os
import socket
import statistics
import time
from collections.abc import Callable, Sequence
from datetime import date

import torch
import torch.distributed as dist

from ..executor.backends.torch_distributed import TorchDistributed
from ..ir.topology import Link, Topology
from ..views.units import counted

_SMALL_BYTES = 64
_MANY_MESSAGES = 33
_FIRST_BYTES, _MOST_BYTES = 2**20, 2**26
_LONG_ENOUGH = 0.1

Ring = Sequence[int]


def calibrate(device: torch.device) -> Topology:
    assert dist.group.WORLD is not None
    probe = _Probe(TorchDistributed(dist.group.WORLD, device))
    ranks = range(dist.get_world_size())
    # torchrun numbers its agents, one to a node.
    hosts = probe.backend.share(os.environ.get("GROUP_RANK", socket.gethostname()), ranks)
    teams: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        teams.setdefault(host, []).append(rank)
    number = {host: n for n, host in enumerate(teams)}
    nodes = [number[host] for host in hosts]
    widest, narrowest = (pick(map(len, teams.values())) for pick in (max, min))

    unmeasured = Topology()
    intra = probe.link(list(teams.values())) if widest > 1 else unmeasured.intra
    inter, nics = unmeasured.inter, None
    if len(teams) > 1:
        rails = list(zip(*teams.values(), strict=False))
        each = probe.link(rails)
        together = narrowest * each.bandwidth
        nics = min(max(round(together / probe.bandwidth(rails[:1], each.latency)), 1), narrowest)
        inter = Link(_rounded(together / nics), each.latency, each.overhead)
    regular = nodes == [rank // widest for rank in ranks]
    skipped = "; inter" * (len(teams) == 1) + "; intra" * (widest == 1)
    return Topology(
        note=f"Measured on {counted(len(ranks), 'rank')} over {probe.backend.transport}, "
        f"{date.today()}{skipped and skipped + ' is a default, not measured'}",
        ranks_per_node=widest if regular and len(teams) > 1 else None,
        nodes=None if regular else nodes,
        nics_per_node=nics,
        intra=intra,
        inter=inter,
        copy_bandwidth=probe.copy_bandwidth(),
    )


class _Probe:
    """All rings work at once, as in a step, so contention is part of every figure."""

    def __init__(self, backend: TorchDistributed) -> None:
        self.backend, self.rank = backend, dist.get_rank()
        self.outgoing, self.incoming = torch.ones(
            2, _MOST_BYTES, dtype=torch.uint8, device=backend.device
        )

    def link(self, rings: Sequence[Ring]) -> Link:
        one, many = (self._pass_on(rings, _SMALL_BYTES, n, 25) for n in (1, _MANY_MESSAGES))
        overhead = min(max(many - one, 0) / (_MANY_MESSAGES - 1), one)
        return Link(self.bandwidth(rings, one), _rounded(one - overhead), _rounded(overhead))

    def bandwidth(self, rings: Sequence[Ring], latency: float) -> float:
        size = _FIRST_BYTES
        while size < _MOST_BYTES and self._pass_on(rings, size, 1, 1) < _LONG_ENOUGH:
            size *= 2
        seconds = self._pass_on(rings, size, 1, 5)
        return _rounded(size / max(seconds - latency, seconds / 2))

    def copy_bandwidth(self) -> float:
        """For a strided copy, as packing is."""
        source = self.outgoing.view(torch.float32).view(-1, 2048)[:, :1024]
        target = self.incoming.view(torch.float32)[: source.numel()].view(source.shape)
        return _rounded(source.nbytes / self._time(lambda: target.copy_(source), 9))

    def _pass_on(self, rings: Sequence[Ring], size: int, messages: int, repeats: int) -> float:
        """The time for every rank to send to the next in its ring."""
        batch = []
        for ring in rings:
            if self.rank in ring and len(ring) > 1:
                place = ring.index(self.rank)
                for peer, memory, sends in (
                    (ring[place - 1], self.incoming, False),
                    (ring[(place + 1) % len(ring)], self.outgoing, True),
                ):
                    batch += [(peer, part, sends) for part in memory[: size * messages].split(size)]
        return self._time(lambda: batch and self.backend.post(batch)(), repeats)

    def _time(self, action: Callable[[], object], repeats: int) -> float:
        """The median, over repeats, of the slowest rank."""
        device, seconds = self.backend.device, []
        for _ in range(repeats + 1):
            dist.barrier()
            started = time.perf_counter()
            action()
            if device.type == "cuda":
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - started)
        slowest = torch.tensor(seconds[1:], device=device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return float(statistics.median(slowest.tolist()))


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
