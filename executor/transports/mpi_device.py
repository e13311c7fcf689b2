"""The transport on mpi4py for tensors on a GPU."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from mpi4py import MPI
from torch import Tensor

from ..arrays.torch import TORCH
from ..lowering.capabilities import Capabilities
from ..lowering.program import Collective
from .mpi_support import takes_pointers_of
from .transport import Posting, Transport, Wait

Landings = Sequence[tuple[Tensor, Tensor]]
"""Parts of the device's memory, each with the host memory in which its data arrives."""


def reads_memory_of(device: torch.device) -> bool:
    """Tell whether MPI may be given pointers to a device's memory."""
    return device.type == "cuda" and takes_pointers_of("rocm" if torch.version.hip else "cuda")


class MpiOnDevice(Transport):
    """Makes the calls of the host's transport, so ranks need not have the same kind of device.

    If `direct`, MPI gets the device's own memory. Otherwise data goes through the host.
    """

    library = TORCH

    def __init__(self, host: Any, device: torch.device, *, direct: bool) -> None:
        self._host, self.device, self._direct = host, device, direct
        self.name, self.rank, self.size, self.calls = host.name, host.rank, host.size, host.calls
        self.progress, self.failures = host.progress, host.failures

    @property
    def capabilities(self) -> Capabilities:  # type: ignore[override]
        """The host's, which may lose their collectives when all ranks first meet."""
        capabilities: Capabilities = self._host.capabilities
        return capabilities

    def post(self, group: int, messages: Posting, *, check: bool = False) -> Wait:
        landings: list[tuple[Tensor, Tensor]] = []
        posted = []
        for peer, flat, sends in messages:
            memory = self._for_mpi(flat, is_read=sends)
            landings += [] if sends or memory is flat else [(flat, memory)]
            posted.append((peer, memory, sends))
        self._wait_for_the_stream()
        wait = self._host.post(
            group, [(p, _buffer(m), sends) for p, m, sends in posted], check=check
        )
        return partial(_finish, wait, landings, posted)

    def collective(self, call: Collective, source: Tensor, target: Tensor) -> Wait:
        is_root = call.kind == "broadcast" and call.root == self.rank
        received = self._for_mpi(target, is_read=is_root)
        sent = received if call.kind == "broadcast" else self._for_mpi(source, is_read=True)
        landings = []
        if received is not target and not is_root:
            # What lies between the parts of an all_to_all is not the call's to write.
            parts = zip(call.target_offsets, call.target_counts, strict=False)
            for start, count in parts if call.kind == "all_to_all" else [(0, len(target))]:
                landings.append((target[start : start + count], received[start : start + count]))
        self._wait_for_the_stream()
        width = target.element_size()
        wait = self._host.collective_on_bytes(call, _buffer(sent), _buffer(received), width)
        return partial(_finish, wait, landings, (sent, received))

    def _for_mpi(self, flat: Tensor, *, is_read: bool) -> Tensor:
        if self._direct:
            return flat
        on_host = torch.empty(flat.shape, dtype=flat.dtype, device="cpu", pin_memory=flat.is_cuda)
        return on_host.copy_(flat, non_blocking=True) if is_read else on_host

    def _wait_for_the_stream(self) -> None:
        """MPI knows no streams, so the run's work so far must be done before MPI touches memory."""
        if self.device.type != "cpu":
            torch.get_device_module(self.device).current_stream(self.device).synchronize()


def _buffer(flat: Tensor) -> MPI.buffer:
    return MPI.buffer.fromaddress(flat.data_ptr(), flat.nbytes)


def _finish(wait: Wait, landings: Landings, in_use: object) -> None:
    """Wait, and copy what has arrived to the device. MPI does not keep `in_use` alive."""
    wait()
    for on_device, on_host in landings:
        on_device.copy_(on_host, non_blocking=True)
