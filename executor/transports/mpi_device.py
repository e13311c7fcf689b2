"""The transport on mpi4py for tensors on a GPU."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from mpi4py import MPI
from torch import Tensor

from ..arrays.torch import TORCH
from ..lowering.program import Collective
from ..lowering.selection import Capabilities
from .transport import CHECK_TAG, Posting, Transport, Wait

Uploads = Sequence[tuple[Tensor, Tensor]]
"""Pairs of a view on the device and the host buffer in which its data arrives."""


class MpiOnDevice(Transport):
    """Moves GPU tensors by the same MPI calls as the host's transport, so ranks may mix the two.

    If `direct`, MPI is given pointers to device memory. Otherwise data is staged through the host.
    """

    library = TORCH

    def __init__(self, host: Any, device: torch.device, *, direct: bool) -> None:
        self._host, self.device, self._direct = host, device, direct
        self.name, self.rank, self.size, self.calls = host.name, host.rank, host.size, host.calls
        self.progress, self.failures = host.progress, host.failures

    @property
    def capabilities(self) -> Capabilities:  # type: ignore[override]
        """The host transport's capabilities, which may change at the first call on all ranks."""
        capabilities: Capabilities = self._host.capabilities
        return capabilities

    def post(self, group: int, messages: Posting, tag: int = CHECK_TAG) -> Wait:
        uploads: list[tuple[Tensor, Tensor]] = []
        posted = []
        for peer, flat, sends in messages:
            memory = self._for_mpi(flat, is_read=sends)
            uploads += [] if sends or memory is flat else [(flat, memory)]
            posted.append((peer, memory, sends))
        self._wait_for_the_stream()
        wait = self._host.post(group, [(p, _buffer(m), sends) for p, m, sends in posted], tag)
        return partial(_finish, wait, uploads, posted)

    def collective(
        self, call: Collective, source: Tensor, target: Tensor, tag: int = CHECK_TAG
    ) -> Wait:
        is_root = call.kind == "broadcast" and call.root == self.rank
        received = self._for_mpi(target, is_read=is_root)
        sent = received if call.kind == "broadcast" else self._for_mpi(source, is_read=True)
        uploads = []
        if received is not target and not is_root:
            # The gaps between the splits of an all_to_all must not be overwritten.
            parts = zip(call.target_offsets, call.target_counts, strict=False)
            for start, count in parts if call.kind == "all_to_all" else [(0, len(target))]:
                uploads.append((target[start : start + count], received[start : start + count]))
        self._wait_for_the_stream()
        width = target.element_size()
        wait = self._host.collective_on_bytes(call, _buffer(sent), _buffer(received), width, tag)
        return partial(_finish, wait, uploads, (sent, received))

    def _for_mpi(self, flat: Tensor, *, is_read: bool) -> Tensor:
        if self._direct:
            return flat
        on_host = torch.empty(flat.shape, dtype=flat.dtype, device="cpu", pin_memory=flat.is_cuda)
        return on_host.copy_(flat, non_blocking=True) if is_read else on_host

    def _wait_for_the_stream(self) -> None:
        """Block until the run's stream is idle, since MPI knows nothing of streams."""
        if self.device.type != "cpu":
            torch.get_device_module(self.device).current_stream(self.device).synchronize()


def _buffer(flat: Tensor) -> MPI.buffer:
    return MPI.buffer.fromaddress(flat.data_ptr(), flat.nbytes)


def _finish(wait: Wait, uploads: Uploads, in_use: object) -> None:
    """Wait, and upload the staged data. `in_use` only keeps MPI's buffers alive until then."""
    wait()
    for on_device, on_host in uploads:
        on_device.copy_(on_host, non_blocking=True)
