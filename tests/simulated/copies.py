"""Copies within a device, fused or not, and between it and the host."""

import math
import weakref
from functools import partial

import torch

from .memory import UNWRITTEN, enqueue, on_host
from .observations import call_site, count, has_data, report
from .streams import DOWNLOADS, UPLOADS, current_stream, finish, refuse_in_capture

# One launch of a fused kernel on CUDA 12 (ATen/native/cuda/MultiTensorApply.cuh).
_MOST_TENSORS, _MOST_CHUNKS, _CHUNK = 64, 320, 65536
_NO_FUSED_KERNEL = (torch.uint16, torch.uint32, torch.uint64, torch.float8_e8m0fnu)
_CUDA_NAN = 0x7FFF
_pinned = weakref.WeakSet()


def pinned(tensor):
    """Stands for `pin_memory`, which torch does not offer to a device written in Python."""
    _pinned.add(tensor.untyped_storage())
    return tensor


def _bits(tensor):
    return tensor.unsqueeze(-1).contiguous().flatten().view(torch.uint8).numpy().tobytes()


def _watch(source, stream):
    """The device reads pinned memory only when the upload's turn comes."""
    before, site = _bits(source), call_site()

    def compare():
        if _bits(source) != before:
            report(f"race: the host changed pinned memory that {site} was uploading")

    UPLOADS.append((stream.stream_id, stream.time, compare))


def _withhold(target, stream):
    """Spoil a download until the host has waited for it, as if its memory were pinned."""
    values = target.clone()
    spoiled = torch.full((target.itemsize,), UNWRITTEN, dtype=torch.uint8, device=target.device)
    target.copy_(spoiled.view(target.dtype)[0])
    deliver = torch.inference_mode()(lambda: target.copy_(values))
    DOWNLOADS.append((stream.stream_id, stream.time, deliver))


def _cross(source, target, work, non_blocking):
    refuse_in_capture("A copy between host and device")
    stream = current_stream((target if source.is_cpu else source).device)
    if source.is_cpu:
        count(uploads=1, uploaded_bytes=target.nbytes)
        finish(DOWNLOADS, stream.follows)
    else:
        count(downloads=1, downloaded_bytes=source.nbytes)
    enqueue(stream, [source], [target], work)
    if not non_blocking:
        count(elements_cast_on_the_host=target.numel() * (source.dtype != target.dtype))
        stream.synchronize()
    elif target.is_cpu and has_data():
        _withhold(target, stream)
    elif source.untyped_storage() in _pinned:
        _watch(source, stream)


def copy(source, target, non_blocking=False):
    if not target.numel():
        return target
    work = partial(on_host(target).copy_, on_host(source))
    if source.is_cpu or target.is_cpu:
        _cross(source, target, work, non_blocking)
        return target
    # Between two devices, each one's current stream waits for the other's.
    stream, other = current_stream(source.device), current_stream(target.device)
    stream.join(other.record_event())
    enqueue(stream, [source], [target], work)
    other.join(stream.record_event())
    count(launches=1)
    return target


def _is_dense(tensor):
    dims = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.is_contiguous() or tensor.permute(dims).is_contiguous()


def _cuda_fuses(targets, sources):
    """One pair that breaks a rule of ATen/native/ForeachUtils.h unfuses the whole list."""
    return all(
        target.device == source.device == targets[0].device
        and (target.dtype, source.dtype) == (targets[0].dtype, sources[0].dtype)
        and target.shape == source.shape
        and _is_dense(target)
        and all(
            extent == 1 or ours == theirs
            for extent, ours, theirs in zip(
                target.shape, target.stride(), source.stride(), strict=True
            )
        )
        for target, source in zip(targets, sources, strict=True)
    )


def _fused_launches(tensors):
    launches = held = chunks = 0
    for tensor in filter(torch.numel, tensors):
        full, chunks = divmod(chunks + math.ceil(tensor.numel() / _CHUNK), _MOST_CHUNKS)
        launches += full
        held = int(chunks > 0) if full else held + 1
        if held == _MOST_TENSORS:
            launches, held, chunks = launches + 1, 0, 0
    return launches + (chunks > 0)


def _copy_through_float(pairs):
    for target, source in pairs:
        target.copy_(source)
        if target.dtype in (torch.float16, torch.bfloat16):
            target.view(torch.int16).masked_fill_(target.isnan(), _CUDA_NAN)
        elif target.is_floating_point() and target.itemsize == 1:
            target.copy_(target.float())


def fused_copy(targets, sources, non_blocking=False):
    if not _cuda_fuses(targets, sources):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking)
        return
    for dtype in (targets[0].dtype, sources[0].dtype):
        if dtype in _NO_FUSED_KERNEL:
            raise NotImplementedError(f'"foreach_tensor_copy" not implemented for {dtype}')
    count(launches=_fused_launches(targets))
    pairs = zip(map(on_host, targets), map(on_host, sources), strict=True)
    work = partial(_copy_through_float, list(pairs) if has_data() else [])
    enqueue(current_stream(targets[0].device), sources, targets, work)
