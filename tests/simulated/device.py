"""Registers the device, its module and its backend with torch."""

from functools import cache
from types import ModuleType

import torch
import torch.distributed as dist
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import graphs, kernels, streams
from .group import BACKEND, Group
from .streams import DEVICES, NAME


def _module():
    module = ModuleType(f"torch.{NAME}")
    vars(module).update(
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.on_stream,
        current_stream=streams.current_stream,
        default_stream=streams.default_stream,
        set_stream=streams.set_stream,
        synchronize=streams.synchronize,
        device=streams.on_device,
        current_device=streams.current_device,
        set_device=streams.set_device,
        device_count=lambda: DEVICES,
        CUDAGraph=graphs.Graph,
        graph=graphs.capture,
        is_current_stream_capturing=graphs.is_current_stream_capturing,
        is_available=lambda: True,
        is_initialized=lambda: True,
        # Random numbers come from the CPU's generator.
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    return module


@cache  # which also keeps the kernels' libraries alive
def install():
    """Make "sim" this process's accelerator.

    torch's C++ believes that a device written in Python has one index and one stream. So
    `tensor.to("sim")` always means device 0, and a backward pass runs on the caller's stream.
    """
    _setup_privateuseone_for_python_backend(NAME, _module())
    vars(torch.accelerator).update(
        current_device_index=streams.current_device,
        set_device_index=streams.set_device,
        device_index=streams.on_device,
        current_stream=streams.current_stream,
        set_stream=streams.set_stream,
        synchronize=streams.synchronize,
    )
    torch.autograd.set_multithreading_enabled(False)
    dist.Backend.register_backend(BACKEND, Group, devices=[NAME])
    dist.Backend.backend_capability["gloo"].append(NAME)  # as it serves CUDA
    return kernels.register()
