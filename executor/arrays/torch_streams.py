"""Keeps a run on one stream of a device, and orders it with the caller's streams."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .library import StreamContext


def is_capturing(device: torch.device) -> bool:
    """Tell whether the current stream of a device is being captured into a graph."""
    ask = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return bool(ask and ask())


class DeviceStream(StreamContext):
    """The stream of one run: the `side` stream if one is given, and otherwise the current one.

    `as_the_caller` makes the caller's stream current, for arrays of another library than torch.
    """

    stream: Any

    def __init__(
        self,
        device: torch.device,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        side: Any = None,
        as_the_caller: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._device, self._streams = device, torch.get_device_module(device)
        self._outputs, self._as_the_caller = outputs, as_the_caller
        self._reads_the_host = any(shard.is_cpu for shard in inputs)
        self._is_on_the_side = side is not None
        self._end: Any = None
        self._waiting: set[Any] = set()
        with as_the_caller():
            self.stream = self._streams.current_stream(device)
            # A captured graph replays its addresses, so its scratch must come from its own pool.
            self.can_pool = not is_capturing(device)
        if side is not None:
            side.wait_stream(self.stream)
            self.stream = side
            for shard in (*inputs, *outputs):
                if not shard.is_cpu:
                    shard.record_stream(side)  # the caller may drop it before the run has ended

    @contextmanager
    def entered(self) -> Iterator[None]:
        streams = self._streams
        with streams.device(self._device), streams.stream(self.stream), torch.inference_mode():
            yield

    def mark_end(self) -> None:
        if self._is_on_the_side:
            self._end = self.stream.record_event()

    def hand_over(self) -> None:
        if self._reads_the_host:
            # Uploads from pinned memory are asynchronous, and the caller may now change it.
            (self._end if self._is_on_the_side else self.stream).synchronize()
            self._reads_the_host = False
        if not self._is_on_the_side:
            return
        with self._as_the_caller():
            current = self._streams.current_stream(self._device)
        if current not in self._waiting:
            self._waiting.add(current)
            current.wait_event(self._end)
            for shard in self._outputs:
                shard.record_stream(current)
