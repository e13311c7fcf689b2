"""The transport on torch.distributed, kept to what both gloo and NCCL accept."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
import torch.distributed as dist

from ...ir.errors import ShardplanError, brief
from ...ir.kinds import Kind
from ..collectives import Natives
from ..libraries import library_named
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
_DATA_TAG, _NOTES_TAG = 0x53504C4E, 0x53504C4F
_LITTLE_DATA = 2**19
_SENDS = itemgetter(2)
_HOST = torch.device("cpu")

Batch = Sequence[tuple[int, torch.Tensor, bool]]

_transports: WeakKeyDictionary[dist.ProcessGroup, dict[str, str]] = WeakKeyDictionary()
_connected: WeakSet[dist.ProcessGroup] = WeakSet()
_backends: WeakKeyDictionary[dist.ProcessGroup, dict[object, "TorchDistributed"]] = (
    WeakKeyDictionary()
)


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
            return group.bound_device_id or torch.device(
                device, torch.accelerator.current_device_index()
            )
    return _HOST


def on_group(group: dist.ProcessGroup, device: torch.device | str | None) -> "TorchDistributed":
    known, device = _backends.get(group), device or default_device(group)
    if known is None:
        known = _backends[group] = {}
    if device not in known:
        known[device] = TorchDistributed(group, torch.device(device))
    return known[device]


def for_notes(group: dist.ProcessGroup) -> "TorchDistributed":
    """Over the host if the group can, and else on the device that this rank's tensors are on."""
    used = (backend.device for backend in reversed(_backends.get(group, {}).values()))
    return on_group(group, _HOST if "cpu" in transports_of(group) else next(used, None))


class TorchDistributed(TorchArrays):
    failures: tuple[type[Exception], ...] = (RuntimeError,)
    library = library_named("tensors")

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(device)
        self._group = ref(group)
        transports = transports_of(group)
        if device.type not in transports:
            raise ShardplanError(
                f"The tensor is on {device}, but the process group serves only "
                f"{' and '.join(transports)}; move the tensor, or pass another group."
            )
        self.name = transports[device.type]
        self.natives = Natives(NATIVE_KINDS.get(self.name, frozenset()), group.size())
        self.through_host = self.name in _HOST_ONLY and device.type != "cpu"

    @property
    def group(self) -> dist.ProcessGroup:
        """Held weakly, so that destroy_process_group() really ends it."""
        group = self._group()
        if group is None:
            raise ShardplanError("The process group was destroyed during a run; wait for it first.")
        return group

    def connect(self, participants: Sequence[int]) -> None:
        """NCCL builds a communicator at a group's first call, which every rank must join."""
        if not self._is_lazy():
            return
        if not self.surely_reaches(participants) and not self._has_communicator():
            raise ShardplanError(
                f"Only ranks {brief(list(participants))} of {self.group.size()} take part, and "
                "NCCL has no communicator for the group yet; pass device_id= to "
                "init_process_group, or first run one collective on all ranks."
            )
        # torch's own flag may differ between ranks, as a lone send sets it too.
        if len(participants) == self.group.size():
            dist.all_reduce(torch.zeros(1, device=self.device), group=self.group)
            _connected.add(self.group)

    def surely_reaches(self, participants: Sequence[int]) -> bool:
        """Every rank gives the same answer, though a group may be ready without it showing here."""
        whole = len(participants) == self.group.size()
        return whole or not self._is_lazy() or self.group.bound_device_id is not None

    def _is_lazy(self) -> bool:
        return self.name.startswith("nccl") and self.group not in _connected

    def _has_communicator(self) -> bool:
        backend = self.group._get_backend(self.device)
        return bool(getattr(backend, "_is_initialized", lambda: True)())

    def post(self, batch: Batch, tag: int = _DATA_TAG) -> Wait:
        landings = []
        if self.through_host:
            staged = []
            for peer, on_device, sends in batch:
                on_host = torch.empty_like(on_device, device=_HOST)
                staged.append((peer, on_host.copy_(on_device) if sends else on_host, sends))
                landings += [] if sends else [(on_device, on_host)]
            batch = staged
        works = self._one_by_one(batch, tag) if self.name in _UNBATCHED else self._as_one(batch)

        def wait() -> None:
            for work in works:
                work.wait()
            for on_device, on_host in landings:
                on_device.copy_(on_host)

        return wait

    def _one_by_one(self, batch: Batch, tag: int) -> list[Any]:
        # Receives lead, so that word of them is not stuck behind bulk data. With little data,
        # leading with sends measured up to twice as fast.
        if sum([flat.nbytes for _, flat, _ in batch]) <= _LITTLE_DATA:
            batch = sorted(batch, key=_SENDS, reverse=True)
        group = self.group
        return [
            (group.send if sends else group.recv)([flat], peer, tag) for peer, flat, sends in batch
        ]

    def _as_one(self, batch: Batch) -> list[Any]:
        operation = partial(dist.P2POp, group=self.group)
        return dist.batch_isend_irecv(
            [
                operation(
                    dist.isend if sends else dist.irecv, flat.view(torch.uint8), group_peer=peer
                )
                for peer, flat, sends in batch
            ]
        )

    def collective(
        self,
        kind: Kind,
        source: torch.Tensor,
        target: torch.Tensor,
        root: int,
        counts: Sequence[int],
    ) -> Wait:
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

    def tell(self, peers: Sequence[int], data: bytes) -> None:
        note = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self.device)
        self.post([(peer, note, True) for peer in peers], _NOTES_TAG)()

    def hear(self, peer: int, size: int) -> bytes:
        note = torch.empty(size, dtype=torch.uint8, device=self.device)
        self.post([(peer, note, False)], _NOTES_TAG)()
        return note.cpu().numpy().tobytes()


def _single(kind: str, name_in_2_11: str) -> Any:
    return getattr(dist, f"{kind}_single", None) or getattr(dist, name_in_2_11)
