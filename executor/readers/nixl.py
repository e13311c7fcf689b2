"""Reads another process's host or GPU memory with NIXL, over RDMA, NVLink or shared memory."""

import ctypes
import os
import time
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...ir.geometry.columns import Ints
from ..arrays.torch import TORCH

# With NIXL's default of 0, its idle thread would spin on a whole core.
_IDLE_MICROSECONDS = 100_000
_HOST = -1
# Over TCP, UCX serves reads of any address to whoever connects, and can abort the serving process.
# Without TCP it needs shared memory to report a dead peer. An emulated read is a thousand times
# slower than NVLink, so it is better as an error.
_UCX_OPTIONS = "TLS=^tcp,MM_ERROR_HANDLING=y,PROTO_EMULATION_ENABLE=n"


def has_rdma() -> bool:
    """Tell whether this process can open an RDMA device. A container may see one that it cannot."""
    for device in Path("/dev/infiniband").glob("uverbs*"):
        with suppress(OSError):
            os.close(os.open(device, os.O_RDWR))
            return True
    return False


def obstacle(*, on_loopback: bool) -> str | None:
    """Say why NIXL cannot be used safely here, or return None if it can."""
    if not find_spec("nixl"):
        return "it is not installed; install shardplan[nixl]"
    listed = os.environ.get("UCX_TLS", "^tcp")  # which overrides the agent's own option
    names = set(listed.removeprefix("^").split(","))
    if "tcp" not in names if listed.startswith("^") else names & {"all", "tcp"}:
        return (
            f"UCX_TLS={listed} lets it fall back on TCP, where it can abort the trainer; unset it"
        )
    if not (on_loopback or has_rdma()):
        return "this host has no RDMA device; use a loopback address, or the transport tcp"
    return None


class Regions(NamedTuple):
    """The addresses of some regions of memory. `device` is a GPU's index, or -1 for the host."""

    starts: Ints
    device: int


class Agent:
    """A NIXL agent. It opens no TCP port, and its failures are RuntimeErrors."""

    def __init__(self) -> None:
        # The package's own wrapper would fix the idle time at 0, and offers to unpickle.
        self._nixl: Any = import_module("nixl")._bindings  # noqa: SLF001
        config = self._nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
        with _as_runtime_error():
            self._agent = self._nixl.nixlAgent(f"shardplan-{uuid.uuid4().hex}", config)
            self._agent.createBackend("UCX", {"engine_config": _UCX_OPTIONS})
        self._registered: dict[tuple[int, int, int], tuple[Any, Any]] = {}
        """For each (address, size, device), NIXL's descriptor list and the storage."""
        self._peers: dict[int, tuple[bytes, str]] = {}
        self._requests: set[int] = set()

    def register(self, tensors: Iterable[Tensor]) -> None:
        """Register these tensors' storages and drop all others.

        A storage can get other pages at the same address, so drop it before its owner may do that.
        """
        storages = ((tensor.untyped_storage(), tensor.get_device()) for tensor in tensors)
        wanted = {(s.data_ptr(), s.nbytes(), device): s for s, device in storages if s.nbytes()}
        with _as_runtime_error():
            for region in self._registered.keys() - wanted.keys():
                self._agent.deregisterMem(self._registered[region][0], [])
                del self._registered[region]
            for region in wanted.keys() - self._registered.keys():
                address, size, device = region
                row = address, size, max(device, 0), ""
                descriptors = self._nixl.nixlRegDList(self._kind(device), [row])
                self._agent.registerMem(descriptors, [])
                self._registered[region] = descriptors, wanted[region]

    def metadata(self) -> bytes:
        """Return what a peer needs in order to read the registered memory."""
        return bytes(self._agent.getLocalMD())

    def meet(self, peer: int, metadata: bytes) -> None:
        """Take note of a peer's present metadata."""
        known, name = self._peers.get(peer, (None, None))
        if known != metadata:
            with _as_runtime_error():
                if name:
                    self._agent.invalidateRemoteMD(name)
                self._peers[peer] = metadata, self._agent.loadRemoteMD(metadata)

    def start_read(self, peer: int, local: Regions, remote: Regions, sizes: Ints) -> int:
        """Start to read a peer's regions into registered ones, and return the request."""
        with _as_runtime_error():
            ends = self._descriptors(local, sizes), self._descriptors(remote, sizes)
            name = self._peers[peer][1]
            request: int = self._agent.createXferReq(self._nixl.NIXL_READ, *ends, name, "", [])
            self._requests.add(request)
            self._agent.postXferReq(request, "")
        return request

    def wait(self, request: int, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        with _as_runtime_error():
            while self._agent.getXferStatus(request) != self._nixl.NIXL_SUCCESS:
                if time.monotonic() > deadline:
                    raise RuntimeError(f"no data came for {timeout:g} s")
                time.sleep(0)
            self._requests.remove(request)
            self._agent.releaseXferReq(request)

    def close(self) -> None:
        """Cancel all reads, and release the memory."""
        while self._requests:
            with suppress(RuntimeError), _as_runtime_error():
                self._agent.releaseXferReq(self._requests.pop())
        self._agent = None
        self._registered.clear()

    def _kind(self, device: int) -> Any:
        return self._nixl.DRAM_SEG if device == _HOST else self._nixl.VRAM_SEG

    def _descriptors(self, regions: Regions, sizes: Ints) -> Any:
        rows = np.empty((len(sizes), 3), np.uint64)
        rows[:, 0], rows[:, 1], rows[:, 2] = regions.starts, sizes, max(regions.device, 0)
        return self._nixl.nixlXferDList(self._kind(regions.device), rows)


@contextmanager
def _as_runtime_error() -> Iterator[None]:
    """Convert NIXL's errors, which share no base class."""
    try:
        yield
    except Exception as error:
        if not type(error).__name__.startswith("nixl"):
            raise
        raise RuntimeError(str(error)) from None


def shareable_memory(size: int, device: Any) -> Tensor:
    """Allocate bytes that NIXL can read or fill at full speed.

    With expandable segments, torch's own GPU memory has no CUDA IPC handle, and so no NVLink.
    """
    if torch.device(device).type != "cuda" or not size:
        return TORCH.empty((size,), "uint8", device)  # type: ignore[no-any-return]
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # which makes the device's context current in this thread
        return torch.as_tensor(_DriverAllocation(size), device=device)


class _DriverAllocation:
    """Memory from CUDA's driver. A tensor made from this keeps it alive."""

    def __init__(self, size: int) -> None:
        driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
        torch.cuda.empty_cache()  # torch may be holding all the free memory
        if status := driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)):
            raise MemoryError(f"CUDA cannot allocate {size:,} bytes (error {status}).")
        weakref.finalize(self, driver.cuMemFree_v2, address).atexit = False
        layout = {"shape": (size,), "typestr": "|u1", "data": (address.value, False)}
        self.__cuda_array_interface__ = layout | {"version": 2}
