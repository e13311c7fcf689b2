"""The transport on torch.distributed, kept to what both gloo and NCCL accept."""

import json
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist

from ...ir.errors import ShardplanError, brief
from ...ir.kinds import Kind
from ..collectives import Natives
from ..run import Wait
from .torch_arrays import TorchArrays

# On gloo, messages beat the built-in collectives or match them; see docs/running.md.
NATIVE_KINDS: dict[str, frozenset[Kind]] = {
    "nccl": frozenset({"all_gather", "all_reduce", "broadcast", "reduce_scatter"}),
}
# gloo's send and recv read host memory only.
_HOST_ONLY = ("gloo",)
# On gloo a batch is only a slower loop over the same calls.
_UNBATCHED = ("gloo",)
# Keeps our messages from matching the caller's own on gloo. Among ours, order alone decides.
_PRIVATE_TAG = 0x53504C4E
_LITTLE_DATA = 2**19


_transports: WeakKeyDictionary[dist.ProcessGroup, dict[str, str]] = WeakKeyDictionary()
_connected: WeakSet[dist.ProcessGroup] = WeakSet()


def transports_of(group: dist.ProcessGroup) -> dict[str, str]:
    """The backend for each device type, from a string such as "cpu:gloo,cuda:nccl"."""
    if group not in _transports:
        pairs = (entry.partition(":") for entry in dist.get_backend_config(group).split(","))
        _transports[group] = {device: name for device, _, name in pairs}
    return _transports[group]


def default_device(group: dist.ProcessGroup) -> torch.device:
    """Where a rank that passes no tensor receives: on the accelerator if the group is for one."""
    for device, transport in transports_of(group).items():
        if device != "cpu" and transport not in _HOST_ONLY:
            return torch.device(device, torch.accelerator.current_device_index())
    return torch.device("cpu")


class TorchDistributed(TorchArrays):
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(device)
        self.group = group
        transports = transports_of(group)
        if device.type not in transports:
            raise ShardplanError(
                f"The tensor is on {device}, but the process group serves only "
                f"{' and '.join(transports)}; move the tensor, or pass another group."
            )
        self.transport = transports[device.type]
        self.natives = Natives(NATIVE_KINDS.get(self.transport, frozenset()), group.size())
        self.through_host = self.transport in _HOST_ONLY and device.type != "cpu"

    def connect(self, participants: Sequence[int]) -> None:
        """NCCL builds a communicator at a group's first call, which every rank must join."""
        if not self.surely_reaches(participants) and not self._has_communicator():
            raise ShardplanError(
                f"Only ranks {brief(list(participants))} of {self.group.size()} take part, and "
                "NCCL has no communicator for the group yet; pass device_id= to "
                "init_process_group, or first run one collective on all ranks."
            )
        # torch's own flag may differ between ranks, as a lone send sets it too.
        if self._is_lazy() and len(participants) == self.group.size():
            dist.all_reduce(torch.zeros(1, device=self.device), group=self.group)
            _connected.add(self.group)

    def surely_reaches(self, participants: Sequence[int]) -> bool:
        """Every rank gives the same answer, though a group may be ready without it showing here."""
        whole = len(participants) == self.group.size()
        return whole or not self._is_lazy() or self.group.bound_device_id is not None

    def _is_lazy(self) -> bool:
        return self.transport.startswith("nccl") and self.group not in _connected

    def _has_communicator(self) -> bool:
        backend = self.group._get_backend(self.device)
        return bool(getattr(backend, "_is_initialized", lambda: True)())

    def post(self, batch: Sequence[tuple[int, torch.Tensor, bool]]) -> Wait:
        raw = [(peer, flat.view(torch.uint8), sends) for peer, flat, sends in batch]
        landings = []
        if self.through_host:
            for index, (peer, on_device, sends) in enumerate(raw):
                on_host = torch.empty_like(on_device, device="cpu")
                raw[index] = peer, on_host.copy_(on_device) if sends else on_host, sends
                landings += [] if sends else [(on_device, on_host)]
        group = self.group
        if self.transport in _UNBATCHED:
            # Receives lead, so that word of them is not stuck behind bulk data. With little data,
            # leading with sends measured up to twice as fast.
            if sum(tensor.numel() for _, tensor, _ in raw) <= _LITTLE_DATA:
                raw.sort(key=lambda message: not message[2])
            works = [
                (group.send if sends else group.recv)([t], peer, _PRIVATE_TAG)
                for peer, t, sends in raw
            ]
        else:
            works = dist.batch_isend_irecv(
                [
                    dist.P2POp(dist.isend if sends else dist.irecv, t, group=group, group_peer=peer)
                    for peer, t, sends in raw
                ]
            )

        def wait() -> None:
            for work in works:
                work.wait()
            for on_device, on_host in landings:
                on_device.copy_(on_host)

        return wait

    def collective(self, kind: Kind, source: torch.Tensor, target: torch.Tensor, root: int) -> Wait:
        options: dict[str, Any] = {"group": self.group, "async_op": True}
        if kind == "all_reduce":
            work = dist.all_reduce(target, **options)
        elif kind == "reduce_scatter":
            work = _single("reduce_scatter", "reduce_scatter_tensor")(target, source, **options)
        elif kind == "broadcast":
            work = dist.broadcast(target.view(torch.uint8), group_src=root, **options)
        else:
            raw = (flat.view(torch.uint8) for flat in (target, source))
            work = _single("all_gather", "all_gather_into_tensor")(*raw, **options)
        wait: Wait = work.wait
        return wait

    def share(self, value: Any, ranks: Sequence[int]) -> list[Any]:
        """The small JSON value of each of `ranks`, all of which call this."""
        hub, others = ranks[0], ranks[1:]
        if self.group.rank() != hub:
            self._tell([hub], value)
            values: list[Any] = self._hear(hub)
        else:
            values = [json.loads(json.dumps(value)), *map(self._hear, others)]
            self._tell(others, values)
        return values

    def _tell(self, peers: Sequence[int], value: Any) -> None:
        text = torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8, device=self.device)
        for peer in peers:
            for part in (torch.tensor([len(text)], device=self.device), text):
                self.post([(peer, part, True)])()

    def _hear(self, peer: int) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device=self.device)
        self.post([(peer, length, False)])()
        text = torch.empty(int(length), dtype=torch.uint8, device=self.device)
        self.post([(peer, text, False)])()
        return json.loads(bytes(text.tolist()))


def _single(kind: str, name_in_2_11: str) -> Any:
    return getattr(dist, f"{kind}_single", None) or getattr(dist, name_in_2_11)
