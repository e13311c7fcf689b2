"""Streams and events as vector clocks, and each thread's current device and stream.

A clock maps a stream's number to how many of its kernels are known to come before. All streams
are non-blocking, as torch's are, so the default stream orders nothing by itself.
"""

import threading
from contextlib import contextmanager
from functools import cache

import torch

from .observations import count

NAME, DEVICES = "sim", 4
LOCK = threading.RLock()
STREAMS = []
HOST_CLOCK = {}
"""The work that the host has waited for, which comes before all that it enqueues later."""
UPLOADS, DOWNLOADS = [], []
"""Copies that have not ended, each as its stream's number, its time, and what to do at its end."""
_PRIVATE_USE_1 = int(torch._C._autograd.DeviceType.PrivateUse1)


class _Current(threading.local):
    """As on CUDA, a new thread starts on device 0 and on the default streams."""

    def __init__(self):
        self.device, self.streams = 0, {}


_current = _Current()


def merge(clock, other):
    with LOCK:
        for number, time in other.items():
            if clock.get(number, 0) < time:
                clock[number] = time


def refuse_in_capture(what):
    if any(stream.graph for stream in STREAMS):
        raise RuntimeError(f"{what} is not permitted when a stream is capturing")


def has_ended(number, time):
    return time <= HOST_CLOCK.get(number, 0)


def finish(copies, is_over):
    with LOCK:
        for copy in [copy for copy in copies if is_over(*copy[:2])]:
            copies.remove(copy)
            copy[2]()


def _host_waits_for(*clocks):
    refuse_in_capture("A host sync")
    count(host_syncs=1)
    for clock in clocks:
        merge(HOST_CLOCK, clock)
    finish(UPLOADS, has_ended)
    finish(DOWNLOADS, has_ended)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        with LOCK:
            self = super().__new__(
                cls,
                stream_id=len(STREAMS),
                device_index=index_of(device),
                device_type=_PRIVATE_USE_1,
            )
            self.clock, self.graph = {}, None
            STREAMS.append(self)
        return self

    @property
    def time(self):
        return self.clock.get(self.stream_id, 0)

    def follows(self, number, time):
        """Whether a kernel enqueued now would start after that one has ended."""
        return time <= self.clock.get(number, 0) or has_ended(number, time)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        count(stream_waits=1)
        self.join(event)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def join(self, event):
        """Wait for an event without counting it. An event of a capture draws the stream in."""
        if event.graph and not event.graph.is_capturing:
            raise RuntimeError("The event was recorded in a capture that has ended")
        if self.graph and event.clock is not None and event.graph is not self.graph:
            raise RuntimeError("A dependency was created on uncaptured work in another stream")
        self.graph = self.graph or event.graph
        merge(self.clock, event.clock or {})

    def query(self):
        return has_ended(self.stream_id, self.time)

    def synchronize(self):
        _host_waits_for(self.clock)

    def __enter__(self):
        self._entered = on_stream(self)
        self._entered.__enter__()
        return self

    def __exit__(self, *error):
        return self._entered.__exit__(*error)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.clock = self.graph = None

    def record(self, stream=None):
        stream = current_stream() if stream is None else stream
        self.clock, self.graph = dict(stream.clock), stream.graph

    def wait(self, stream=None):
        (current_stream() if stream is None else stream).wait_event(self)

    def query(self):
        """The device is as slow as it may be: work has ended only once the host has waited."""
        return all(has_ended(number, time) for number, time in (self.clock or {}).items())

    def synchronize(self):
        _host_waits_for(self.clock or {})


def index_of(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and not 0 <= index < DEVICES:
        raise RuntimeError(f"Invalid device ordinal {index}")
    return _current.device if index is None else index


def current_device():
    return _current.device


def set_device(device):
    _current.device = index_of(device)


@contextmanager
def on_device(device):
    before = _current.device
    set_device(device)
    try:
        yield
    finally:
        _current.device = before


@cache
def _default_stream(index):
    return Stream(index)


def default_stream(device=None):
    return _default_stream(index_of(device))


def current_stream(device=None):
    index = index_of(device)
    return _current.streams[index] if index in _current.streams else _default_stream(index)


def set_stream(stream):
    _current.device = stream.device_index
    _current.streams[stream.device_index] = stream


@contextmanager
def on_stream(stream):
    if stream is None:
        yield
        return
    before = current_stream(stream.device_index)
    with on_device(stream.device_index):
        set_stream(stream)
        try:
            yield
        finally:
            set_stream(before)


def synchronize(device=None):
    index = index_of(device)
    _host_waits_for(*(stream.clock for stream in STREAMS if stream.device_index == index))
