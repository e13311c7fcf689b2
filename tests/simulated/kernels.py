"""The device's operators. The CPU computes them, with CUDA's rules and CUDA's rounding."""

import math
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map

from .copies import copy, fused_copy
from .memory import allocate, enqueue, is_on_device, on_host, record_stream
from .observations import count
from .streams import NAME, current_stream

aten = torch.ops.aten
_HOST = torch.device("cpu")
# These only change a tensor's metadata, so the CPU's kernels serve any device.
_VIEWS = (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.set_.source_Tensor,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
)
# The host must learn the size of their results.
_SIZED_BY_DATA = (aten.nonzero, aten.masked_select, aten._unique2, aten.repeat_interleave)
_INDEXING = (aten.index, aten.index_put_, aten._index_put_impl_)


def empty_strided(size, stride, dtype=None, device=None, **_):
    dtype = dtype or torch.get_default_dtype()
    last = 0 if 0 in size else sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    memory = allocate((last + 1) * dtype.itemsize, device)
    # A view of `memory` would be one for autograd too.
    return memory.view(dtype).as_strided(size, stride).data


def _dense_strides(size, memory_format):
    return torch.empty(size, device="meta", memory_format=memory_format).stride()


def empty(size, dtype=None, device=None, memory_format=None, **_):
    return empty_strided(size, _dense_strides(size, memory_format), dtype, device)


def resize(tensor, size, memory_format=None):
    if list(tensor.shape) == list(size):
        return tensor
    if math.prod(size) > tensor.numel():
        return tensor.set_(empty(size, tensor.dtype, tensor.device, memory_format))
    return tensor.as_strided_(size, _dense_strides(size, memory_format))


def _divide_by_a_host_number(dividend, divisor, *, out):
    """CUDA multiplies by the reciprocal (ATen/native/cuda/BinaryDivTrueKernel.cu)."""
    working = torch.promote_types(out.dtype, torch.float32)
    reciprocal = 1 / torch.as_tensor(divisor, dtype=working, device=_HOST)
    return torch.mul(dividend, reciprocal.item(), out=out)


def _tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _for_the_cpu(value):
    return _HOST if isinstance(value, torch.device) else on_host(value)


def _device_of(op, tensors, options):
    devices = {tensor.device for tensor in tensors if tensor.dim() or not tensor.is_cpu}
    if len(devices) > 1:
        raise RuntimeError(f"{op}: Expected all tensors to be on the same device, not {devices}")
    return devices.pop() if devices else options.get("device", NAME)


def _store(results, compute):
    for result, value in zip(results, _tensors_in(compute()), strict=True):
        result.copy_(value)


def any_operator(op, *args, **options):
    if op.overloadpacket in _INDEXING:  # these upload an index that is on the host
        indices = [index if index is None else index.to(args[0].device) for index in args[1]]
        args = (args[0], indices, *args[2:])
    schema = op._schema.arguments
    by_name = {formal.name: value for formal, value in zip(schema, args, strict=False)} | options
    written = _tensors_in([by_name.get(formal.name) for formal in schema if formal.is_write])
    tensors = _tensors_in((args, options))
    device = _device_of(op, tensors, options)
    stream = current_stream(device)
    is_division = op is aten.div.out and not is_on_device(args[1])
    host_args, host_options = tree_map(_for_the_cpu, (args, options))
    compute = partial(_divide_by_a_host_number if is_division else op, *host_args, **host_options)
    if written and all(map(torch.numel, written)):
        count(launches=1)
        enqueue(stream, tensors, written, compute)
        returned = written[: len(op._schema.returns)]
        return returned[0] if len(returned) == 1 else tuple(returned) or None

    # Only running it tells the sizes of the results. An empty `out` is resized to fit.
    if written:
        outs = [name for name in options if any(options[name] is tensor for tensor in written)]
        spare = {name: torch.empty(0, dtype=options[name].dtype, device=_HOST) for name in outs}
        compute = partial(compute, **spare)
    found = compute()
    values = _tensors_in(found)
    if written:
        results = [resize(t, v.shape) for t, v in zip(written, values, strict=False)]
    else:
        results = [empty_strided(v.shape, v.stride(), v.dtype, device) for v in values]
    count(launches=int(any(map(torch.numel, results))))
    source = compute if stream.graph else lambda: values
    enqueue(stream, tensors, results, partial(_store, list(map(on_host, results)), source))
    if op.overloadpacket in _SIZED_BY_DATA or not (values or written):
        stream.synchronize()
    remaining = iter(results)
    return tree_map(lambda v: next(remaining) if isinstance(v, torch.Tensor) else v, found)


def register():
    """Return the libraries, whose kernels last as long as they do."""
    named, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    kernels = {
        aten.empty.memory_format: empty,
        aten.empty_strided.default: empty_strided,
        aten.resize_.default: resize,
        aten._copy_from.default: copy,
        aten._foreach_copy_.default: fused_copy,
        aten.record_stream.default: record_stream,
    }
    cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    kernels |= {op: partial(op.redispatch, cpu) for op in _VIEWS}
    for op, kernel in kernels.items():
        named.impl(op, kernel, "PrivateUse1")
    others.fallback(any_operator, "PrivateUse1")
    return named, others
