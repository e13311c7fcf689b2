"""Device memory, the record of who uses it, and the caching allocator's rule for freeing it."""

import ctypes
import mmap
import weakref
from collections import defaultdict
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

from .observations import call_site, count, has_data, report
from .streams import LOCK, NAME, STREAMS, current_stream, has_ended

_ALIGNMENT, UNWRITTEN = 512, 0xA5
_MAP_NORESERVE = 0x4000
# The offset of the device in dlpack.h's DLTensor, and the type that torch takes for PrivateUse1.
_DEVICE_OFFSET, _EXTENSION_DEVICE = 8, 12
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_HOST = torch.device("cpu")
_MOST_CACHED_BYTES, _MOST_CACHED_BLOCKS = 2**14, 4
_blocks, _idle = {}, defaultdict(list)


class Access(NamedTuple):
    address: int
    width: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    writes: bool

    def conflicts_with(self, other):
        return (self.writes or other.writes) and np.shares_memory(self._bytes(), other._bytes())

    def _bytes(self):
        interface = {
            "data": (self.address, True),
            "shape": (*self.shape, self.width),
            "strides": (*(stride * self.width for stride in self.strides), 1),
            "typestr": "|u1",
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


class Block:
    """One allocation. It belongs to the stream that was current when it was made."""

    def __init__(self, address, size, home):
        self.address, self.home, self.is_freed = address, home, False
        self.recorded = set()
        self.uses = {}
        """For each stream's number, the time and the line of each access, oldest first."""
        # The allocator may have taken it from a tensor that earlier kernels of the stream use.
        everything = Access(address, 1, (size,), (1,), writes=True)
        self._note(home, everything, f"the memory's last owner, before {call_site()}")

    def _note(self, stream, access, site):
        uses = self.uses.setdefault(stream.stream_id, {})
        uses.pop(access, None)
        uses[access] = stream.time, site

    def unordered(self, follows):
        """Yield the uses that a stream, or the host, is not known to follow."""
        for number, uses in self.uses.items():
            for access, (time, site) in reversed(uses.items()):
                if follows(number, time):
                    break
                yield number, access, site

    def use(self, stream, access, site):
        for number, other, there in self.unordered(stream.follows):
            if access.conflicts_with(other):
                report(f"race: {site} on stream {stream.stream_id}, {there} on stream {number}")
                break
        self._note(stream, access, site)

    def free(self):
        """Its own stream may reuse it at once. Only `record_stream` makes the allocator wait."""
        with LOCK:
            del _blocks[self.address]
            self.is_freed = True
            for number, access, site in self.unordered(self.home.follows):
                time = self.uses[number][access][0]
                if not any(STREAMS[other].follows(number, time) for other in self.recorded):
                    report(f"early free: {site} on stream {number} may still use the memory")
                    break


def _free(block, size, room):
    """Like the caching allocator, keep a small block for the next tensor of its size."""
    block.free()
    if room is not None and size <= _MOST_CACHED_BYTES and len(_idle[size]) < _MOST_CACHED_BLOCKS:
        _idle[size].append(room)


def allocate(size, device):
    """Return a new tensor of bytes."""
    count(allocations=1)
    if has_data():
        room = _idle[size].pop() if _idle.get(size) else np.empty(size + _ALIGNMENT, np.uint8)
        room.fill(UNWRITTEN)
        raw = room[-room.ctypes.data % _ALIGNMENT :][:size]
    else:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        raw = np.frombuffer(mmap.mmap(-1, size, flags), np.uint8)
    stream = current_stream(device)
    block = _blocks[raw.ctypes.data] = Block(raw.ctypes.data, size, stream)
    weakref.finalize(raw, _free, block, size, room if has_data() else None).atexit = False
    if stream.graph:
        stream.graph.pool.append((block, raw))
    # A capsule that names another device is the one way to a plain tensor on it from Python.
    capsule = raw.__dlpack__()
    address = _capsule_pointer(capsule, b"dltensor") + _DEVICE_OFFSET
    (ctypes.c_int32 * 2).from_address(address)[:] = _EXTENSION_DEVICE, stream.device_index
    return torch._C._from_dlpack(capsule)


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def block_of(tensor):
    return _blocks[tensor.untyped_storage().data_ptr()]


def record_stream(tensor, stream):
    block_of(tensor).recorded.add(stream.stream_id)


def on_host(value):
    """Return a CPU tensor over a device tensor's memory. It does not keep that memory alive."""
    if not is_on_device(value):
        return value
    storage = value.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), _HOST, storage.nbytes()
    )
    with torch.inference_mode(False):  # it may be written in another mode than it is made in
        alias = torch.empty(0, dtype=value.dtype, device=_HOST)
        alias.set_(same, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(alias, value.is_conj())
    torch._C._set_neg(alias, value.is_neg())
    return alias


def accesses(reads, writes):
    return [
        (block_of(t), Access(t.data_ptr(), t.element_size(), t.shape, t.stride(), is_write))
        for tensors, is_write in ((reads, False), (writes, True))
        for t in tensors
        if is_on_device(t) and t.numel()
    ]


def written_from_outside(tensor):
    """Check a write that is on no stream, such as a network card's."""
    with LOCK:
        for block, access in accesses([], [tensor]):
            for number, other, site in block.unordered(has_ended):
                if access.conflicts_with(other):
                    report(f"race: a write from outside, {site} on stream {number}")


def stamp(stream, used):
    """Advance a stream by one kernel, and check its accesses against all earlier ones."""
    site = call_site()
    with LOCK:
        stream.clock[stream.stream_id] = stream.time + 1
        for block, access in used:
            block.use(stream, access, site)


def enqueue(stream, reads, writes, work):
    """Put a kernel on a stream. `work` computes it, and must hold only `on_host` tensors."""
    used = accesses(reads, writes) if has_data() else []
    stamp(stream, used)
    if stream.graph:
        stream.graph.add(used, work)
    elif has_data():
        work()
